"""Routes for the connections of the stream protocol, and for their publishers and consumers.

Without the monitoring tag, a user sees only their own.
"""

from typing import TYPE_CHECKING, cast

from leveret.broker.session.client import Client
from leveret.broker.session.session import sessions_of
from leveret.management.errors import found
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing
from leveret.management.http.routing import Right, Routes
from leveret.management.routes.topology.clients import clients_in_path
from leveret.management.views import clients as views
from leveret.management.views import stream_clients as stream_views

if TYPE_CHECKING:  # The protocol is imported only if it is served.
    from leveret.protocols.stream.session import StreamSession

routes = Routes(tag="streams")


async def _clients(call: Call) -> list[Client]:
    if "vhost" in call.path:
        call.monitored_vhosts()  # This refuses one that is missing, or is not the user's.
    clients = [
        client
        async for client in call.slicer.iterate(await clients_in_path(call))
        if client.endpoint is not None
        and client.endpoint.protocol == "stream"
        and client.vhost.name == call.path.get("vhost", client.vhost.name)
    ]
    return found(clients or None) if "name" in call.path else clients


async def _sessions(call: Call) -> list["StreamSession"]:
    channels = [channel for client in await _clients(call) for channel in sessions_of(client)]
    return [cast("StreamSession", channel.sink) for channel in channels]


@routes.add("GET /api/stream/connections/{vhost}", Right.MANAGEMENT, checks_vhost=False)
@routes.add("GET /api/stream/connections", Right.MANAGEMENT)
async def list_stream_connections(call: Call) -> Listing[views.Connection]:
    """List the connections of the stream protocol."""
    return Listing(
        await _clients(call),
        views.connection_view,
        order=lambda client: (client.vhost.name, views.connection_name(client)),
        cheap_fields={"name": views.connection_name},
        is_per_node=True,
    )


@routes.add("GET /api/stream/connections/{vhost}/{name}", Right.MANAGEMENT, checks_vhost=False)
async def get_stream_connection(call: Call) -> views.Connection:
    """Show one connection of the stream protocol."""
    return views.connection_view(call, (await _clients(call))[0])


@routes.add(
    "GET /api/stream/connections/{vhost}/{name}/publishers", Right.MANAGEMENT, checks_vhost=False
)
@routes.add("GET /api/stream/publishers/{vhost}/{queue}", Right.MANAGEMENT, checks_vhost=False)
@routes.add("GET /api/stream/publishers/{vhost}", Right.MANAGEMENT, checks_vhost=False)
@routes.add("GET /api/stream/publishers", Right.MANAGEMENT)
async def list_stream_publishers(call: Call) -> Listing[stream_views.StreamPublisher]:
    """List the publishers of the stream protocol."""
    sessions, queue = await _sessions(call), call.path.get("queue")
    if queue is not None:
        found(call.monitored_vhosts()[0].queues.get(queue))
    return Listing(
        (
            (session.client, publisher)
            for session in sessions
            for publisher in list(session.publishers.values())
            if queue in (None, publisher.stream.queue.name)
        ),
        lambda call, pair: stream_views.publisher_view(call, *pair),
        order=lambda pair: (pair[0].vhost.name, views.connection_name(pair[0]), pair[1].id),
        is_per_node="name" not in call.path,
    )


@routes.add(
    "GET /api/stream/connections/{vhost}/{name}/consumers", Right.MANAGEMENT, checks_vhost=False
)
@routes.add("GET /api/stream/consumers/{vhost}", Right.MANAGEMENT, checks_vhost=False)
@routes.add("GET /api/stream/consumers", Right.MANAGEMENT)
async def list_stream_consumers(call: Call) -> Listing[stream_views.StreamConsumer]:
    """List the consumers of the stream protocol, with their offsets and their lag."""
    sessions = await _sessions(call)
    return Listing(
        (
            (session.client, subscription)
            for session in sessions
            for subscription in list(session.subscriptions.values())
        ),
        lambda call, pair: stream_views.consumer_view(call, *pair),
        order=lambda pair: (pair[0].vhost.name, views.connection_name(pair[0]), pair[1].id),
        is_per_node="name" not in call.path,
    )
