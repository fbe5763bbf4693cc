"""All the stored messages of one queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.storage.entry import TAKEN, QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.journal.writer import JournalWriter
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import Segment

if TYPE_CHECKING:
    from leveret.storage.replica.replicator import LogReplicator
    from leveret.storage.store import Store


@final
class Backlog:
    def __init__(self, store: Store, queue_id: i64, durable: bool) -> None:
        self.store = store
        self.id = queue_id
        self.durable = durable
        self.log: JournalWriter | None = None  # None also while the journal is replayed.
        self.replicator: LogReplicator | None = None  # While this copy leads a replicated queue.
        self.is_replica = False  # Of a replicated queue, which keeps transient messages too.
        self.index: i64 = 0  # Of the last entry in this queue's log.
        self.last_followed_ms: i64 = 0  # When this copy last applied an entry of another leader.
        self.subqueues: dict[int, Subqueue] = {}
        self.ready: i64 = 0  # In the subqueues that are served.
        self.ready_bytes: i64 = 0
        self.damage: DamageError | None = None
        # Called when a read ends, well or badly.
        self.on_progress: Callable[[], None] = do_nothing
        self.on_damage: Callable[[], None] = do_nothing
        self.dropped = False
        self._next_progress: Future | None = None
        self._position_floor: i64 = 0

    def subqueue(self, key: i64) -> Subqueue:
        subqueue = self.subqueues.get(key)
        if subqueue is None:
            subqueue = self.subqueues[key] = Subqueue(self, key, self._position_floor)
        return subqueue

    def committed(self) -> Future:
        """Done when this queue's log is committed up to `index`. On one node, that is synced."""
        shipper = self.replicator
        return self.store.journal.committed() if shipper is None else shipper.committed()

    def raise_position_floor(self, floor: i64) -> None:
        """Number entries and messages from there."""
        self.index, self._position_floor = max(self.index, floor), max(self._position_floor, floor)
        for subqueue in self.subqueues.values():
            subqueue.next_position = max(subqueue.next_position, floor)

    def clear_position_floor(self) -> None:
        """Another copy numbers the messages now, and may have older ones for a new subqueue."""
        self._position_floor = 0

    def convert_to_replica(self) -> Future:
        """Done when the transient messages that it already has are durable."""
        self.is_replica = True
        for subqueue in self.subqueues.values():
            for file in subqueue.make_durable():
                self.store.writer.sync_body(file)
        return self.store.scheduler.spawn(self.store.next_checkpoint())

    def can_drop(self, subqueue: Subqueue) -> bool:
        """Until the subqueue's settles are committed, another leader may bring its messages back."""
        return subqueue.is_empty() and (
            self.replicator is None or self.replicator.has_committed(subqueue)
        )

    def drop_subqueue(self, subqueue: Subqueue) -> None:
        """Only if `can_drop`. A later subqueue with its key reuses no position."""
        self._position_floor = max(self._position_floor, subqueue.next_position)
        del self.subqueues[subqueue.key]
        subqueue.drop()

    def drop(self) -> None:
        if self.dropped:
            return
        self.dropped = True
        if self.log is not None:
            self.log.drop(self.id)
        for subqueue in self.subqueues.values():
            subqueue.drop()
        self.subqueues = {}
        if self.store.backlogs.get(self.id) is self:
            del self.store.backlogs[self.id]
        self.on_progress = self.on_damage = do_nothing
        self.notify_progress()

    def fetch(self, entries: list[QueueEntry]) -> Future:
        """Read back the messages of those taken entries that are in the subqueue of the first."""
        subqueue = entries[0].subqueue
        same_subqueue = [
            entry for entry in entries if entry.subqueue is subqueue and entry.state == TAKEN
        ]
        ended = Future()
        subqueue.open_segment_list().fetch(same_subqueue, ended.resolve)
        return ended

    def fetch_all(self, entries: list[QueueEntry]) -> list[Future]:
        """Like `fetch`, for taken entries of one subqueue, from all of their segments at once."""
        by_segment: dict[Segment, list[QueueEntry]] = {}
        for entry in entries:
            segment = entry.subqueue.open_segment_list().segment_of(entry.position)
            by_segment.setdefault(segment, []).append(entry)
        return [self.fetch(some) for some in by_segment.values()]

    def next_progress(self) -> Future:
        if self._next_progress is None:
            self._next_progress = Future()
        return self._next_progress

    def notify_progress(self) -> None:
        self.on_progress()
        self.wake_readers()

    def wake_readers(self) -> None:
        awaited, self._next_progress = self._next_progress, None
        if awaited is not None:
            awaited.resolve()

    def report_damage(self, damage: DamageError) -> None:
        if self.damage is None:
            self.damage = damage
            self.on_damage()
            self.notify_progress()
