"""How soon service returns, with the product's own timing, and that no copy is rebuilt for it."""

import pytest

from tests.cluster.replication.protocol.scripts import (
    listed,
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


@pytest.mark.parametrize(("names", "copies"), [("abc", 3), ("abcde", 5)])
def test_a_killed_leader_is_replaced_at_once(by_majority, names, copies):
    for seed in range(30):
        world = loaded(seed, by_majority, names=names, copies=copies)
        world.crash("a")
        assert seconds_until_confirm(world) < 0.1
        world.run(0.2)
        assert (world.etcd.group.epoch, listed(world)) == (2, names[1:])
        assert not world.reached["a new copy"]


@pytest.mark.parametrize(
    ("fault", "node", "seconds"),
    [("freeze", "a", 4.2), ("isolate", "a", 0.1), ("crash", "b", 0.1), ("freeze", "b", 2.2)],
)
def test_confirms_resume(by_majority, fault, node, seconds):
    for seed in range(10):
        world = loaded(seed, by_majority)
        getattr(world, fault)(node)
        assert seconds_until_confirm(world) < seconds
        assert not world.reached["a new copy"]


def test_a_hand_over_loses_nothing_that_was_published(by_majority):
    world = loaded(0, by_majority)
    leader = world.processes["a"]
    message = world.publish(leader)
    leader.replica.leader.hand_over("c")
    assert seconds_until_confirm(world) < 0.1
    assert world.oracle.confirmed & message
    assert (world.etcd.group.leader, listed(world)) == ("c", "abc")
    assert not world.reached["a new copy"]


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
