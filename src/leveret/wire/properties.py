"""All of a message's properties at once, for a protocol that maps them to its own."""

from typing import Final

from librt.strings import read_u16_be
from mypy_extensions import i64

from leveret.broker.errors import precondition_failed
from leveret.message.properties import (
    DELIVERY_MODE,
    HEADERS,
    PRIORITY,
    PROPERTY_COUNT,
    TIMESTAMP,
    skip_property,
)
from leveret.message.table import long_string

# The places on the wire that `leveret.message.properties` does not name.
CONTENT_TYPE: Final = 0
CONTENT_ENCODING: Final = 1
CORRELATION_ID: Final = 5
TYPE: Final = 10
APP_ID: Final = 12

NO_PROPERTIES: Final = b"\x00\x00"
PERSISTENT: Final = b"\x02"
SHORT_BYTES_MAX: Final = 255
# They must fit in one AMQP frame, also once dead-lettering has added to them.
PROPERTY_BYTES_MAX: Final = 96 << 10

# By place, without their lengths: text, the fields of a table, or a big-endian number.
Values = dict[int, bytes]


def split_properties(encoded: bytes) -> Values:
    values: Values = {}
    flags = i64(read_u16_be(encoded, 0))
    at: i64 = 2
    for which in range(i64(PROPERTY_COUNT)):
        if flags & (0x8000 >> which):
            stop = skip_property(encoded, which, at)
            values[which] = encoded[at + _length_bytes(which) : stop]
            at = stop
    return values


def join_properties(values: Values, bytes_max: int = PROPERTY_BYTES_MAX) -> bytes:
    flags = 0
    parts = [b""]
    for which in sorted(values):
        flags |= 0x8000 >> which
        value = values[which]
        if which == HEADERS:
            value = long_string(value)
        elif _length_bytes(which):
            if len(value) > SHORT_BYTES_MAX:
                raise precondition_failed(f"a property may have {SHORT_BYTES_MAX} bytes")
            parts.append(bytes([len(value)]))
        parts.append(value)
    parts[0] = flags.to_bytes(2, "big")
    encoded = b"".join(parts)
    if len(encoded) > bytes_max:
        raise precondition_failed(f"a message's properties may have {bytes_max} bytes")
    return encoded


def _length_bytes(which: i64) -> i64:
    if which == HEADERS:
        return 4
    if which in (DELIVERY_MODE, PRIORITY, TIMESTAMP):
        return 0
    return 1
