"""Takes a subqueue's messages in order of deadline, and of position where deadlines are equal.

This merges a heap of the entries in memory with the deadline index of each segment. While an index
is being built, no message is taken that might be due after one of that segment's.
"""

import heapq
from typing import final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.queue.deadline_heaps import DeadlineHeap
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import is_index_building, next_deadline, pop_soonest
from leveret.storage.segments.segment import Segment

# The deadline and position of a segment's soonest paged-out message, then the segment.
_Soonest = tuple[int, int, Segment]


@final
class DeadlineQueue:
    """A view of a subqueue of delayed messages as a priority queue."""

    def __init__(self, subqueue: Subqueue) -> None:
        self.subqueue = subqueue
        self._heap = subqueue.deadline_heap = DeadlineHeap(subqueue.all_in_memory())
        # Whether `take_due` stopped to wait for a read. The backlog reports when that has ended.
        self.awaits_read = False

    def put_back(self, entry: QueueEntry) -> None:
        """Undo `take_due` for one entry."""
        self.subqueue.put_back(entry)
        if entry.state == READY:  # Otherwise it is paged out, and in its segment's index.
            self._heap.add(entry)

    def take_due(self, now_ms: i64, due: list[QueueEntry], count_max: i64, bytes_max: i64) -> i64:
        """Take overdue entries into `due`, in order. Return a time before which no other is due."""
        self.awaits_read = False
        on_disk = [
            self._soonest_in(segment, now_ms)
            for segment in self.subqueue.segments()
            if segment.paged_out
        ]
        heapq.heapify(on_disk)
        while True:
            entry = self._heap.peek()
            deadline_ms: i64 = NEVER
            if entry is not None:
                deadline_ms = entry.deadline_ms
            if on_disk and (entry is None or _precedes(on_disk[0], entry)):
                entry, deadline_ms = None, on_disk[0][0]
            if deadline_ms >= now_ms or len(due) >= count_max or bytes_max <= 0:
                return deadline_ms
            count_before = len(due)
            stored_bytes: i64 = 0  # A body's size says nothing of large headers.
            if entry is not None:
                due.append(self._heap.pop())
            else:
                segment = on_disk[0][2]
                if is_index_building(segment):
                    self.awaits_read = True
                    return deadline_ms
                stored_bytes = segment.mean_size()
                pop_soonest(self.subqueue.open_segment_list(), segment, due)
                heapq.heapreplace(on_disk, self._soonest_in(segment, now_ms))
            if len(due) > count_before:
                self.subqueue.take_out_of_order(due[-1])
                bytes_max -= max(i64(due[-1].size), stored_bytes)

    def _soonest_in(self, segment: Segment, now_ms: i64) -> _Soonest:
        deadline_ms = next_deadline(self.subqueue.open_segment_list(), segment, now_ms)
        index, position = segment.deadline_index, segment.first
        if index is not None and not index.is_empty():
            position += index.next_slot()
        return deadline_ms, position, segment


def _precedes(soonest: _Soonest, entry: QueueEntry) -> bool:
    if soonest[0] == entry.deadline_ms:
        return soonest[1] < entry.position
    return soonest[0] < entry.deadline_ms
