"""etcd goes back to a snapshot. The newest replica must lead, in an epoch that was never used."""

import pytest

from tests.cluster.replication.protocol.broken import RECOVERY_BUILDS
from tests.cluster.replication.protocol.oracle import Violation
from tests.cluster.replication.protocol.restores import Restores
from tests.cluster.replication.protocol.scripts import (
    in_sync_nodes,
    seconds_until,
    seconds_until_confirm,
    started,
)


def test_no_seed_breaks_a_promise():
    for seed in range(300):
        print("seed", seed)
        Restores(seed).play()


@pytest.mark.parametrize("name", ["recover-from-any", "reuse-epochs"])
def test_one_of_the_first_seeds_catches(name):
    def play():
        for seed in range(3000):
            Restores(seed, RECOVERY_BUILDS[name]).play()

    with pytest.raises(Violation, match=r"an in-sync replica|an epoch"):
        play()


def without_the_first_leader():
    world = started(by_majority=False, messages=1)
    world.crash("a")
    for _ in range(3):
        seconds_until_confirm(world)
    return world


def test_a_former_leader_that_starts_first_waits_for_the_others():
    world = without_the_first_leader()
    world.crash("b")
    world.crash("c")
    world.restore_snapshot(0)
    world.restart("a")
    world.run(25)
    assert not world.serving()
    world.restart("b")
    world.restart("c")
    world.check_recovery()


def test_replicas_that_kept_running_do_not_wait_for_one_that_they_had_dropped():
    world = without_the_first_leader()
    world.restore_snapshot(0)
    world.run(1)
    assert in_sync_nodes(world) == "bc"
    assert seconds_until_confirm(world) < 1


def a_restarted_node_has_forgotten_who_took_over(build):
    world = started(0, build, by_majority=False, messages=1)
    world.crash("c")
    seconds_until(world, lambda: in_sync_nodes(world) == "ab")
    world.run(0.1)
    world.isolate("a")
    world.restart("c")
    seconds_until(world, lambda: in_sync_nodes(world) == "bc")
    world.crash("b")
    seconds_until(world, lambda: in_sync_nodes(world) == "c")
    seconds_until_confirm(world)
    world.crash("c")
    world.restore_snapshot(0)
    world.restart("b")
    world.relink("a")
    world.restore_etcd("a")
    world.run(5)


def test_an_in_sync_set_counts_only_if_all_its_nodes_have_kept_running():
    a_restarted_node_has_forgotten_who_took_over(None)
    with pytest.raises(Violation, match="an in-sync replica"):
        a_restarted_node_has_forgotten_who_took_over(RECOVERY_BUILDS["recover-by-old-list"])
