"""Where a remote queue is served."""

from typing import final

from mypy_extensions import i64

from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.client.peer_client import PeerClient


@final
class NodeHandle:
    """Points to the current link to one node, so that its holders survive a reconnection."""

    def __init__(self) -> None:
        self.peer: PeerClient | None = None  # None while there is no link.


@final
class QueueAddress:
    """The node that owns a remote queue, and the queue's key there. A failover changes both."""

    def __init__(self, queue: Queue, owner: NodeHandle) -> None:
        self.queue = queue
        self.owner = owner
        self.queue_key: i64 = queue.id
        self.has_followers = False  # If so, one of them could take over from the leader.

    def can_fail_over(self) -> bool:
        """Return whether another node may take the place of an owner that is lost."""
        return self.has_followers and not self.queue.deleted
