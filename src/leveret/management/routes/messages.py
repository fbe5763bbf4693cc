"""Publishing, getting, looking at, moving and tracing messages."""

import binascii
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from leveret.broker import subscription, topology
from leveret.broker.errors import Code, RefusalError
from leveret.broker.inspection.browse import Browse
from leveret.broker.inspection.explain import explain
from leveret.broker.inspection.move import Move
from leveret.broker.queue import Queue
from leveret.management.definitions.schemas import Arguments
from leveret.management.errors import bad_request, unavailable
from leveret.management.handling.call import Call, whole_number
from leveret.management.http.routing import BODY_BYTES_MAX, Flush, Right, Routes, Stream
from leveret.management.json_codec import Table, from_json, from_table, require_short
from leveret.management.messages.payloads import (
    Encoding,
    Properties,
    decode_properties,
    encode_properties,
    message_chunks,
)
from leveret.management.messages.session import open_session
from leveret.management.routes.exchanges import exchange_in_path, exchange_name
from leveret.management.routes.queues import queue_in_path
from leveret.management.views.copies import node_of
from leveret.management.views.topology import destination_type
from leveret.message.message import Message, make_address
from leveret.message.table import encode_value

BROWSE_QUERY = ("offset", "count", "truncate", "encoding")

_PUBLISH_BYTES_MAX = 16 << 20
_GET_COUNT_MAX = 50_000
_PIECE_BYTES = 256 << 10
_WHOLE = 1 << 40
_OUTCOMES = {
    "ack_requeue_true": subscription.REQUEUE,
    "reject_requeue_true": subscription.REQUEUE,
    "ack_requeue_false": subscription.ACK,
    "reject_requeue_false": subscription.REJECT,
}

_Count = Annotated[int, Meta(ge=0, le=_WHOLE)]

routes = Routes()


class Publication(Struct):
    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    # Decoded only once it is known to be small.
    properties: Annotated[Raw, Meta(description="An object of the schema Properties.")] = field(
        default_factory=lambda: Raw(b"{}")
    )


class Routed(Struct):
    routed: bool


class GetRequest(Struct):
    """RabbitMQ's own tools send the numbers as text."""

    count: _Count | str
    ackmode: Literal[
        "ack_requeue_true", "reject_requeue_true", "ack_requeue_false", "reject_requeue_false"
    ]
    encoding: Encoding = "auto"
    truncate: _Count | str | None = None


class _Head(Struct):
    exchange: str
    routing_key: str
    properties: Properties
    payload_bytes: int
    redelivered: bool


class _GottenHead(_Head):
    message_count: int


class _SeenHead(_Head):
    delivery_count: int
    expires_at: int
    due_at: int


class GottenMessage(_GottenHead):
    payload: str
    payload_encoding: Literal["string", "base64"]


class SeenMessage(_SeenHead):
    """`expires_at` and `due_at` are in milliseconds since 1970, or 0 for none."""

    payload: str
    payload_encoding: Literal["string", "base64"]


class MoveRequest(Struct, forbid_unknown_fields=True):
    """Without a `destination`, each message goes back to the queue that it last died in.

    A delayed message that was parked for want of a route is routed again by its exchange.
    """

    destination: str | None = None
    count: _Count | None = None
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


def _message(exchange: str, key: str, properties: Properties) -> Message:
    require_short("an exchange name", exchange)
    require_short("a routing key", key)
    return Message(make_address(exchange, key), encode_properties(properties), b"")


def _head(message: Message, size: int) -> tuple[str, str, Properties, int]:
    return message.exchange(), message.routing_key(), decode_properties(message.properties), size


def _number(name: str, value: int | str) -> int:
    return whole_number(name, value) if isinstance(value, str) else value


async def _pieces(call: Call, body: bytes) -> AsyncIterator[bytes]:
    async for at in call.pacer.each(range(0, len(body), _PIECE_BYTES)):
        yield body[at : at + _PIECE_BYTES]


async def _payload(call: Call, body: Publication) -> bytes:
    if body.payload_encoding == "string":
        return body.payload.encode()
    text = body.payload.replace("\n", "").replace("\r", "")
    starts = call.pacer.each(range(0, len(text), _PIECE_BYTES))
    try:
        decode = partial(binascii.a2b_base64, strict_mode=True)
        return b"".join([decode(text[at : at + _PIECE_BYTES]) async for at in starts])
    except ValueError:
        raise bad_request("payload is not base 64") from None


@routes.add(
    "POST /api/exchanges/{vhost}/{name}/publish",
    Right.MANAGEMENT,
    body_bytes_max=_PUBLISH_BYTES_MAX,
)
async def publish(call: Call, body: Publication) -> Routed:
    """Publish one message. The answer is as good as a confirm."""
    if len(body.properties) > BODY_BYTES_MAX:
        raise bad_request(f"properties may have {BODY_BYTES_MAX} bytes")
    is_empty = bytes(body.properties) in (b"[]", b"null")
    properties = Properties() if is_empty else from_json(body.properties, Properties)
    message = _message(exchange_name(call.path["name"]), body.routing_key, properties)
    async with open_session(call) as session:
        try:
            return Routed(await session.publish(message, await _payload(call, body)))
        except RefusalError as refusal:
            if refusal.code == Code.NOT_FOUND:  # RabbitMQ's status for this one route.
                raise bad_request(f"404 {refusal}") from None
            raise


@routes.add("POST /api/queues/{vhost}/{name}/get", Right.MANAGEMENT)
async def get_messages(call: Call, body: GetRequest) -> Stream[list[GottenMessage]]:
    """Take messages. They are settled as `ackmode` says once all have been sent."""
    return Stream(_gotten_chunks(call, body))


async def _gotten_chunks(call: Call, body: GetRequest) -> AsyncGenerator[bytes, None]:
    name, count = queue_in_path(call).name, min(_number("count", body.count), _GET_COUNT_MAX)
    bytes_max = _WHOLE if body.truncate is None else _number("truncate", body.truncate)
    async with open_session(call) as session:
        topology.readable_queue(session.client, name)
        yield b"["
        async for index in call.pacer.each(range(count)):
            try:
                delivery = await session.get(name, auto_ack=False)
            except RefusalError:
                if not index:
                    raise
                break  # Those that were sent must still be settled.
            if delivery is None:
                break
            message = delivery.message
            size = message.size()
            head = _GottenHead(*_head(message, size), delivery.redelivered, delivery.remaining)
            pieces = partial(_pieces, call, message.body)
            if message.file is not None:
                pieces = partial(session.read, message.file, delivery.queue)
            yield b"," if index else b""
            async for chunk in message_chunks(head, pieces, size, bytes_max, body.encoding):
                yield chunk
        outcome = _OUTCOMES[body.ackmode]
        if outcome != subscription.REQUEUE:
            yield Flush()
        await session.settle_all(outcome)
    yield b"]"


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
        raise unavailable(f"{queue.description()} has no leader")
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
            head = _SeenHead(*_head(message, seen.size), seen.redelivered, seen.deliveries, *times)
            pieces = partial(_pieces, call, message.body)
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
    message = _message(exchange.name, body.routing_key, Properties(headers=headers))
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
