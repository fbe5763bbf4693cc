"""How soon service returns with the product's own timing, without rebuilding any replica."""

import pytest

from tests.cluster.replication.protocol.scripts import (
    in_sync_nodes,
    load,
    seconds_until,
    seconds_until_confirm,
    started,
)

pytestmark = pytest.mark.parametrize("by_majority", [True, False], ids=["quorum", "mirrored"])


def loaded(seed, by_majority, **options):
    world = started(seed, by_majority=by_majority, **options)
    load(world, 0.1)
    world.run(0.05)
    return world


@pytest.mark.parametrize(("names", "replicas"), [("abc", 3), ("abcde", 5)])
def test_a_killed_leader_is_replaced_at_once(by_majority, names, replicas):
    for seed in range(30):
        world = loaded(seed, by_majority, names=names, replicas=replicas)
        world.crash("a")
        assert seconds_until_confirm(world) < 0.1
        world.run(0.2)
        assert (world.etcd.group.epoch, in_sync_nodes(world)) == (2, names[1:])
        assert not world.reached["a new replica"]


@pytest.mark.parametrize(
    ("fault", "node", "seconds"),
    [("freeze", "a", 4.2), ("isolate", "a", 0.1), ("crash", "b", 0.1), ("freeze", "b", 2.2)],
)
def test_confirms_resume(by_majority, fault, node, seconds):
    for seed in range(10):
        world = loaded(seed, by_majority)
        getattr(world, fault)(node)
        assert seconds_until_confirm(world) < seconds
        assert not world.reached["a new replica"]


def test_a_hand_over_loses_nothing_that_was_published(by_majority):
    world = loaded(0, by_majority)
    leader = world.processes["a"]
    message = world.publish(leader)
    leader.member.leader.hand_over("c")
    assert seconds_until_confirm(world) < 0.1
    assert world.oracle.confirmed & message
    assert (world.etcd.group.leader, in_sync_nodes(world)) == ("c", "abc")
    assert not world.reached["a new replica"]


def test_commits_go_on_without_etcd_even_if_a_link_is_reset(by_majority):
    world = loaded(0, by_majority)
    for node in "abc":
        world.cut_from_etcd(node)
    world.network.reset("a", "b")
    assert seconds_until_confirm(world) < 0.2


def test_a_leader_whose_lease_has_ended_is_replaced(by_majority):
    world = started(by_majority=by_majority)
    world.cut_from_etcd("a")
    world.end_lease("a")
    assert seconds_until(world, lambda: world.etcd.group.leader != "a") < 0.1
    assert seconds_until_confirm(world) < 0.1


def test_a_leader_without_a_lease_confirms_nothing_more_and_returns_as_a_follower(by_majority):
    world = loaded(0, by_majority)
    deposed = world.processes["a"]
    world.cut_from_etcd("a")
    world.end_lease("a")
    seconds_until(world, lambda: world.etcd.group.leader != "a")
    assert in_sync_nodes(world) == "bc"
    message = world.publish(deposed) if deposed.served else 0
    world.run(1)
    assert (deposed.served, world.oracle.confirmed & message) == (None, 0)
    world.restore_etcd("a")
    world.renew_lease("a")
    assert seconds_until(world, lambda: in_sync_nodes(world) == "abc") < 3


def test_a_follower_that_stores_for_other_queues_is_given_longer(by_majority):
    world = loaded(0, by_majority)
    world.disks["b"].is_hung = True

    def is_dropped():
        world.processes["a"].throttle.progress_at["b"] = world.clock.now
        return in_sync_nodes(world) == "ac"

    assert 7.9 < seconds_until(world, is_dropped) < 8.2
    assert world.etcd.group.leader == "a"


def test_a_returning_follower_waits_its_turn_among_other_queues(by_majority):
    world = started(by_majority=by_majority)
    throttle = world.processes["a"].throttle
    world.crash("b")
    world.publish(world.processes["a"])
    world.run(0.1)
    throttle.acquire("b", 1 << 30, None, is_urgent=False)
    world.restart("b")
    world.run(1)
    assert in_sync_nodes(world) == "ac"
    throttle.release("b", 1 << 30)
    assert seconds_until(world, lambda: in_sync_nodes(world) == "abc") < 0.1
    assert not any(throttle.in_flight_bytes.values())
