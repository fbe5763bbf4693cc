"""A message in JSON: its properties, and its body, which is sent in pieces."""

import codecs
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from leveret.broker.errors import precondition_failed
from leveret.management.json_codec import (
    TABLE_BYTES_MAX,
    Table,
    from_table,
    require_short,
    to_json,
    to_table,
)
from leveret.message import properties as wire
from leveret.message.table import long_string, short_string, to_text

Encoding = Literal["auto", "base64"]
Pieces = Callable[[], AsyncIterator[bytes]]

_Text = str | UnsetType | None
_Octet = Annotated[int, Meta(ge=0, le=255)] | UnsetType | None
_NUMBER_BYTES = {wire.DELIVERY_MODE: 1, wire.PRIORITY: 1, wire.TIMESTAMP: 8}


class Properties(Struct):
    """In their order on the wire. One that the message lacks is left out."""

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


def encode_properties(properties: Properties) -> bytes:
    flags, encoded = 0, b""
    for which, value in enumerate(astuple(properties)):
        if value is UNSET or value is None:
            continue
        flags |= 0x8000 >> which
        if isinstance(value, str):
            encoded += short_string(require_short(Properties.__struct_fields__[which], value))
        elif isinstance(value, int):
            if value >> 64:
                raise precondition_failed("timestamp must fit in 64 bits")
            encoded += value.to_bytes(_NUMBER_BYTES[which])
        else:
            encoded += long_string(to_table(value))
    if len(encoded) > TABLE_BYTES_MAX:
        raise precondition_failed(f"the properties may have {TABLE_BYTES_MAX} bytes")
    return flags.to_bytes(2) + encoded


def decode_properties(encoded: bytes) -> Properties:
    properties, flags, at = Properties(), int.from_bytes(encoded[:2]), 2
    for which, name in enumerate(Properties.__struct_fields__):
        if flags & (0x8000 >> which):
            start, at = at, wire.skip_property(encoded, which, at)
            if which == wire.HEADERS:
                properties.headers = from_table(encoded[start + 4 : at])
            elif which in _NUMBER_BYTES:
                setattr(properties, name, int.from_bytes(encoded[start:at]))
            else:
                setattr(properties, name, to_text(encoded[start + 1 : at]))
    return properties


async def message_chunks(
    head: Struct, pieces: Pieces, size: int, bytes_max: int, encoding: Encoding
) -> AsyncIterator[bytes]:
    """`head` with `payload` and `payload_encoding` added. The body may be read twice."""
    is_cut = size > bytes_max
    is_text = encoding == "auto" and await _is_utf8(_first(pieces(), bytes_max), is_cut)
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


async def _is_utf8(pieces: AsyncIterator[bytes], may_end_in_mid_character: bool) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        async for piece in pieces:
            decoder.decode(piece)
        decoder.decode(b"", final=not may_end_in_mid_character)
    except UnicodeDecodeError:
        return False
    return True
