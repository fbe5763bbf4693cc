"""A message, decoded only as far as a plugin looks."""

from functools import cached_property
from typing import Any

from leveret.message import message as stored
from leveret.wire.named_properties import decode_properties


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
        return decode_properties(self._message.properties)
