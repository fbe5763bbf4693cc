"""A copy of a replicated queue in this node's storage."""

from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.errors import not_found
from leveret.broker.records import CopyRecord
from leveret.cluster.replication.protocol.messages import Cursors, Operations, Remainder
from leveret.runtime.pending import Pending, do_nothing
from leveret.runtime.scheduler import WORK, Task
from leveret.storage import catching_up
from leveret.storage.live_set import LiveSet, describe_live
from leveret.storage.operations import OperationWriter, SharedMessages, apply_operations, log_index
from leveret.storage.shipper import Shipper


class StoredCopy:
    def __init__(self, broker: Broker, record: CopyRecord) -> None:
        self._broker = broker
        self._store = broker.store
        self.record = record
        self.id = record.id
        self.backlog = broker.store.backlog(record.backlog_id, True)
        self.on_retired: Callable[[], None] = do_nothing
        self._deferred: list[Operations] = []
        self._syncs: deque[tuple[Pending, Callable[[], None]]] = deque()
        self._whole = Pending(True)  # Once all that it began with is durable.
        self.backlog.is_copy = True
        self.backlog.on_damage = self._retire
        if self.backlog.damage is not None:
            self._retire()

    @classmethod
    def create(
        cls, broker: Broker, queue_id: int, vhost_id: int, backlog_id: int = 0
    ) -> "StoredCopy":
        """With `backlog_id`, a queue's own messages become the copy."""
        records = broker.copies.setdefault(queue_id, [])
        generation = max([record.generation + 1 for record in records], default=0)
        copy_id = broker.store.new_id()
        records.append(CopyRecord(copy_id, queue_id, vhost_id, backlog_id or copy_id, generation))
        broker.definitions.write(copy_id, records[-1])
        copy = cls(broker, records[-1])
        if any(not lane.is_empty() for lane in copy.backlog.lanes.values()):
            copy._whole = copy.backlog.make_copy()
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

    def save(self, record: CopyRecord) -> None:
        records = self._broker.copies[record.queue_id]
        records[records.index(self.record)] = self.record = record
        self._broker.definitions.write(record.id, record)

    def sync(self, done: Callable[[], None]) -> None:
        synced = self._store.journal.committed().joined(self._whole)
        self._syncs.append((synced, done))
        if synced.done:
            self._later(self._report_syncs)
        else:
            synced.then(self._report_syncs)

    def discard(self) -> None:
        self.forget_deferred()
        records = self._broker.copies[self.record.queue_id]
        records.remove(self.record)
        if not records:
            del self._broker.copies[self.record.queue_id]
        self._broker.definitions.write(self.id, None)
        self.backlog.drop()
        self.on_retired = do_nothing

    # While it leads

    def begin_epoch(self, floor: int, appended: Callable[[int, Operations], None]) -> None:
        def ship(index: int, writer: OperationWriter, shared: SharedMessages | None) -> None:
            appended(index, _operations(writer, shared))

        self.set_restored(False)
        self.backlog.lane(0)
        self.backlog.raise_floor(floor)
        Shipper(self.backlog, ship)
        log_index(self.backlog, self.index + 1)

    def commit(self, index: int) -> None:
        if self.backlog.shipper is not None:
            self.backlog.shipper.commit(index)

    def end_epoch(self) -> None:
        if self.backlog.shipper is not None:
            self.backlog.shipper.stop(not_found("the queue has lost its leader"))

    def between_entries(self, call: Callable[[], None]) -> None:
        if self.backlog.shipper is not None:
            self.backlog.shipper.between_entries(call)

    def remainder(self, cursors: Cursors) -> Remainder | None:
        writer = catching_up.remainder(self.backlog, cursors)
        if writer is None:
            return None
        return Remainder(self.index, _operations(writer), describe_live(self.backlog))

    def read(self, cursors: Cursors, use: Callable[[Operations], None]) -> None:
        def hand_over(writer: OperationWriter) -> None:
            use(_operations(writer))

        self._later(partial(catching_up.read_part, self.backlog, cursors, hand_over))

    # While it follows

    def cursors(self) -> Cursors:
        return {key: lane.next_position for key, lane in self.backlog.lanes.items()}

    def add(self, operations: Operations, is_deferred: bool) -> None:
        if not is_deferred:
            self._apply(operations)
            return
        self._deferred.append(operations)
        for file_id in operations.files.values():
            self._store.bodies.hold(self._store.bodies.files[file_id])

    def forget_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for file_id in [file_id for part in deferred for file_id in part.files.values()]:
            self._store.bodies.release(self._store.bodies.files[file_id])

    def reconcile(self, remainder: Remainder) -> bool:
        live = LiveSet(remainder.live)
        if not live.is_within_reach(self.backlog):
            return False
        for operations in (*self._deferred, remainder.operations):
            self._apply(operations)
        self.forget_deferred()
        live.settle_the_rest(self.backlog)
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
            log_index(self.backlog, index)

    def _retire(self) -> None:
        if not self.is_retired:
            self.save(replace(self.record, is_retired=True))
            self._later(lambda: self.on_retired())

    def _later(self, call: Callable[[], None]) -> None:
        Task(self._broker.scheduler, WORK, call).schedule()


def _operations(writer: OperationWriter, shared: SharedMessages | None = None) -> Operations:
    return Operations(writer.out.getvalue(), {file.id: file.id for file in writer.files}, shared)
