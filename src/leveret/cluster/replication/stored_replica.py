"""A replica of a queue in this node's storage."""

from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.errors import not_found
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.protocol.messages import Cursors, Operations, SnapshotTail
from leveret.runtime.future import Future, do_nothing
from leveret.storage.replica import catch_up
from leveret.storage.replica.live_set import LiveSet, encode_live_set
from leveret.storage.replica.operations import (
    OperationWriter,
    SharedMessages,
    apply_operations,
    journal_log_index,
)
from leveret.storage.replica.replicator import LogReplicator
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE


class StoredReplica:
    """The protocol's `Replica`, as a backlog and a record. That interface describes the methods."""

    def __init__(self, broker: Broker, record: ReplicaRecord) -> None:
        self._broker = broker
        self._store = broker.store
        self._scheduler = broker.scheduler
        self.record = record
        self.id = record.id
        self.backlog = broker.store.backlog(record.backlog_id, durable=True)
        self.on_damaged: Callable[[], None] = do_nothing
        self._deferred_chunks: list[Operations] = []
        self._syncs: deque[tuple[Future, Callable[[], None]]] = deque()  # Reported in order.
        self._converted = Future(done=True)  # Done once the messages it began with are durable.
        self._snapshots_allowed = Future(done=True)
        self.backlog.is_replica = True
        self.backlog.on_damage = self._mark_damaged
        if self.backlog.damage is not None:
            self._mark_damaged()

    @classmethod
    def create(
        cls, broker: Broker, queue_id: int, vhost_id: int, backlog_id: int = 0
    ) -> "StoredReplica":
        """Create a replica: an empty one, or one made of the existing backlog `backlog_id`."""
        records = broker.replica_records.setdefault(queue_id, [])
        generation = max([record.generation + 1 for record in records], default=0)
        replica_id = broker.store.new_id()
        record = ReplicaRecord(replica_id, queue_id, vhost_id, backlog_id or replica_id, generation)
        records.append(record)
        broker.record_store.write(replica_id, record)
        replica = cls(broker, record)
        if any(not subqueue.is_empty() for subqueue in replica.backlog.subqueues.values()):
            replica._converted = broker.store.convert_to_replica(replica.backlog)
        return replica

    @property
    def fence_epoch(self) -> int:
        return self.record.fence_epoch

    @property
    def index(self) -> int:
        return self.backlog.index

    @property
    def is_damaged(self) -> bool:
        return self.record.is_damaged

    @property
    def is_restored(self) -> bool:
        return self.record.is_restored

    def set_restored(self, *, is_restored: bool) -> None:
        if is_restored != self.is_restored:
            self.save(replace(self.record, is_restored=is_restored))

    def set_behind(self, *, is_behind: bool) -> None:
        if is_behind != self.record.is_behind:
            self.save(replace(self.record, is_behind=is_behind))

    def highest_position(self) -> int:
        return max([self.index, *self.cursors().values()])

    def raise_fence(self, epoch: int) -> None:
        if epoch > self.fence_epoch:
            self.save(replace(self.record, fence_epoch=epoch))

    def save(self, record: ReplicaRecord) -> None:
        """Replace the replica's record, in memory and in the journal."""
        records = self._broker.replica_records[record.queue_id]
        records[records.index(self.record)] = self.record = record
        self._broker.record_store.write(record.id, record)

    def sync(self, on_synced: Callable[[], None]) -> None:
        synced = self._store.journal.committed().join(self._converted)
        self._syncs.append((synced, on_synced))
        if synced.done:
            self._scheduler.call_soon(self._report_syncs)
        else:
            synced.then(self._report_syncs)

    def discard(self) -> None:
        self.drop_deferred_chunks()
        records = self._broker.replica_records[self.record.queue_id]
        records.remove(self.record)
        if not records:
            del self._broker.replica_records[self.record.queue_id]
        self._broker.record_store.write(self.id, None)
        self.backlog.drop()
        self.on_damaged = do_nothing

    # While it leads

    def begin_epoch(self, epoch_start: int, on_appended: Callable[[int, Operations], None]) -> None:
        def send(index: int, writer: OperationWriter, shared: SharedMessages | None) -> None:
            on_appended(index, _operations(writer, shared))

        self.set_restored(is_restored=False)
        self.backlog.subqueue(MAIN_SUBQUEUE)  # It must exist for the floor to apply to it.
        self.backlog.raise_position_floor(epoch_start)
        LogReplicator(self.backlog, self._store.sharing, send)  # Sets `backlog.replicator`.
        journal_log_index(self.backlog, self.index + 1)

    def commit(self, index: int) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.commit(index)

    def end_epoch(self) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.stop(not_found("the queue has lost its leader"))

    def hold_snapshots_until_synced(self) -> None:
        """Send no snapshot until the changes that were made without followers are on disk.

        One may be half of an atomic move. A follower that took over with it, after a crash had
        undone the other half here, would have lost the message.
        """
        self._snapshots_allowed = self._scheduler.spawn(self._sync_journal())

    async def _sync_journal(self) -> None:
        journal = self._store.journal
        if journal.held_open is not None:
            await journal.held_open
        await journal.committed()

    def between_log_entries(self, action: Callable[[], None]) -> None:
        if not self._snapshots_allowed.done:
            self._snapshots_allowed.then(partial(self.between_log_entries, action))
        elif self.backlog.replicator is not None:
            self.backlog.replicator.between_log_entries(action)

    def snapshot_tail(self, cursors: Cursors) -> SnapshotTail | None:
        writer = catch_up.final_chunk(self.backlog, cursors)
        if writer is None:
            return None
        return SnapshotTail(self.index, _operations(writer), encode_live_set(self.backlog))

    def read_chunk(self, cursors: Cursors, on_read: Callable[[Operations], None]) -> None:
        def on_written(writer: OperationWriter) -> None:
            on_read(_operations(writer))

        self._scheduler.call_soon(partial(catch_up.read_chunk, self.backlog, cursors, on_written))

    # While it follows

    def cursors(self) -> Cursors:
        return {key: subqueue.next_position for key, subqueue in self.backlog.subqueues.items()}

    def add_chunk(self, operations: Operations, *, is_deferred: bool) -> None:
        if not is_deferred:
            self._apply(operations, is_catch_up=True)
            return
        self._deferred_chunks.append(operations)
        bodies = self._store.bodies
        for file_id in operations.files.values():
            bodies.retain(bodies.files[file_id])

    def drop_deferred_chunks(self) -> None:
        chunks, self._deferred_chunks = self._deferred_chunks, []
        bodies = self._store.bodies
        for chunk in chunks:
            for file_id in chunk.files.values():
                bodies.release(bodies.files[file_id])

    def finish_snapshot(self, tail: SnapshotTail) -> bool:
        live = LiveSet(tail.live)
        if not live.can_catch_up(self.backlog):
            return False
        for operations in (*self._deferred_chunks, tail.operations):
            self._apply(operations, is_catch_up=True)
        self.drop_deferred_chunks()
        live.remove_surplus(self.backlog)
        self._advance_index(tail.index)
        self.set_restored(is_restored=False)
        return True

    def append(self, index: int, operations: Operations) -> None:
        self._apply(operations, is_catch_up=False)
        self._advance_index(index)

    def _apply(self, operations: Operations, *, is_catch_up: bool) -> None:
        data, files, shared = operations.data, operations.files, operations.shared
        apply_operations(
            self.backlog, data, files, shared, operations.clock_ahead_ms, is_catch_up=is_catch_up
        )

    def _advance_index(self, index: int) -> None:
        if self.index < index:
            journal_log_index(self.backlog, index)

    def _report_syncs(self) -> None:
        while self._syncs and self._syncs[0][0].done:
            _, on_synced = self._syncs.popleft()
            on_synced()

    def _mark_damaged(self) -> None:
        """Mark the replica as damaged, for good."""
        if not self.is_damaged:
            self.save(replace(self.record, is_damaged=True))
            self._scheduler.call_soon(lambda: self.on_damaged())  # It may not be set yet.


def _operations(writer: OperationWriter, shared: SharedMessages | None = None) -> Operations:
    return Operations(writer.out.getvalue(), {file.id: file.id for file in writer.files}, shared)
