"""Reads or replaces one property or header without decoding the others, for the hot path.

The properties must have been scanned. A header's name is given as a short string.
"""

from librt.strings import BytesWriter, read_u16_be, write_u16_be, write_u32_be
from mypy_extensions import i64, u16, u32

from leveret.message.message import Message
from leveret.message.properties import HEADERS, skip_property
from leveret.message.scan_cache import slice_equals
from leveret.message.table import skip_value


def text_property(properties: bytes, number: i64) -> bytes:
    """Return a short-string property, or empty bytes if it is absent."""
    if not _has(properties, number):
        return b""
    at = _offset_of(properties, number)
    return properties[at + 1 : at + 1 + properties[at]]


def octet_property(properties: bytes, number: i64) -> i64:
    """Return the delivery mode or the priority, or -1 if it is absent."""
    if not _has(properties, number):
        return -1
    return properties[_offset_of(properties, number)]


def header(properties: bytes, name: bytes) -> bytes:
    """Return a header's encoded value, or empty bytes if it is absent."""
    at = header_offset(properties, name)
    return properties[at : skip_value(properties, at, len(properties), 1)] if at else b""


def header_offset(properties: bytes, name: bytes) -> i64:
    """Return where a header's encoded value begins, or 0 if it is absent."""
    at, end = headers_start(properties), headers_end(properties)
    while at < end:
        value_at = at + 1 + properties[at]
        if slice_equals(properties, at, value_at, name):
            return value_at
        at = skip_value(properties, value_at, end, 1)
    return 0


def headers_start(properties: bytes) -> i64:
    """Return where the first header is. With no header table, that is beyond `headers_end`."""
    return _offset_of(properties, HEADERS) + 4


def headers_end(properties: bytes) -> i64:
    return _offset_of(properties, HEADERS + 1)


def with_header(message: Message, name: bytes, value: bytes) -> Message:
    """Return a copy in which a header has that encoded value. An empty value removes it."""
    properties = message.properties
    at, end = headers_start(properties), headers_end(properties)
    start = at - 4
    fields = BytesWriter()
    kept_from = at
    while at < end:
        value_at = at + 1 + properties[at]
        stop = skip_value(properties, value_at, end, 1)
        if slice_equals(properties, at, value_at, name):
            fields.write(properties[kept_from:at])
            kept_from = stop
        at = stop
    fields.write(properties[kept_from:end])
    if len(value):
        fields.write(name)
        fields.write(value)
    out = BytesWriter()
    write_u16_be(out, u16(i64(read_u16_be(properties, 0)) | (0x8000 >> HEADERS)))
    out.write(properties[2:start])
    write_u32_be(out, u32(i64(len(fields))))
    out.write(fields.getvalue())
    out.write(properties[end:])
    return with_properties(message, out.getvalue())


def with_properties(message: Message, properties: bytes) -> Message:
    """Return a copy that keeps the scan's results, which the new properties must not affect."""
    copy = message.copy_with(message.address, properties)
    copy.priority, copy.ttl_ms, copy.scan_flags = (
        message.priority,
        message.ttl_ms,
        message.scan_flags,
    )
    return copy


def _has(properties: bytes, number: i64) -> bool:
    return i64(read_u16_be(properties, 0)) & (0x8000 >> number) != 0


def _offset_of(properties: bytes, number: i64) -> i64:
    at: i64 = 2
    for earlier in range(number):
        if _has(properties, earlier):
            at = skip_property(properties, earlier, at)
    return at
