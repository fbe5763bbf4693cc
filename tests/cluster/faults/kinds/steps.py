import time

KINDS = {}
NEEDS = {}  # By kind: "network" for one that can be cut, or "builtin" for the built-in etcd.


def kind(fault):
    KINDS[fault.__name__.replace("_", "-")] = fault
    return fault


def needs(feature):
    def note(fault):
        NEEDS[fault.__name__.replace("_", "-")] = feature
        return fault

    return note


def kill(rig, *victims):
    rig.before_fault(*victims)
    for victim in victims:
        victim.kill()


def kill_and_restart(rig, victim):
    kill(rig, victim)
    rig.expect_service(rig.others(victim))
    victim.start()


def pause_randomly(rig, seconds):
    time.sleep(rig.random.uniform(0, seconds))
