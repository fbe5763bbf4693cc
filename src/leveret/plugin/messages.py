"""The view of a message that plugins are given."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from leveret.broker.named_properties import decode_properties
from leveret.message import message as stored


class Message:
    """A read-only message, whose parts are decoded only when a plugin reads them."""

    def __init__(
        self,
        message: stored.Message,
        routing_key: str | None = None,
        read_file: Callable[[stored.BodyFile], bytes | None] | None = None,
    ) -> None:
        self._message = message
        self._read_file = read_file
        self.routing_key = message.routing_key() if routing_key is None else routing_key

    @property
    def exchange(self) -> str:
        return self._message.exchange()

    @property
    def size(self) -> int:
        """The size of the body in bytes."""
        return self._message.size()

    @cached_property
    def body(self) -> bytes | None:
        """The body, or None if it has more than 1 MiB."""
        file = self._message.file
        if file is None:
            return self._message.body
        return None if self._read_file is None else self._read_file(file)

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self.properties.get("headers", {})
        return headers

    @cached_property
    def properties(self) -> dict[str, Any]:
        """The properties that are set, under AMQP's names, such as `content_type`."""
        return decode_properties(self._message.properties)
