"""Expires messages on time, wherever they stand in their queue.

A message is overdue only once the clock has passed its deadline, so none expires early.
"""

from typing import ClassVar, Final, final

from mypy_extensions import i64

from leveret.broker.queue.feature import Feature
from leveret.broker.queue.features.deferred_drops import DropContext
from leveret.broker.queue.leadership import delivers_after_commit, holds_leader_lease
from leveret.broker.queue.publishing import PublishOutcome
from leveret.message.headers import EXPIRED
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import has_overdue, next_check_ms

# A sweep looks at every entry in memory, so sweeps are spaced by how many there are.
_ENTRIES_PER_MS: Final = 8192
_SHORT_TTL_MS: Final = 100  # A message with a longer TTL expires on time, committed or not.


@final
class Expiry(Feature):
    """The timer for a queue's earliest deadline, and the sweep that follows it."""

    IS_ON_DEMAND: ClassVar[bool] = True

    def __init__(self, queue: DropContext) -> None:
        self._queue = queue
        self._scheduler = queue.scheduler
        self._backlog = queue.backlog
        self._timer = Timer(queue.scheduler, self.request_sweep)
        self._soonest_ms: i64 = NEVER
        self._is_sweep_due = False

    def watch(self, deadline_ms: i64) -> None:
        if deadline_ms < self._soonest_ms:
            self._soonest_ms = deadline_ms
            self._set_timer(self._scheduler.now_ms)

    def expire_unless_delivered(self, entry: QueueEntry, outcome: PublishOutcome | None) -> None:
        """Deliver a new message with a TTL of 0 to a consumer that is ready now, or expire it."""
        ttl_ms = entry.deadline_ms - self._scheduler.now_ms
        if ttl_ms and (ttl_ms > _SHORT_TTL_MS or not delivers_after_commit(self._backlog)):
            return
        if self._queue.deliver_before_dropping(outcome):
            self._queue.defer_drops()
        elif not ttl_ms and entry.state == READY and not self._must_expire_later(entry):
            entry.subqueue.take_out_of_order(entry)
            self._queue.dead_letter(entry, EXPIRED)

    def request_sweep(self) -> None:
        self._is_sweep_due = True
        self._queue.mark_changed()

    def sweep_if_overdue(self) -> None:
        """Sweep in the update that is under way, if a deadline has passed."""
        self._is_sweep_due = self._is_sweep_due or self.is_overdue()

    def is_overdue(self) -> bool:
        now_ms = self._scheduler.now_ms
        return self._soonest_ms < now_ms and self._soonest_ms < self._cutoff_ms()

    def is_behind(self) -> bool:
        """Return whether a message may be past its deadline, and not yet have been expired."""
        now_ms = self._scheduler.now_ms
        return self._soonest_ms < now_ms or any(
            subqueue.is_deliverable and _has_overdue_on_disk(subqueue, now_ms)
            for subqueue in self._backlog.subqueues.values()
        )

    def run(self, work_max: i64) -> i64:
        if (
            self._is_sweep_due
            and self._queue.can_dead_letter()
            and holds_leader_lease(self._backlog)
        ):
            return self.sweep(1 + work_max // 2)
        return 0

    def sweep(self, count_max: i64) -> i64:
        """Expire up to about that many messages, and return the work done."""
        cutoff_ms = self._cutoff_ms()
        expired: list[QueueEntry] = []
        soonest_ms: i64 = NEVER
        in_memory: i64 = 0
        keeps_order = self._queue.options.has_dead_letter_target(EXPIRED)
        for subqueue in self._backlog.subqueues.values():
            if subqueue.ready and subqueue.is_deliverable:
                if keeps_order and not _take_overdue_head(subqueue, cutoff_ms, expired, count_max):
                    soonest_ms = 0
                    continue
                soonest_ms = min(soonest_ms, subqueue.take_expired(cutoff_ms, expired, count_max))
                in_memory += subqueue.count_in_memory()
        expired.sort(key=_deadline_of)
        for entry in expired:
            self._queue.dead_letter(entry, EXPIRED)
        self._soonest_ms = soonest_ms
        self._is_sweep_due = soonest_ms < cutoff_ms
        self._timer.cancel()
        if soonest_ms >= self._scheduler.now_ms:  # Otherwise it is due, or its drop is deferred.
            self._set_timer(cutoff_ms + in_memory // _ENTRIES_PER_MS)
        return 2 * i64(len(expired)) + (in_memory >> 5)

    def stop(self) -> None:
        self._timer.close()

    def _cutoff_ms(self) -> i64:
        """Return the time before which a deadline counts as passed."""
        return min(self._scheduler.now_ms, self._queue.drops_deferred_since_ms())

    def _set_timer(self, not_before_ms: i64) -> None:
        when_ms = next_check_ms(self._soonest_ms, self._scheduler.now_ms)
        self._timer.set_if_sooner(max(when_ms, not_before_ms))

    def _must_expire_later(self, entry: QueueEntry) -> bool:
        """Return whether the queue is draining, or the dead letter would overtake an older one.

        A replicated queue has overdue messages while it waits for its lease.
        """
        if self._queue.is_draining_to_delete():
            return True
        keeps_order = self._queue.options.has_dead_letter_target(EXPIRED)
        if not keeps_order or not delivers_after_commit(self._backlog):
            return False
        head = entry.subqueue.peek()
        return head is None or (head is not entry and head.deadline_ms <= entry.deadline_ms)


def _deadline_of(entry: QueueEntry) -> int:
    return entry.deadline_ms


def _has_overdue_on_disk(subqueue: Subqueue, now_ms: i64) -> bool:
    return subqueue.segment_list is not None and has_overdue(subqueue.segment_list, now_ms)


def _take_overdue_head(
    subqueue: Subqueue, now_ms: i64, expired: list[QueueEntry], count_max: i64
) -> bool:
    """Take overdue messages from the head of a subqueue that is partly on disk, in order.

    Otherwise those in memory would overtake those on disk. Return False if more may follow.
    """
    if not _has_overdue_on_disk(subqueue, now_ms):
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
