"""Removing from the cluster a node that will not come back."""

from functools import partial

from leveret.broker.errors import not_found, precondition_failed
from leveret.broker.queue import Queue
from leveret.cluster.definitions.records import exchange_record
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.membership.records import NODE


def held_by(registry: ClusterRegistry, node: str) -> list[Queue]:
    """The stored queues of a node, and the waiting rooms of its delayed exchanges."""
    held: list[Queue] = []
    for vhost in registry.broker.vhosts.values():
        rooms = [each.waiting_room for each in vhost.exchanges.values() if each.waiting_room]
        queues = [queue for queue in vhost.queues.values() if queue.stored]
        held += [queue for queue in queues + rooms if queue.home == node]
    return held


async def forget_node(registry: ClusterRegistry, node: str) -> None:
    """Its queues are deleted. Its delayed exchanges stay, without their messages."""
    members, plans, agree = registry.members, registry.plans, registry.proposer.agree
    if node != members.name and node not in members.peers:
        raise not_found(f"no node '{node}' in the cluster")
    if node == members.name or members.peers[node].is_live:
        raise precondition_failed(f"node '{node}' is running; stop it first")
    for queue in held_by(registry, node):
        exchange = queue.delayed_exchange
        if exchange is None:
            plan = partial(plans.delete_queue, queue)
        else:
            record = exchange_record(queue.vhost.name, exchange)
            plan = partial(plans.move_exchange, record, members.name)
        await agree(plan)
    await registry.delete_keys([NODE + node])
    await registry.wait(registry.settled())
