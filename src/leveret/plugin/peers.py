"""The same plugin on the other nodes of a cluster."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

_T = TypeVar("_T")


class Peers(Protocol):
    """A message is anything that msgspec encodes in 16 MiB. Topics are each plugin's own."""

    @property
    def name(self) -> str:
        """Of this node."""

    def members(self) -> list[str]:
        """The other nodes, whether up or down."""

    def reachable(self) -> list[str]:
        """Those that it has a link with, but for any that has paused and cannot follow etcd."""

    def unreached(self) -> list[str]:
        """Those that seem to run, and that it has no link with."""

    def handle(self, topic: str, kind: type[_T], handler: Callable[[str, _T], object]) -> None:
        """The handler is given the sender's name. It returns the answer, or an awaitable of it.

        Messages from one node are handled in order, and after the definitions that it had.
        """

    async def call(self, node: str, topic: str, message: object, answer: type[_T]) -> _T:
        """Waits while the link is full, and raises the handler's `RefusalError`.

        That has the code NOT_FOUND if the node is down, or NOT_IMPLEMENTED if it has no handler.
        """

    def watch(self, up: Callable[[str], None], down: Callable[[str], None]) -> None:
        """For each node that becomes reachable from now on, or ceases to be."""

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Run it beside the broker. It is cancelled when that stops."""
