"""Merges a queue's two subqueues of delayed messages, whose deadlines are on different clocks."""

from typing import final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.runtime.wall_clock import WallClock
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.deadline_queue import DeadlineQueue
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import WALL_CLOCK_SUBQUEUE


def due_time_ms(entry: QueueEntry) -> int:
    """Return an entry's deadline on the broker's clock, converting it if it is a time of day."""
    subqueue = entry.subqueue
    if subqueue.key != WALL_CLOCK_SUBQUEUE:
        return entry.deadline_ms
    assert isinstance(subqueue, Subqueue)
    return entry.deadline_ms - subqueue.backlog.resources.scheduler.wall_clock.ahead_ms


@final
class MergedDeadlineQueue:
    """Takes the delayed messages of two subqueues in order of due time.

    Those in `delays` are due after a duration, and those in `scheduled` at a time of day.
    """

    def __init__(self, delays: Subqueue, scheduled: Subqueue, wall_clock: WallClock) -> None:
        self._delays = DeadlineQueue(delays)
        self._scheduled = DeadlineQueue(scheduled)
        self._wall_clock = wall_clock
        self.awaits_read = False

    def take_due(self, now_ms: i64, due: list[QueueEntry], count_max: i64, bytes_max: i64) -> i64:
        """Take overdue entries from both subqueues, as `DeadlineQueue.take_due` does from one.

        At equal times `scheduled` goes first, since a message that arrives overdue joins `delays`.
        """
        first: i64 = len(due)
        next_delay_ms = self._delays.take_due(now_ms, due, count_max, bytes_max)
        self.awaits_read = self._delays.awaits_read
        if not self._scheduled.subqueue.ready:
            return next_delay_ms
        ahead_ms = self._wall_clock.ahead_ms
        until_ms = min(now_ms, next_delay_ms + 1) + ahead_ms
        scheduled: list[QueueEntry] = []
        next_ms = self._scheduled.take_due(until_ms, scheduled, count_max - first, bytes_max)
        if next_ms != NEVER:
            next_ms -= ahead_ms
        if next_ms <= next_delay_ms:
            self.awaits_read = self._scheduled.awaits_read
            while len(due) > first and due[-1].deadline_ms >= next_ms:
                self._delays.put_back(due.pop())
        if scheduled:
            due[first:] = sorted(scheduled + due[first:], key=due_time_ms)
        return min(next_ms, next_delay_ms)
