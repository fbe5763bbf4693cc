"""A bounded picture of how a virtual host's exchanges and queues are joined."""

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

_FIGURES_OF = "figures_of"

Via = Literal["binding", "default", "alternate", "dead_letter"]

routes = Routes()


class MapNode(Struct):
    """`type` is the exchange's or the queue's. An exchange has no messages or consumers."""

    kind: str
    name: str
    type: str
    messages: int | None = 0
    consumers: int | None = 0
    internal: bool = False


class MapEdge(Struct):
    """`source` and `destination` are indexes of nodes."""

    source: int
    destination: int
    via: Via
    routing_key: str
    arguments: Table


class Map(Struct):
    """`truncated` says that more is joined to it than fits."""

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
    pass


class _MapBuilder:
    """Every look at the broker adds a node or an edge, or repeats one, so the work is bounded."""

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

    def join(self, step: _Edge) -> None:
        if step not in self.steps and len(self.steps) >= EDGES_MAX:
            raise _MapFullError
        self.place(step.source, step.destination)
        self.steps[step] = None

    def spread(self, starts: Iterable[Destination], *, is_upstream: bool = False) -> None:
        unvisited = deque(starts)
        seen = set(unvisited)
        while unvisited:
            node = unvisited.popleft()
            for step in self._into(node) if is_upstream else self._out_of(node):
                self.join(step)
                reached = step.source if is_upstream else step.destination
                if reached not in seen:
                    seen.add(reached)
                    unvisited.append(reached)

    def add_by_name(self, queues: Iterable[Queue]) -> None:
        """Queues that only the default exchange leads to."""
        for queue in queues:
            if queue not in self.indexes:
                self.join(_Edge(self._vhost.exchanges[""], queue, "default"))
                self.spread([queue])

    def _into(self, node: Destination) -> Iterator[_Edge]:
        yield from self._fallbacks.get(node, ())
        yield from (
            _Edge(b.source, node, "binding", b.key, b.arguments) for b in node.inbound_bindings
        )

    def _out_of(self, node: Destination) -> Iterator[_Edge]:
        if (fallback := _fallback_of(self._vhost, node)) is not None:
            yield fallback
        if isinstance(node, Exchange):
            for each in node.bindings.values():
                yield _Edge(node, each.destination, "binding", each.key, each.arguments)


def _fallback_of(vhost: VirtualHost, node: Destination) -> _Edge | None:
    """An exchange's step to its alternate, or the step that a queue's dead letters take."""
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
    async for batch in call.pacer.batches(nodes):
        for step in filter(None, [_fallback_of(vhost, node) for node in batch]):
            steps = into.setdefault(step.destination, [])
            if len(steps) <= EDGES_MAX:
                steps.append(step)
    return into


def _node(call: Call, of: Destination) -> MapNode:
    kind = destination_type(of)
    if isinstance(of, Queue) and call.wants_nulls() and not is_served_here(of):
        return MapNode(kind, of.name, queue_type(of), None, None)
    if isinstance(of, Queue):
        return MapNode(kind, of.name, queue_type(of), of.ready(), consumer_count(of))
    assert isinstance(of, Exchange)
    return MapNode(kind, of.name, of.type, internal=of.internal)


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
    """Enough of those that lead somewhere to overfill a map."""
    leading: list[Exchange] = []
    async for batch in call.pacer.batches(list(call.vhost().exchanges.values())):
        leading += [each for each in batch if each.bindings or each.alternate]
        if len(leading) > NODES_MAX:
            break
    return leading


@routes.add("GET /api/map/{vhost}", Right.MANAGEMENT, query=("exchange", "queue"))
async def get_map(call: Call) -> Map:
    """Exchanges, queues and the ways between them: all, or what leads to and from one of them."""
    if call.is_relayed:  # The node that draws it wants the figures of these.
        asked = map(call.vhost().queues.get, call.all_values(_FIGURES_OF))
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
    at = builder.indexes
    edges = [
        MapEdge(
            at[step.source], at[step.destination], step.via, step.key, from_table(step.arguments)
        )
        async for step in call.pacer.iterate(builder.steps)
    ]
    return Map(await _nodes(call, list(at)), edges, is_truncated)


async def _nodes(call: Call, drawn: list[Destination]) -> list[MapNode]:
    remote = {of.name: of.owner_node for of in drawn if isinstance(of, Queue) and not of.is_local()}
    names = [(_FIGURES_OF, name) for name in remote]
    results = await call.gather(Map, sorted(set(remote.values())), names)
    known = {
        (node.kind, node.name): node
        for home, share in results.items()
        for node in share.nodes
        if remote.get(node.name) == home
    }
    return [known.get((node.kind, node.name), node) for node in (_node(call, of) for of in drawn)]
