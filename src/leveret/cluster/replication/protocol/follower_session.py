"""A leader's attempt to bring one follower up to date, and to keep it so.

The follower says how far its subqueues reach. It is sent a snapshot of the live messages beyond
that, then the set of live positions, and from then on every entry. So catch-up needs no log, and
nothing is kept for a follower that is away.
"""

from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.messages import (
    Ack,
    AppendEntry,
    BeginSession,
    Committed,
    Cursors,
    Operations,
    SessionAccepted,
    SnapshotChunk,
    SnapshotEnd,
)
from leveret.cluster.replication.protocol.state import MemberState
from leveret.cluster.replication.protocol.throttle import CHUNK_BYTES


class FollowerSession:
    """The leader's end of a session: what the follower has been sent, and what it has acked."""

    def __init__(
        self,
        member: MemberState,
        source: Replica,
        node: str,
        *,
        epoch: int,
        number: int,
        inherited_index: int,
    ) -> None:
        self._member = member
        self._env = member.env
        self._throttle = member.throttle
        self._source = source  # The leader's own replica.
        self._epoch = epoch
        self._inherited_index = inherited_index
        self.node = node
        self.number = number
        self.replica_id: int | None = None  # The follower's. None until it has accepted.
        self.sent_index: int | None = None  # None until the snapshot has ended.
        self.acked_index = -1
        self.defers_chunks = False  # The follower is in sync, so it applies its snapshot whole.
        self.keeps_pace = False  # Set by a prompt ack. From then on, commits wait for it.
        self.progress_at = self._env.now()
        self.cursors: Cursors = {}
        # These two count against the throttle until they are acked.
        self._chunks_in_flight = 0
        self._tail_bytes_in_flight = 0
        self._timed_index, self._timed_since = 0, 0.0  # The ack that decides `keeps_pace`.
        self._has_ended = False
        self.send_begin()

    def send_begin(self) -> None:
        """Ask the follower to accept the session, unless it has."""
        if self.replica_id is None:
            revision = self._member.revision
            request = BeginSession(self._epoch, self.number, self._inherited_index, revision)
            self._env.send(self.node, request)

    def owes_progress(self) -> bool:
        """Return whether the leader waits for anything from the follower."""
        return self.sent_index is None or self.acked_index < self.sent_index

    def on_accepted(self, message: SessionAccepted, *, is_in_sync: bool) -> None:
        if self.replica_id is None:
            self.replica_id, self.cursors = message.replica_id, dict(message.cursors)
            self.defers_chunks = is_in_sync
            self.progress_at = self._env.now()
            self._continue_snapshot()

    def on_chunk_ack(self) -> None:
        self._chunks_in_flight -= 1
        self.progress_at = self._throttle.progress_at[self.node] = self._env.now()
        self._throttle.release(self.node, CHUNK_BYTES)

    def on_ack(self, ack: Ack) -> None:
        sent_index = self.sent_index
        if ack.replica_id != self.replica_id or ack.index <= self.acked_index or sent_index is None:
            return
        now = self._throttle.progress_at[self.node] = self._env.now()
        self.acked_index, self.progress_at = ack.index, now
        if not self.keeps_pace and ack.index >= self._timed_index:
            self.keeps_pace = now - self._timed_since < self._member.timing.follower_timeout / 4
            self._timed_index, self._timed_since = sent_index, now
        if self._tail_bytes_in_flight:
            size, self._tail_bytes_in_flight = self._tail_bytes_in_flight, 0
            self._throttle.release(self.node, size)

    def send_log_entry(self, index: int, commit_index: int, operations: Operations) -> None:
        """Send an entry, unless the snapshot includes it or will."""
        previous_index = self.sent_index
        if previous_index is not None and index > previous_index:
            if self.acked_index >= previous_index:
                self.progress_at = self._env.now()  # It owed nothing until now.
            self.sent_index = index
            entry = AppendEntry(
                self._epoch, self.number, previous_index, index, commit_index, operations
            )
            self._env.send(self.node, entry)

    def send_commit_index(self, index: int) -> None:
        """Report a commit, unless the snapshot will."""
        if self.sent_index is not None:
            self._env.send(self.node, Committed(self._epoch, self.number, index))

    def end(self) -> None:
        self._has_ended = True
        size = self._chunks_in_flight * CHUNK_BYTES + self._tail_bytes_in_flight
        self._chunks_in_flight = self._tail_bytes_in_flight = 0
        self._throttle.release(self.node, size)

    def _continue_snapshot(self) -> None:
        if not self._has_ended:
            self._source.between_log_entries(self._send_chunk_or_tail)

    def _send_chunk_or_tail(self) -> None:
        if self._has_ended:
            return
        tail = self._source.snapshot_tail(self.cursors)
        size = CHUNK_BYTES if tail is None else len(tail.operations.data)
        self._env.request_ticks()
        retry = self._continue_snapshot
        if not self._throttle.acquire(self.node, size, retry, is_urgent=self.defers_chunks):
            return
        if tail is not None:
            self.sent_index = self._timed_index = tail.index
            self.progress_at = self._timed_since = self._env.now()
            self._tail_bytes_in_flight = size
            self._env.send(self.node, SnapshotEnd(self._epoch, self.number, tail))
        else:
            if not self._chunks_in_flight:
                self.progress_at = self._env.now()
            self._chunks_in_flight += 1
            self._source.read_chunk(self.cursors, self._send_chunk)

    def _send_chunk(self, operations: Operations) -> None:
        if not self._has_ended:
            chunk = SnapshotChunk(self._epoch, self.number, operations, self.defers_chunks)
            self._env.send(self.node, chunk)
            self._continue_snapshot()
