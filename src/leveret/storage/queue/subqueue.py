"""One first-in, first-out sequence of a queue's messages, such as those of one priority.

Invariant: a message takes the next position and keeps it until it is removed, and ready messages
leave in order of position. Every change to a durable message is logged in the same call.

`paging.py` says where the messages are kept. The methods that `SubqueueBase` declares are
documented there.
"""

from typing import final

from mypy_extensions import i16, i32, i64

from leveret.message.message import BodyFile, Message
from leveret.storage.catalog.rows import SubqueueRow
from leveret.storage.entry import (
    DELIVERIES_MAX,
    DETACHED,
    FAILURES_MAX,
    ONE_FAILURE,
    READY,
    TAKEN,
    QueueEntry,
    index_of,
)
from leveret.storage.queue.arrivals import TimedSubqueue
from leveret.storage.queue.deadline_heaps import ExpirySearch
from leveret.storage.queue.state import BacklogState
from leveret.storage.segments.deadlines import page_in_overdue
from leveret.storage.subqueue_keys import DELAYED_SUBQUEUES, is_deliverable


@final
class Subqueue(TimedSubqueue):
    """Takes each message from ready to taken to removed, and counts and logs the changes."""

    def __init__(self, backlog: BacklogState, key: i64, next_position: i64) -> None:
        super().__init__(backlog, key, next_position)
        self.is_deliverable = is_deliverable(key)
        if backlog.replicator is not None:
            self.committed_until = next_position
        self.ready: i64 = 0
        self.ready_bytes: i64 = 0
        self.durable_bytes: i64 = 0  # The bodies of durable messages, ready or taken.
        self._taken_durable_bytes: i64 = 0
        self._taken_transient_bytes: i64 = 0
        self._counted_until: i64 = 0  # No delivery from this position on has been counted.
        self.dirty = False  # The next checkpoint includes this subqueue.
        self.head_timestamps: dict[int, int | None] | None = None  # Read from disk, by position.

    def push(
        self, message: Message, deadline_ms: i64, *, durable: bool, deliveries: i32
    ) -> QueueEntry:
        """Append a ready message that arrives now."""
        now_ms = self.resources.scheduler.now_ms
        return self.push_at(now_ms, message, deadline_ms, durable=durable, deliveries=deliveries)

    def push_at(
        self, arrived_ms: i64, message: Message, deadline_ms: i64, *, durable: bool, deliveries: i32
    ) -> QueueEntry:
        """Append a ready message that arrived at that time, which may be UNKNOWN."""
        if self.is_deliverable or self.key in DELAYED_SUBQUEUES:
            self.record_arrival(arrived_ms)
        size = message.size()
        entry = QueueEntry(self, self.next_position, size, deadline_ms)
        entry.message = message
        entry.deliveries = deliveries
        self.next_position += 1
        if len(self.tail) >= self._prune_at:
            self._prune_tail()
        self.tail.append(entry)
        self._charge_memory(entry, message)
        self._count_ready(1, size)
        if message.file is not None:
            self.resources.bodies.retain(message.file)
        if durable or self.backlog.is_replica:
            entry.durable = True
            self.durable_bytes += size
            self.backlog.log_enqueue(entry, message, arrived_ms)
        return entry

    def peek(self) -> QueueEntry | None:
        while self.head.count:
            entry = self.head.first()
            if entry.state != READY:
                self.head.remove_first()
                continue
            if self.segment_list is not None and self.segment_list.paged_out:
                if self.segment_list.has_paged_out_before(entry.position):
                    self.segment_list.load()
                    return None
                if self.head.count == self._read_ahead_at:
                    self.segment_list.load()
            return entry
        if self.segment_list is not None and self.segment_list.paged_out:
            self.segment_list.load()
            return None
        while self.tail_next < len(self.tail):
            entry = self.tail[self.tail_next]
            if entry.state == READY:
                return entry
            self.tail_next += 1
        return None

    def take(self, entry: QueueEntry) -> None:
        """Take the entry that `peek` has just returned."""
        if self.head.count:
            self.head.remove_first()
        else:
            self.tail_next += 1
        self.take_out_of_order(entry)

    def take_out_of_order(self, entry: QueueEntry) -> None:
        entry.state = TAKEN
        self._count_ready(-1, -i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes += i64(entry.size)
        else:
            self._taken_transient_bytes += i64(entry.size)

    def take_expired(self, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        """Take expired entries into `due`, wherever they stand. Return the next deadline."""
        taken_from: i64 = len(due)
        if self._deadline_ms < now_ms:
            if self._expiry_search is None:
                self._expiry_search = ExpirySearch()
            count = self.count_in_memory()
            self._deadline_ms = self._expiry_search.find(self, count, now_ms, due, count_max)
        soonest = self._deadline_ms
        if self.segment_list is not None:
            soonest = min(soonest, page_in_overdue(self.segment_list, now_ms, due, count_max))
        for entry in due[taken_from:]:
            self.take_out_of_order(entry)
        return soonest

    def count_delivery(self, entry: QueueEntry) -> None:
        if entry.delivery_count() < DELIVERIES_MAX:
            self._add_to_counts(entry, 1)

    def count_failure(self, entry: QueueEntry) -> None:
        if not self.dropped and not entry.is_stale() and entry.failure_count() < FAILURES_MAX:
            self._add_to_counts(entry, ONE_FAILURE)

    def has_newer_delivery_count(self, entry: QueueEntry) -> bool:
        return entry.deliveries > 0 and entry.position < self._counted_until

    def remove(self, entry: QueueEntry) -> None:
        if self.dropped or entry.leader_changes != self.leader_changes:
            return
        self._release_entry(entry)
        self._clear_if_unused()
        if self._is_durable(entry):
            self.durable_bytes -= i64(entry.size)
            self._taken_durable_bytes -= i64(entry.size)
            self.log_removed(entry.position, entry.position + 1)
        else:
            self._taken_transient_bytes -= i64(entry.size)

    def put_back(self, entry: QueueEntry) -> None:
        if self.dropped or entry.leader_changes != self.leader_changes:
            return
        entry.state = READY
        self._count_ready(1, i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes -= i64(entry.size)
            self.mark_dirty()  # A clean stop must remember that the message was delivered.
        else:
            self._taken_transient_bytes -= i64(entry.size)
        if not entry.memory_bytes:
            self._mark_paged_out(entry)
            return
        self._track_deadline(entry)
        if self.tail_next < len(self.tail) and self.tail[self.tail_next].position <= entry.position:
            return  # The entry was taken out of order, and is still ahead in the tail.
        self.head.add(entry)

    def purge(self) -> None:
        """Remove every ready message, without reading from disk."""
        for entry in self.all_in_memory():
            if entry.state == READY:
                self._release_entry(entry)
        self.head.clear()
        self._prune_tail()
        kept: list[tuple[i64, i64]] = []  # The ranges of positions that are taken.
        if self.segment_list is not None:
            self.segment_list.remove_paged_out(0, self.next_position)
            kept = self.segment_list.live_runs()
        self._count_ready(-self.ready, -self.ready_bytes)
        self.durable_bytes = self._taken_durable_bytes
        kept.extend([(entry.position, entry.position + 1) for entry in self.tail])
        kept.append((self.next_position, self.next_position))
        position: i64 = 0
        for first, end in kept:
            if position < first:
                self.log_removed(position, first)
            position = end

    def drop(self) -> None:
        """Remove every message, taken ones included. Nothing is logged."""
        for entry in self.head.to_list() + self.tail:
            if entry.state != DETACHED:
                self._release_entry(entry)
        self._credit_memory(self.memory_bytes)  # Taken entries in segments are in neither list.
        self._clear_if_unused()
        if self.segment_list is not None:
            self.segment_list.drop()
            self.segment_list = None
        self._count_ready(-self.ready, -self.ready_bytes)
        self._memory.forget(self)
        self.dropped = True
        self.deadline_heap = None
        self.mark_dirty()

    def mark_dirty(self) -> None:
        if not self.dirty and self.backlog.durable:
            self.dirty = True
            self.resources.dirty_subqueues.append(self)

    def row(self) -> SubqueueRow:
        """Return the subqueue's row for the catalog."""
        return SubqueueRow(
            queue_id=self.backlog.id,
            subqueue=self.key,
            index=self.backlog.index,
            next_position=self.next_position,
            delivered_until=self.delivered_until,
            durable_bytes=self.durable_bytes,
            arrivals=b"" if self.is_empty() else self.packed_runs(),
        )

    def log_removed(self, first: i64, end: i64) -> None:
        """Log that the positions from `first` up to `end` are gone."""
        self.backlog.log_removal(self, first, end, self.durable_bytes)

    # Replaying a log, in recovery or on a follower. No entry is taken meanwhile.

    def replay_removed(self, first: i64, end: i64, durable_bytes: i64) -> None:
        """Remove the positions from `first` up to `end`. Only `finish_replay` counts them."""
        entries = self.head.chunk_from(first)
        while entries and entries[0].position < end:
            self._remove_ready(entries, 0, end)
            entries = self.head.chunk_from(entries[-1].position + 1)
        self._remove_ready(self.tail, index_of(self.tail, first, 0), end)
        self._clear_if_unused()
        if self.segment_list is not None and first < self.in_segments_until:
            self.segment_list.remove_paged_out(first, end)
        self.durable_bytes = durable_bytes
        self.next_position = max(self.next_position, end)

    def replay_deliveries(self, position: i64, deliveries: i32) -> None:
        """Set the delivery count of the message at a position."""
        index = index_of(self.tail, position, 0)
        if index < len(self.tail) and self.tail[index].position == position:
            self.tail[index].deliveries = deliveries
        self._store_deliveries(position, deliveries)

    def finish_replay(self) -> None:
        """Count the ready messages anew."""
        self._prune_tail()
        ready: i64 = len(self.tail)
        if self.segment_list is not None:
            ready += self.segment_list.paged_out
        self._count_ready(ready - self.ready, self.durable_bytes - self.ready_bytes)

    # Becoming a replica, and changes of leader

    def make_durable(self) -> list[BodyFile]:
        """Make transient messages durable as of the next checkpoint. Return the body files."""
        self._taken_durable_bytes += self._taken_transient_bytes
        self._taken_transient_bytes = 0
        counted = self.durable_bytes
        self.durable_bytes = self.ready_bytes + self._taken_durable_bytes
        if self.durable_bytes > counted:
            # Removals now log a count that is too high if a crash comes before the checkpoint.
            # One that raises the count tells recovery so, and must not be merged with the next.
            self.log_removed(0, 0)
            self.resources.writer.stop_merging()
        self.mark_dirty()
        files: list[BodyFile] = []
        for entry in self.tail:
            entry.durable = True
            if entry.message is not None and entry.message.file is not None:
                files.append(entry.message.file)
        for segment in self.segments():
            segment.make_durable()
            files.extend(segment.bodies.values())
        return files

    def requeue_all(self) -> None:
        """Make every message ready again. Taken entries become stale, and have no more effect."""
        self.leader_changes = i16((i64(self.leader_changes) + 1) & 0x7FFF)
        self.deadline_heap = None
        self._expiry_search = None
        for entry in self.head.to_list():
            if entry.state == READY and entry.position < self.in_segments_until:
                self._mark_paged_out(entry)
        unstored = [entry for entry in self.tail if entry.state != DETACHED]
        self.head.clear()
        self.tail, self.tail_next = [], 0
        stale_bytes = self.memory_bytes  # After the loop: the taken entries in segments.
        for old in unstored:
            stale_bytes -= i64(old.memory_bytes)
            entry = QueueEntry(self, old.position, i64(old.size), old.deadline_ms)
            entry.message, entry.memory_bytes = old.message, old.memory_bytes
            entry.deliveries, entry.durable = old.deliveries, old.durable
            old.message, old.memory_bytes, old.state = None, 0, TAKEN
            self.tail.append(entry)
        self._credit_memory(stale_bytes)
        if self.segment_list is not None:
            self.segment_list.page_out_all()
        self._deadline_ms = self._taken_durable_bytes = self._taken_transient_bytes = 0
        self.finish_replay()

    def _is_durable(self, entry: QueueEntry) -> bool:
        # `make_durable` cannot set the flag of an entry that is taken and already in a segment.
        return entry.durable or self.backlog.is_replica

    def _count_ready(self, messages: i64, size: i64) -> None:
        self.ready += messages
        self.ready_bytes += size
        if self.is_deliverable:
            self.backlog.ready += messages
            self.backlog.ready_bytes += size

    def _remove_ready(self, entries: list[QueueEntry], index: i64, end_position: i64) -> None:
        while index < len(entries) and entries[index].position < end_position:
            if entries[index].state == READY:
                self._release_entry(entries[index])
            index += 1

    def _add_to_counts(self, entry: QueueEntry, amount: i32) -> None:
        entry.deliveries += amount
        self._store_deliveries(entry.position, entry.deliveries)
        if self._is_durable(entry):
            self.backlog.log_deliveries(self, entry.position, entry.deliveries)

    def _store_deliveries(self, position: i64, deliveries: i32) -> None:
        """Record a new delivery count in the message's segment, if it is in one."""
        self._counted_until = max(self._counted_until, position + 1)
        segment_list = self.segment_list
        if segment_list is not None and segment_list.segments and position < self.in_segments_until:
            segment = segment_list.segment_of(position)
            if 0 <= position - segment.first < segment.span:
                segment.set_deliveries(position - segment.first, deliveries)
