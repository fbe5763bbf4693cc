"""A replica of a stream in this node's storage.

Invariant: the log's committed offset and its start only grow, and neither is ever beyond what some
leader has committed. A cut removes only chunks past the committed offset, which no reader has seen.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property

from msgspec.msgpack import Decoder

from leveret.broker.broker import Broker
from leveret.broker.errors import not_found
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.protocol.messages import Cursors, Operations, SnapshotTail
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.replication.stream.catch_up import (
    CatchUpEnd,
    CatchUpPart,
    CatchUpSource,
    cursors_of,
)
from leveret.cluster.replication.stream.entries import (
    Entry,
    EntryWriter,
    ReplicaState,
    UncommittedEntry,
)
from leveret.cluster.replication.stream.epochs import with_new_epoch
from leveret.cluster.replication.stream_requests import StoredChunk
from leveret.storage.errors import DamageError
from leveret.storage.queue.backlog import Backlog
from leveret.storage.stream.chunk import Chunk

_ENTRY, _PART, _END = Decoder(Entry), Decoder(CatchUpPart), Decoder(CatchUpEnd)


class StreamReplica(StoredReplica):
    """A replica whose messages are in a stream's log. `Replica` describes the methods."""

    def __init__(self, broker: Broker, record: ReplicaRecord) -> None:
        super().__init__(broker, record)
        self.log = log = broker.store.streams.open(record.backlog_id)
        self._state = ReplicaState.of(log)
        self._source = CatchUpSource(self._store, log, self._state)
        self._writer: EntryWriter | None = None  # Set while it leads.
        # These three belong to one session with a leader.
        self._has_cut = False
        self._uncommitted: deque[UncommittedEntry] = deque()
        self._commit_index = -1
        if not log.replica_state:
            self._state.save(log)
        log.on_damage = self._mark_damaged
        if log.damage is not None:
            self._mark_damaged()

    @property
    def index(self) -> int:
        return self._state.index

    @property
    def serves_readers(self) -> bool:
        return True

    @property
    def damage(self) -> DamageError | None:
        return self.log.damage

    @cached_property
    def body_owner(self) -> Backlog:
        stand_in = self._store.empty_backlog(self.log.id)

        def on_damage() -> None:
            assert stand_in.damage is not None
            self.log.report_damage(stand_in.damage)

        stand_in.on_damage = on_damage
        return stand_in

    def highest_position(self) -> int:
        return self.index

    def commit(self, index: int) -> None:
        if self._writer is not None:
            self._writer.commit(index)
        else:
            self._commit_index = max(self._commit_index, index)
            self._commit_followed()
        if index >= self.index:
            self._state.save(self.log)  # No later entry will store the committed offset.

    def _drop_messages(self) -> None:
        self.log.drop()

    # While it leads

    def begin_epoch(self, epoch_start: int, on_appended: Callable[[int, Operations], None]) -> None:
        log, state = self.log, self._state
        self.set_restored(is_restored=False)
        state.index = max(state.index, epoch_start)
        state.epochs = with_new_epoch(state.epochs, self._store.new_id(), log.end_offset)
        log.epoch = self.fence_epoch
        log.replicator = self._writer = EntryWriter(self._store, log, state, on_appended)
        self._writer.committed()  # This opens the marker.

    def end_epoch(self) -> None:
        if self._writer is not None:
            self.log.seal_chunk()
            writer, self._writer, self.log.replicator = self._writer, None, None
            writer.stop(not_found("the stream has lost its leader"))

    def _between_log_entries(self, action: Callable[[], None]) -> None:
        if self._writer is not None:
            self._writer.between_entries(action)

    def snapshot_tail(self, cursors: Cursors) -> SnapshotTail | None:
        return self._source.tail(cursors)

    def read_chunk(self, cursors: Cursors, on_read: Callable[[Operations], None]) -> None:
        self._source.read_part(cursors, on_read)

    # While it follows

    def cursors(self) -> Cursors:
        self._has_cut, self._uncommitted, self._commit_index = False, deque(), -1
        return cursors_of(self.log, self._state)

    def add_chunk(self, operations: Operations, *, is_deferred: bool) -> None:
        self._add_part(operations)

    def drop_deferred_chunks(self) -> None:
        """Do nothing, since a stream defers none."""

    def finish_snapshot(self, tail: SnapshotTail) -> bool:
        if not tail.live:
            return False
        ending = _END.decode(tail.live)
        self._add_part(tail.operations, ending.end_offset)
        self.log.apply_snapshot(ending.tracking)
        self.set_restored(is_restored=False)
        self._end_entry(tail.index, ending.requested_start)
        return True

    def append(self, index: int, operations: Operations) -> None:
        entry = _ENTRY.decode(operations.data)
        for step in entry.steps:
            if isinstance(step, bytes):
                self.log.apply_change(step)
            else:
                self._append_chunk(step, operations)
        self._end_entry(index, entry.start_offset)

    def _add_part(self, operations: Operations, end_offset: int | None = None) -> None:
        log, state, part = self.log, self._state, _PART.decode(operations.data)
        if not self._has_cut:
            self._has_cut = True
            self._cut(part.kept_offset)
        for chunk in part.chunks:
            self._skip_to(Chunk(chunk.data, 0).first_offset, part.start_offset)
            self._append_chunk(chunk, operations)
        if end_offset is not None:
            self._skip_to(end_offset, part.start_offset)
        log.commit(min(part.committed_offset, log.end_offset))
        log.move_start(min(part.start_offset, log.committed_offset))
        state.epochs, state.start_offset = part.epochs, max(state.start_offset, log.start_offset)
        state.save(log)

    def _cut(self, offset: int) -> None:
        log = self.log
        if offset < log.committed_offset:  # The leader no longer has any of it to compare with.
            log.reset(log.committed_offset)
        else:
            log.cut(offset)

    def _skip_to(self, offset: int, leader_start: int) -> None:
        """Begin afresh if the leader's start has passed this log's end. Other gaps are repairs'."""
        if offset != self.log.end_offset <= leader_start:
            self.log.reset(min(offset, leader_start))

    def _append_chunk(self, chunk: StoredChunk, operations: Operations) -> None:
        file = self._store.bodies.files[operations.files[chunk.file_id]] if chunk.file_id else None
        self.log.append_stored(chunk.data, file)

    def _end_entry(self, index: int, start_offset: int) -> None:
        self._state.index, self._state.start_offset = index, start_offset
        self._uncommitted.append(UncommittedEntry(index, self.log.end_offset, start_offset))
        self._commit_followed()
        self._state.save(self.log)

    def _commit_followed(self) -> None:
        while self._uncommitted and self._uncommitted[0].index <= self._commit_index:
            self._uncommitted.popleft().commit(self.log)
