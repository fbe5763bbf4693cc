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
_BY_KEY = ("direct", "topic")
_NO_PROPERTIES = bytes(2)

Route = tuple[str, str | None]  # An exchange and a routing key. None stands for any key.


class Reach:
    """Finds the queues that an exchange can route to, as if what is in `gone` were deleted.

    It caches its answers, so make a new one after the topology has changed.
    """

    def __init__(self, vhost: VirtualHost, gone: Collection[Destination | Binding] = ()) -> None:
        self._vhost = vhost
        self._gone = gone
        self._known: dict[Route, frozenset[Queue]] = {}
        self._keyless: set[str] = set()  # Exchanges whose answer does not depend on the key.

    def queues(self, exchange: str, key: str | None) -> frozenset[Queue]:
        """Return the queues that a message with this key can reach. None stands for any key."""
        route = exchange, None if exchange in self._keyless else key
        if route not in self._known:
            self._known[route] = self._search(*route)
        return self._known[route]

    def _search(self, name: str, key: str | None) -> frozenset[Queue]:
        seen: dict[Destination, None] = {}
        unvisited: list[Destination | None] = [self._vhost.exchanges.get(name)]
        while unvisited:
            node = unvisited.pop()
            if node is not None and node not in seen and node not in self._gone:
                seen[node] = None
                unvisited += self._next(node, key) if isinstance(node, Exchange) else ()
        if not any(isinstance(node, Exchange) and node.routes_as in _BY_KEY for node in seen):
            self._keyless.add(name)
        return frozenset(node for node in seen if isinstance(node, Queue))

    def _next(self, exchange: Exchange, key: str | None) -> list[Destination | None]:
        if not exchange.name:
            return [None if key is None else self._vhost.queues.get(key)]
        bindings: Iterable[Binding] = exchange.bindings.values()
        is_exact = key is not None and exchange.routes_as in _BY_KEY
        if key is not None and is_exact:
            bindings = found = list[Binding]()
            exchange.matcher.match(key, Message(make_address("", key), _NO_PROPERTIES, b""), found)
        ends: list[Destination | None] = [b.destination for b in bindings if b not in self._gone]
        is_matched = ends and (is_exact or exchange.routes_as == "fanout")
        if exchange.alternate is not None and not is_matched:
            ends.append(self._vhost.exchanges.get(exchange.alternate))
        return ends


def dead_letter_routes(queue: Queue, options: QueueOptions) -> list[Route]:
    """Return the routes that a queue's dead letters are likely to take under these options."""
    exchange = options.dead_letter_exchange
    if exchange is None:
        return []
    if options.dead_letter_key is not None:
        return [(exchange, options.dead_letter_key)]
    bound = [binding.key for binding in islice(queue.inbound, _KEYS_TRIED)]
    return [(exchange, key) for key in (None, queue.name, *bound)]
