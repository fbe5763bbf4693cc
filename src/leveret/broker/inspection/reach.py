"""Which queues an exchange can lead to, as things are or once some of them are gone."""

from collections.abc import Collection, Iterable
from itertools import islice

from leveret.broker.binding import Binding, Destination
from leveret.broker.exchange import Exchange
from leveret.broker.queue import Queue
from leveret.broker.queue_options import QueueOptions
from leveret.broker.vhost import VirtualHost
from leveret.message.message import Message, make_address

_KEYS_TRIED = 32
_NO_PROPERTIES = bytes(2)


class Reach:
    """It remembers its answers, so it is for one look at the topology."""

    def __init__(self, vhost: VirtualHost, gone: Collection[Destination | Binding] = ()) -> None:
        self._vhost = vhost
        self._gone = gone
        self._known: dict[tuple[str, str | None], list[Queue]] = {}

    def queues(self, exchange: str, key: str | None) -> list[Queue]:
        """Return those that a message with this key can reach, or with None one with any key."""
        if (exchange, key) not in self._known:
            self._known[exchange, key] = self._search(exchange, key)
        return self._known[exchange, key]

    def _search(self, name: str, key: str | None) -> list[Queue]:
        seen: dict[Destination, None] = {}
        unvisited: list[Destination | None] = [self._vhost.exchanges.get(name)]
        while unvisited:
            node = unvisited.pop()
            if node is not None and node not in seen and node not in self._gone:
                seen[node] = None
                unvisited += self._next(node, key) if isinstance(node, Exchange) else ()
        return [node for node in seen if isinstance(node, Queue)]

    def _next(self, exchange: Exchange, key: str | None) -> list[Destination | None]:
        if not exchange.name:
            return [None if key is None else self._vhost.queues.get(key)]
        bindings: Iterable[Binding] = exchange.bindings.values()
        is_exact = key is not None and exchange.routes_as in ("direct", "topic")
        if key is not None and is_exact:
            bindings = found = list[Binding]()
            exchange.matcher.match(key, Message(make_address("", key), _NO_PROPERTIES, b""), found)
        ends: list[Destination | None] = [b.destination for b in bindings if b not in self._gone]
        is_matched = ends and (is_exact or exchange.routes_as == "fanout")
        if exchange.alternate is not None and not is_matched:
            ends.append(self._vhost.exchanges.get(exchange.alternate))
        return ends


def dead_letter_keys(queue: Queue, options: QueueOptions) -> list[str | None]:
    """Return the routing keys that its dead letters are likely to have. None stands for any."""
    if options.dead_letter_key is not None:
        return [options.dead_letter_key]
    return [None, queue.name, *(binding.key for binding in islice(queue.inbound, _KEYS_TRIED))]


def dead_letter_targets(reach: Reach, queue: Queue, options: QueueOptions) -> set[Queue]:
    """Return the queues that its dead letters may reach under these options."""
    exchange = options.dead_letter_exchange
    keys = [] if exchange is None else dead_letter_keys(queue, options)
    return {target for key in keys for target in reach.queues(exchange or "", key)}
