"""Faults that a seed or a review has found, and guards that no seed reaches."""

from leveret.cluster.replication.protocol.throttle import CHUNK_BYTES, CatchUpThrottle
from tests.cluster.replication.protocol.scripts import (
    in_sync_nodes,
    load,
    seconds_until,
    seconds_until_confirm,
    started,
)


def test_a_lagging_watch_does_not_delete_a_replica_that_was_removed_and_added_again():
    world = started(messages=1)
    world.etcd.unwatched.add("c")
    for nodes in "ab", "abc":
        world.retarget(nodes)
        world.run(0.1)
        assert in_sync_nodes(world) == nodes
    world.rewatch("c")
    world.check_recovery()
    assert not world.reached["a new replica"]


def test_a_stale_view_after_a_restart_does_not_delete_a_replica_that_was_added_since():
    world = started(names="abcd", messages=1)
    world.retarget("abcd")
    world.run(0.1)
    world.crash("d")
    world.restart("d", revisions_behind=9)
    world.check_recovery()
    assert world.reached["a new replica"] == 1


def test_a_node_that_was_removed_while_it_was_away_deletes_its_replica():
    world = started(messages=1)
    world.crash("c")
    world.retarget("ab")
    world.run(0.1)
    world.restart("c")
    world.check_recovery()
    assert not world.processes["c"].member.replicas


def test_a_damaged_leader_does_not_go_on_trying_to_drop_the_last_good_replica():
    world = started(names="ab", replicas=2, by_majority=False, messages=1)
    world.etcd.unreachable.add("a")
    world.crash("b")
    world.run(0.1)
    world.damage("a")
    world.etcd.unreachable.clear()
    world.run(1)
    world.restart("b")
    world.check_recovery()


def test_a_node_that_hears_of_the_queue_after_its_session_began_joins():
    world = started(names="abcd", messages=1)
    world.etcd.unwatched.add("d")
    world.retarget("abcd")
    world.run(0.1)
    world.rewatch("d")
    assert seconds_until(world, lambda: in_sync_nodes(world) == "abcd") < 0.1


def test_a_follower_that_notices_a_reset_after_the_new_session_began_says_so():
    world = started(names="ab", replicas=2)
    world.processes["b"].member.on_link("a")
    assert seconds_until_confirm(world) < 0.1


def test_a_slower_replica_joins_under_steady_load():
    world = started(names="ab", replicas=1, by_majority=False)
    world.disks["b"].sync_seconds = 0.02
    load(world, 1)
    world.retarget("ab", by_majority=False)
    assert seconds_until(world, lambda: in_sync_nodes(world) == "ab") < 0.5


def test_a_follower_whose_disk_is_full_is_dropped():
    world = started()
    world.disks["b"].is_full = True
    assert seconds_until_confirm(world) < 2.2
    world.disks["b"].make_room()
    world.check_recovery()


def test_a_follower_that_waits_for_other_queues_chunks_is_dropped():
    world = started()
    throttle = world.processes["a"].throttle
    world.network.pipes["a", "b"].is_held = True
    for _ in range(5):
        world.publish(world.processes["a"])
    while throttle.acquire("b", CHUNK_BYTES, lambda: None, is_urgent=False):
        pass
    world.etcd.unreachable.add("a")
    world.run(0.01)
    world.network.reset("a", "b")
    world.run(0.1)
    world.etcd.put(world.etcd.group)  # So that the drop for the lost link does not happen.
    world.etcd.unreachable.clear()
    assert seconds_until_confirm(world) < 2.2


def test_a_leader_whose_disk_hangs_gives_way_for_good():
    for seed in range(3):
        world = started(seed)
        world.disks["a"].is_hung = True
        assert seconds_until_confirm(world) < 12.3
        assert world.etcd.group.epoch == 2


def test_a_leader_whose_disk_hangs_before_its_marker_gives_way():
    world = started()
    world.disks["b"].is_hung = True
    world.processes["a"].member.leader.hand_over("b")
    assert seconds_until_confirm(world) < 12.5


def test_a_leader_does_not_resign_while_it_fills_the_replica_that_it_waits_for():
    world = started(names="ab", replicas=2, messages=300)
    world.wipe("b")
    world.disks["b"].sync_seconds = 0.25
    world.restart("b")
    assert seconds_until_confirm(world) > world.timing.resign_timeout
    assert world.etcd.group.epoch == 1


def test_a_leader_that_is_cut_off_leaves_both_followers_in_sync():
    world = started()
    world.freeze("b")
    world.freeze("c")
    world.publish(world.processes["a"])
    world.run(3)
    assert in_sync_nodes(world) == "abc"


def test_the_longest_replica_wins_also_after_a_long_time_without_a_majority():
    for seed in range(10):
        world = started(seed, messages=1)
        leader = world.processes["a"]
        world.network.pipes["a", "b"].is_held = True
        world.settle(leader, list(leader.served.state.live))
        world.run(0.1)
        world.network.block("b", "c")
        world.network.reset("b", "c")
        world.crash("a")
        world.run(20)
        world.network.unblock("b", "c")
        assert seconds_until_confirm(world) < 0.2
        assert (world.etcd.group.leader, world.reached["a new replica"]) == ("c", 0)


def test_a_claim_is_given_up_when_the_leader_is_back():
    world = started(names="ab", replicas=2, by_majority=False)
    world.etcd.unreachable.update("ab")
    world.network.reset("a", "b")
    world.run(1)
    world.etcd.unreachable.discard("b")
    world.run(1)
    assert world.etcd.group.epoch == 1


def test_a_hand_over_does_not_wait_for_a_dead_follower():
    world = started()
    leader = world.processes["a"]
    world.publish(leader)
    world.crash("b")
    leader.member.leader.hand_over("c")
    assert seconds_until_confirm(world) < 0.1
    assert world.etcd.group.leader == "c"


def test_a_hand_over_waits_for_the_changes_of_its_own_turn():
    world = started(messages=1)
    leader = world.processes["a"]
    world.network.pipes["a", "c"].is_held = True
    world.settle(leader, list(leader.served.state.live))
    leader.member.leader.hand_over("c")
    world.run(0.5)
    world.network.pipes["a", "c"].release()
    world.check_recovery()
    assert (world.etcd.group.leader, world.reached["a new replica"]) == ("c", 0)


def test_chunks_that_hold_up_commits_go_before_those_of_other_queues():
    throttle, woken = CatchUpThrottle(), []
    while throttle.acquire("b", CHUNK_BYTES, lambda: woken.append("new replica"), is_urgent=False):
        pass
    assert not throttle.acquire(
        "b", CHUNK_BYTES, lambda: woken.append("in-sync replica"), is_urgent=True
    )
    throttle.release("b", CHUNK_BYTES)
    assert woken == ["in-sync replica", "new replica"]


def restored_from_a_backup():
    """Return a world where b is in sync but lacks confirmed messages, and c cannot claim."""
    world = started(messages=1)
    [(replica_id, backup)] = world.disks["b"].durable.items()
    for _ in range(3):
        seconds_until_confirm(world)
    world.etcd.unreachable.add("c")
    world.crash("a")
    world.crash("b")
    world.oracle.destroyed.add(replica_id)
    world.disks["b"].durable[replica_id] = backup
    world.restart("b")
    return world


def test_a_replica_that_has_gone_back_in_time_does_not_claim():
    world = restored_from_a_backup()
    world.run(5)
    assert world.etcd.group.epoch == 1


def test_a_leader_that_has_gone_back_in_time_is_not_followed():
    world = restored_from_a_backup()
    world.alarms, member = [], world.processes["b"].member
    member.propose_epoch("b", member.in_sync_replica(), member.group.in_sync)
    world.run(5)
    assert world.alarms == ["node 'b' leads without entries that were committed"]
    assert not world.serving()
