"""What the state machine asks of storage, of the network and of etcd."""

from collections.abc import Callable
from typing import Protocol

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.messages import (
    Cursors,
    Operations,
    ReplicationMessage,
    SnapshotTail,
)


class Replica(Protocol):
    """A queue's data on one node. Its changes reach the disk in order, each whole or not at all.

    A node usually has one replica of a queue, and two while it builds a replacement.
    """

    @property
    def id(self) -> int: ...

    @property
    def fence_epoch(self) -> int:
        """The highest epoch that the replica has seen. It rejects leaders of earlier epochs."""

    @property
    def index(self) -> int:
        """The index of the last entry, synced or not."""

    @property
    def is_damaged(self) -> bool:
        """Whether the replica is damaged, and so neither leads nor follows."""

    @property
    def is_restored(self) -> bool:
        """Whether the replica comes from a backup, and has neither led nor caught up since."""

    @property
    def serves_readers(self) -> bool:
        """Whether clients read the replica while it follows, as they do a stream's.

        If so, the leader tells it of each commit at once.
        """

    def highest_position(self) -> int:
        """Return an upper bound on every index and every message position in the replica."""

    def raise_fence(self, epoch: int) -> None: ...

    def sync(self, on_synced: Callable[[], None]) -> None:
        """Call `on_synced` later, once all changes so far are durable."""

    def discard(self) -> None:
        """Delete the replica and its messages."""

    # While it leads

    def begin_epoch(self, epoch_start: int, on_appended: Callable[[int, Operations], None]) -> None:
        """Append the epoch marker, an empty entry, at index `epoch_start` or above.

        `on_appended` is called later with the marker, and then with each further entry.
        """

    def commit(self, index: int) -> None:
        """Release the confirms and deliveries that wait for the entries up to an index.

        A follower that `serves_readers` gets this call too, perhaps ahead of those entries.
        """

    def end_epoch(self) -> None:
        """Stop making entries. Those that are not committed may or may not last."""

    def between_log_entries(self, action: Callable[[], None]) -> None:
        """Call `action` now or soon, at a moment when every change is part of an entry."""

    def snapshot_tail(self, cursors: Cursors) -> SnapshotTail | None:
        """Return all that is beyond the cursors, or None if that is too much for one message.

        Call it only between entries.
        """

    def read_chunk(self, cursors: Cursors, on_read: Callable[[Operations], None]) -> None:
        """Read some live messages beyond the cursors, advance those, and call `on_read` later."""

    # While it follows

    def cursors(self) -> Cursors:
        """Return how far the replica reaches. A session begins with this call."""

    def add_chunk(self, operations: Operations, *, is_deferred: bool) -> None:
        """Store a snapshot chunk. A deferred one has no effect before `finish_snapshot`."""

    def drop_deferred_chunks(self) -> None: ...

    def finish_snapshot(self, tail: SnapshotTail) -> bool:
        """Take on the leader's exact state, and remove what the leader does not have.

        Return False, with nothing changed, if the replica has diverged: it has removed a message
        that the leader still has.
        """

    def append(self, index: int, operations: Operations) -> None:
        """Apply an entry from the leader."""


class Environment(Protocol):
    """The node and the cluster, as one queue's `GroupMember` sees them."""

    @property
    def node(self) -> str:
        """This node's name."""

    @property
    def boot_id(self) -> str:
        """The id of this process, which changes when the node restarts."""

    def now(self) -> float:
        """Return the monotonic time in seconds."""

    def request_ticks(self) -> None:
        """Call `GroupMember.tick` about every 50 ms, until that returns False."""

    def all_nodes(self) -> list[str]:
        """Return every node of the cluster, whether or not it runs or has a replica."""

    def is_up(self, node: str) -> bool:
        """Return whether there is a link to a node. `GroupMember.on_link` reports each change."""

    def boot_id_of(self, node: str) -> str:
        """Return any node's boot id. It is empty for another node whose lease has ended."""

    def send(self, node: str, message: ReplicationMessage) -> None:
        """Send a message, or drop it if there is no link."""

    def is_overloaded(self, node: str) -> bool:
        """Return whether too much waits for the link to another node, or for this node's disk."""

    def propose(self, group: ReplicaGroup, revision: int, on_ended: Callable[[], None]) -> None:
        """Write the group to etcd if it still has that revision there.

        `on_ended` says nothing of the outcome: the write may even happen after it is called.
        """

    def target_placement(self, group: ReplicaGroup) -> TargetPlacement:
        """Return the nodes that the queue's policy, or an operator, wants the group to have."""

    def may_lead(self, node: str) -> bool:
        """Return False for a node that is being drained."""

    def create_replica(self) -> Replica:
        """Return an empty replica with a new id."""

    def serve(self, replica: Replica) -> None:
        """Open the queue on a replica, so that clients can use it."""

    def stop_serving(self) -> None:
        """Take the queue off its replica, if it is being served."""

    def warn_operator(self, problem: str) -> None:
        """Tell the operator of a problem that the protocol cannot solve."""
