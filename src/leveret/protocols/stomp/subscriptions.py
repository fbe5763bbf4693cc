"""SUBSCRIBE, UNSUBSCRIBE, ACK and NACK, and the subscriptions of temporary queues."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.access.permissions import CONFIGURE
from leveret.broker.queue.backend import BaseRemoteConsumer
from leveret.broker.session import queue_operations
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.message.table import to_bytes
from leveret.protocols.stomp.codec.client_frame import (
    ClientFrame,
    ack_header,
    parse_number,
    read_decimal,
    short_value,
    text_of,
)
from leveret.protocols.stomp.codec.destinations import QUEUE, TEMP_QUEUE, TOPIC, Destination
from leveret.protocols.stomp.codec.errors import StompError, invalid_header, quoted
from leveret.protocols.stomp.codec.escaping import header_line
from leveret.protocols.stomp.queues import QueueDeclarer, consumer_arguments, is_durable
from leveret.protocols.stomp.streams import stream_arguments
from leveret.runtime.future import Future

# As in RabbitMQ, a consumer tag is a prefix and the id, or the destination if there is no id.
_BY_ID: Final = "T_"
_BY_DESTINATION: Final = "Q_"
_PREFETCH_MAX: Final = (1 << 31) - 1
_SCANNED_PER_STEP: Final = 4096
_PRUNE_THRESHOLD_MIN: Final = 64


@final
class Subscriptions:
    """The subscriptions of one connection."""

    def __init__(
        self, session: Session, queues: QueueDeclarer, version: i64, id_prefix: bytes
    ) -> None:
        self._session = session
        self._queues = queues
        self._version = version
        # The prefix keeps an id from an earlier connection from settling a message.
        self._id_prefix = id_prefix
        self._topic_tags: set[str] = set()
        # The subscriptions with `ack:client`, and the tag up to which each has settled everything.
        self._cumulative: dict[Subscription, int] = {}
        self._cumulative_max = _PRUNE_THRESHOLD_MIN
        self.work: i64 = 0  # The cost of settling, which the frame handler reads and resets.
        # Set if the last `settle` went to another node.
        self.remote_consumer: BaseRemoteConsumer | None = None

    async def subscribe(self, frame: ClientFrame) -> None:
        session, headers = self._session, frame.headers
        destination, tag = Destination(frame.required(b"destination")), _consumer_tag(frame)
        mode = headers.get(b"ack", b"auto")
        if mode not in (b"auto", b"client", b"client-individual"):
            raise invalid_header(b"ack", "must be auto, client or client-individual")
        if headers.get(b"id", b"").startswith(TEMP_QUEUE):
            raise invalid_header(b"id", "may not start with /temp-queue/")
        if tag in session.subscriptions:
            raise StompError(
                "Duplicated subscription identifier",
                f"A subscription identified by {quoted(to_bytes(tag))} already exists.",
            )
        count = headers.get(b"prefetch-count", b"0")
        prefetch = parse_number(b"prefetch-count", count, _PREFETCH_MAX)
        name = destination.key
        if destination.exchange:
            name = (await self._queues.bind_subscription_queue(destination, frame)).name
        elif destination.kind == QUEUE:
            await self._queues.declare_shared(name, frame)
        arguments, queue = consumer_arguments(frame), session.client.vhost.queues.get(name)
        if queue is not None and queue.stream is not None:
            arguments += stream_arguments(frame)
        session.prefetch = prefetch
        try:
            subscription = await self._consume(name, tag, arguments, auto_ack=mode == b"auto")
        finally:
            session.prefetch = 0
        self._queues.keep_new_queue()
        if destination.kind == TOPIC:
            self._topic_tags.add(tag)
        if mode == b"client":
            self._prune_cumulative()
            self._cumulative[subscription] = session.last_tag

    def unsubscribe(self, frame: ClientFrame) -> Future | None:
        """Cancel a subscription, or return None if there is no such subscription.

        Its unacknowledged deliveries can still be settled.
        """
        session, tag = self._session, _consumer_tag(frame)
        subscription = session.subscriptions.get(tag)
        if subscription is None:
            return None
        queue, deletes = (
            subscription.queue,
            tag in self._topic_tags and is_durable(frame, default=False),
        )
        if deletes:
            session.client.require_permission(CONFIGURE, "queue", queue.name)
        ended = session.cancel(tag) or Future(done=True)
        self.forget(subscription)
        if deletes and not queue.deleted:
            ended = ended.join(queue.vhost.delete_queue(queue, session.client.actor))
        return ended

    def forget(self, subscription: Subscription) -> None:
        self._topic_tags.discard(subscription.tag or "")

    def find_temporary_queue(self, reply_to: bytes) -> bytes | None:
        """Return the name of the queue behind a /temp-queue/ address, if it has been opened."""
        subscription = self._session.subscriptions.get(_temporary_tag(reply_to))
        return None if subscription is None else to_bytes(subscription.queue.name)

    async def open_temporary_queue(self, reply_to: bytes) -> None:
        """Declare the queue behind a /temp-queue/ address, and subscribe to it."""
        client = self._session.client
        queue = await queue_operations.declare_queue(client, "", exclusive=True, auto_delete=True)
        await self._consume(queue.name, _temporary_tag(reply_to), b"", auto_ack=True)
        await client.vhost.registry.in_effect(
            queue.declare_commit
        )  # A reply may come through any node.

    def settle(self, frame: ClientFrame, outcome: i64) -> bool:
        """Handle an ACK or a NACK. Return False if it must be called again to finish."""
        session, unacked, tag = self._session, self._session.unacked, self._delivery_tag(frame)
        index = unacked.find(tag)
        covers_older = index > unacked.start and unacked.subscriptions[index] in self._cumulative
        outstanding = unacked.count
        remote_consumer = unacked.subscriptions[index].remote_consumer if index >= 0 else None
        # An ack over a lost link does nothing. The client knows, since it was sent a cancellation.
        is_ignored = remote_consumer is not None and remote_consumer.ended and frame.receipt is None
        self.remote_consumer = (
            None if is_ignored or session.transaction is not None else remote_consumer
        )
        if covers_older and not _can_settle_at_once(unacked.subscriptions[index], index):
            if not self._settle_older(unacked.subscriptions[index], index, outcome):
                return False
            covers_older = False
        session.settle(tag, outcome, multiple=covers_older)
        self.work += outstanding - unacked.count
        return True

    def on_rollback(self) -> None:
        self.work += len(self._cumulative)
        self._cumulative = dict.fromkeys(self._cumulative, 0)

    def _settle_older(self, subscription: Subscription, end: i64, outcome: i64) -> bool:
        """Settle a subscription's deliveries before index `end`. Return False if some remain.

        A cumulative ACK covers only its own subscription, unlike AMQP's, which covers the channel.
        """
        unacked = self._session.unacked
        first = min(unacked.index_after(self._cumulative[subscription]), end)
        stop = min(end, first + _SCANNED_PER_STEP)
        tags = [
            unacked.tags[index]
            for index in range(first, stop)
            if unacked.subscriptions[index] is subscription and unacked.entries[index] is not None
        ]
        self._cumulative[subscription] = unacked.tags[stop] - 1
        self.work += len(tags) + ((stop - first) >> 4)
        for tag in tags:
            self._session.settle(tag, outcome)
        return stop == end

    def _delivery_tag(self, frame: ClientFrame) -> i64:
        ack_id = frame.ack_id
        if ack_id is None:  # Some clients use the header of another version.
            ack_id = frame.headers.get(b"id", frame.headers.get(b"message-id"))
        if ack_id is not None and ack_id.startswith(self._id_prefix):
            tag = read_decimal(ack_id, len(self._id_prefix), len(ack_id))
            if tag > 0:
                return tag
        name = ack_header(self._version)
        if ack_id is None:
            raise frame.missing(name)
        raise invalid_header(name, f"is {quoted(ack_id)}, which this connection was never sent")

    async def _consume(
        self, name: str, tag: str, arguments: bytes, *, auto_ack: bool
    ) -> Subscription:
        subscription = await self._session.subscribe(
            name, tag, auto_ack=auto_ack, arguments=arguments
        )
        subscription_id = id_of(subscription)
        line = (
            b""
            if subscription_id is None
            else header_line(b"subscription", subscription_id, self._version)
        )
        subscription.encoded_tag = b"MESSAGE\n" + line + b"message-id:" + self._id_prefix
        return subscription

    def _prune_cumulative(self) -> None:
        if len(self._cumulative) >= self._cumulative_max:
            live = self._session.subscriptions
            self._cumulative = {
                subscription: tag
                for subscription, tag in self._cumulative.items()
                if subscription.unacked or live.get(subscription.tag or "") is subscription
            }
            self._cumulative_max = 2 * len(self._cumulative) + _PRUNE_THRESHOLD_MIN


def id_of(subscription: Subscription) -> bytes | None:
    """Return the `id` that the client gave a subscription, if any."""
    tag = subscription.tag or ""
    return to_bytes(tag[len(_BY_ID) :]) if tag.startswith(_BY_ID) else None


def _can_settle_at_once(subscription: Subscription, end: i64) -> bool:
    """Return whether a subscription has all the unacked deliveries, and few before index `end`."""
    session = subscription.session
    is_alone = subscription.unacked == session.consumer_unacked
    return is_alone and end - session.unacked.start < _SCANNED_PER_STEP


def _temporary_tag(reply_to: bytes) -> str:
    return _BY_ID + text_of(b"reply-to", short_value(b"reply-to", reply_to))


def _consumer_tag(frame: ClientFrame) -> str:
    """Return the consumer tag for a SUBSCRIBE or an UNSUBSCRIBE.

    Only STOMP 1.0 allows a subscription without an id, but RabbitMQ does so in any version.
    """
    subscription_id = frame.headers.get(b"id")
    if subscription_id is not None:
        return _BY_ID + text_of(b"id", short_value(b"id", subscription_id))
    if b"destination" not in frame.headers or is_durable(frame, default=False):
        raise frame.missing(b"id")
    return _BY_DESTINATION + text_of(b"destination", frame.headers[b"destination"])
