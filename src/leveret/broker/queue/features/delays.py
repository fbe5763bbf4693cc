"""Holds the messages that are not due yet: delayed by a publisher, or awaiting a retry.

They wait in subqueues of their own, where an entry's deadline is its due time. A due message is
enqueued anew and removed here within one turn, hence in one journal batch.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Final, final

from mypy_extensions import i32, i64, trait

from leveret.broker.queue.due_times import DueTime
from leveret.broker.queue.feature import Feature, FeatureContext
from leveret.broker.queue.moves.backpressure import Backpressure
from leveret.message.message import Message
from leveret.runtime.future import do_nothing
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.deadline_queue import DeadlineQueue
from leveret.storage.queue.delay_queue import MergedDeadlineQueue, due_time_ms
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import next_check_ms
from leveret.storage.subqueue_keys import DELAY_SUBQUEUE, RETRY_SUBQUEUE, WALL_CLOCK_SUBQUEUE

_BATCH_COUNT: Final = 8192
_BATCH_BYTES: Final = 2 << 20


@trait
class DelayContext(FeatureContext):
    """What `Delays` needs of its queue."""

    @abstractmethod
    def can_release_due(self) -> bool:
        """Return False while due messages must stay where they are."""

    @abstractmethod
    def release_due(self, entry: QueueEntry, message: Message) -> i64:
        """Enqueue or route a due message, and remove its entry. Return the work of routing."""

    @abstractmethod
    def flag_release_as_redelivered(self, entry: QueueEntry, message: Message) -> None:
        """Have the message that is about to be released delivered as a redelivery."""

    @abstractmethod
    def can_store_wall_clock_times(self) -> bool: ...

    @abstractmethod
    def restart_idle_timer(self) -> None: ...


@final
class Delays(Feature):
    """A queue's delayed messages, and the timer that releases them in order of due time."""

    IS_ON_DEMAND: ClassVar[bool] = True

    def __init__(self, queue: DelayContext) -> None:
        self._queue = queue
        self._scheduler = queue.scheduler
        self._wall_clock = queue.scheduler.wall_clock
        self.retries = queue.backlog.subqueue(RETRY_SUBQUEUE)
        self.delayed = queue.backlog.subqueue(DELAY_SUBQUEUE)
        self.scheduled = queue.backlog.subqueue(WALL_CLOCK_SUBQUEUE)  # Due at a time of day.
        self.subqueues = [self.retries, self.delayed, self.scheduled]
        self._retry_order = DeadlineQueue(self.retries)
        self._delay_order = MergedDeadlineQueue(self.delayed, self.scheduled, self._wall_clock)
        self._due: list[QueueEntry] = []  # The batch that has been taken, to be released.
        self._next: i64 = 0  # The index in `_due` of the first that has not been released.
        self._due_bytes: i64 = 0
        self._is_due_paged_out = True  # No entry of `_due` has a message that is also on disk.
        self._soonest_ms: i64 = 0 if self.count() else NEVER  # None is due before this.
        self._opened_ms: i64 = self._scheduler.now_ms
        self._is_check_due = True
        self._timer = Timer(self._scheduler, self.request_check)
        self._backpressure = Backpressure(queue)
        self._clock_listener: Callable[[], None] = self._on_wall_clock_step
        if self.scheduled.ready:
            self._wall_clock.listeners[self._clock_listener] = None

    def count(self) -> i64:
        ready = self.retries.ready + self.delayed.ready + self.scheduled.ready
        return ready + len(self._due) - self._next

    def size(self) -> i64:
        size = self.retries.ready_bytes + self.delayed.ready_bytes + self.scheduled.ready_bytes
        return size + self._due_bytes

    def is_behind(self) -> bool:
        """Return whether a message is due, and has not been released yet."""
        return self._next < len(self._due) or self._soonest_ms <= self._scheduler.now_ms

    def add(self, message: Message, due: DueTime | None, earliest_ms: i64) -> QueueEntry:
        """Hold a message until it is due, and at least until `earliest_ms`."""
        due_ms = earliest_ms if due is None else due.on_broker_clock(self._scheduler)
        is_scheduled = due is not None and due.is_wall_clock and due_ms > earliest_ms
        if due is not None and is_scheduled and self._queue.can_store_wall_clock_times():
            self._wall_clock.listeners[self._clock_listener] = None
            self._wake_by(due_ms)
            return self.scheduled.push(
                message, due.ms, durable=self._queue.persists(message), deliveries=0
            )
        due_ms = max(due_ms, earliest_ms)
        self._wake_by(due_ms)
        return self.delayed.push(
            message, due_ms, durable=self._queue.persists(message), deliveries=0
        )

    def add_retry(self, message: Message, due_ms: i64, deliveries: i32) -> QueueEntry:
        self._wake_by(due_ms)
        return self.retries.push(
            message, due_ms, durable=self._queue.persists(message), deliveries=deliveries
        )

    def subqueue_to_trim(self) -> Subqueue:
        for subqueue in self.subqueues:
            if subqueue.ready:
                return subqueue
        return self.delayed

    def request_check(self) -> None:
        self._is_check_due = True
        self._queue.mark_changed()

    def run(self, work_max: i64) -> i64:
        if not self._queue.can_release_due():
            return 0
        work: i64 = 0
        count_before = self.count()
        while work < work_max and (self._is_check_due or self._next < len(self._due)):
            if not self._backpressure.allows_move() or not self._queue.can_dead_letter():
                self._page_out_due()
                break
            if self._next == len(self._due):
                work += self._take_due()
                continue
            entry = self._due[self._next]
            message = entry.message
            if message is None:
                self._read_due()
                break
            self._next += 1
            self._due_bytes -= i64(entry.size)
            work += 1 + (message.memory_bytes() >> 10) + self._release(entry, message)
        if self._next and self._next == len(self._due):
            self._due, self._next = [], 0
        if self.count() < count_before:
            self._queue.restart_idle_timer()
        return work

    def take_due_batch(self) -> list[QueueEntry]:
        """Give up the due messages that are taken and not yet released. The caller removes them."""
        entries = self._due[self._next :]
        self._due, self._next, self._due_bytes = [], 0, 0
        self.request_check()
        return entries

    def purge(self) -> None:
        for entry in self.take_due_batch():
            entry.subqueue.remove(entry)
        for subqueue in self.subqueues:
            if subqueue.ready:
                subqueue.purge()

    def stop(self) -> None:
        self._timer.close()
        self._backpressure.stop()
        self._wall_clock.listeners.pop(self._clock_listener, None)
        self._clock_listener = do_nothing

    def _wake_by(self, due_ms: i64) -> None:
        if due_ms < self._soonest_ms:
            self._soonest_ms = due_ms
            self._timer.set_if_sooner(next_check_ms(due_ms, self._scheduler.now_ms))

    def _on_wall_clock_step(self) -> None:
        if self.scheduled.ready:
            self._soonest_ms = 0
            self.request_check()

    def _page_out_due(self) -> None:
        """Free the batch's memory for a wait that may be long. The budget cannot: it is taken."""
        if not self._is_due_paged_out:
            self._is_due_paged_out = True
            for entry in self._due[self._next :]:
                entry.subqueue.release_message(entry)

    def _take_due(self) -> i64:
        """Take the next batch of due messages, and set the timer for the rest."""
        now_ms = self._scheduler.now_ms
        self._due, self._next, self._is_due_paged_out = [], 0, False
        retries, delays = self._retry_order, self._delay_order
        retry_ms = retries.take_due(now_ms, self._due, _BATCH_COUNT, _BATCH_BYTES)
        count_max = i64(len(self._due)) + _BATCH_COUNT
        delay_ms = delays.take_due(now_ms, self._due, count_max, _BATCH_BYTES)
        self._soonest_ms = min(retry_ms, delay_ms)
        check_ms = min(
            i64(NEVER) if retries.awaits_read else retry_ms,
            i64(NEVER) if delays.awaits_read else delay_ms,
        )
        segments: i64 = 0
        for subqueue in self.subqueues:
            segments += 0 if subqueue.segment_list is None else len(subqueue.segment_list.segments)
        for entry in self._due:
            self._due_bytes += i64(entry.size)
        self._is_check_due = check_ms < now_ms
        self._timer.set(NEVER if self._is_check_due else next_check_ms(check_ms, now_ms))
        return 1 + ((segments + len(self._due)) >> 2)

    def _read_due(self) -> None:
        unread = [entry for entry in self._due[self._next :] if entry.message is None]
        self._backpressure.wait_for(self._queue.backlog.fetch(unread))

    def _release(self, entry: QueueEntry, message: Message) -> i64:
        message.scan()  # A message that was read back from disk has not been scanned.
        if entry.position < entry.subqueue.delivered_until and due_time_ms(entry) < self._opened_ms:
            # It may have been released and delivered already, and a crash has undone the release.
            self._queue.flag_release_as_redelivered(entry, message)
        return self._queue.release_due(entry, message)
