"""Converts between a frame's headers and a message's AMQP properties."""

from typing import Final

from librt.strings import BytesWriter, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.named_properties import join_within_limits, scalar_text
from leveret.message.properties import (
    APP_ID,
    CONTENT_ENCODING,
    CONTENT_TYPE,
    CORRELATION_ID,
    DELIVERY_MODE,
    EXPIRATION,
    HEADERS,
    MESSAGE_ID,
    PERSISTENT,
    PRIORITY,
    REPLY_TO,
    SHORT_BYTES_MAX,
    TIMESTAMP,
    TYPE,
    USER_ID,
    PropertyValues,
    split_properties,
)
from leveret.message.table import skip_value
from leveret.protocols.stomp.codec.client_frame import ClientFrame, parse_number, short_value
from leveret.protocols.stomp.codec.destinations import REPLY_QUEUE
from leveret.protocols.stomp.codec.errors import invalid_header
from leveret.protocols.stomp.codec.escaping import escape_name, escape_value

_PROPERTY_BY_HEADER: Final = {
    b"content-type": CONTENT_TYPE,
    b"content-encoding": CONTENT_ENCODING,
    b"persistent": DELIVERY_MODE,
    b"priority": PRIORITY,
    b"correlation-id": CORRELATION_ID,
    b"reply-to": REPLY_TO,
    b"expiration": EXPIRATION,
    b"amqp-message-id": MESSAGE_ID,
    b"timestamp": TIMESTAMP,
    b"type": TYPE,
    b"user-id": USER_ID,
    b"app-id": APP_ID,
}
_HEADER_BY_PROPERTY: Final = {index: name for name, index in _PROPERTY_BY_HEADER.items()}
# The server sets these headers. A publisher must not be able to forge one, even for a client that
# keeps the last of two headers with the same name.
_SERVER_HEADERS: Final = frozenset(
    b"ack content-length destination message-id redelivered subscription user-id".split()
)
_PRIORITY_MAX: Final = 255
_TIMESTAMP_MAX: Final = (1 << 62) - 1


def properties_of(frame: ClientFrame, reply_queue: bytes | None) -> bytes:
    """Return the encoded properties for a SEND. `reply_queue`, if given, replaces its reply-to."""
    values: PropertyValues = {}
    table = BytesWriter()
    for name, value in frame.headers.items():
        index = _PROPERTY_BY_HEADER.get(name)
        if index is None:
            if name != b"destination" and name != b"transaction":
                _write_field(table, name, value)
        elif index == DELIVERY_MODE:
            if frame.flag(name, default=False):
                values[index] = PERSISTENT
        elif index == PRIORITY:
            values[index] = bytes([parse_number(name, value, _PRIORITY_MAX)])
        elif index == TIMESTAMP:
            values[index] = int(parse_number(name, value, _TIMESTAMP_MAX)).to_bytes(8, "big")
        else:
            values[index] = short_value(name, value)
    if reply_queue is not None:
        values[REPLY_TO] = reply_queue
    if len(table):
        values[HEADERS] = table.getvalue()
    return join_within_limits(values)


def header_lines(properties: bytes, version: i64) -> bytes:
    """Return the header lines that show a message's properties in a MESSAGE frame."""
    out = BytesWriter()
    values = split_properties(properties)
    for index, value in values.items():
        name = _HEADER_BY_PROPERTY.get(index)
        if name is not None and (index != DELIVERY_MODE or value == PERSISTENT):
            _write_line(out, name, escape_value(_property_text(index, value), version))
    table = values.get(HEADERS, b"")
    at: i64 = 0
    while at < len(table):
        value_at = at + 1 + table[at]
        stop = skip_value(table, value_at, len(table), 1)
        name, text = table[at + 1 : value_at], _field_text(table, value_at, stop)
        is_taken = name in _SERVER_HEADERS or _PROPERTY_BY_HEADER.get(name, -1) in values
        if text is not None and len(name) and not is_taken:
            _write_line(out, escape_name(name, version), escape_value(text, version))
        at = stop
    return out.getvalue()


def _write_field(table: BytesWriter, name: bytes, value: bytes) -> None:
    if name == b"message-id":
        raise invalid_header(name, "is not allowed on 'SEND'; use 'amqp-message-id'")
    if len(name) > SHORT_BYTES_MAX:
        raise invalid_header(name, f"is a name of more than {SHORT_BYTES_MAX} bytes")
    table.append(u8(len(name)))
    table.write(name)
    table.append(u8(ord("S")))
    write_u32_be(table, u32(len(value)))
    table.write(value)


def _write_line(out: BytesWriter, name: bytes, value: bytes) -> None:
    out.write(name)
    out.append(u8(ord(":")))
    out.write(value)
    out.append(u8(ord("\n")))


def _property_text(index: int, value: bytes) -> bytes:
    if index == DELIVERY_MODE:
        return b"true"
    if index in (PRIORITY, TIMESTAMP):
        return b"%d" % int.from_bytes(value, "big")
    if index == REPLY_TO and not value.startswith(b"/"):
        return REPLY_QUEUE + value
    return value


def _field_text(table: bytes, at: i64, end: i64) -> bytes | None:
    """Return a table field as a header value.

    Return None for a table, an array, a void, or binary data, on which a strict client would fail.
    """
    field_type = table[at]
    if field_type in b"Sx":
        text = table[at + 5 : end]
        is_binary = field_type == ord("x") and text.decode(errors="ignore").encode() != text
        return None if is_binary else text
    return None if field_type in b"FAV" else scalar_text(table[at:end])
