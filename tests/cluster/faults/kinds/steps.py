import time

KINDS = {}


def kind(fault):
    KINDS[fault.__name__.replace("_", "-")] = fault
    return fault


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
