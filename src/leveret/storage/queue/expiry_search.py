"""Finds the overdue entries that a subqueue has in memory, without looking at all of them each time."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry

if TYPE_CHECKING:
    from leveret.storage.queue.subqueue import Subqueue

_SAMPLE_STRIDE: Final = 16
_SHARE_IN_HEAP: Final = 16  # One entry in this many.
_HEAP_SLACK: Final = 64


@final
class ExpirySearch:
    """Keeps the entries that are due soonest in a heap, and scans the subqueue when that runs out.

    So a message that is consumed long before its deadline never enters a heap.
    """

    def __init__(self) -> None:
        self._heap: list[
            QueueEntry
        ] = []  # It may hold an entry twice, or one that is no longer ready.
        self._heap_length_max: i64 = 0
        self._horizon_ms: i64 = 0  # Every ready entry that is due before this is in the heap.
        self._scan_from: i64 = 0  # The position at which the last scan filled its batch.

    def on_ready(self, entry: QueueEntry) -> None:
        if entry.deadline_ms < self._horizon_ms:
            if len(self._heap) < self._heap_length_max:
                heapq.heappush(self._heap, entry)
            else:
                self._heap, self._horizon_ms = [], 0

    def find(self, subqueue: Subqueue, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        """Add overdue entries to `due`, until it has `count_max`. The caller must take them.

        Returns a time before which no other entry is due.
        """
        if now_ms <= self._horizon_ms:
            return self._pop(subqueue, now_ms, due, count_max)
        self._heap, self._horizon_ms = [], 0
        return self._scan(subqueue, now_ms, due, count_max)

    def _pop(self, subqueue: Subqueue, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        heap = self._heap
        while heap:
            entry = heap[0]
            is_repeat = len(due) > 0 and due[-1] is entry
            if entry.state == READY and entry.position >= subqueue.expires_from and not is_repeat:
                if entry.deadline_ms >= now_ms or len(due) >= count_max:
                    return entry.deadline_ms
                due.append(entry)
            heapq.heappop(heap)
        return self._horizon_ms

    def _scan(self, subqueue: Subqueue, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        """Like `find`, by a scan. It resumes the last one, so a mass expiry takes one pass."""
        later: list[QueueEntry] = []
        for low, high in ((self._scan_from, i64(NEVER)), (i64(0), self._scan_from)):
            entries = subqueue.in_memory_from(max(low, subqueue.expires_from))
            while entries and entries[0].position < high:
                for entry in entries:
                    if entry.state != READY or entry.position >= high or entry.deadline_ms == NEVER:
                        continue
                    if entry.deadline_ms >= now_ms:
                        later.append(entry)
                    elif len(due) < count_max:
                        due.append(entry)
                    else:
                        self._scan_from = entry.position
                        return entry.deadline_ms
                entries = subqueue.in_memory_from(entries[-1].position + 1)
        self._scan_from = 0
        self._fill_heap(later, subqueue.count_in_memory() // _SHARE_IN_HEAP)
        return self._heap[0].deadline_ms if self._heap else self._horizon_ms

    def _fill_heap(self, entries: list[QueueEntry], count: i64) -> None:
        """Keep about that many of the entries, those that are due soonest."""
        self._horizon_ms = NEVER
        if len(entries) > count:
            sample = sorted([entry.deadline_ms for entry in entries[::_SAMPLE_STRIDE]])
            self._horizon_ms = sample[count // _SAMPLE_STRIDE]
        self._heap = [entry for entry in entries if entry.deadline_ms < self._horizon_ms]
        heapq.heapify(self._heap)
        self._heap_length_max = len(self._heap) + count + _HEAP_SLACK
