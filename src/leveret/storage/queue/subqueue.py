"""One first-in, first-out run of a queue's messages, with its middle on disk.

Every message gets the next position, and keeps it. Ready messages leave in order of position:

- `fresh` holds every entry that is not yet in a segment. Those from `fresh_at` were never taken.
- `front` holds ready entries that were read back or returned.
- The shelf has a mark for each ready message that is in neither.

An entry that stops being ready in the middle of a list stays there, and is skipped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i16, i32, i64

from leveret.message.message import BodyFile, Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, SETTLED, TAKEN, QueueEntry, index_of
from leveret.storage.queue.expiry_search import ExpirySearch
from leveret.storage.queue.sorted_entries import SortedEntries
from leveret.storage.segments.deadlines import page_in_overdue
from leveret.storage.segments.segment_list import SegmentList
from leveret.storage.subqueue_keys import is_deliverable

if TYPE_CHECKING:
    from leveret.storage.queue.backlog import Backlog
    from leveret.storage.queue.deadline_queue import DeadlineQueue

_PRUNE_AT_MIN: Final = 64
_ENTRIES_PER_SLICE: Final = 256


@final
class Subqueue:
    def __init__(self, backlog: Backlog, key: i64, next_position: i64) -> None:
        self.backlog = backlog
        self._memory = backlog.store.memory
        self.key = key
        self.is_deliverable = is_deliverable(key)
        self.next_position = next_position
        self.delivered_until: i64 = 0  # Whatever is ready before this position is a redelivery.
        self.expires_from: i64 = 0  # No message before this position expires.
        # A replicated queue delivers nothing from this position on.
        self.committed_until: i64 = NEVER if backlog.replicator is None else next_position
        self.generation: i16 = 0
        self.ready: i64 = 0
        self.ready_bytes: i64 = 0
        self.durable_bytes: i64 = 0  # Ready or taken.
        self._taken_durable_bytes: i64 = 0
        self._taken_transient_bytes: i64 = 0
        self._counted_until: i64 = 0  # No delivery from this position on has been counted.
        self.memory_bytes: i64 = 0  # Of the messages in memory.
        self.is_in_budget = False  # The memory budget knows this subqueue.
        self.dirty = False  # The next checkpoint knows this subqueue.
        self.dropped = False
        self.segment_list: SegmentList | None = None
        self.deadline_queue: DeadlineQueue | None = None
        self.removed_segments: list[int] = []  # Their first positions, until a checkpoint.
        self.stored_until: i64 = next_position
        self.tail: list[QueueEntry] = []
        self.tail_next: i64 = 0
        self._prune_at: i64 = _PRUNE_AT_MIN
        self.head = SortedEntries()
        self._refill_at: i64 = 0
        self._deadline_ms: i64 = NEVER  # No ready entry in memory is due before this.
        self._overdue: ExpirySearch | None = None

    def push(
        self, message: Message, deadline_ms: i64, durable: bool, deliveries: i32
    ) -> QueueEntry:
        size = message.size()
        entry = QueueEntry(self, self.next_position, size, deadline_ms)
        entry.message = message
        entry.deliveries = deliveries
        self.next_position += 1
        if len(self.tail) >= self._prune_at:
            self._prune()
        self.tail.append(entry)
        self._charge_memory(entry, message)
        self._count(1, size)
        if message.file is not None:
            self.backlog.store.bodies.retain(message.file)
        if durable or self.backlog.is_replica:
            entry.durable = True
            self.durable_bytes += size
            log = self.backlog.log
            if log is not None:
                log.enqueue(entry, message)
        return entry

    def peek(self) -> QueueEntry | None:
        """The next ready entry. None if there is none, or if it is still being read."""
        shelf, front = self.segment_list, self.head
        while front.count:
            entry = front.first()
            if entry.state != READY:
                front.remove_first()
                continue
            if shelf is not None and shelf.paged_out:
                if shelf.has_paged_out_before(entry.position):
                    shelf.load()
                    return None
                if front.count == self._refill_at:
                    shelf.load()
            return entry
        if shelf is not None and shelf.paged_out:
            shelf.load()
            return None
        while self.tail_next < len(self.tail):
            entry = self.tail[self.tail_next]
            if entry.state == READY:
                return entry
            self.tail_next += 1
        return None

    def take(self, entry: QueueEntry) -> None:
        """Take the entry that `peek` just gave."""
        if self.head.count:
            self.head.remove_first()
        else:
            self.tail_next += 1
        self.take_out_of_order(entry)

    def take_out_of_order(self, entry: QueueEntry) -> None:
        """Take a ready entry from wherever it stands."""
        entry.state = TAKEN
        self._count(-1, -i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes += i64(entry.size)
        else:
            self._taken_transient_bytes += i64(entry.size)

    def release_message(self, entry: QueueEntry) -> None:
        """Let a taken entry go of its message, if that can be read again."""
        if (
            entry.position < self.stored_until
            and entry.generation == self.generation
            and not self.dropped
        ):
            self._release(entry)
            self._clear_if_unused()

    def page_out_entry(self, entry: QueueEntry) -> None:
        """Let a ready entry that is not needed soon leave memory, if it is in a segment."""
        if entry.position < self.stored_until:
            self._page_out(entry)

    def count_delivery(self, entry: QueueEntry) -> None:
        entry.deliveries += 1
        self._record_deliveries(entry.position, entry.deliveries)
        log = self.backlog.log
        if log is not None and self._is_durable(entry):
            log.deliver(entry)

    def has_newer_delivery_count(self, entry: QueueEntry) -> bool:
        """Whether its count of deliveries may be above the one that it was enqueued with."""
        return entry.deliveries > 0 and entry.position < self._counted_until

    def settle(self, entry: QueueEntry) -> None:
        """A taken entry is gone for good."""
        if self.dropped or entry.generation != self.generation:
            return
        self._forget(entry)
        self._clear_if_unused()
        if self._is_durable(entry):
            self.durable_bytes -= i64(entry.size)
            self._taken_durable_bytes -= i64(entry.size)
            self._log_settled(entry.position, entry.position + 1)
        else:
            self._taken_transient_bytes -= i64(entry.size)

    def put_back(self, entry: QueueEntry) -> None:
        """A taken entry is ready again, at its old position. The caller must let go of it."""
        if self.dropped or entry.generation != self.generation:
            return
        entry.state = READY
        self._count(1, i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes -= i64(entry.size)
            self.mark_dirty()  # So that a clean stop remembers that it was delivered.
        else:
            self._taken_transient_bytes -= i64(entry.size)
        if not entry.memory_bytes:
            self._page_out(entry)
            return
        self._track_deadline(entry)
        if self.tail_next < len(self.tail) and self.tail[self.tail_next].position <= entry.position:
            return  # It was withdrawn, and still stands where it stood.
        self.head.add(entry)

    def add_loaded(self, entries: list[QueueEntry]) -> None:
        if not entries:
            return
        for entry in entries:
            assert entry.message is not None
            self._charge_memory(entry, entry.message)
            self.head.add(entry)
        self._refill_at = len(entries) * 3 // 4

    def take_expired(self, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        """Take ready entries that are overdue, wherever they stand. Returns the next deadline."""
        taken_from: i64 = len(due)
        if self._deadline_ms < now_ms:
            if self._overdue is None:
                self._overdue = ExpirySearch()
            self._deadline_ms = self._overdue.find(self, now_ms, due, count_max)
        soonest = self._deadline_ms
        if self.segment_list is not None:
            soonest = min(soonest, page_in_overdue(self.segment_list, now_ms, due, count_max))
        for entry in due[taken_from:]:
            self.take_out_of_order(entry)
        return soonest

    def is_empty(self) -> bool:
        """Whether no message is ready or taken."""
        return not self.memory_bytes and (
            self.segment_list is None or not self.segment_list.segments
        )

    def count_in_memory(self) -> i64:
        return i64(len(self.tail)) + self.head.count

    def in_memory_from(self, position: i64) -> list[QueueEntry]:
        """The next few entries in memory from a position. Some may no longer be ready."""
        entries = self.head.chunk_from(position)
        if entries:
            return entries
        index = index_of(self.tail, position, self.tail_next)
        return self.tail[index : index + _ENTRIES_PER_SLICE]

    def purge(self) -> None:
        """Settle all that is ready. Nothing is read from disk."""
        for entry in self.head.to_list() + self.tail[self.tail_next :]:
            if entry.state == READY:
                self._forget(entry)
        self.head.clear()
        self._prune()
        kept: list[tuple[i64, i64]] = []
        if self.segment_list is not None:
            self.segment_list.settle_paged_out(0, self.next_position)
            kept = self.segment_list.live_runs()
        self._count(-self.ready, -self.ready_bytes)
        self.durable_bytes = self._taken_durable_bytes
        kept.extend([(entry.position, entry.position + 1) for entry in self.tail])
        kept.append((self.next_position, self.next_position))
        position: i64 = 0
        for first, end in kept:
            if position < first:
                self._log_settled(position, first)
            position = end

    def drop(self) -> None:
        """Let go of everything, taken entries included."""
        for entry in self.head.to_list() + self.tail:
            if entry.state != SETTLED:
                self._forget(entry)
        self._write_off(self.memory_bytes)
        self._clear_if_unused()
        if self.segment_list is not None:
            self.segment_list.drop()
            self.segment_list = None
        self._count(-self.ready, -self.ready_bytes)
        self._memory.forget(self)
        self.dropped = True
        self.deadline_queue = None
        self.mark_dirty()

    def mark_dirty(self) -> None:
        if not self.dirty and self.backlog.durable:
            self.dirty = True
            self.backlog.store.checkpointer.include(self)

    def has_unstored_durable(self) -> bool:
        return any(entry.durable and entry.state != SETTLED for entry in self.tail)

    def write_to_segments(self, weight_max: i64, keep_until_ms: i64 = 0) -> bool:
        """Move the oldest entries that are in no segment to one. False if the disk is full.

        Those of an agenda that are due before `keep_until_ms` stay in memory as well.
        """
        fresh = self.tail
        untaken_from = self.next_position
        if self.tail_next < len(fresh):
            untaken_from = fresh[self.tail_next].position
        chosen: list[QueueEntry] = []
        count: i64 = 0
        while count < len(fresh) and weight_max > 0:
            if fresh[count].state != SETTLED:
                chosen.append(fresh[count])
                weight_max -= i64(fresh[count].memory_bytes)
            count += 1
        stored: i64 = 0
        while stored < len(chosen):
            stop = self.open_segment_list().append(chosen, stored)
            if stop == stored:
                count = index_of(fresh, chosen[stored].position, 0)
                break
            self.stored_until = chosen[stop - 1].position + 1
            for index in range(stored, stop):
                entry = chosen[index]
                if entry.state == TAKEN:
                    self._release(entry)
                elif entry.position < untaken_from:
                    continue
                elif self.deadline_queue is not None and entry.deadline_ms < keep_until_ms:
                    self.head.add(entry)
                else:
                    self._page_out(entry)
            stored = stop
        del fresh[:count]
        self.tail_next = max(self.tail_next - count, i64(0))
        self._clear_if_unused()
        return stored == len(chosen)

    def page_out(self, weight_max: i64) -> bool:
        """Give back memory, from the far end first. False if the disk is full."""
        goal = self.memory_bytes - weight_max
        written = self.write_to_segments(weight_max)
        if self.memory_bytes <= goal:
            return written
        front = self.head.to_list()
        self.head.clear()
        for entry in front:
            if entry.state == READY and entry.position < self.stored_until:
                self._page_out(entry)
            elif entry.state == READY:
                self.head.add(entry)
        if front and self.segment_list is not None:
            self.segment_list.shrink_read_ahead()
        return written

    def open_segment_list(self) -> SegmentList:
        if self.segment_list is None:
            self.segment_list = SegmentList(self)
        return self.segment_list

    def make_durable(self) -> list[BodyFile]:
        """Its transient messages too, once a checkpoint has passed. Returns its body files."""
        self._taken_durable_bytes += self._taken_transient_bytes
        self._taken_transient_bytes = 0
        self.durable_bytes = self.ready_bytes + self._taken_durable_bytes
        self.mark_dirty()
        files: list[BodyFile] = []
        for entry in self.tail:
            entry.durable = True
            if entry.message is not None and entry.message.file is not None:
                files.append(entry.message.file)
        for segment in [] if self.segment_list is None else self.segment_list.segments:
            segment.make_durable()
            files.extend(segment.bodies.values())
        return files

    def requeue_all(self) -> None:
        """Every message is ready again. Whoever still has a taken entry can do nothing with it."""
        self.generation = i16((i64(self.generation) + 1) & 0x7FFF)
        self.deadline_queue = None
        self._overdue = None
        for entry in self.head.to_list():
            if entry.state == READY and entry.position < self.stored_until:
                self._page_out(entry)
        unstored = [entry for entry in self.tail if entry.state != SETTLED]
        self.head.clear()
        self.tail, self.tail_next = [], 0
        held_weight = self.memory_bytes
        for old in unstored:
            held_weight -= i64(old.memory_bytes)
            entry = QueueEntry(self, old.position, i64(old.size), old.deadline_ms)
            entry.message, entry.memory_bytes = old.message, old.memory_bytes
            entry.deliveries, entry.durable = old.deliveries, old.durable
            old.message, old.memory_bytes, old.state = None, 0, TAKEN
            self.tail.append(entry)
        self._write_off(held_weight)
        if self.segment_list is not None:
            self.segment_list.page_out_all()
        self._deadline_ms = self._taken_durable_bytes = self._taken_transient_bytes = 0
        if self.is_empty():  # A crash may have lost what `make_durable` had already counted.
            self.durable_bytes = 0
        self.finish_replay()

    def replay_settled(self, first: i64, end: i64, durable_bytes: i64) -> None:
        entries = self.head.chunk_from(first)
        while entries and entries[0].position < end:
            self._forget_ready(entries, 0, end)
            entries = self.head.chunk_from(entries[-1].position + 1)
        self._forget_ready(self.tail, index_of(self.tail, first, 0), end)
        self._clear_if_unused()
        if self.segment_list is not None and first < self.stored_until:
            self.segment_list.settle_paged_out(first, end)
        self.durable_bytes = durable_bytes

    def replay_deliveries(self, position: i64, deliveries: i32) -> None:
        index = index_of(self.tail, position, 0)
        if index < len(self.tail) and self.tail[index].position == position:
            self.tail[index].deliveries = deliveries
        self._record_deliveries(position, deliveries)

    def finish_replay(self) -> None:
        self._prune()
        ready: i64 = len(self.tail)
        if self.segment_list is not None:
            ready += self.segment_list.paged_out
        self._count(ready - self.ready, self.durable_bytes - self.ready_bytes)

    def _is_durable(self, entry: QueueEntry) -> bool:
        """One that was taken when its queue became a copy has not been told."""
        return entry.durable or self.backlog.is_replica

    def _write_off(self, weight: i64) -> None:
        """Of taken entries in segments, whose holders can no longer give it back."""
        self.memory_bytes -= weight
        self._memory.used -= weight

    def _count(self, messages: i64, size: i64) -> None:
        self.ready += messages
        self.ready_bytes += size
        if self.is_deliverable:
            self.backlog.ready += messages
            self.backlog.ready_bytes += size

    def _charge_memory(self, entry: QueueEntry, message: Message) -> None:
        weight = message.memory_bytes()
        entry.memory_bytes = i32(weight)
        self.memory_bytes += weight
        self._memory.add(self, weight)
        if entry.deadline_ms != NEVER:
            if self.deadline_queue is not None:
                self.deadline_queue.add(entry)
            else:
                self._track_deadline(entry)

    def _track_deadline(self, entry: QueueEntry) -> None:
        if entry.deadline_ms < self._deadline_ms:
            self._deadline_ms = entry.deadline_ms
        if self._overdue is not None:
            self._overdue.on_ready(entry)

    def _release(self, entry: QueueEntry) -> None:
        self.memory_bytes -= i64(entry.memory_bytes)
        self._memory.used -= i64(entry.memory_bytes)
        entry.memory_bytes = 0
        entry.message = None

    def _page_out(self, entry: QueueEntry) -> None:
        self.open_segment_list().page_out(entry)
        self._release(entry)
        entry.state = SETTLED  # Only this object is; a mark stands for the message.

    def _forget(self, entry: QueueEntry) -> None:
        message = entry.message
        if entry.position < self.stored_until:
            self.open_segment_list().settle(entry)
        elif message is not None and message.file is not None:
            self.backlog.store.bodies.release(message.file)
        self._release(entry)
        entry.state = SETTLED

    def _forget_ready(self, entries: list[QueueEntry], index: i64, end_position: i64) -> None:
        while index < len(entries) and entries[index].position < end_position:
            if entries[index].state == READY:
                self._forget(entries[index])
            index += 1

    def _log_settled(self, first: i64, end: i64) -> None:
        log = self.backlog.log
        if log is not None:
            log.settle(self, first, end)

    def _record_deliveries(self, position: i64, deliveries: i32) -> None:
        self._counted_until = max(self._counted_until, position + 1)
        shelf = self.segment_list
        if shelf is not None and shelf.segments and position < self.stored_until:
            segment = shelf.segment_of(position)
            if 0 <= position - segment.first < segment.span:
                segment.set_deliveries(position - segment.first, deliveries)

    def _clear_if_unused(self) -> None:
        if not self.memory_bytes:
            self.tail.clear()
            self.tail_next = 0
            self._overdue = None
            if self.head.count:
                self.head.clear()

    def _prune(self) -> None:
        fresh = self.tail
        kept: i64 = 0
        kept_taken: i64 = 0
        for index in range(i64(len(fresh))):
            if fresh[index].state != SETTLED:
                if kept != index:
                    fresh[kept] = fresh[index]
                kept += 1
                if index < self.tail_next:
                    kept_taken = kept
        del fresh[kept:]
        self.tail_next = kept_taken
        self._prune_at = 2 * kept + _PRUNE_AT_MIN
