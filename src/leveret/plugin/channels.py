"""Publishing and consuming from within the broker, with a user's rights."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from leveret.plugin.messages import Message


class Delivery(Protocol):
    @property
    def message(self) -> Message: ...

    @property
    def body(self) -> bytes:
        """Whole, however large."""

    @property
    def redelivered(self) -> bool: ...

    def ack(self) -> None: ...

    def reject(self, requeue: bool = False) -> None: ...


class Channel(Protocol):
    """A call that the broker refuses raises `RefusalError`, and the channel stays open."""

    async def declare_queue(self, name: str, arguments: dict[str, Any] | None = None) -> None:
        """A durable one."""

    async def declare_exchange(
        self, name: str, exchange_type: str, arguments: dict[str, Any] | None = None
    ) -> None:
        """A durable one."""

    async def bind_queue(
        self, queue: str, exchange: str, key: str = "", arguments: dict[str, Any] | None = None
    ) -> None: ...

    async def publish(
        self, exchange: str, routing_key: str, body: bytes, **properties: Any
    ) -> bool:
        """Whether it was routed. It is persistent unless `delivery_mode=1`, and then on disk.

        It waits for as long as an alarm lasts.
        """

    def consume(self, queue: str, prefetch: int = 32) -> AsyncIterator[Delivery]:
        """Ends if the queue is deleted or down. The unsettled go back when the channel closes."""
