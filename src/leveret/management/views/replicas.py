"""Tells where a queue's replicas are, and whether enough of them are in sync."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.inspection.findings import Finding, finding
from leveret.broker.queue.queue import Queue
from leveret.management.handling.call import Call
from leveret.management.statistics.readings import all_queues_in

if TYPE_CHECKING:
    from leveret.cluster.replica_group import ReplicaGroup


class ReplicaStatus(NamedTuple):
    """A queue's replicas as this node sees them. A queue that is not replicated has one."""

    leader: str  # Empty while a replicated queue has none that serves.
    members: list[str]
    online: list[str]
    in_sync: list[str]  # A subset of `online`.
    needed: int  # How many must be in sync to commit.

    def is_available(self) -> bool:
        return bool(self.leader) and len(self.in_sync) >= self.needed

    def has_spare(self) -> bool:
        return len(self.in_sync) > self.needed


def group_of(call: Call, queue: Queue) -> ReplicaGroup | None:
    cluster = call.context.cluster
    return None if cluster is None else cluster.replication.groups.get(queue.id)


def node_of(call: Call, queue: Queue) -> str:
    """Return the node that answers for a queue. All nodes agree on it, even in an election."""
    group = group_of(call, queue)
    return queue.owner_node if group is None else group.leader or group.nodes[0]


def moving_to(call: Call, queue: Queue) -> str:
    group = group_of(call, queue)
    return "" if group is None else group.destination


def messages_to_copy(call: Call, queue: Queue) -> int:
    cluster = call.context.cluster
    return 0 if cluster is None else cluster.relocation.moves.messages_to_copy(queue)


def is_served_here(queue: Queue) -> bool:
    """Whether this node has the queue's messages, and so can count them."""
    return queue.is_local() and queue.down_reason is None


def is_countable(call: Call, queue: Queue) -> bool:
    """Whether a node that is up has the queue's messages, as far as this node knows."""
    if queue.is_local():
        return is_served_here(queue)
    group = group_of(call, queue)
    node = queue.owner_node if group is None else group.leader
    return bool(node) and node != call.node and call.shared.peers.is_up(node or "")


async def count_unknown(call: Call, vhosts: list[VirtualHost]) -> int:
    """Count the queues that the sums over these virtual hosts must leave out."""
    if call.context.cluster is None:
        return 0
    holders = all_queues_in(vhosts)
    if call.is_relayed:  # The node that asks cannot know which queues lost their disk.
        return await call.slicer.total(holders, lambda queue: queue.down_reason is not None)
    return await call.slicer.total(holders, lambda queue: not is_countable(call, queue))


def replica_status(call: Call, queue: Queue) -> ReplicaStatus:
    """Return a queue's replicas. It has no leader here unless this node serves it."""
    group = group_of(call, queue)
    if group is None:
        online = [queue.owner_node] if is_served_here(queue) else []
        return ReplicaStatus(queue.owner_node, [queue.owner_node], online, online, 1)
    online = sorted(filter(call.shared.peers.is_up, group.nodes))
    leader = call.node if queue.is_local() else ""
    in_sync = [node for node in online if node in group.in_sync.values()]
    return ReplicaStatus(leader, sorted(group.nodes), online, in_sync, group.minimum)


def queue_state(call: Call, queue: Queue) -> str:
    if queue.damage() is not None:
        return "stopped"
    if not queue.is_replicated:
        return "running" if is_served_here(queue) else "down"
    replicas = replica_status(call, queue)
    if 0 < len(replicas.in_sync) < replicas.needed:
        return "minority"
    return "running" if replicas.is_available() else "down"


def is_unprotected(call: Call, queue: Queue) -> bool:
    """Whether a queue that should have several replicas would stop if one more node failed."""
    replicas, cluster = replica_status(call, queue), call.context.cluster
    if cluster is None or not replicas.is_available() or replicas.has_spare():
        return False
    return cluster.maintenance.wants_several_replicas(queue)


def replica_findings(call: Call, queue: Queue) -> Iterator[Finding]:
    group = group_of(call, queue)
    if group is None:
        if not queue.is_local():
            yield finding("home_down", node=queue.owner_node)
        return
    replicas = replica_status(call, queue)
    counts = {"in_sync": len(replicas.in_sync), "members": len(replicas.members)}
    if group.needs_recovery:
        absent = [node for node in call.members() if not call.shared.peers.is_up(node)]
        yield finding("etcd_restored", nodes=", ".join(absent or call.members()))
    elif queue_state(call, queue) == "minority":
        yield finding("minority", **counts, needed=replicas.needed)
    elif not replicas.leader:
        yield finding("no_leader", nodes=", ".join(sorted(set(group.in_sync.values()))))
    elif is_unprotected(call, queue):
        yield finding("unprotected", **counts)
    node, cluster = group.destination, call.context.cluster
    if cluster is not None and not node:
        yield from _zone_findings(group, cluster.members.zones())
    if cluster is not None and cluster.relocation.moves.awaits_acks(queue):
        yield finding("moving_awaits_acks", node=node, messages=queue.unacked)
    elif node and node != group.leader:
        yield finding("moving", node=node, messages=messages_to_copy(call, queue))
    behind = [other for other in replicas.online if other not in (*replicas.in_sync, node)]
    if replicas.leader and behind:
        yield finding("catching_up", nodes=", ".join(behind))


def _zone_findings(group: ReplicaGroup, zones: dict[str, str]) -> Iterator[Finding]:
    per_zone = Counter(zones[node] for node in group.nodes if zones.get(node))
    for zone, count in per_zone.most_common(1):
        if count > 1:
            survives = len(group.nodes) - count >= group.minimum
            code = "shared_zone" if survives else "depends_on_zone"
            yield finding(code, zone=zone, count=count, members=len(group.nodes))
