"""Removes a node that will not come back from the cluster."""

from functools import partial

from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.events.actor import Actor
from leveret.broker.events.event import Event
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import delayed_exchange_of
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.keys import starts_key
from leveret.cluster.definitions.proposer import Plan
from leveret.cluster.membership.records import LIVE_PREFIX, NODE_PREFIX
from leveret.cluster.metadata.operations import Delete
from leveret.cluster.node import ClusterNode


def queues_only_on(cluster: ClusterNode, node: str) -> list[Queue]:
    """Return the stored queues, including delayed exchanges, that are in sync only on `node`."""
    return [
        queue
        for queue in cluster.forwarding.all_queues.values()
        if queue.stored and not queue.deleted and _in_sync_nodes(cluster, queue) == {node}
    ]


def has_stale_replica(cluster: ClusterNode, queue: Queue, node: str) -> bool:
    """Return whether a queue on `node` has a replica elsewhere, which an operator can promote."""
    group, members = cluster.replication.groups.get(queue.id), cluster.members
    others = {members.local_name, *members.peers} - {node}
    return group is not None and not others.isdisjoint(group.nodes)


async def forget_node(cluster: ClusterNode, node: str, actor: Actor) -> None:
    """Remove a stopped node from the cluster, and delete the queues that existed only on it.

    A delayed exchange that existed only on the node stays, but loses its messages. The leaders of
    replicated queues drop the node from their groups by themselves.
    """
    members, registry = cluster.members, cluster.registry
    plans, propose = registry.plans, partial(_propose_while_down, cluster, node)
    if node != members.local_name and node not in members.peers:
        raise not_found(f"no node '{node}' in the cluster")
    if node == members.local_name or members.peers[node].is_live:
        raise _is_running(node)
    etcd = cluster.builtin_etcd
    if etcd is not None and not (await etcd.fresh_view()).has_quorum():
        raise RefusalError(
            ReplyCode.INTERNAL_ERROR,
            f"etcd has no quorum, so '{node}' cannot be forgotten; start enough of the nodes that"
            " run it, or see 'If etcd is lost' in the manual",
        )
    lost = queues_only_on(cluster, node)
    details: dict[str, object] = {"queues_only_on_it": len(lost)}
    registry.broker.events.emit(Event("node.forgotten", actor, name=node, details=details))
    cascade = actor.because(f"its node '{node}' was forgotten")
    for queue in lost:
        exchange = delayed_exchange_of(queue)
        if has_stale_replica(cluster, queue, node):
            continue
        if exchange is None:
            queue.note_deleter(cascade)
            is_deleted = False
            try:
                is_deleted = await propose(partial(_plan_deletion, cluster, queue, node))
            finally:
                if not is_deleted:
                    queue.note_deleter(None)
        elif queue.id in cluster.replication.groups:
            await cluster.maintenance.force_promote(queue, members.local_name)
        else:
            record = exchange.to_record()
            await propose(partial(plans.move_exchange, record, members.local_name))
    await propose(partial(_plan_removal, cluster, node))
    await registry.barrier.wait()
    if etcd is not None:
        await etcd.wait_for_removals()


async def _propose_while_down(cluster: ClusterNode, node: str, plan: Plan) -> bool:
    """Commit what a plan proposes, or refuse if the node has started meanwhile."""
    mirror, live_key = cluster.members.mirror, LIVE_PREFIX + node

    def plan_while_down() -> Proposal | None:
        if live_key in mirror.entries:
            raise _is_running(node)
        proposal = plan()
        if proposal is not None:
            proposal.compares.append(mirror.unchanged(live_key))
        return proposal

    return await cluster.registry.proposer.propose(plan_while_down)


def _is_running(node: str) -> RefusalError:
    return precondition_failed(f"node '{node}' is running; stop it first")


def _plan_removal(cluster: ClusterNode, node: str) -> Proposal | None:
    mirror = cluster.members.mirror
    present = [key for key in (NODE_PREFIX + node, starts_key(node)) if key in mirror.entries]
    if not present:
        return None
    return Proposal([mirror.unchanged(key) for key in present], [Delete(key) for key in present])


def _plan_deletion(cluster: ClusterNode, queue: Queue, node: str) -> Proposal | None:
    """Plan to delete a queue, if `node` still has its only replica.

    The queue may have gained another while earlier queues were deleted.
    """
    is_lost = _in_sync_nodes(cluster, queue) == {node} and not has_stale_replica(
        cluster, queue, node
    )
    return cluster.registry.plans.delete_queue(queue) if is_lost else None


def _in_sync_nodes(cluster: ClusterNode, queue: Queue) -> set[str]:
    group = cluster.replication.groups.get(queue.id)
    return {queue.owner_node} if group is None else set(group.in_sync.values())
