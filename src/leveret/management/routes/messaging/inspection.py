"""Routes that browse a queue's messages, and explain how a message would be routed."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from leveret.broker.access.permissions import WRITE
from leveret.broker.errors import RefusalError
from leveret.broker.inspection.browse import Browse, BrowsedMessage
from leveret.broker.inspection.explain import trace_route
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.session import queue_operations
from leveret.broker.session.client import Client
from leveret.broker.session.stream_operations import require_stream
from leveret.broker.stream.start import Start
from leveret.management.definitions.schemas import Arguments
from leveret.management.errors import Problem, from_refusal, is_allowed, unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.impact.counting import QueueCounter
from leveret.management.json_codec import Table, from_table
from leveret.management.messages import payloads
from leveret.management.messages.typed_values import Typed, typed_fields
from leveret.management.routes.streams.requests import start_of
from leveret.management.routes.topology.exchanges import exchange_in_path
from leveret.management.routes.topology.queues import queue_in_path
from leveret.management.views.replicas import is_countable, node_of
from leveret.management.views.topology import destination_type
from leveret.message.headers import cc_routing_keys

BROWSE_QUERY = ("offset", "count", "truncate", "encoding", "typed")

routes = Routes()


class _BrowsedHead(payloads.MessageHead):
    delivery_count: int
    expires_at: int
    due_at: int
    handle: str
    typed_headers: Typed | UnsetType = UNSET
    typed_properties: Typed | UnsetType = UNSET
    stream_offset: int | UnsetType = UNSET
    written_at: int | UnsetType = UNSET


class SeenMessage(_BrowsedHead, kw_only=True):
    """A browsed message.

    `expires_at` and `due_at` are in milliseconds since 1970, or 0 for none. A stream's message
    also has its `stream_offset`, and the time of its chunk as `written_at`.
    """

    payload: str
    payload_encoding: Literal["string", "base64"]


class Probe(Struct):
    """The routing key and the headers of a message whose route is to be explained."""

    routing_key: str = ""
    headers: Arguments = None


class Hop(Struct):
    """One step of a message's route."""

    source: str
    destination: str
    destination_type: str
    via: Literal["binding", "default", "alternate"]
    routing_key: str
    arguments: Table


class Obstacle(Struct):
    """A queue that would make the publish fail."""

    queue: str
    code: Literal["full", "down"]


class Explanation(Struct):
    """Where a message would go. A `refusal` means nowhere, and `obstacles` mean a nack."""

    routed: bool
    queues: list[str]
    hops: list[Hop]
    refusal: Problem | None
    obstacles: list[Obstacle]
    may_publish: bool  # By the rights of the user who asks.


@routes.add(
    "GET /api/queues/{vhost}/{name}/messages", Right.MANAGEMENT, query=(*BROWSE_QUERY, "start")
)
async def browse_messages(call: Call) -> Stream[list[SeenMessage]]:
    """List ready messages in the order of delivery, without taking or reordering any.

    In a stream, `start` is where to begin: an offset, an age, or a time with its zone.
    """
    queue, start = readable_queue_in_path(call), None
    if "start" in call.query:
        require_stream(queue)
        start = start_of(call, "start", call.query["start"])
    return Stream(browsed_chunks(call, queue, delayed=False, start=start))


def readable_queue_in_path(call: Call) -> Queue:
    return require_local(
        call, queue_operations.readable_queue(call.client(), queue_in_path(call).name)
    )


def require_local(call: Call, queue: Queue) -> Queue:
    """Forward the request to the queue's node. There, return the queue if that node serves it."""
    call.forward_if_remote(node_of(call, queue))
    if not queue.is_local():
        raise unavailable(f"{queue.description()} has no leader").because("no_leader")
    return queue


async def browse(
    call: Call,
    queue: Queue,
    offset: int,
    count: int,
    bytes_max: int,
    *,
    delayed: bool = False,
    start: Start | None = None,
) -> list[BrowsedMessage]:
    """Read a range of a queue's messages without consuming them.

    The caller must hold `SharedState.browsing` for as long as it keeps the result.
    """
    if queue.deleted or not queue.is_local():  # It may have gone during the wait.
        raise unavailable(f"{queue.description()} has gone from this node")
    scan = Browse(queue, offset, count, bytes_max, delayed, start)
    await call.wait(scan.done)
    if scan.damage is not None:
        raise unavailable(f"{queue.description()} is damaged: {scan.damage}")
    return scan.found


async def browsed_chunks(
    call: Call, queue: Queue, *, delayed: bool, start: Start | None = None
) -> AsyncGenerator[bytes, None]:
    bytes_max = call.integer("truncate", 50_000)
    encoding: payloads.Encoding = "base64" if call.query.get("encoding") == "base64" else "auto"
    async with call.shared.browsing:
        window = call.integer("offset", 0), call.integer("count", 10)
        found_messages = await browse(call, queue, *window, bytes_max, delayed=delayed, start=start)
        yield b"["
        async for index, browsed in call.slicer.iterate(enumerate(found_messages)):
            message, deadline_ms = browsed.message, browsed.deadline_ms or 0
            times = (0, deadline_ms) if delayed else (deadline_ms, 0)
            head = _BrowsedHead(
                *payloads.head_of(message, browsed.size),
                browsed.redelivered,
                browsed.deliveries,
                *times,
                str(browsed.handle),
            )
            if browsed.offset is not None:
                head.stream_offset, head.written_at = browsed.offset, browsed.written_ms or 0
            if call.flag("typed"):
                head.typed_headers, head.typed_properties = typed_fields(message.properties)
            pieces = partial(payloads.pieces_of, call, message.body)
            yield b"," if index else b""
            async for chunk in payloads.message_chunks(
                head, pieces, browsed.size, len(message.body), encoding
            ):
                yield chunk
    yield b"]"


@routes.add("POST /api/exchanges/{vhost}/{name}/explain", Right.MANAGEMENT)
async def explain_route(call: Call, body: Probe) -> Explanation:
    """Show which queues a message with this key and these headers would reach, and how."""
    exchange, headers = exchange_in_path(call), dict(body.headers or {})
    message = payloads.new_message(
        exchange.name, body.routing_key, payloads.Properties(headers=headers)
    )
    message.scan()
    keys = [body.routing_key, *cc_routing_keys(message)]
    may_publish = is_allowed(lambda: _require_may_publish(call.client(), exchange, keys))
    try:
        queues, steps = trace_route(call.vhost(), exchange, message)
    except RefusalError as refusal:
        problem = from_refusal(refusal).body
        assert isinstance(problem, Problem)
        return Explanation(False, [], [], problem, [], may_publish)
    hops = [
        Hop(
            source=step.source.name,
            destination=step.destination.name,
            destination_type=destination_type(step.destination),
            via="binding" if step.binding else "alternate" if step.is_alternate else "default",
            routing_key=step.binding.key if step.binding else "",
            arguments=from_table(step.binding.arguments) if step.binding else {},
        )
        async for step in call.slicer.iterate(steps)
    ]
    names, obstacles = [queue.name for queue in queues], await _obstacles(call, queues)
    return Explanation(bool(queues), names, hops, None, obstacles, may_publish)


def _require_may_publish(client: Client, exchange: Exchange, keys: list[str]) -> None:
    client.require_permission(WRITE, "exchange", exchange.name)
    for key in keys:
        client.require_topic_permission(WRITE, exchange, key)


async def _obstacles(call: Call, queues: list[Queue]) -> list[Obstacle]:
    counter, found = QueueCounter(call), []
    await counter.fetch([queue for queue in queues if queue.options.overflow != DROP_HEAD])
    async for queue in call.slicer.iterate(queues):
        if not is_countable(call, queue):
            found.append(Obstacle(queue.name, "down"))
        elif (contents := counter.contents(queue)) is not None and contents.is_refusing:
            found.append(Obstacle(queue.name, "full"))
    return found
