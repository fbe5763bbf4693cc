"""Expires messages on time, wherever they stand in their queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.message.headers import EXPIRED
from leveret.runtime.scheduler import NEVER, Scheduler, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import has_overdue, next_check_ms

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

# A sweep looks at every entry in memory, so sweeps are spaced by how many there are.
_ENTRIES_PER_MS: Final = 8192


def _deadline_of(entry: QueueEntry) -> int:
    return entry.deadline_ms


def _take_overdue_head(
    subqueue: Subqueue, now_ms: i64, expired: list[QueueEntry], count_max: i64
) -> bool:
    """Take overdue messages from the head of a subqueue that is partly on disk, in order.

    Otherwise those in memory would overtake those on disk. Returns False if more may follow.
    """
    if subqueue.segment_list is None or not has_overdue(subqueue.segment_list, now_ms):
        return True
    while subqueue.ready:
        head = subqueue.peek()
        if head is None or len(expired) >= count_max:
            return False
        if head.deadline_ms >= now_ms or head.position < subqueue.expires_from:
            break
        subqueue.take(head)
        expired.append(head)
    return True


@final
class Expiry:
    """A message is overdue once the clock has passed its deadline, so none expires early."""

    def __init__(self, queue: Queue, scheduler: Scheduler) -> None:
        self._queue = queue
        self._scheduler = scheduler
        self._timer = Timer(scheduler, self.look_again)
        self._soonest_ms: i64 = NEVER
        self.due = False

    def watch(self, deadline_ms: i64) -> None:
        if deadline_ms < self._soonest_ms:
            self._soonest_ms = deadline_ms
            self._wake(self._scheduler.now_ms)

    def look_again(self) -> None:
        self.due = True
        self._queue.mark_changed()

    def look_again_if_overdue(self) -> None:
        self.due = self.due or self.is_overdue()

    def is_overdue(self) -> bool:
        return self._soonest_ms < self._queue.expiry_ms()

    def is_behind(self) -> bool:
        """Whether a message may be past its deadline, and not yet have been expired."""
        now_ms = self._scheduler.now_ms
        return self._soonest_ms < now_ms or any(
            subqueue.is_deliverable
            and subqueue.segment_list is not None
            and has_overdue(subqueue.segment_list, now_ms)
            for subqueue in self._queue.backlog.subqueues.values()
        )

    def sweep(self, count_max: i64) -> i64:
        """Returns the work done. While `due` is still set, there is more."""
        now_ms = self._queue.expiry_ms()
        expired: list[QueueEntry] = []
        soonest: i64 = NEVER
        in_memory: i64 = 0
        keeps_order = self._queue.has_dead_letter_target(EXPIRED)
        for subqueue in self._queue.backlog.subqueues.values():
            if subqueue.ready and subqueue.is_deliverable:
                if keeps_order and not _take_overdue_head(subqueue, now_ms, expired, count_max):
                    soonest = 0
                    continue
                soonest = min(soonest, subqueue.take_expired(now_ms, expired, count_max))
                in_memory += subqueue.count_in_memory()
        expired.sort(key=_deadline_of)
        for entry in expired:
            self._queue.dead_letter(entry, EXPIRED)
        self._soonest_ms = soonest
        self.due = soonest < now_ms
        self._timer.cancel()
        if not self.due and soonest >= self._scheduler.now_ms:  # Else its drop is deferred.
            self._wake(now_ms + in_memory // _ENTRIES_PER_MS)
        return 2 * i64(len(expired)) + (in_memory >> 5)

    def stop(self) -> None:
        self._timer.close()

    def _wake(self, not_before_ms: i64) -> None:
        when_ms = next_check_ms(self._soonest_ms, self._scheduler.now_ms)
        self._timer.set_if_sooner(max(when_ms, not_before_ms))
