"""The limits on properties that MQTT, STOMP, a plugin or a shovel has put together."""

from typing import Final

from leveret.broker.errors import precondition_failed
from leveret.message.properties import PropertyValues, join_properties
from leveret.message.table import MalformedError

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
