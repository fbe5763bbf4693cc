"""From an exchange and a key to queues: through other exchanges, alternates, CC and BCC."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Destination
from leveret.broker.errors import RefusalError
from leveret.broker.queue.due_times import delay_of
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.message.headers import cc_routing_keys
from leveret.message.message import HAS_CC, HAS_DELAY, Message

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost

ROUTING_HEADER_FLAGS: Final = HAS_CC | HAS_DELAY  # More than the exchange and the key decide.


def delay_queue_for(exchange: Exchange, message: Message) -> Queue | None:
    """Where the message must wait before this exchange routes it."""
    room = exchange.delay_queue
    if room is None or not message.scan_flags & HAS_DELAY:
        return None
    return room if delay_of(message) > 0 else None


@final
class Router:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._routing_id: i64 = 0
        self.version: i64 = 0  # Rises whenever a remembered route may have become wrong.
        # Whether the last route holds for every message with that exchange and key.
        self.is_cacheable = False
        self._steps: i64 = 0
        # The last route of a message that had waited in a delayed exchange.
        self._due_version: i64 = -1
        self._due_exchange: Exchange | None = None
        self._due_address = b""
        self._due_route: list[Queue] = []
        # Of the routing in progress.
        self._exchanges: list[Exchange] = []
        self._queues: list[Queue] = []
        self._trace: list[Any] | None = None

    def take_work(self) -> i64:
        """What routing has cost since the last call, in units of about one enqueue."""
        work = self._steps >> 2
        self._steps &= 3
        return work

    def route_due(self, start: Exchange, message: Message) -> list[Queue]:
        """For a message that has waited. Many in a row go the same way. Do not change the list."""
        message.scan_flags &= ~HAS_DELAY  # It is negated by now.
        if (
            self._due_version == self.version
            and self._due_exchange is start
            and message.address == self._due_address
            and not message.scan_flags & ROUTING_HEADER_FLAGS
        ):
            return self._due_route
        queues = self.route(start, message)
        if self.is_cacheable:
            self._due_version, self._due_exchange = self.version, start
            self._due_address, self._due_route = message.address, queues
        return queues

    def route(
        self, start: Exchange, message: Message, trace: list[Any] | None = None
    ) -> list[Queue]:
        """Each queue once, however many paths lead to it. An exchange may refuse the message.

        `trace` is given each step: its source, its destination, and its binding if it has one.
        """
        key = message.routing_key()
        copies = cc_routing_keys(message) if message.scan_flags & HAS_CC else None
        self.is_cacheable = not message.scan_flags & ROUTING_HEADER_FLAGS
        self._routing_id += 1
        start.last_routing_id = self._routing_id
        self._trace = trace
        try:
            self._route_through(start, key, copies, message)
            while self._exchanges:
                self._route_through(self._exchanges.pop(), key, copies, message)
        except RefusalError:
            self._exchanges, self._queues, self._trace = [], [], None
            raise
        queues, self._queues, self._trace = self._queues, [], None
        return queues

    def _route_through(
        self, exchange: Exchange, key: str, copies: list[str] | None, message: Message
    ) -> None:
        room = delay_queue_for(exchange, message)
        if room is not None:
            self._add_destination(exchange, room, None)
            return
        if exchange.matcher.reads_headers():
            self.is_cacheable = False
        is_matched = self._match_key(exchange, key, message)
        if copies is not None and exchange.matcher.reads_keys():
            for copy in copies:
                is_matched = self._match_key(exchange, copy, message) or is_matched
        if not is_matched and exchange.alternate is not None:
            alternate = self._vhost.exchanges.get(exchange.alternate)
            if alternate is not None:
                self._add_destination(exchange, alternate, None)

    def _match_key(self, exchange: Exchange, key: str, message: Message) -> bool:
        """Whether the key leads anywhere."""
        self._steps += 1
        if not exchange.name:
            queue = self._vhost.queues.get(key) or self._vhost.reply_queues.get(key)
            if queue is not None:
                self._add_destination(exchange, queue, None)
            return queue is not None
        found: list[Binding] = []
        self._steps += exchange.matcher.match(key, message, found)
        for binding in found:
            self._add_destination(exchange, binding.destination, binding)
        return len(found) > 0

    def _add_destination(
        self, source: Exchange, destination: Destination, binding: Binding | None
    ) -> None:
        self._steps += 1
        if self._trace is not None:
            self._trace.append((source, destination, binding))
        if destination.last_routing_id != self._routing_id and not destination.deleted:
            destination.last_routing_id = self._routing_id
            if isinstance(destination, Queue):
                self._queues.append(destination)
            elif isinstance(destination, Exchange):
                self._exchanges.append(destination)
