"""The simulation must fail on a build that breaks any one rule."""

import pytest

from tests.cluster.replication.protocol.broken import BUILDS
from tests.cluster.replication.protocol.chaos import Chaos
from tests.cluster.replication.protocol.oracle import Violation
from tests.cluster.replication.protocol.scripts import in_sync_nodes, seconds_until, started


def depose_a(world):
    """Have node a replaced while it still believes that it leads."""
    world.isolate("a")
    seconds_until(world, lambda: world.etcd.group.epoch == 2)


def meet_a_again(world, node, revisions_behind):
    world.crash(node)
    world.cut_from_etcd(node)
    world.restart(node, revisions_behind)
    world.network.unblock("a", node)


def a_follower_with_a_stale_view_meets_the_old_leader(build):
    world = started(0, build, by_majority=False)
    world.crash("c")
    world.run(0.1)
    depose_a(world)
    world.restart("c")
    seconds_until(world, lambda: in_sync_nodes(world) == "bc")
    world.freeze("b")
    meet_a_again(world, "c", world.etcd.revision - 1)
    world.run(1)


def a_new_leader_loses_its_marker_and_meets_the_old_one(build):
    world = started(0, build, by_majority=False)
    world.crash("c")
    world.run(0.1)
    world.disks["b"].is_hung = True
    depose_a(world)
    world.restart("c")
    world.run(0.5)
    world.freeze("c")
    meet_a_again(world, "b", world.etcd.revision - 1)
    world.disks["b"].resume()
    world.publish(world.processes["a"])
    world.run(1)


SCRIPTS = {
    "no-fence": a_follower_with_a_stale_view_meets_the_old_leader,
    "speak-before-sync": a_new_leader_loses_its_marker_and_meets_the_old_one,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_scripted_schedule_catches(name):
    SCRIPTS[name](None)
    with pytest.raises(Violation, match="an in-sync replica"):
        SCRIPTS[name](BUILDS[name])


@pytest.mark.parametrize("name", [name for name in BUILDS if name not in SCRIPTS])
def test_one_of_the_first_seeds_catches(name):
    """Any change to the code changes what a seed does, so no one seed is relied on."""

    def play():
        for seed in range(2000):
            Chaos(seed, BUILDS[name]).play()

    with pytest.raises(Violation, match=r"an in-sync replica|fewer nodes"):
        play()
