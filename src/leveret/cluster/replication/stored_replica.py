"""A copy of a replicated queue in this node's storage."""

from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.errors import not_found
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.protocol.messages import Cursors, Operations, Remainder
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import WORK, PhaseTask
from leveret.storage.replica import catch_up
from leveret.storage.replica.live_set import LiveSet, encode_live_set
from leveret.storage.replica.operations import (
    OperationWriter,
    SharedMessages,
    apply_operations,
    record_index,
)
from leveret.storage.replica.replicator import LogReplicator


class StoredReplica:
    def __init__(self, broker: Broker, record: ReplicaRecord) -> None:
        self._broker = broker
        self._store = broker.store
        self.record = record
        self.id = record.id
        self.backlog = broker.store.backlog(record.backlog_id, True)
        self.on_retired: Callable[[], None] = do_nothing
        self._deferred: list[Operations] = []
        self._syncs: deque[tuple[Future, Callable[[], None]]] = deque()
        self._whole = Future(True)  # Once all that it began with is durable.
        self.backlog.is_replica = True
        self.backlog.on_damage = self._retire
        if self.backlog.damage is not None:
            self._retire()

    @classmethod
    def create(
        cls, broker: Broker, queue_id: int, vhost_id: int, backlog_id: int = 0
    ) -> "StoredReplica":
        """With `backlog_id`, a queue's own messages become the copy."""
        records = broker.replica_records.setdefault(queue_id, [])
        generation = max([record.generation + 1 for record in records], default=0)
        copy_id = broker.store.new_id()
        records.append(
            ReplicaRecord(copy_id, queue_id, vhost_id, backlog_id or copy_id, generation)
        )
        broker.record_store.write(copy_id, records[-1])
        copy = cls(broker, records[-1])
        if any(not subqueue.is_empty() for subqueue in copy.backlog.subqueues.values()):
            copy._whole = copy.backlog.convert_to_replica()
        return copy

    @property
    def fence(self) -> int:
        return self.record.fence

    @property
    def index(self) -> int:
        return self.backlog.index

    @property
    def is_retired(self) -> bool:
        return self.record.is_retired

    @property
    def is_restored(self) -> bool:
        return self.record.is_restored

    def set_restored(self, is_restored: bool) -> None:
        if is_restored != self.is_restored:
            self.save(replace(self.record, is_restored=is_restored))

    def reach(self) -> int:
        return max([self.index, *self.cursors().values()])

    def raise_fence(self, epoch: int) -> None:
        if epoch > self.fence:
            self.save(replace(self.record, fence=epoch))

    def save(self, record: ReplicaRecord) -> None:
        records = self._broker.replica_records[record.queue_id]
        records[records.index(self.record)] = self.record = record
        self._broker.record_store.write(record.id, record)

    def sync(self, done: Callable[[], None]) -> None:
        synced = self._store.journal.committed().join(self._whole)
        self._syncs.append((synced, done))
        if synced.done:
            self._later(self._report_syncs)
        else:
            synced.then(self._report_syncs)

    def discard(self) -> None:
        self.forget_deferred()
        records = self._broker.replica_records[self.record.queue_id]
        records.remove(self.record)
        if not records:
            del self._broker.replica_records[self.record.queue_id]
        self._broker.record_store.write(self.id, None)
        self.backlog.drop()
        self.on_retired = do_nothing

    # While it leads

    def begin_epoch(self, floor: int, appended: Callable[[int, Operations], None]) -> None:
        def ship(index: int, writer: OperationWriter, shared: SharedMessages | None) -> None:
            appended(index, _operations(writer, shared))

        self.set_restored(False)
        self.backlog.subqueue(0)
        self.backlog.raise_position_floor(floor)
        LogReplicator(self.backlog, ship)
        record_index(self.backlog, self.index + 1)

    def commit(self, index: int) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.commit(index)

    def end_epoch(self) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.stop(not_found("the queue has lost its leader"))

    def between_entries(self, call: Callable[[], None]) -> None:
        if self.backlog.replicator is not None:
            self.backlog.replicator.between_entries(call)

    def remainder(self, cursors: Cursors) -> Remainder | None:
        writer = catch_up.final_chunk(self.backlog, cursors)
        if writer is None:
            return None
        return Remainder(self.index, _operations(writer), encode_live_set(self.backlog))

    def read(self, cursors: Cursors, use: Callable[[Operations], None]) -> None:
        def hand_over(writer: OperationWriter) -> None:
            use(_operations(writer))

        self._later(partial(catch_up.read_chunk, self.backlog, cursors, hand_over))

    # While it follows

    def cursors(self) -> Cursors:
        return {key: subqueue.next_position for key, subqueue in self.backlog.subqueues.items()}

    def add(self, operations: Operations, is_deferred: bool) -> None:
        if not is_deferred:
            self._apply(operations)
            return
        self._deferred.append(operations)
        for file_id in operations.files.values():
            self._store.bodies.retain(self._store.bodies.files[file_id])

    def forget_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for file_id in [file_id for part in deferred for file_id in part.files.values()]:
            self._store.bodies.release(self._store.bodies.files[file_id])

    def reconcile(self, remainder: Remainder) -> bool:
        live = LiveSet(remainder.live)
        if not live.can_catch_up(self.backlog):
            return False
        for operations in (*self._deferred, remainder.operations):
            self._apply(operations)
        self.forget_deferred()
        live.settle_surplus(self.backlog)
        self._reach(remainder.index)
        self.set_restored(False)
        return True

    def apply(self, index: int, operations: Operations) -> None:
        self._apply(operations)
        self._reach(index)

    def _apply(self, operations: Operations) -> None:
        data, files, shared = operations.data, operations.files, operations.shared
        apply_operations(self.backlog, data, files, shared, operations.clock_ahead_ms)

    def _report_syncs(self) -> None:
        while self._syncs and self._syncs[0][0].done:
            self._syncs.popleft()[1]()

    def _reach(self, index: int) -> None:
        if self.index < index:
            record_index(self.backlog, index)

    def _retire(self) -> None:
        if not self.is_retired:
            self.save(replace(self.record, is_retired=True))
            self._later(lambda: self.on_retired())

    def _later(self, call: Callable[[], None]) -> None:
        PhaseTask(self._broker.scheduler, WORK, call).schedule()


def _operations(writer: OperationWriter, shared: SharedMessages | None = None) -> Operations:
    return Operations(writer.out.getvalue(), {file.id: file.id for file in writer.files}, shared)
