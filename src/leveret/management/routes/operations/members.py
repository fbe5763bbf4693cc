"""Routes that remove a node from the cluster, and list what would be lost with it."""

from msgspec import Struct

from leveret.broker.queue.queue import Queue
from leveret.management.errors import bad_request, missing
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, by_names, listed
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import schema_name
from leveret.management.views.topology import kind_and_name

routes = Routes()


@schema_name("Holding")
class QueueOnOneNode(Struct):
    """A queue, or a delayed exchange, whose messages are on one node only.

    With `has_stale_copy` it is not deleted with its node, but stays down until that stale replica
    is promoted.
    """

    vhost: str
    kind: str
    name: str
    has_stale_copy: bool


@routes.add("GET /api/nodes/{node}/holdings", Right.ADMINISTRATOR)
async def list_holdings(call: Call) -> Listing[QueueOnOneNode]:
    """List the queues and delayed exchanges whose messages would be lost with that node."""
    node, cluster = member_in_path(call), call.context.cluster
    if cluster is None:
        return listed([])
    from leveret.cluster.forget_node import has_stale_replica, queues_only_on

    def view(call: Call, queue: Queue) -> QueueOnOneNode:
        return QueueOnOneNode(
            queue.vhost.name, *kind_and_name(queue), has_stale_replica(cluster, queue, node)
        )

    held = queues_only_on(cluster, node)
    return Listing(held, view, order=lambda queue: by_names(queue.vhost.name, queue.name))


def member_in_path(call: Call) -> str:
    if call.path["node"] not in call.members():
        raise missing()
    return call.path["node"]


@routes.add("DELETE /api/nodes/{node}", Right.ADMINISTRATOR)
async def forget_node(call: Call) -> None:
    """Remove a stopped node from the cluster for good. Messages that only it holds are lost."""
    node, cluster = member_in_path(call), call.context.cluster
    if cluster is None:
        raise bad_request(f"node '{node}' is not in a cluster")
    from leveret.cluster import forget_node

    await forget_node.forget_node(cluster, node, call.actor)
