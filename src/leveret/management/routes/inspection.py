"""Looking at, moving and tracing messages."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from leveret.broker import topology
from leveret.broker.inspection.browse import Browse
from leveret.broker.inspection.explain import explain
from leveret.broker.inspection.move import Move
from leveret.broker.queue import Queue
from leveret.management.definitions.schemas import Arguments
from leveret.management.errors import unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.json_codec import Table, from_table
from leveret.management.messages.payloads import (
    Encoding,
    Head,
    Properties,
    head_of,
    message_chunks,
    new_message,
    pieces_of,
)
from leveret.management.routes.exchanges import exchange_in_path
from leveret.management.routes.queues import queue_in_path
from leveret.management.views.copies import node_of
from leveret.management.views.topology import destination_type
from leveret.message.table import encode_value

BROWSE_QUERY = ("offset", "count", "truncate", "encoding")


routes = Routes()


class _SeenHead(Head):
    delivery_count: int
    expires_at: int
    due_at: int


class SeenMessage(_SeenHead):
    """`expires_at` and `due_at` are in milliseconds since 1970, or 0 for none."""

    payload: str
    payload_encoding: Literal["string", "base64"]


class MoveRequest(Struct, forbid_unknown_fields=True):
    """Without a `destination`, each message goes back to the queue that it last died in.

    A delayed message that was parked for want of a route is routed again by its exchange.
    """

    destination: str | None = None
    count: Annotated[int, Meta(ge=0)] | None = None
    origin: str | None = None


class Moved(Struct):
    """`problem` says why the move ended early, if it did."""

    moved: int
    skipped: int
    problem: str


class Probe(Struct):
    routing_key: str = ""
    headers: Arguments = None


class Hop(Struct):
    source: str
    destination: str
    destination_type: str
    via: Literal["binding", "default", "alternate"]
    routing_key: str
    arguments: Table


class Explanation(Struct):
    routed: bool
    queues: list[str]
    hops: list[Hop]


@routes.add("GET /api/queues/{vhost}/{name}/messages", Right.MANAGEMENT, query=BROWSE_QUERY)
async def browse_messages(call: Call) -> Stream[list[SeenMessage]]:
    """Look at ready messages in the order of delivery, without taking or reordering any."""
    return Stream(seen_chunks(call, readable_queue_in_path(call), False))


def readable_queue_in_path(call: Call) -> Queue:
    return served_here(call, topology.readable_queue(call.client(), queue_in_path(call).name))


def served_here(call: Call, queue: Queue) -> Queue:
    """The rest of the request runs at its home."""
    call.require_at(node_of(call, queue))
    if queue.remote is not None:
        raise unavailable(f"{queue.description()} has no leader").because("no_leader")
    return queue


async def seen_chunks(call: Call, queue: Queue, delayed: bool) -> AsyncGenerator[bytes, None]:
    bytes_max = call.integer("truncate", 50_000)
    encoding: Encoding = "base64" if call.query.get("encoding") == "base64" else "auto"
    async with call.shared.browsing:
        if queue.deleted or queue.remote is not None:  # While this waited its turn.
            raise unavailable(f"{queue.description()} has gone from this node")
        window = call.integer("offset", 0), call.integer("count", 10)
        browse = Browse(queue, *window, bytes_max, delayed)
        await call.wait(browse.done)
        if browse.damage is not None:
            raise unavailable(f"{queue.description()} is damaged: {browse.damage}")
        yield b"["
        async for index, seen in call.pacer.each(enumerate(browse.found)):
            message, deadline_ms = seen.message, seen.deadline_ms or 0
            times = (0, deadline_ms) if delayed else (deadline_ms, 0)
            head = _SeenHead(
                *head_of(message, seen.size), seen.redelivered, seen.deliveries, *times
            )
            pieces = partial(pieces_of, call, message.body)
            yield b"," if index else b""
            async for chunk in message_chunks(head, pieces, seen.size, len(message.body), encoding):
                yield chunk
    yield b"]"


@routes.add("POST /api/queues/{vhost}/{name}/move", Right.MANAGEMENT)
async def move_messages(call: Call, body: MoveRequest) -> Moved:
    """Move ready messages to another queue, or back to where they died. No crash loses one."""
    source = readable_queue_in_path(call).name
    move = Move(call.client(), source, body.destination, body.count, body.origin)
    await call.wait(move.done)
    return Moved(move.moved, move.skipped, "" if move.problem is None else move.problem.detail)


@routes.add("POST /api/exchanges/{vhost}/{name}/explain", Right.MANAGEMENT)
async def explain_route(call: Call, body: Probe) -> Explanation:
    """Which queues a message with this key and these headers would reach, and by which way."""
    exchange, headers = exchange_in_path(call), dict(body.headers or {})
    blind_copies = headers.pop("BCC", None)
    message = new_message(exchange.name, body.routing_key, Properties(headers=headers))
    if isinstance(blind_copies, list):
        message.blind_copies = encode_value([key for key in blind_copies if isinstance(key, str)])
    message.scan()
    queues, steps = explain(call.vhost(), exchange, message)
    hops = [
        Hop(
            source=step.source.name,
            destination=step.destination.name,
            destination_type=destination_type(step.destination),
            via="binding" if step.binding else "alternate" if step.is_alternate else "default",
            routing_key=step.binding.key if step.binding else "",
            arguments=from_table(step.binding.arguments) if step.binding else {},
        )
        async for step in call.pacer.each(steps)
    ]
    return Explanation(bool(queues), [queue.name for queue in queues], hops)
