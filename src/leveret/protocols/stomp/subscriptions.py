"""SUBSCRIBE and UNSUBSCRIBE, temporary queues, and what an ACK or a NACK covers."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.access.permissions import CONFIGURE
from leveret.broker.queue.backend import RemoteConsumer
from leveret.broker.session import queue_operations
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.message.table import to_bytes
from leveret.protocols.stomp.destinations import QUEUE, TEMP_QUEUE, TOPIC, Destination
from leveret.protocols.stomp.errors import StompError, invalid_header, quoted
from leveret.protocols.stomp.escaping import header_line
from leveret.protocols.stomp.head import (
    Head,
    ack_header,
    read_decimal,
    short_value,
    text_of,
    whole_number,
)
from leveret.protocols.stomp.queues import Queues, consumer_arguments, is_durable
from leveret.runtime.future import Future

# RabbitMQ's consumer tags: the id, or without one the destination.
_BY_ID: Final = "T_"
_BY_DESTINATION: Final = "Q_"
_PREFETCH_MAX: Final = (1 << 31) - 1
_SCANNED_PER_STEP: Final = 4096
_FORGOTTEN_AT_ONCE_MIN: Final = 64


@final
class Subscriptions:
    def __init__(self, session: Session, queues: Queues, version: i64, id_prefix: bytes) -> None:
        self._session = session
        self._queues = queues
        self._version = version
        self._id_prefix = id_prefix  # So that no id of an earlier connection settles a message.
        self._topics: set[str] = set()
        # Those with `ack:client`, and the tag up to which each has nothing outstanding.
        self._cumulative: dict[Subscription, int] = {}
        self._cumulative_max = _FORGOTTEN_AT_ONCE_MIN
        self.work: i64 = 0  # For its owner to take.
        # Through which the last `settle` went to another node.
        self.feed: RemoteConsumer | None = None

    async def subscribe(self, head: Head) -> None:
        session, headers = self._session, head.headers
        destination, tag = Destination(head.required(b"destination")), _tag_in(head)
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
        prefetch = whole_number(b"prefetch-count", count, _PREFETCH_MAX)
        name = destination.key
        if destination.exchange:
            name = (await self._queues.bind_own(destination, head)).name
        elif destination.kind == QUEUE:
            await self._queues.declare_shared(name, head)
        session.prefetch = prefetch
        try:
            subscription = await self._consume(name, tag, mode == b"auto", consumer_arguments(head))
        finally:
            session.prefetch = 0
        self._queues.keep_own()
        if destination.kind == TOPIC:
            self._topics.add(tag)
        if mode == b"client":
            self._forget_ended()
            self._cumulative[subscription] = session.last_tag

    def unsubscribe(self, head: Head) -> Future | None:
        """None if there is no such subscription. Its deliveries can still be acknowledged."""
        session, tag = self._session, _tag_in(head)
        subscription = session.subscriptions.get(tag)
        if subscription is None:
            return None
        queue, deletes = subscription.queue, tag in self._topics and is_durable(head, False)
        if deletes:
            session.client.require_permission(CONFIGURE, "queue", queue.name)
        ended = session.cancel(tag) or Future(True)
        self.forget(subscription)
        if deletes and not queue.deleted:
            ended = ended.join(queue.vhost.delete_queue(queue) or Future(True))
        return ended

    def forget(self, subscription: Subscription) -> None:
        self._topics.discard(subscription.tag or "")

    def find_temporary_queue(self, reply_to: bytes) -> bytes | None:
        """Return the name of the queue behind a /temp-queue/ address, if it has been opened."""
        subscription = self._session.subscriptions.get(_temporary_tag(reply_to))
        return None if subscription is None else to_bytes(subscription.queue.name)

    async def open_temporary_queue(self, reply_to: bytes) -> None:
        """Declare the queue behind a /temp-queue/ address, and subscribe to it."""
        client = self._session.client
        queue = await queue_operations.declare_queue(client, "", exclusive=True, auto_delete=True)
        await self._consume(queue.name, _temporary_tag(reply_to), True, b"")
        await client.vhost.registry.in_effect(queue.committed)  # A reply may come through any node.

    def settle(self, head: Head, outcome: i64) -> bool:
        """False if it has more to do, and must be called again."""
        session, ledger, tag = self._session, self._session.unacked, self._delivery_tag(head)
        index = ledger.find(tag)
        covers_older = index > ledger.start and ledger.subscriptions[index] in self._cumulative
        outstanding = ledger.count
        feed = ledger.subscriptions[index].remote_consumer if index >= 0 else None
        # An ack through a lost link does nothing. Its client knows, as it was cancelled.
        is_void = feed is not None and feed.ended and head.receipt is None
        self.feed = None if is_void or session.transaction is not None else feed
        if covers_older and not _is_quick_run(ledger.subscriptions[index], index):
            if not self._settle_older(ledger.subscriptions[index], index, outcome):
                return False
            covers_older = False
        session.settle(tag, covers_older, outcome)
        self.work += outstanding - ledger.count
        return True

    def note_rollback(self) -> None:
        self.work += len(self._cumulative)
        self._cumulative = dict.fromkeys(self._cumulative, 0)

    def _settle_older(self, owner: Subscription, end: i64, outcome: i64) -> bool:
        """A cumulative ack covers its own subscription only."""
        ledger = self._session.unacked
        first = min(ledger.index_after(self._cumulative[owner]), end)
        stop = min(end, first + _SCANNED_PER_STEP)
        tags = [
            ledger.tags[index]
            for index in range(first, stop)
            if ledger.subscriptions[index] is owner and ledger.entries[index] is not None
        ]
        self._cumulative[owner] = ledger.tags[stop] - 1
        self.work += len(tags) + ((stop - first) >> 4)
        for tag in tags:
            self._session.settle(tag, False, outcome)
        return stop == end

    def _delivery_tag(self, head: Head) -> i64:
        ack_id = head.ack_id
        if ack_id is None:  # Some clients use the header of another version.
            ack_id = head.headers.get(b"id", head.headers.get(b"message-id"))
        if ack_id is not None and ack_id.startswith(self._id_prefix):
            tag = read_decimal(ack_id, len(self._id_prefix), len(ack_id))
            if tag > 0:
                return tag
        name = ack_header(self._version)
        if ack_id is None:
            raise head.missing(name)
        raise invalid_header(name, f"is {quoted(ack_id)}, which this connection was never sent")

    async def _consume(self, name: str, tag: str, auto_ack: bool, arguments: bytes) -> Subscription:
        subscription = await self._session.subscribe(
            name, tag, auto_ack=auto_ack, arguments=arguments
        )
        known_as = id_of(subscription)
        line = b"" if known_as is None else header_line(b"subscription", known_as, self._version)
        subscription.encoded_tag = b"MESSAGE\n" + line + b"message-id:" + self._id_prefix
        return subscription

    def _forget_ended(self) -> None:
        if len(self._cumulative) >= self._cumulative_max:
            live = self._session.subscriptions
            self._cumulative = {
                each: tag
                for each, tag in self._cumulative.items()
                if each.unacked or live.get(each.tag or "") is each
            }
            self._cumulative_max = 2 * len(self._cumulative) + _FORGOTTEN_AT_ONCE_MIN


def id_of(subscription: Subscription) -> bytes | None:
    tag = subscription.tag or ""
    return to_bytes(tag[len(_BY_ID) :]) if tag.startswith(_BY_ID) else None


def _is_quick_run(owner: Subscription, end: i64) -> bool:
    """Whether all that is outstanding before `end` is its own, and can be settled in one step."""
    session = owner.session
    is_alone = owner.unacked == session.consumer_unacked
    return is_alone and end - session.unacked.start < _SCANNED_PER_STEP


def _temporary_tag(reply_to: bytes) -> str:
    return _BY_ID + text_of(b"reply-to", short_value(b"reply-to", reply_to))


def _tag_in(head: Head) -> str:
    """Only 1.0 allows a subscription without an id, but RabbitMQ does in any version."""
    subscription_id = head.headers.get(b"id")
    if subscription_id is not None:
        return _BY_ID + text_of(b"id", short_value(b"id", subscription_id))
    if b"destination" not in head.headers or is_durable(head, False):
        raise head.missing(b"id")
    return _BY_DESTINATION + text_of(b"destination", head.headers[b"destination"])
