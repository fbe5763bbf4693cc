"""Removing a node from the cluster. A broker outside one has no node to remove."""

from msgspec import Struct

from leveret.broker.queue import Queue
from leveret.management.call import Call
from leveret.management.errors import bad_request, missing
from leveret.management.listing import Listing, by_names, listed
from leveret.management.table import Right, Routes

routes = Routes()


class Holding(Struct):
    """`kind` is "queue", or "exchange" for the messages that a delayed exchange holds."""

    vhost: str
    kind: str
    name: str


@routes.add("GET /api/nodes/{node}/holdings", Right.ADMINISTRATOR)
async def list_holdings(call: Call) -> Listing[Holding]:
    """The queues and delayed exchanges whose messages would be lost with that node forgotten."""
    node, cluster = _member_in_path(call), call.context.cluster
    if cluster is None:
        return listed([])
    from leveret.cluster.definitions.forgetting import held_by

    held = held_by(cluster.registry, node)
    return Listing(held, _holding_view, order=lambda queue: by_names(queue.vhost.name, queue.name))


def _member_in_path(call: Call) -> str:
    if call.path["node"] not in call.members():
        raise missing()
    return call.path["node"]


def _holding_view(call: Call, queue: Queue) -> Holding:
    if queue.delayed_exchange is None:
        return Holding(queue.vhost.name, "queue", queue.name)
    return Holding(queue.vhost.name, "exchange", queue.delayed_exchange.name)


@routes.add("DELETE /api/nodes/{node}", Right.ADMINISTRATOR)
async def forget_node(call: Call) -> None:
    """Remove a stopped node from the cluster for good. Its holdings are lost."""
    node, cluster = _member_in_path(call), call.context.cluster
    if cluster is None:
        raise bad_request(f"node '{node}' is not in a cluster")
    from leveret.cluster.definitions import forgetting

    await forgetting.forget_node(cluster.registry, node)
