"""What the replicas of queues and of streams have in common: a record, syncs and damage."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.runtime.future import Future, do_nothing
from leveret.storage.errors import DamageError
from leveret.storage.queue.backlog import Backlog


def add_replica_record(
    broker: Broker, queue_id: int, vhost_id: int, backlog_id: int = 0, *, is_stream: bool = False
) -> ReplicaRecord:
    """Record a new replica: an empty one, or one made of the messages stored under `backlog_id`."""
    records = broker.replica_records.setdefault(queue_id, [])
    generation = max([record.generation + 1 for record in records], default=0)
    replica_id = broker.store.new_id()
    record = ReplicaRecord(
        replica_id, queue_id, vhost_id, backlog_id or replica_id, generation, is_stream=is_stream
    )
    records.append(record)
    broker.record_store.write(replica_id, record)
    return record


class StoredReplica(Replica, ABC):
    """A `Replica` in this node's storage. That interface describes the methods."""

    def __init__(self, broker: Broker, record: ReplicaRecord) -> None:
        self._broker = broker
        self._store = broker.store
        self._scheduler = broker.scheduler
        self.record = record
        self.on_damaged: Callable[[], None] = do_nothing
        self._syncs: deque[tuple[Future, Callable[[], None]]] = deque()  # Reported in order.
        self._converted = Future(done=True)  # Done once the messages it began with are durable.
        self._snapshots_allowed = Future(done=True)

    @property
    @abstractmethod
    def damage(self) -> DamageError | None:
        """What a read has found wrong with the files since the node started."""

    @property
    @abstractmethod
    def body_owner(self) -> Backlog:
        """What a link must tell if it finds one of the replica's body files damaged."""

    @abstractmethod
    def _drop_messages(self) -> None: ...

    @abstractmethod
    def _between_log_entries(self, action: Callable[[], None]) -> None: ...

    @property
    def id(self) -> int:
        return self.record.id

    @property
    def fence_epoch(self) -> int:
        return self.record.fence_epoch

    @property
    def is_damaged(self) -> bool:
        return self.record.is_damaged

    @property
    def is_restored(self) -> bool:
        return self.record.is_restored

    def set_restored(self, *, is_restored: bool) -> None:
        if is_restored != self.is_restored:
            self.save(replace(self.record, is_restored=is_restored))

    def set_standing(self, *, is_behind: bool, is_sole: bool = False) -> None:
        if (is_behind, is_sole) != (self.record.is_behind, self.record.is_sole):
            self.save(replace(self.record, is_behind=is_behind, is_sole=is_sole))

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
        self._drop_messages()
        self.on_damaged = do_nothing

    def hold_snapshots_until_synced(self) -> None:
        """Send no snapshot until the changes that were made without followers are on disk.

        One may be half of an atomic move. A follower that took over with it, after a crash had
        undone the other half here, would have lost the message.
        """
        self._snapshots_allowed = self._scheduler.spawn(self._sync_journal())

    def between_log_entries(self, action: Callable[[], None]) -> None:
        if self._snapshots_allowed.done:
            self._between_log_entries(action)
        else:
            self._snapshots_allowed.then(partial(self.between_log_entries, action))

    async def _sync_journal(self) -> None:
        journal = self._store.journal
        if journal.held_open is not None:
            await journal.held_open
        await journal.committed()

    def _report_syncs(self) -> None:
        while self._syncs and self._syncs[0][0].done:
            _, on_synced = self._syncs.popleft()
            on_synced()

    def _mark_damaged(self) -> None:
        """Mark the replica as damaged, for good."""
        if not self.is_damaged:
            self.save(replace(self.record, is_damaged=True))
            self._scheduler.call_soon(lambda: self.on_damaged())  # It may not be set yet.
