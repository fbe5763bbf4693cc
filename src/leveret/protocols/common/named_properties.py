"""A message's properties as Python values, under AMQP's names."""

from collections.abc import Mapping
from typing import Any, Final

from leveret.message.properties import (
    DELIVERY_MODE,
    HEADERS,
    PRIORITY,
    TIMESTAMP,
    PropertyValues,
    split_properties,
)
from leveret.message.table import decode_table, encode_table, to_bytes, to_text
from leveret.protocols.common.properties import join_within_limits

PROPERTY_NAMES: Final = [
    "content_type", "content_encoding", "headers", "delivery_mode", "priority", "correlation_id",
    "reply_to", "expiration", "message_id", "timestamp", "type", "user_id", "app_id", "cluster_id",
]  # fmt: skip
_NUMBER_BYTES: Final = {DELIVERY_MODE: 1, PRIORITY: 1, TIMESTAMP: 8}


def encode_properties(named: Mapping[str, Any], bytes_max: int = 1 << 32) -> bytes:
    """One that is None is left out."""
    values: PropertyValues = {}
    for name, value in named.items():
        if name not in PROPERTY_NAMES:
            raise TypeError(f"{name!r} is not one of the properties {', '.join(PROPERTY_NAMES)}")
        which = PROPERTY_NAMES.index(name)
        if value is None:
            continue
        if which == HEADERS:
            values[which] = encode_table(value)
        elif which in _NUMBER_BYTES:
            values[which] = int(value).to_bytes(_NUMBER_BYTES[which], "big")
        else:
            values[which] = to_bytes(value)
    return join_within_limits(values, bytes_max)


def decode_properties(encoded: bytes) -> dict[str, Any]:
    """Raises `MalformedError`."""
    named: dict[str, Any] = {}
    for which, value in split_properties(encoded).items():
        if which == HEADERS:
            named[PROPERTY_NAMES[which]] = decode_table(value)
        elif which in _NUMBER_BYTES:
            named[PROPERTY_NAMES[which]] = int.from_bytes(value, "big")
        else:
            named[PROPERTY_NAMES[which]] = to_text(value)
    return named
