"""Faults of the network, and of etcd."""

import time

from tests.cluster.faults.kinds.steps import kill, kind, needs, pause_randomly
from tests.cluster.faults.rig import expect


def _partition(rig, victim, cut, served):
    rig.before_fault(victim)
    cut()
    rig.expect_service(served)
    rig.cluster.heal()


@kind
@needs("network")
def isolate_leader(rig):
    victim = rig.leader()
    _partition(rig, victim, lambda: rig.cluster.isolate(victim), rig.others(victim))


@kind
@needs("network")
def cut_leader_from_peers(rig):
    """Cut a node off from the other nodes, but not from etcd."""
    victim = rig.leader()
    others = rig.others(victim)
    _partition(rig, victim, lambda: rig.cluster.cut([victim], others), others)


@kind
@needs("network")
def cut_one_way(rig):
    victim = rig.random.choice(rig.nodes)
    sides = rig.random.sample([[victim], rig.others(victim)], 2)
    _partition(rig, victim, lambda: rig.cluster.cut(*sides, False), rig.others(victim))


@kind
@needs("network")
def cut_one_link(rig):
    """Cut only the link between two nodes, so that the third reaches every leader."""
    first, second, third = rig.random.sample(rig.nodes, 3)
    rig.before_fault()
    rig.cluster.cut([first], [second])
    rig.expect_service([third])
    pause_randomly(rig, rig.lease / 2)
    rig.cluster.heal()


@kind
@needs("network")
def reset_connections(rig):
    rig.before_fault()
    rig.cluster.network.reset()
    rig.expect_service(rig.nodes)


# etcd


@kind
@needs("network")
def cut_leader_from_etcd(rig):
    """Cut a node off from etcd until it has lost its queues, and compact past its watch."""
    victim, cluster = rig.leader(), rig.cluster
    rig.before_fault(victim)
    cluster.cut([victim], [cluster.etcd])
    rig.expect_service(rig.nodes)
    expect(
        "the node kept its queues",
        lambda: [name for name, group in cluster.groups().items() if group.leader == victim.name],
        0.1,
    )
    rig.before_fault(victim)
    rig.expect_service(rig.others(victim))
    cluster.etcd.compact()
    cluster.network.reset()
    cluster.heal()


@kind
@needs("network")
def delay_a_swap(rig):
    """Delay a leader's proposals until it has given up on them, and its follower is back."""
    leader, cluster = rig.leader(), rig.cluster
    follower = rig.random.choice(rig.others(leader))
    rig.before_fault(leader, follower)
    cluster.cut([leader], [cluster.etcd], both_ways=False)
    cluster.cut([leader], [follower])
    time.sleep(0.3 * rig.lease)
    cluster.network.unblock([(leader.name, follower.name), (follower.name, leader.name)])
    time.sleep(max(0.4 * rig.lease, 2))
    cluster.network.heal(hides_closes=True)
    rig.before_fault()
    rig.expect_service(rig.others(leader, follower))
    cluster.heal()
    cluster.network.reset()  # Or those whose close was hidden would stay for ever.


@kind
def stop_etcd(rig):
    members = rig.cluster.etcd.members
    rig.before_fault()
    for member in members:
        member.stop()
    rig.expect_service(rig.nodes)
    pause_randomly(rig, 1.5 * rig.lease)
    rig.cluster.start_etcd(*members)


@kind
def kill_etcd_member_and_leader(rig):
    victim, member = rig.leader(), rig.random.choice(rig.cluster.etcd.members)
    member.stop()
    if rig.is_etcd_builtin:  # The leader's own member dies too, so this one must come back.
        member.start()
    kill(rig, victim)
    rig.expect_service(rig.others(victim))
    if not rig.is_etcd_builtin:
        member.start()
    victim.start()
