"""Decides which publisher sends next, and how many messages.

At a set rate, a message is stamped with the time at which it was due, not the time at which it
could be sent. A broker that stalls publishers is therefore charged for all that waited meanwhile.
"""

from abc import abstractmethod
from typing import Final, final

from mypy_extensions import i64, trait

from leveret.client.perf.tracker import MessageTracker
from leveret.client.perf.workload import Workload

NEVER_NS: Final = 1 << 61

_UNLIMITED: Final = 1 << 60


@trait
class PacedPublisher:
    """A publisher of any protocol, as the pacer sees it."""

    batch_size: i64  # The most messages for one call of `publish`.

    @abstractmethod
    def capacity(self, in_flight_room: i64) -> i64:
        """Return how many messages may be published now."""

    @abstractmethod
    def publish(self, count: i64, due_ns: i64, interval_ns: i64) -> None:
        """Write messages that were due one interval apart, and count them in the tracker."""


@final
class Pacer:
    """Keeps the publishers to the rate, the count and the limit on messages in flight."""

    def __init__(
        self,
        workload: Workload,
        tracker: MessageTracker,
        publishers: list[PacedPublisher],
        start_ns: i64,
    ) -> None:
        self._tracker = tracker
        self._publishers = publishers
        self._start_ns = start_ns
        self._count: i64 = workload.count or _UNLIMITED
        self._interval_ns: float = 1e9 / workload.rate if workload.rate else 0.0
        self._in_flight_max: i64 = _UNLIMITED
        if workload.consumers and not workload.backlog:
            self._in_flight_max = workload.in_flight_max
        # Refilling the window after each delivery would make every run publish one at a time.
        self._refill: i64 = 0 if workload.rate else workload.in_flight_max // 4
        self._next: i64 = 0

    def overdue(self, now_ns: i64) -> i64:
        """Return how many messages are due by now and have not been published."""
        due = self._count
        if self._interval_ns > 0.0:
            due = min(due, i64(int(float(now_ns - self._start_ns) / self._interval_ns)) + 1)
        return due - self._tracker.published

    def publish(self, now_ns: i64) -> i64:
        """Let each publisher send a batch. Return when to call again if no input arrives sooner."""
        tracker, overdue = self._tracker, self.overdue(now_ns)
        publisher_count: i64 = len(self._publishers)
        first, has_more = self._next, False
        is_full = self._in_flight_max - tracker.in_flight() < self._refill
        for step in range(publisher_count):
            if overdue <= 0:
                break
            position = (first + step) % publisher_count
            publisher = self._publishers[position]
            free = i64(0) if is_full else self._in_flight_max - tracker.in_flight()
            room = min(overdue, publisher.capacity((free + tracker.fan_out - 1) // tracker.fan_out))
            if room <= 0:
                continue
            count = min(room, publisher.batch_size)
            publisher.publish(count, self._next_due_ns(now_ns), i64(int(self._interval_ns)))
            has_more = has_more or count < room
            overdue -= count
            self._next = position + 1
        if has_more:
            return now_ns
        if overdue <= 0:
            return self._next_due_ns(now_ns)
        return NEVER_NS

    def _next_due_ns(self, now_ns: i64) -> i64:
        if self._interval_ns > 0.0:
            return self._start_ns + i64(int(float(self._tracker.published) * self._interval_ns))
        return now_ns
