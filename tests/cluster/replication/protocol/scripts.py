"""Steps for scripted schedules. Their times are simulated, so they are the same on any machine."""

from tests.cluster.replication.protocol.world import World

STEP = 0.005


def started(*arguments, messages=0, **options):
    world = World(*arguments, **options)
    world.run(0.1)
    for _ in range(messages):
        world.publish(world.processes["a"])
    world.run(0.1)
    return world


def in_sync_nodes(world):
    return "".join(sorted(world.etcd.group.in_sync.values()))


def seconds_until(world, condition, limit=30):
    began = world.clock.now
    while not condition():
        assert world.clock.now - began < limit, "it did not happen"
        world.run(STEP)
    return world.clock.now - began


def seconds_until_confirm(world):
    """Publish to whichever node serves, and return the time until one publish is confirmed."""
    sent = {}

    def is_confirmed():
        for process in world.serving():
            if process.member.leader not in sent:
                sent[process.member.leader] = world.publish(process)
        return world.oracle.confirmed & sum(sent.values())

    return seconds_until(world, is_confirmed)


def load(world, seconds, interval=0.001):
    """Start a background load of publishes, and of acks of what is committed."""
    for process in world.serving():
        places = world.oracle.committed_places(process.served)
        world.settle(process, places[:-3])
        world.publish(process)
    if seconds > 0:
        world.clock.after(interval, None, load, world, seconds - interval, interval)
