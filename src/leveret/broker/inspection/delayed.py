"""Finds and cancels the delayed messages of a queue or a delayed exchange."""

from leveret.broker.access.permissions import READ
from leveret.broker.discards import CANCELLED
from leveret.broker.errors import access_refused, precondition_failed
from leveret.broker.events.actor import BROKER, Actor
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.leadership import barrier
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange
from leveret.broker.session.client import Client
from leveret.message.lookup import text_property
from leveret.message.message import Message
from leveret.message.properties import MESSAGE_ID
from leveret.message.table import short_string
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.scan import take_matching


def delay_queue_of(exchange: Exchange) -> Queue:
    if exchange.delay_queue is None:
        raise precondition_failed(
            f"{exchange.description} is not of type '{DELAYED_EXCHANGE_TYPE}'"
        )
    return exchange.delay_queue


def readable_delay_queue(client: Client, exchange_name: str) -> Queue:
    """Return a delayed exchange's queue, if the client may read every message in it."""
    client.require_permission(READ, "exchange", exchange_name)
    exchange = client.vhost.exchange(exchange_name)
    queue = delay_queue_of(exchange)
    if client.topic_permission(exchange) is not None:
        raise access_refused(
            f"user '{client.user.name}' may read only some topics of {exchange.description}"
        )
    return queue


class Cancellation:
    """Discards the delayed messages that have a message id, up to `count_max` of them.

    `matched` counts all that have the id. When `done` resolves the discards are durable, unless
    this node has stopped leading the queue, which sets `was_interrupted`.
    """

    def __init__(
        self, queue: Queue, message_id: str, count_max: int | None = None, actor: Actor = BROKER
    ) -> None:
        queue.require_undamaged()
        self._queue, self._context = queue, queue.vhost.context
        self._message_id, self._actor = message_id, actor
        self._encoded_id = short_string(message_id)
        self._delays = feature_of(queue, Delays)  # A change of leader replaces this object.
        self._count_max = count_max
        self.matched = 0
        self.cancelled = 0
        self.was_interrupted = False
        self.done = queue.scheduler.spawn(self._run())

    async def _run(self) -> None:
        delays = self._delays
        for subqueue in [] if delays is None else delays.subqueues:
            await take_matching(subqueue, self._encoded_id, self._matches, self._discard)
        if self.cancelled:
            details: dict[str, object] = {"message_id": self._message_id}
            emit_for_queue("messages.cancelled", self._actor, self._queue, self.cancelled, details)
        self.was_interrupted = delays is not None and feature_of(self._queue, Delays) is not delays
        committed = barrier(self._queue.backlog)
        await committed.wait()
        self.was_interrupted = self.was_interrupted or committed.error is not None

    def _matches(self, message: Message) -> bool:
        if self._queue.deleted or self._context.stopping:
            return False
        if feature_of(self._queue, Delays) is not self._delays:
            return False
        if text_property(message.properties, MESSAGE_ID) != self._encoded_id[1:]:
            return False
        self.matched += 1
        return self._count_max is None or self.cancelled < self._count_max

    def _discard(self, entry: QueueEntry) -> None:
        self._queue.remove(entry)
        self._queue.discards().count(CANCELLED)
        self.cancelled += 1
