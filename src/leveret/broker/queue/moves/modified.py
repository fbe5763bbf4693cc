"""The headers that a consumer adds to a message that it gives back, with AMQP 1.0's `modified`."""

from typing import Final

from leveret.broker.named_properties import PROPERTY_BYTES_MAX
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import split_table

ADDED_HEADER_BYTES_MAX: Final = 16 << 10  # By one consumer's outcome.

# The broker has acted on these already, or keeps them itself.
_PROTECTED: Final = (
    "x-death",
    "x-deduplication-header",
    "x-delay",
    "x-deliver-after",
    "x-group-id",
)


def with_modified_headers(message: Message, added: bytes) -> Message:
    """Return a scanned copy with a table's `x-` headers, unless its properties get too large."""
    properties = Properties(message.properties)
    headers = properties.headers()
    for name, value in split_table(added).items():
        if name.startswith("x-") and name not in _PROTECTED:
            headers[name] = value
    properties.set_headers(headers)
    encoded = properties.encode()
    if len(encoded) > PROPERTY_BYTES_MAX:  # They must still fit a frame of AMQP 0-9-1.
        return message
    modified = message.copy_with(message.address, encoded)
    modified.scan()
    return modified
