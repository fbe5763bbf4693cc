"""Converts messages to and from JSON. Bodies are streamed in pieces."""

import codecs
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from leveret.broker import named_properties
from leveret.broker.errors import precondition_failed
from leveret.management.handling.call import Call
from leveret.management.json_codec import (
    TABLE_BYTES_MAX,
    Table,
    as_json_values,
    require_short,
    to_json,
    to_table,
)
from leveret.message.message import Message, make_address

PIECE_BYTES = 256 << 10

Encoding = Literal["auto", "base64"]
Pieces = Callable[[], AsyncIterator[bytes]]

_Text = str | UnsetType | None
_Octet = Annotated[int, Meta(ge=0, le=255)] | UnsetType | None


class Properties(Struct):
    """A message's AMQP properties. Those that it lacks are left out."""

    content_type: _Text = UNSET
    content_encoding: _Text = UNSET
    headers: Table | tuple[()] | UnsetType | None = UNSET
    delivery_mode: _Octet = UNSET
    priority: _Octet = UNSET
    correlation_id: _Text = UNSET
    reply_to: _Text = UNSET
    expiration: _Text = UNSET
    message_id: _Text = UNSET
    timestamp: Annotated[int, Meta(ge=0)] | UnsetType | None = UNSET
    type: _Text = UNSET
    user_id: _Text = UNSET
    app_id: _Text = UNSET
    cluster_id: _Text = UNSET


class MessageHead(Struct):
    """The fields of a message in JSON, except its payload."""

    exchange: str
    routing_key: str
    properties: Properties
    payload_bytes: int
    redelivered: bool


def new_message(exchange: str, key: str, properties: Properties) -> Message:
    require_short("an exchange name", exchange)
    require_short("a routing key", key, "routing_key")
    return Message(make_address(exchange, key), encode_properties(properties), b"")


def head_of(message: Message, size: int) -> tuple[str, str, Properties, int]:
    return message.exchange(), message.routing_key(), decode_properties(message.properties), size


async def pieces_of(call: Call, body: bytes) -> AsyncIterator[bytes]:
    async for start in call.slicer.iterate(range(0, len(body), PIECE_BYTES)):
        yield body[start : start + PIECE_BYTES]


def encode_properties(properties: Properties) -> bytes:
    named = {name: value for name, value in asdict(properties).items() if value is not UNSET}
    for name, value in named.items():
        if isinstance(value, str):
            require_short(name, value, f"properties.{name}")
    if named.get("timestamp") and named["timestamp"] >> 64:
        refusal = precondition_failed("timestamp must fit in 64 bits")
        raise refusal.because("too_large", max=(1 << 64) - 1).at("properties.timestamp")
    if named.get("headers") is not None:
        named["headers"] = dict(named["headers"])
        to_table(named["headers"], "properties.headers")  # Refuses what a table cannot hold.
    encoded = named_properties.encode_properties(named)
    if len(encoded) > TABLE_BYTES_MAX:
        raise precondition_failed(f"the properties may have {TABLE_BYTES_MAX} bytes")
    return encoded


def decode_properties(encoded: bytes) -> Properties:
    return Properties(**as_json_values(named_properties.decode_properties(encoded)))


async def message_chunks(
    head: Struct, pieces: Pieces, size: int, bytes_max: int, encoding: Encoding
) -> AsyncIterator[bytes]:
    """Stream `head` with `payload` and `payload_encoding` added. The body may be read twice."""
    is_text = encoding == "auto" and await _is_utf8(
        _first(pieces(), bytes_max), is_truncated=size > bytes_max
    )
    label = b"string" if is_text else b"base64"
    yield to_json(head)[:-1] + b',"payload_encoding":"%s","payload":"' % label
    decoder, rest = codecs.getincrementaldecoder("utf-8")(), b""
    async for piece in _first(pieces(), bytes_max):
        if is_text:
            yield to_json(decoder.decode(piece))[1:-1]
        else:
            rest += piece
            whole = len(rest) - len(rest) % 3
            yield b64encode(rest[:whole])
            rest = rest[whole:]
    yield b64encode(rest) + b'"}'


async def _first(pieces: AsyncIterator[bytes], bytes_max: int) -> AsyncIterator[bytes]:
    async for piece in pieces:
        yield piece[:bytes_max]
        bytes_max -= len(piece)
        if bytes_max <= 0:
            return


async def _is_utf8(pieces: AsyncIterator[bytes], *, is_truncated: bool) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        async for piece in pieces:
            decoder.decode(piece)
        decoder.decode(b"", final=not is_truncated)
    except UnicodeDecodeError:
        return False
    return True
