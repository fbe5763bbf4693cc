"""Reaching the messages that wait in a queue or a delayed exchange, and cancelling them."""

from leveret.broker.access.permissions import READ
from leveret.broker.client import Client
from leveret.broker.discards import CANCELLED
from leveret.broker.errors import access_refused, precondition_failed
from leveret.broker.exchange import DELAYED, Exchange
from leveret.broker.queue import Queue
from leveret.message.lookup import text_property
from leveret.message.message import Message
from leveret.message.properties import MESSAGE_ID
from leveret.message.table import short_string
from leveret.runtime.scheduler import Procedure
from leveret.storage.entry import Entry
from leveret.storage.search import take_matching


def waiting_room_of(exchange: Exchange) -> Queue:
    if exchange.waiting_room is None:
        raise precondition_failed(f"{exchange.description} is not of type '{DELAYED}'")
    return exchange.waiting_room


def readable_waiting_room(client: Client, exchange_name: str) -> Queue:
    client.require(READ, "exchange", exchange_name)
    exchange = client.vhost.exchange(exchange_name)
    room = waiting_room_of(exchange)
    if client.topic_permission(exchange) is not None:
        raise access_refused(
            f"user '{client.user.name}' may read only some topics of {exchange.description}"
        )
    return room


class Cancellation:
    """Discards the waiting messages with that id: `count_max` at most, if that is given.

    `matched` counts all that have the id. When `done` resolves the discards are durable, unless
    this node has stopped leading the queue, which sets `was_cut_short`.
    """

    def __init__(self, queue: Queue, message_id: str, count_max: int | None = None) -> None:
        queue.require_undamaged()
        self._queue = queue
        self._encoded_id = short_string(message_id)
        self._waiting = queue.waiting  # Another leader, or another time as one, has another.
        self._count_max = count_max
        self.matched = 0
        self.cancelled = 0
        self.was_cut_short = False
        self.done = queue.scheduler.spawn(self._run())

    def _run(self) -> Procedure:
        waiting = self._waiting
        for lane in [] if waiting is None else waiting.lanes:
            yield from take_matching(lane, self._encoded_id, self._matches, self._discard)
        self.was_cut_short = waiting is not None and self._queue.waiting is not waiting
        committed = self._queue.barrier()
        yield committed
        self.was_cut_short = self.was_cut_short or committed.failure is not None

    def _matches(self, message: Message) -> bool:
        if self._queue.deleted or self._queue.vhost.broker.stopping:
            return False
        if self._queue.waiting is not self._waiting:
            return False
        if text_property(message.properties, MESSAGE_ID) != self._encoded_id[1:]:
            return False
        self.matched += 1
        return self._count_max is None or self.cancelled < self._count_max

    def _discard(self, entry: Entry) -> None:
        self._queue.settle(entry)
        self._queue.discards().count(CANCELLED)
        self.cancelled += 1
