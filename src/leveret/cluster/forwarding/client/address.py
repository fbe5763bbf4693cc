"""Where a remote queue is served."""

from typing import final

from mypy_extensions import i64

from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.client.peer_client import PeerClient


@final
class Route:
    """The way to one node, which outlasts its links."""

    def __init__(self) -> None:
        self.peer: PeerClient | None = None  # None while there is no link.


@final
class QueueAddress:
    """The node that owns a remote queue, and the queue's key there. A failover changes both."""

    def __init__(self, queue: Queue, route: Route) -> None:
        self.queue = queue
        self.route = route
        self.queue_key: i64 = queue.id
        self.has_successor = False  # A replica on some other node than the leader could take over.

    def can_fail_over(self) -> bool:
        """Return whether another node may take the place of an owner that is lost."""
        return self.has_successor and not self.queue.deleted
