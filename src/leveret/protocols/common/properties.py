"""Helpers for MQTT, STOMP, plugins and shovels, which convert a message's properties."""

from typing import Final

from leveret.broker.errors import precondition_failed
from leveret.message.properties import PropertyValues, join_properties
from leveret.message.table import MalformedError, Timestamp, decode_value

# Properties must fit in one AMQP frame, even after dead-lettering has added to them.
PROPERTY_BYTES_MAX: Final = 96 << 10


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
