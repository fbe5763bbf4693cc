"""A message, decoded only as far as a plugin looks."""

from functools import cached_property
from typing import Any

from leveret.message import message as stored
from leveret.message.properties import DELIVERY_MODE, HEADERS, PRIORITY, TIMESTAMP
from leveret.message.table import decode_table, encode_table, to_bytes, to_text
from leveret.wire.properties import join_properties, split_properties

_PROPERTY_NAMES = (
    "content_type", "content_encoding", "headers", "delivery_mode", "priority", "correlation_id",
    "reply_to", "expiration", "message_id", "timestamp", "type", "user_id", "app_id", "cluster_id",
)  # fmt: skip
_NUMBER_BYTES = {DELIVERY_MODE: 1, PRIORITY: 1, TIMESTAMP: 8}


class Message:
    def __init__(self, message: stored.Message, routing_key: str | None = None) -> None:
        self._message = message
        self.routing_key = message.routing_key() if routing_key is None else routing_key

    @property
    def exchange(self) -> str:
        return self._message.exchange()

    @property
    def size(self) -> int:
        """Of the body, in bytes."""
        return self._message.size()

    @property
    def body(self) -> bytes | None:
        """None if it is so large that it is kept in a file."""
        return self._message.body if self._message.file is None else None

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self.properties.get("headers", {})
        return headers

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Those that are set, under AMQP's names, such as `content_type`."""
        found: dict[str, Any] = {}
        for which, value in split_properties(self._message.properties).items():
            if which == HEADERS:
                found["headers"] = decode_table(value)
            else:
                is_number = which in _NUMBER_BYTES
                found[_PROPERTY_NAMES[which]] = (
                    int.from_bytes(value) if is_number else to_text(value)
                )
        return found


def encode_properties(properties: dict[str, Any]) -> bytes:
    values = {}
    for name, value in properties.items():
        if name not in _PROPERTY_NAMES:
            raise TypeError(f"{name!r} is not one of the properties {', '.join(_PROPERTY_NAMES)}")
        which = _PROPERTY_NAMES.index(name)
        if value is None:
            continue
        if which == HEADERS:
            values[which] = encode_table(value)
        elif which in _NUMBER_BYTES:
            values[which] = int(value).to_bytes(_NUMBER_BYTES[which])
        else:
            values[which] = to_bytes(value)
    return join_properties(values)
