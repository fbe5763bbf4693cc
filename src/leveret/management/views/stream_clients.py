"""The JSON views of the stream protocol's publishers and consumers."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from leveret.broker.session.client import Client
from leveret.management.handling.call import Call
from leveret.management.json_codec import Table, from_table
from leveret.management.views.clients import QueueName, connection_summary

if TYPE_CHECKING:  # The protocol is imported only if it is served.
    from leveret.protocols.stream import publisher as publishing
    from leveret.protocols.stream.subscription import StreamSubscription


class StreamConnectionSummary(Struct):
    name: str
    peer_host: str
    peer_port: int
    node: str
    user: str


class StreamPublisher(Struct):
    """A publisher. In its counts, a sub-entry batch is one."""

    publisher_id: int
    reference: str
    queue: QueueName
    connection_details: StreamConnectionSummary
    published: int
    confirmed: int
    errored: int


class StreamConsumer(Struct):
    """A subscription. `offset` is that of the last message which it was sent, or has skipped."""

    subscription_id: int
    queue: QueueName
    connection_details: StreamConnectionSummary
    credits: int
    consumed: int
    offset: int
    offset_lag: int
    active: bool
    activity_status: Literal["up", "single_active", "waiting"]
    properties: Table


def publisher_view(
    call: Call, client: Client, publisher: "publishing.StreamPublisher"
) -> StreamPublisher:
    return StreamPublisher(
        publisher_id=publisher.id,
        reference=publisher.reference,
        queue=QueueName(publisher.stream.queue.name, client.vhost.name),
        connection_details=_summary(call, client),
        published=publisher.published,
        confirmed=publisher.confirmed,
        errored=publisher.errored,
    )


def consumer_view(call: Call, client: Client, subscription: "StreamSubscription") -> StreamConsumer:
    is_active, is_in_group = subscription.is_active, subscription.is_single_active
    return StreamConsumer(
        subscription_id=subscription.id,
        queue=QueueName(subscription.stream.queue.name, client.vhost.name),
        connection_details=_summary(call, client),
        credits=subscription.credit,
        consumed=subscription.consumed,
        offset=max(subscription.offset(), 0),
        offset_lag=subscription.lag(),
        active=is_active,
        activity_status="waiting" if not is_active else "single_active" if is_in_group else "up",
        properties=from_table(subscription.listed.arguments),
    )


def _summary(call: Call, client: Client) -> StreamConnectionSummary:
    peer = connection_summary(client)
    return StreamConnectionSummary(
        peer.name, peer.peer_host, peer.peer_port, call.node, client.user.name
    )
