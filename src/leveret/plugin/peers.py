"""The interface for talking to the same plugin on the other nodes of a cluster."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

_T = TypeVar("_T")


class Peers(Protocol):
    """Calls between the nodes of a cluster.

    A message is anything that msgspec encodes in 16 MiB. Each plugin has its own set of topics.
    """

    @property
    def name(self) -> str:
        """The name of this node."""

    def members(self) -> list[str]:
        """List the other nodes, whether they are up or down."""

    def reachable(self) -> list[str]:
        """List the nodes that this one has a link to.

        A node that has paused because it cannot follow etcd is left out.
        """

    def unreached(self) -> list[str]:
        """List the nodes that seem to be running, but that this one has no link to."""

    def handle(self, topic: str, kind: type[_T], handler: Callable[[str, _T], object]) -> None:
        """Register the handler of a topic, whose messages are decoded as `kind`.

        The handler is given the sender's name and the message, and returns the answer or an
        awaitable of it. Messages from one node are handled in order, and only after this node has
        applied the definitions that the sender had.
        """

    async def call(self, node: str, topic: str, message: object, answer: type[_T]) -> _T:
        """Send a message to a node and return its answer, waiting first if the link is full.

        The handler's `RefusalError` is raised here. The code is NOT_FOUND if the node is down, and
        NOT_IMPLEMENTED if it has no handler.
        """

    def watch(self, up: Callable[[str], None], down: Callable[[str], None]) -> None:
        """Call `up` or `down` for each node that becomes reachable or unreachable from now on."""

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` in a task, which is cancelled when the broker stops."""
