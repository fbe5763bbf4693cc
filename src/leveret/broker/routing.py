"""From an exchange and a key to queues: through other exchanges, alternates, CC and BCC."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from leveret.broker.binding import Destination
from leveret.broker.exchange import Exchange
from leveret.broker.queue import Queue
from leveret.message.headers import copy_keys
from leveret.message.message import HAS_COPIES, Message

if TYPE_CHECKING:
    from leveret.broker.vhost import VirtualHost


@final
class Router:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._visit: i64 = 0
        self.version: i64 = 0  # Rises whenever a remembered route may have become wrong.
        # Whether the last route holds for every message with that exchange and key.
        self.repeatable = False
        self._steps: i64 = 0

    def take_work(self) -> i64:
        """What routing has cost since the last call, in units of about one enqueue."""
        work = self._steps >> 2
        self._steps &= 3
        return work

    def route(self, start: Exchange, message: Message) -> list[Queue]:
        """Each queue once, however many paths lead to it."""
        keys = [message.routing_key()]
        self.repeatable = not message.notable & HAS_COPIES
        if not self.repeatable:
            keys.extend(copy_keys(message))
        self._visit += 1
        start.visit = self._visit
        exchanges = [start]
        queues: list[Queue] = []
        while exchanges:
            for destination in self._match(exchanges.pop(), keys, message):
                if destination.visit != self._visit:
                    destination.visit = self._visit
                    if isinstance(destination, Queue):
                        queues.append(destination)
                    elif isinstance(destination, Exchange):
                        exchanges.append(destination)
        return queues

    def _match(self, exchange: Exchange, keys: list[str], message: Message) -> list[Destination]:
        found: list[Destination] = []
        if not exchange.name:
            for key in keys:
                queue = self._vhost.queues.get(key) or self._vhost.reply_queues.get(key)
                if queue is not None:
                    found.append(queue)
        elif exchange.matcher.reads_headers():
            self.repeatable = False
            self._steps += exchange.matcher.match(keys[0], message, found)
        else:
            for key in keys:
                self._steps += exchange.matcher.match(key, message, found)
        self._steps += len(found) + len(keys)
        if not found and exchange.alternate is not None:
            alternate = self._vhost.exchanges.get(exchange.alternate)
            if alternate is not None:
                found.append(alternate)
        return found
