"""The interface for publishing and consuming from within the broker, with a user's rights."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from leveret.plugin.messages import Message


class Delivery(Protocol):
    """A message that has been delivered to a plugin, which must acknowledge or reject it."""

    @property
    def message(self) -> Message: ...

    @property
    def body(self) -> bytes:
        """The whole body, however large it is."""

    @property
    def redelivered(self) -> bool: ...

    def ack(self) -> None: ...

    def reject(self, requeue: bool = False) -> None: ...


class Channel(Protocol):
    """A channel within the broker.

    A refused call raises `RefusalError`, and the channel stays open.
    """

    async def declare_queue(self, name: str, arguments: dict[str, Any] | None = None) -> None:
        """Declare a durable queue."""

    async def declare_exchange(
        self, name: str, exchange_type: str, arguments: dict[str, Any] | None = None
    ) -> None:
        """Declare a durable exchange."""

    async def bind_queue(
        self, queue: str, exchange: str, key: str = "", arguments: dict[str, Any] | None = None
    ) -> None: ...

    async def publish(
        self, exchange: str, routing_key: str, body: bytes, **properties: Any
    ) -> bool:
        """Publish a message, and return whether it reached a queue.

        The message is persistent unless `delivery_mode=1`, and is then on disk when the call
        returns. The call waits for as long as an alarm blocks publishers.
        """

    def consume(self, queue: str, prefetch: int = 32) -> AsyncIterator[Delivery]:
        """Iterate over a queue's deliveries, until the queue is deleted or down.

        Unacknowledged deliveries are requeued when the channel closes.
        """
