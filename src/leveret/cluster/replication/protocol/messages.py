"""The messages between the members of a replica group. A link keeps their order, or is reset.

A leader's session with one follower goes:

    BeginSession ->              <- SessionAccepted     what the follower has
    SnapshotChunk ... ->         <- ChunkAck ...        what it lacks, if that is much
    SnapshotEnd ->               <- Ack                 it is up to date
    AppendEntry ... ->           <- Ack ...
    Committed ... ->                                    only for a stream

The tags and the order of the fields are on the wire, and never change.
"""

from typing import Any

from msgspec import Struct

# How far a follower has been sent messages. A queue has the next position of each subqueue here.
Cursors = dict[int, int]


class Operations(Struct, array_like=True):
    """Encoded changes to a queue, which the protocol passes on unread."""

    data: bytes
    files: dict[int, int] = {}  # The body files that they name, from the sender's id to the local.
    shared: Any = None  # The messages that they have in common with other queues' operations.
    clock_ahead_ms: int = 0  # What to subtract from their deadlines. The receiver sets it.


class SnapshotTail(Struct, array_like=True):
    """The last part of a snapshot, which takes a follower to the leader's exact state."""

    index: int
    operations: Operations
    live: bytes  # The set of positions that are not removed.


class _Message(Struct, array_like=True):
    epoch: int


class _SessionMessage(_Message):
    session: int  # A leader numbers its attempts to bring a follower up to date.


# From a leader


class BeginSession(_SessionMessage, tag="Hello"):
    """Asks a follower to accept this epoch, and to say what it has."""

    inherited_index: int  # The last index of the leader's replica when the epoch began.
    revision: int  # The group's revision in etcd, as the leader knows it.


class SnapshotChunk(_SessionMessage, tag="Part"):
    """Some of the live messages that the follower lacks."""

    operations: Operations
    is_deferred: bool  # Hold it until the snapshot ends: an in-sync replica changes all at once.


class SnapshotEnd(_SessionMessage, tag="Final"):
    """Completes a snapshot. Entries follow."""

    tail: SnapshotTail


class AppendEntry(_SessionMessage, tag="Entry"):
    """One turn's operations on the queue, which a follower applies atomically."""

    previous_index: int
    index: int
    commit_index: int
    operations: Operations


class Committed(_SessionMessage, tag="Committed"):
    """Tells a follower that serves readers how far they may read. It gets no answer."""

    index: int


# From a follower


class SessionAccepted(_SessionMessage, tag="Ready"):
    """Names the replica that the session will fill, and says how far its subqueues reach."""

    replica_id: int
    cursors: Cursors


class ChunkAck(_SessionMessage, tag="Took"):
    """Says that one snapshot chunk is synced."""


class Ack(_SessionMessage, tag="Ack"):
    """Says that a replica is synced up to an index."""

    replica_id: int
    index: int


class SessionAborted(_SessionMessage, tag="Lost"):
    """Asks the leader to begin a new session."""


class Fenced(_Message, tag="Fenced"):
    """Tells a deposed leader the highest epoch that the sender has seen."""


# Between any two members


class StatusRequest(_Message, tag="Poll"):
    """Sent by a member that has no leader, or has not heard from it."""


class LastInSync(Struct, array_like=True):
    """The nodes that were in sync at a revision, or may have been by the next."""

    revision: int
    nodes: set[str]


class RecoveryStatus(Struct, array_like=True):
    """What a node has of a queue whose group needs recovery."""

    index: int  # The last index of its longest replica, or -1.
    fence_epoch: int
    last_in_sync: LastInSync | None


class Status(_Message, tag="Standing"):
    """The answer to a `StatusRequest`."""

    index: int  # The last index of the sender's in-sync replica, or -1.
    commit_index: int
    has_leader: bool
    revision: int
    recovery: RecoveryStatus | None = None


FromLeader = BeginSession | SnapshotChunk | SnapshotEnd | AppendEntry | Committed
FromFollower = SessionAccepted | ChunkAck | Ack | SessionAborted
ReplicationMessage = FromLeader | FromFollower | Fenced | StatusRequest | Status
