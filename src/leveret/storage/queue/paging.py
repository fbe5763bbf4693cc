"""Where a subqueue's messages are: in memory at both ends, and in segments between.

Invariant: a message is in a segment exactly if its position is below `in_segments_until`, and a
ready message is in exactly one of three places.

- `tail` has an entry for every message that is in no segment. Those from index `tail_next` on have
  never been taken in order.
- `head` has the ready entries that were read from a segment or put back. One that was put back
  before it reached a segment is also in `tail`, before `tail_next`.
- `segment_list` flags every other ready message as paged out.

An entry that stops being ready in the middle of a list stays there, and is skipped.
"""

from typing import Final

from mypy_extensions import i32, i64

from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import DETACHED, READY, TAKEN, QueueEntry, SubqueueBase, index_of
from leveret.storage.queue.deadline_heaps import DeadlineHeap, ExpirySearch
from leveret.storage.queue.sorted_entries import SortedEntries
from leveret.storage.queue.state import BacklogState
from leveret.storage.segments.reader import SegmentReader
from leveret.storage.segments.segment import Segment
from leveret.storage.segments.segment_list import SegmentList

_PRUNE_AT_MIN: Final = 64
_ENTRIES_PER_SLICE: Final = 256


class PagedSubqueue(SubqueueBase):
    """The half of `Subqueue` that moves messages between memory and segments."""

    def __init__(self, backlog: BacklogState, key: i64, next_position: i64) -> None:
        super().__init__(key, next_position)
        self.backlog = backlog
        self.resources = backlog.resources
        self._memory = backlog.resources.memory
        self.head = SortedEntries()
        self.segment_list: SegmentList | None = None
        self.tail: list[QueueEntry] = []
        self.tail_next: i64 = 0
        self.in_segments_until: i64 = next_position
        self.deadline_heap: DeadlineHeap | None = None  # Set while a `DeadlineQueue` takes from it.
        self._expiry_search: ExpirySearch | None = None
        self._deadline_ms: i64 = NEVER  # No ready entry in memory is due before this.
        self._prune_at: i64 = _PRUNE_AT_MIN  # The length of `tail` at which it is next pruned.
        self._read_ahead_at: i64 = 0  # The length of `head` at which the next load starts.

    def open_segment_list(self) -> SegmentList:
        """Return `segment_list`, which is created on first use."""
        if self.segment_list is None:
            backlog, resources = self.backlog, self.resources
            reader = SegmentReader(resources.reader, backlog)
            self.segment_list = SegmentList(
                backlog.id, self, resources.segment_files, resources.bodies, reader
            )
        return self.segment_list

    def segments(self) -> list[Segment]:
        return [] if self.segment_list is None else self.segment_list.segments

    def is_empty(self) -> bool:
        """Return whether no message is ready or taken."""
        segment_list = self.segment_list
        return not self.memory_bytes and (segment_list is None or not segment_list.segments)

    def has_journal_only_messages(self) -> bool:
        """Return whether a durable message is in no segment, so that only the journal has it."""
        return any(entry.durable and entry.state != DETACHED for entry in self.tail)

    def count_in_memory(self) -> i64:
        return i64(len(self.tail)) + self.head.count

    def all_in_memory(self) -> list[QueueEntry]:
        """Return a list with every ready entry in memory, in order. Some may not be ready."""
        return self.head.to_list() + self.tail[self.tail_next :]

    def in_memory_from(self, position: i64) -> list[QueueEntry]:
        entries = self.head.chunk_from(position)
        if entries:
            return entries
        index = index_of(self.tail, position, self.tail_next)
        return self.tail[index : index + _ENTRIES_PER_SLICE]

    def add_loaded(self, entries: list[QueueEntry]) -> None:
        if not entries:
            return
        for entry in entries:
            assert entry.message is not None
            self._charge_memory(entry, entry.message)
            self.head.add(entry)
        self._read_ahead_at = len(entries) * 3 // 4

    def release_message(self, entry: QueueEntry) -> None:
        is_in_segment = entry.position < self.in_segments_until
        if is_in_segment and entry.leader_changes == self.leader_changes and not self.dropped:
            if self.backlog.keeps_delivered and self._memory.used < self._memory.ceiling >> 1:
                return
            self._free_message(entry)
            self._clear_if_unused()

    def page_out_entry(self, entry: QueueEntry) -> None:
        if entry.position < self.in_segments_until:
            self._mark_paged_out(entry)

    def page_out(self, bytes_max: i64) -> bool:
        goal = self.memory_bytes - bytes_max
        written = self.write_to_segments(bytes_max)
        if self.memory_bytes <= goal:
            return written
        head = self.head.to_list()
        self.head.clear()
        for entry in head:
            if entry.state == READY and entry.position < self.in_segments_until:
                self._mark_paged_out(entry)
            elif entry.state == READY:
                self.head.add(entry)
        if head and self.segment_list is not None:
            self.segment_list.shrink_read_ahead()
        return written

    def write_to_segments(self, bytes_max: i64, keep_until_ms: i64 = 0) -> bool:
        """Move about `bytes_max` from the tail to segments. Return False if the disk is full.

        Delayed messages that are due before `keep_until_ms` stay in memory as well.
        """
        tail = self.tail
        untaken_from = self.next_position
        if self.tail_next < len(tail):
            untaken_from = tail[self.tail_next].position
        chosen: list[QueueEntry] = []
        count: i64 = 0
        while count < len(tail) and bytes_max > 0:
            if tail[count].state != DETACHED:
                chosen.append(tail[count])
                bytes_max -= i64(tail[count].memory_bytes)
            count += 1
        stored: i64 = 0
        while stored < len(chosen):
            stop = self.open_segment_list().append(chosen, stored)
            if stop == stored:
                count = index_of(tail, chosen[stored].position, 0)
                break
            self.in_segments_until = chosen[stop - 1].position + 1
            for index in range(stored, stop):
                entry = chosen[index]
                if entry.state == TAKEN:
                    self._free_message(entry)
                elif entry.position < untaken_from:
                    continue  # The entry was put back, and stays in `head`.
                elif self.deadline_heap is not None and entry.deadline_ms < keep_until_ms:
                    self.head.add(entry)
                else:
                    self._mark_paged_out(entry)
            stored = stop
        del tail[:count]
        self.tail_next = max(self.tail_next - count, i64(0))
        self._clear_if_unused()
        return stored == len(chosen)

    def _charge_memory(self, entry: QueueEntry, message: Message) -> None:
        """Account for a ready entry that has just come into memory."""
        size = message.memory_bytes()
        entry.memory_bytes = i32(size)
        self.memory_bytes += size
        self._memory.add(self, size)
        if entry.deadline_ms != NEVER:
            if self.deadline_heap is not None:
                self.deadline_heap.add(entry)
            else:
                self._track_deadline(entry)

    def _track_deadline(self, entry: QueueEntry) -> None:
        if entry.deadline_ms < self._deadline_ms:
            self._deadline_ms = entry.deadline_ms
        if self._expiry_search is not None:
            self._expiry_search.on_ready(entry)

    def _credit_memory(self, size: i64) -> None:
        self.memory_bytes -= size
        self._memory.used -= size

    def _free_message(self, entry: QueueEntry) -> None:
        self._credit_memory(i64(entry.memory_bytes))
        entry.memory_bytes = 0
        entry.message = None

    def _mark_paged_out(self, entry: QueueEntry) -> None:
        self.open_segment_list().page_out(entry)
        self._free_message(entry)
        entry.state = DETACHED  # The message stays in its segment.

    def _release_entry(self, entry: QueueEntry) -> None:
        """Remove a message from memory and from its segment. The caller updates the counts."""
        message = entry.message
        if entry.position < self.in_segments_until:
            self.open_segment_list().remove(entry)
        elif message is not None and message.file is not None:
            self.resources.bodies.release(message.file)
        self._free_message(entry)
        entry.state = DETACHED

    def _clear_if_unused(self) -> None:
        """Empty the lists if they hold only finished entries."""
        if not self.memory_bytes:
            self.tail.clear()
            self.tail_next = 0
            self._expiry_search = None
            if self.head.count:
                self.head.clear()

    def _prune_tail(self) -> None:
        tail = self.tail
        kept: i64 = 0
        kept_taken: i64 = 0
        for index in range(i64(len(tail))):
            if tail[index].state != DETACHED:
                if kept != index:
                    tail[kept] = tail[index]
                kept += 1
                if index < self.tail_next:
                    kept_taken = kept
        del tail[kept:]
        self.tail_next = kept_taken
        self._prune_at = 2 * kept + _PRUNE_AT_MIN
