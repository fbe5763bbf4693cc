"""A subqueue whose messages leave by deadline, and those with equal deadlines by position.

Entries in memory form a heap, and each segment has its timetable. While a timetable is being built,
nothing leaves that might be due after one of its messages.
"""

import heapq
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import is_index_building, next_deadline, pop_soonest
from leveret.storage.segments.segment import Segment

_SLACK: Final = 256

_Head = tuple[int, int, Segment]  # A segment, after the deadline and position of its soonest.


@final
class DeadlineQueue:
    def __init__(self, subqueue: Subqueue) -> None:
        self.subqueue = subqueue
        self._heap = subqueue.head.to_list() + subqueue.tail[subqueue.tail_next :]
        self.awaits_read = False  # The backlog reports progress when that has ended.
        self._prune_at: i64 = 0
        self._prune()
        subqueue.deadline_queue = self

    def add(self, entry: QueueEntry) -> None:
        if len(self._heap) >= self._prune_at:
            self._prune()
        heapq.heappush(self._heap, entry)

    def put_back(self, entry: QueueEntry) -> None:
        """Undo `take_due` for one entry."""
        self.subqueue.put_back(entry)
        if entry.state == READY:  # Otherwise it rests, and is in its segment's timetable.
            self.add(entry)

    def take_due(self, now_ms: i64, due: list[QueueEntry], count_max: i64, bytes_max: i64) -> i64:
        """Take overdue entries, in order. Returns a time before which no other is due."""
        self.awaits_read = False
        heads: list[_Head] = []
        shelf = self.subqueue.segment_list
        for segment in [] if shelf is None else shelf.segments:
            if segment.paged_out:
                heads.append(self._head_of(segment, now_ms))
        heapq.heapify(heads)
        while True:
            entry = self._soonest_in_memory()
            deadline_ms: i64 = NEVER
            if entry is not None:
                deadline_ms = entry.deadline_ms
            if heads and (entry is None or _precedes(heads[0], entry)):
                entry, deadline_ms = None, heads[0][0]
            if deadline_ms >= now_ms or len(due) >= count_max or bytes_max <= 0:
                return deadline_ms
            count_before = len(due)
            stored_bytes: i64 = 0  # A body's size says nothing of large headers.
            if entry is not None:
                due.append(heapq.heappop(self._heap))
            else:
                segment = heads[0][2]
                if is_index_building(segment):
                    self.awaits_read = True
                    return deadline_ms
                assert shelf is not None
                stored_bytes = segment.mean_size()
                pop_soonest(shelf, segment, due)
                heapq.heapreplace(heads, self._head_of(segment, now_ms))
            if len(due) > count_before:
                self.subqueue.take_out_of_order(due[-1])
                bytes_max -= max(i64(due[-1].size), stored_bytes)

    def _head_of(self, segment: Segment, now_ms: i64) -> _Head:
        shelf = self.subqueue.segment_list
        assert shelf is not None
        deadline_ms = next_deadline(shelf, segment, now_ms)
        timetable, position = segment.deadline_index, segment.first
        if timetable is not None and not timetable.is_empty():
            position += timetable.next_slot()
        return deadline_ms, position, segment

    def _soonest_in_memory(self) -> QueueEntry | None:
        skipped: i64 = 0
        while self._heap:
            entry = self._heap[0]
            if entry.state == READY:
                return entry
            skipped += 1
            if skipped > _SLACK + (len(self._heap) >> 6):
                self._prune()
            else:
                heapq.heappop(self._heap)
        return None

    def _prune(self) -> None:
        """An entry that has stopped being ready stays in the heap until now."""
        self._heap = [entry for entry in self._heap if entry.state == READY]
        heapq.heapify(self._heap)
        self._prune_at = 2 * len(self._heap) + _SLACK


def _precedes(head: _Head, entry: QueueEntry) -> bool:
    if head[0] == entry.deadline_ms:
        return head[1] < entry.position
    return head[0] < entry.deadline_ms
