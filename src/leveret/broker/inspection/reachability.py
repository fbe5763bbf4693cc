"""Works out which queues an exchange can lead to, now or after a deletion."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from leveret.broker.binding import Binding, Destination
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.message.message import Message, make_address
from leveret.message.properties import NO_PROPERTIES

KEYS_TRIED = 32
_STEPS_MAX = 256
_BY_KEY = ("direct", "topic")

Route = tuple[str, str | None]  # An exchange and a routing key. None stands for any key.


class Reachability:
    """Finds the queues that an exchange can route to, as if what is in `deleted` were gone.

    Answers are cached, so make a new one after the topology has changed.
    """

    def __init__(self, vhost: VirtualHost, deleted: Collection[Destination | Binding] = ()) -> None:
        self._vhost = vhost
        self._deleted = deleted
        self._cache: dict[Route, frozenset[Queue]] = {}
        self._keyless: set[str] = set()  # Exchanges whose answer does not depend on the key.

    def queues(self, exchange: str, key: str | None) -> frozenset[Queue]:
        """Return the queues that a message with this key can reach. None stands for any key."""
        route = exchange, None if exchange in self._keyless else key
        if route not in self._cache:
            self._cache[route] = self._search(*route)
        return self._cache[route]

    def may_reach_a_queue(
        self, exchange: str, key: str | None, besides: Queue | None = None
    ) -> bool:
        """Return False if the route is sure to reach no queue. A long search is given up."""
        return any(
            steps > _STEPS_MAX or (isinstance(node, Queue) and node is not besides)
            for steps, node in enumerate(self._walk(exchange, key))
        )

    def _walk(self, name: str, key: str | None) -> Iterator[Destination]:
        """Yield an exchange and all that it leads to, each once."""
        seen: set[Destination] = set()
        unvisited: list[Iterable[Destination | None]] = [[self._vhost.exchanges.get(name)]]
        while unvisited:
            for node in unvisited.pop():
                if node is not None and node not in seen and node not in self._deleted:
                    seen.add(node)
                    yield node
                    if isinstance(node, Exchange):
                        unvisited.append(self._successors(node, key))

    def _search(self, name: str, key: str | None) -> frozenset[Queue]:
        seen = list(self._walk(name, key))
        if not any(isinstance(node, Exchange) and node.routing_type in _BY_KEY for node in seen):
            self._keyless.add(name)
        return frozenset(node for node in seen if isinstance(node, Queue))

    def _successors(self, exchange: Exchange, key: str | None) -> Iterator[Destination | None]:
        if not exchange.name:
            yield None if key is None else self._vhost.queues.get(key)
            return
        bindings: Iterable[Binding] = exchange.bindings.values()
        is_exact = key is not None and exchange.routing_type in _BY_KEY
        if key is not None and is_exact:
            bindings = found = list[Binding]()
            exchange.matcher.match(key, Message(make_address("", key), NO_PROPERTIES, b""), found)
        is_matched = False
        for binding in bindings:
            if binding not in self._deleted:
                is_matched = is_exact or exchange.routing_type == "fanout"
                yield binding.destination
        if exchange.alternate is not None and not is_matched:
            yield self._vhost.exchanges.get(exchange.alternate)


def dead_letter_routes(queue: Queue, options: QueueOptions) -> list[Route]:
    """Return the routes that a queue's dead letters are likely to take under these options."""
    exchange = options.dead_letter_exchange
    if exchange is None:
        return []
    if options.dead_letter_routing_key is not None:
        return [(exchange, options.dead_letter_routing_key)]
    bound = [binding.key for binding in islice(queue.inbound_bindings, KEYS_TRIED)]
    return [(exchange, key) for key in (None, queue.name, *bound)]
