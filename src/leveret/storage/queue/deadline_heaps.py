"""Two ways to find the entries in memory that are due soonest.

Every delayed message leaves by its deadline, so `DeadlineHeap` holds them all. Most messages with a
TTL are consumed long before it, so `ExpirySearch` keeps only a few of them in a heap.
"""

import heapq
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry, SubqueueBase

_PRUNE_SLACK: Final = 256

_SAMPLE_STRIDE: Final = 16
_SHARE_IN_HEAP: Final = 16  # One entry in this many.
_HEAP_SLACK: Final = 64


@final
class DeadlineHeap:
    """Ready entries by deadline. An entry that stops being ready is removed lazily."""

    def __init__(self, entries: list[QueueEntry]) -> None:
        self._heap = entries
        self._prune_at: i64 = 0
        self._prune()

    def add(self, entry: QueueEntry) -> None:
        if len(self._heap) >= self._prune_at:
            self._prune()
        heapq.heappush(self._heap, entry)

    def peek(self) -> QueueEntry | None:
        """Return the ready entry that is due soonest."""
        skipped: i64 = 0
        while self._heap:
            entry = self._heap[0]
            if entry.state == READY:
                return entry
            skipped += 1
            if skipped > _PRUNE_SLACK + (len(self._heap) >> 6):
                self._prune()
            else:
                heapq.heappop(self._heap)
        return None

    def pop(self) -> QueueEntry:
        """Remove the entry that `peek` has just returned."""
        return heapq.heappop(self._heap)

    def _prune(self) -> None:
        self._heap = [entry for entry in self._heap if entry.state == READY]
        heapq.heapify(self._heap)
        self._prune_at = 2 * len(self._heap) + _PRUNE_SLACK


@final
class ExpirySearch:
    """Keeps the soonest entries in a heap, and scans the subqueue when that runs out."""

    def __init__(self) -> None:
        self._heap: list[QueueEntry] = []  # May hold an entry twice, or one that is not ready.
        self._heap_length_max: i64 = 0
        self._horizon_ms: i64 = 0  # Every ready entry that is due before this is in the heap.
        self._scan_from: i64 = 0  # The position at which the last scan filled its batch.

    def on_ready(self, entry: QueueEntry) -> None:
        if entry.deadline_ms < self._horizon_ms:
            if len(self._heap) < self._heap_length_max:
                heapq.heappush(self._heap, entry)
            else:
                self._heap, self._horizon_ms = [], 0

    def find(
        self,
        subqueue: SubqueueBase,
        count_in_memory: i64,
        now_ms: i64,
        due: list[QueueEntry],
        count_max: i64,
    ) -> i64:
        """Add expired entries to `due`, until it has `count_max`. The caller must take them.

        Return a time before which no other entry in memory expires.
        """
        if now_ms <= self._horizon_ms:
            return self._pop(subqueue.expires_from, now_ms, due, count_max)
        self._heap, self._horizon_ms = [], 0
        later: list[QueueEntry] = []
        # The scan resumes where the last one stopped, so a mass expiry takes one pass.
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
        self._fill_heap(later, count_in_memory // _SHARE_IN_HEAP)
        return self._heap[0].deadline_ms if self._heap else self._horizon_ms

    def _pop(self, expires_from: i64, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
        heap = self._heap
        while heap:
            entry = heap[0]
            is_duplicate = len(due) > 0 and due[-1] is entry
            if entry.state == READY and entry.position >= expires_from and not is_duplicate:
                if entry.deadline_ms >= now_ms or len(due) >= count_max:
                    return entry.deadline_ms
                due.append(entry)
            heapq.heappop(heap)
        return self._horizon_ms

    def _fill_heap(self, entries: list[QueueEntry], count: i64) -> None:
        """Keep about `count` of the entries, those that expire soonest."""
        self._horizon_ms = NEVER
        if len(entries) > count:
            sample = sorted([entry.deadline_ms for entry in entries[::_SAMPLE_STRIDE]])
            self._horizon_ms = sample[count // _SAMPLE_STRIDE]
        self._heap = [entry for entry in entries if entry.deadline_ms < self._horizon_ms]
        heapq.heapify(self._heap)
        self._heap_length_max = len(self._heap) + count + _HEAP_SLACK
