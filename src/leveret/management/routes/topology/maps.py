"""The route that returns a virtual host's exchanges and queues as a graph of bounded size."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from leveret.broker.binding import Destination
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.management.errors import bad_request, found
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import Table, from_table
from leveret.management.routes.topology.exchanges import exchange_name
from leveret.management.statistics.readings import consumer_count
from leveret.management.views.replicas import is_served_here
from leveret.management.views.topology import destination_type, queue_type

NODES_MAX = 150
EDGES_MAX = 500

_STATISTICS_OF = "figures_of"

Via = Literal["binding", "default", "alternate", "dead_letter"]

routes = Routes()


class MapNode(Struct):
    """An exchange or a queue. An exchange has no messages or consumers."""

    kind: str
    name: str
    type: str
    messages: int | None = 0
    consumers: int | None = 0
    internal: bool = False


class MapEdge(Struct):
    """A route from one node to another. `source` and `destination` are indexes into the nodes."""

    source: int
    destination: int
    via: Via
    routing_key: str
    arguments: Table


class Map(Struct):
    """A graph of exchanges and queues. `truncated` says that some did not fit."""

    nodes: list[MapNode]
    edges: list[MapEdge]
    truncated: bool


class _Edge(Struct, frozen=True):
    source: Destination
    destination: Destination
    via: Via
    key: str = ""
    arguments: bytes = b""


_Fallbacks = dict[Destination, list[_Edge]]  # The alternate and dead-letter routes into each node.


class _MapFullError(Exception):
    """The map has reached its limit of nodes or edges."""

    pass


class _MapBuilder:
    """Collects nodes and edges. Each step adds or repeats one, so the limits bound the work."""

    def __init__(self, vhost: VirtualHost, fallbacks: _Fallbacks) -> None:
        self._vhost = vhost
        self._fallbacks = fallbacks
        self.indexes: dict[Destination, int] = {}
        self.steps: dict[_Edge, None] = {}

    def place(self, *nodes: Destination) -> None:
        new = [node for node in dict.fromkeys(nodes) if node not in self.indexes]
        if len(self.indexes) + len(new) > NODES_MAX:
            raise _MapFullError
        for node in new:
            self.indexes[node] = len(self.indexes)

    def join(self, edge: _Edge) -> None:
        if edge not in self.steps and len(self.steps) >= EDGES_MAX:
            raise _MapFullError
        self.place(edge.source, edge.destination)
        self.steps[edge] = None

    def spread(self, starts: Iterable[Destination], *, is_upstream: bool = False) -> None:
        """Add all that is downstream of the starting nodes, or with `is_upstream` upstream."""
        unvisited = deque(starts)
        seen = set(unvisited)
        while unvisited:
            node = unvisited.popleft()
            for edge in self._into(node) if is_upstream else self._out_of(node):
                self.join(edge)
                reached = edge.source if is_upstream else edge.destination
                if reached not in seen:
                    seen.add(reached)
                    unvisited.append(reached)

    def add_by_name(self, queues: Iterable[Queue]) -> None:
        """Add the queues that only the default exchange leads to."""
        for queue in queues:
            if queue not in self.indexes:
                self.join(_Edge(self._vhost.exchanges[""], queue, "default"))
                self.spread([queue])

    def _into(self, node: Destination) -> Iterator[_Edge]:
        yield from self._fallbacks.get(node, ())
        yield from (
            _Edge(binding.source, node, "binding", binding.key, binding.arguments)
            for binding in node.inbound_bindings
        )

    def _out_of(self, node: Destination) -> Iterator[_Edge]:
        if (fallback := _fallback_of(self._vhost, node)) is not None:
            yield fallback
        if isinstance(node, Exchange):
            for binding in node.bindings.values():
                yield _Edge(node, binding.destination, "binding", binding.key, binding.arguments)


def _fallback_of(vhost: VirtualHost, node: Destination) -> _Edge | None:
    """Return the edge to an exchange's alternate, or the edge that a queue's dead letters take."""
    exchanges, queues = vhost.exchanges, vhost.queues
    if isinstance(node, Exchange) and node.alternate is not None and node.alternate in exchanges:
        return _Edge(node, exchanges[node.alternate], "alternate")
    if isinstance(node, Queue):
        name, key = node.options.dead_letter_exchange, node.options.dead_letter_routing_key
        if name == "" and key is not None and key in queues:
            return _Edge(node, queues[key], "dead_letter")
        if name and name in exchanges:
            return _Edge(node, exchanges[name], "dead_letter", key or "")
    return None


async def _fallbacks(call: Call) -> _Fallbacks:
    vhost, into = call.vhost(), _Fallbacks()
    nodes: list[Destination] = [*vhost.exchanges.values(), *vhost.queues.values()]
    async for batch in call.slicer.batches(nodes):
        for edge in filter(None, [_fallback_of(vhost, node) for node in batch]):
            edges = into.setdefault(edge.destination, [])
            if len(edges) <= EDGES_MAX:
                edges.append(edge)
    return into


def _node(call: Call, node: Destination) -> MapNode:
    kind = destination_type(node)
    if isinstance(node, Exchange):
        return MapNode(kind, node.name, node.type, internal=node.internal)
    assert isinstance(node, Queue)
    if call.wants_nulls() and not is_served_here(node):
        return MapNode(kind, node.name, queue_type(node), None, None)
    return MapNode(kind, node.name, queue_type(node), node.ready(), consumer_count(node))


def _focus(call: Call) -> Destination | None:
    vhost, query = call.vhost(), call.query
    if "queue" in query and "exchange" in query:
        raise bad_request("give either 'exchange' or 'queue', not both")
    if "queue" in query:
        return found(vhost.queues.get(query["queue"]))
    if "exchange" in query:
        return found(vhost.exchanges.get(exchange_name(query["exchange"])))
    return None


async def _leading_exchanges(call: Call) -> list[Exchange]:
    """Return exchanges that have a binding or an alternate, stopping once they overfill a map."""
    leading: list[Exchange] = []
    async for batch in call.slicer.batches(list(call.vhost().exchanges.values())):
        leading += [exchange for exchange in batch if exchange.bindings or exchange.alternate]
        if len(leading) > NODES_MAX:
            break
    return leading


@routes.add("GET /api/map/{vhost}", Right.MANAGEMENT, query=("exchange", "queue"))
async def get_map(call: Call) -> Map:
    """Show exchanges, queues and their routes: all, or those that lead to and from one of them."""
    if call.is_relayed:  # The forwarding node needs only the statistics of these queues.
        asked = map(call.vhost().queues.get, call.all_values(_STATISTICS_OF))
        return Map(
            [_node(call, queue) for queue in asked if queue and is_served_here(queue)], [], False
        )
    leading = await _leading_exchanges(call)
    fallbacks = await _fallbacks(call)
    vhost, focus = call.vhost(), _focus(call)
    builder, is_truncated = _MapBuilder(vhost, fallbacks), False
    try:
        if focus is None:
            builder.spread(leading)
            builder.add_by_name(vhost.queues.values())
        else:
            builder.place(focus)
            builder.spread([focus], is_upstream=True)
            builder.spread([focus])
            builder.add_by_name(() if focus.name else vhost.queues.values())
    except _MapFullError:
        is_truncated = True
    indexes = builder.indexes
    edges = [
        MapEdge(
            indexes[edge.source],
            indexes[edge.destination],
            edge.via,
            edge.key,
            from_table(edge.arguments),
        )
        async for edge in call.slicer.iterate(builder.steps)
    ]
    return Map(await _nodes(call, list(indexes)), edges, is_truncated)


async def _nodes(call: Call, drawn: list[Destination]) -> list[MapNode]:
    """Return the nodes' views, with the statistics of remote queues from their owner nodes."""
    remote = {
        item.name: item.owner_node
        for item in drawn
        if isinstance(item, Queue) and not item.is_local()
    }
    names = [(_STATISTICS_OF, name) for name in remote]
    results = await call.gather(Map, sorted(set(remote.values())), names)
    known = {
        (node.kind, node.name): node
        for owner, result in results.items()
        for node in result.nodes
        if remote.get(node.name) == owner
    }
    return [
        known.get((node.kind, node.name), node) for node in (_node(call, item) for item in drawn)
    ]
