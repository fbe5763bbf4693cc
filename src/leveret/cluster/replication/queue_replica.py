"""A replica of a queue in this node's storage."""

from collections.abc import Callable
from functools import partial

from leveret.broker.broker import Broker
from leveret.broker.errors import not_found
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.protocol.messages import Cursors, Operations, SnapshotTail
from leveret.cluster.replication.stored_replica import StoredReplica, add_replica_record
from leveret.runtime.future import next_turn
from leveret.storage.errors import DamageError
from leveret.storage.queue.backlog import Backlog
from leveret.storage.replica import catch_up, history_catch_up
from leveret.storage.replica.live_set import LiveSet, encode_live_set
from leveret.storage.replica.operations import (
    OperationWriter,
    SharedMessages,
    apply_operations,
    journal_log_index,
)
from leveret.storage.replica.replicator import LogReplicator
from leveret.storage.stream.log import StreamLog
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE


class QueueReplica(StoredReplica):
    """A replica whose messages are in a backlog. `Replica` describes the methods."""

    def __init__(self, broker: Broker, record: ReplicaRecord) -> None:
        super().__init__(broker, record)
        self.backlog = broker.store.backlog(record.backlog_id, durable=True)
        self._deferred_chunks: list[Operations] = []
        self.backlog.is_replica = True
        self.backlog.on_damage = self._mark_damaged
        if self.backlog.damage is not None:
            self._mark_damaged()

    @classmethod
    def create(
        cls, broker: Broker, queue_id: int, vhost_id: int, backlog_id: int = 0
    ) -> "QueueReplica":
        """Create a replica: an empty one, or one made of the existing backlog `backlog_id`."""
        replica = cls(broker, add_replica_record(broker, queue_id, vhost_id, backlog_id))
        if any(not subqueue.is_empty() for subqueue in replica.backlog.subqueues.values()):
            replica._converted = broker.store.convert_to_replica(replica.backlog)
        return replica

    @property
    def index(self) -> int:
        return self.backlog.index

    @property
    def serves_readers(self) -> bool:
        return False

    @property
    def damage(self) -> DamageError | None:
        return self.backlog.damage

    @property
    def body_owner(self) -> Backlog:
        return self.backlog

    def highest_position(self) -> int:
        return max([self.index, *self._next_positions().values()])

    def _drop_messages(self) -> None:
        self.backlog.drop()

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

    def _between_log_entries(self, action: Callable[[], None]) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.between_log_entries(action)

    def snapshot_tail(self, cursors: Cursors) -> SnapshotTail | None:
        history = self._shared_history()
        chunks = [] if history is None else history_catch_up.last_chunks(history, cursors)
        writer = None if chunks is None else catch_up.final_chunk(self.backlog, cursors)
        if chunks is None or writer is None:
            return None
        if history is not None:
            history_catch_up.write_last_part(history, cursors, chunks, writer)
        return SnapshotTail(self.index, _operations(writer), encode_live_set(self.backlog))

    def read_chunk(self, cursors: Cursors, on_read: Callable[[Operations], None]) -> None:
        def on_written(writer: OperationWriter) -> None:
            on_read(_operations(writer))

        async def read_history(history: StreamLog) -> None:
            await next_turn()
            writer = await history_catch_up.read_part(history, cursors)
            on_written(writer)
            for file in writer.files:
                self._store.bodies.release(file)

        history = self._shared_history()
        if history is not None and history_catch_up.last_chunks(history, cursors) is None:
            self._scheduler.spawn(read_history(history))
            return
        self._scheduler.call_soon(partial(catch_up.read_chunk, self.backlog, cursors, on_written))

    def _shared_history(self) -> StreamLog | None:
        """Return the replica's history, unless a peer may run release 0.1, which has none."""
        if self._scheduler.peer_clocks.may_be_outdated():
            return None
        return self._store.histories.find(self.backlog)

    # While it follows

    def cursors(self) -> Cursors:
        cursors, history = self._next_positions(), self._shared_history()
        if history is not None:
            cursors[history_catch_up.HISTORY_CURSOR] = history.committed_offset
        return cursors

    def _next_positions(self) -> Cursors:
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
        apply_operations(
            self.backlog,
            operations.data,
            operations.files,
            operations.shared,
            operations.clock_ahead_ms,
            is_catch_up=is_catch_up,
            histories=self._store.histories,
        )

    def _advance_index(self, index: int) -> None:
        if self.index < index:
            journal_log_index(self.backlog, index)


def _operations(writer: OperationWriter, shared: SharedMessages | None = None) -> Operations:
    return Operations(writer.out.getvalue(), {file.id: file.id for file in writer.files}, shared)
