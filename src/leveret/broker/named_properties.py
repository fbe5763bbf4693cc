"""Converts a message's properties to and from Python values, under AMQP's names.

MQTT, STOMP, plugins and shovels put properties together this way, within the limits set here.
"""

from collections.abc import Mapping
from typing import Any, Final

from leveret.broker.errors import precondition_failed
from leveret.message.properties import (
    DELIVERY_MODE,
    HEADERS,
    PRIORITY,
    TIMESTAMP,
    PropertyValues,
    join_properties,
    split_properties,
)
from leveret.message.table import (
    MalformedError,
    Timestamp,
    decode_table,
    decode_value,
    encode_table,
    to_bytes,
    to_text,
)

# Properties must fit in one AMQP frame, even after dead-lettering has added to them.
PROPERTY_BYTES_MAX: Final = 96 << 10
PROPERTY_NAMES: Final = [
    "content_type", "content_encoding", "headers", "delivery_mode", "priority", "correlation_id",
    "reply_to", "expiration", "message_id", "timestamp", "type", "user_id", "app_id", "cluster_id",
]  # fmt: skip
_NUMBER_BYTES: Final = {DELIVERY_MODE: 1, PRIORITY: 1, TIMESTAMP: 8}


def join_within_limits(values: PropertyValues, bytes_max: int = PROPERTY_BYTES_MAX) -> bytes:
    """Encode properties, and refuse them if they are malformed or too large."""
    try:
        encoded = join_properties(values)
    except MalformedError as error:
        raise precondition_failed(str(error)) from None
    if len(encoded) > bytes_max:
        raise precondition_failed(f"a message's properties may have {bytes_max} bytes")
    return encoded


def scalar_text(field: bytes) -> bytes:
    """Return an encoded number, boolean or timestamp as text."""
    value = decode_value(field)
    return str(value.seconds if isinstance(value, Timestamp) else value).lower().encode()


def encode_properties(named: Mapping[str, Any], bytes_max: int = 1 << 32) -> bytes:
    """Encode properties by name. A property whose value is None is left out."""
    values: PropertyValues = {}
    for name, value in named.items():
        if name not in PROPERTY_NAMES:
            raise TypeError(f"{name!r} is not one of the properties {', '.join(PROPERTY_NAMES)}")
        index = PROPERTY_NAMES.index(name)
        if value is None:
            continue
        if index == HEADERS:
            values[index] = encode_table(value)
        elif index in _NUMBER_BYTES:
            values[index] = int(value).to_bytes(_NUMBER_BYTES[index], "big")
        else:
            values[index] = to_bytes(value)
    return join_within_limits(values, bytes_max)


def decode_properties(encoded: bytes) -> dict[str, Any]:
    """Return encoded properties by name. Raise `MalformedError` if they are invalid."""
    named: dict[str, Any] = {}
    for index, value in split_properties(encoded).items():
        if index == HEADERS:
            named[PROPERTY_NAMES[index]] = decode_table(value)
        elif index in _NUMBER_BYTES:
            named[PROPERTY_NAMES[index]] = int.from_bytes(value, "big")
        else:
            named[PROPERTY_NAMES[index]] = to_text(value)
    return named
