"""Messages that are not due yet: those that a publisher delayed, and those that await a retry.

When one is due it is enqueued anew and settled here within one turn, hence in one journal batch.
A delayed exchange keeps its messages in a queue that is listed nowhere, and routes them when due.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i32, i64

from leveret.broker.errors import RefusalError
from leveret.broker.queue import intake
from leveret.broker.queue.features.backpressure import Backpressure
from leveret.message.message import Message
from leveret.runtime.future import do_nothing
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.deadline_queue import DeadlineQueue
from leveret.storage.queue.delay_queue import DelayQueue, due_time_ms
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.deadlines import next_check_ms
from leveret.storage.subqueue_keys import DELAY_SUBQUEUE, RETRY_SUBQUEUE, WALL_CLOCK_SUBQUEUE

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

_BATCH_COUNT: Final = 8192
_BATCH_BYTES: Final = 2 << 20


@final
class Delays:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._scheduler = queue.scheduler
        self.retries = queue.backlog.subqueue(RETRY_SUBQUEUE)
        self.delays = queue.backlog.subqueue(DELAY_SUBQUEUE)
        self.scheduled = queue.backlog.subqueue(WALL_CLOCK_SUBQUEUE)  # Due at a time of day.
        self.subqueues = [self.retries, self.delays, self.scheduled]
        self._retry_agenda = DeadlineQueue(self.retries)
        self._delay_agenda = DelayQueue(self.delays, self.scheduled, self._scheduler.wall_clock)
        self._due: list[QueueEntry] = []  # Taken, and on their way.
        self._at: i64 = 0
        self._due_bytes: i64 = 0
        self._is_light = True  # None of those holds a message that can be read again.
        self._soonest_ms: i64 = 0 if self.count() else NEVER  # None is due before this.
        self._began_ms: i64 = self._scheduler.now_ms
        self._looks = True
        self._timer = Timer(self._scheduler, self.look_again)
        self._pause = Backpressure(queue)
        self._on_step: Callable[[], None] = self._note_wall_step
        if self.scheduled.ready:
            self._scheduler.wall_clock.listeners[self._on_step] = None

    def count(self) -> i64:
        ready = self.retries.ready + self.delays.ready + self.scheduled.ready
        return ready + len(self._due) - self._at

    def size(self) -> i64:
        size = self.retries.ready_bytes + self.delays.ready_bytes + self.scheduled.ready_bytes
        return size + self._due_bytes

    def is_behind(self) -> bool:
        """Whether a message is due that is not yet ready."""
        return self._at < len(self._due) or self._soonest_ms <= self._scheduler.now_ms

    def hold(
        self, subqueue: Subqueue, message: Message, due_ms: i64, deliveries: i32
    ) -> QueueEntry:
        """Keep a message in a waiting subqueue until `due_ms`.

        That is a time of day for `scheduled`, and on the broker's clock for the other subqueues.
        """
        steady_ms = due_ms
        if subqueue is self.scheduled:
            steady_ms -= self._scheduler.wall_clock.ahead_ms
            self._scheduler.wall_clock.listeners[self._on_step] = None
        if steady_ms < self._soonest_ms:
            self._soonest_ms = steady_ms
            self._timer.set_if_sooner(next_check_ms(steady_ms, self._scheduler.now_ms))
        return subqueue.push(message, due_ms, self._queue.persists(message), deliveries)

    def look_again(self) -> None:
        self._looks = True
        self._queue.mark_changed()

    def run(self, work_max: i64) -> i64:
        """Release what is due, in order. Returns the work done."""
        work: i64 = 0
        count_before = self.count()
        while work < work_max and (self._looks or self._at < len(self._due)):
            if not self._may_release():
                self._lighten()
                break
            if self._at == len(self._due):
                work += self._take_due()
                continue
            entry = self._due[self._at]
            message = entry.message
            if message is None:
                self._fetch(self._queue.backlog.subqueue(entry.subqueue.key))
                break
            self._at += 1
            self._due_bytes -= i64(entry.size)
            work += 1 + (message.memory_bytes() >> 10) + self._release(entry, message)
        if self._at and self._at == len(self._due):
            self._due, self._at = [], 0
        if self.count() < count_before:
            self._queue.restart_idle_timer()  # So that `x-expires` starts over.
        return work

    def purge(self) -> None:
        for entry in self._due[self._at :]:
            entry.subqueue.settle(entry)
        self._due, self._at, self._due_bytes = [], 0, 0
        for subqueue in self.subqueues:
            if subqueue.ready:
                subqueue.purge()
        self.look_again()

    def stop(self) -> None:
        self._timer.close()
        self._pause.stop()
        self._scheduler.wall_clock.listeners.pop(self._on_step, None)
        self._on_step = do_nothing

    def _note_wall_step(self) -> None:
        if self.scheduled.ready:
            self._soonest_ms = 0
            self.look_again()

    def _may_release(self) -> bool:
        """Whether the disk, the other copies and the dead letters have kept up."""
        return self._pause.is_over() and self._queue.can_dead_letter()

    def _lighten(self) -> None:
        """The budget cannot spill what is taken, and this may be a long wait."""
        if not self._is_light:
            self._is_light = True
            for entry in self._due[self._at :]:
                entry.subqueue.release_message(entry)

    def _take_due(self) -> i64:
        now_ms = self._scheduler.now_ms
        self._due, self._at, self._is_light = [], 0, False
        retries, delays = self._retry_agenda, self._delay_agenda
        retry_ms = retries.take_due(now_ms, self._due, _BATCH_COUNT, _BATCH_BYTES)
        count_max = i64(len(self._due)) + _BATCH_COUNT
        delay_ms = delays.take_due(now_ms, self._due, count_max, _BATCH_BYTES)
        self._soonest_ms = min(retry_ms, delay_ms)
        look_ms = min(
            i64(NEVER) if retries.awaits_read else retry_ms,
            i64(NEVER) if delays.awaits_read else delay_ms,
        )
        segments: i64 = 0
        for subqueue in self.subqueues:
            segments += 0 if subqueue.segment_list is None else len(subqueue.segment_list.segments)
        for entry in self._due:
            self._due_bytes += i64(entry.size)
        self._looks = look_ms < now_ms
        self._timer.set(NEVER if self._looks else next_check_ms(look_ms, now_ms))
        return 1 + ((segments + len(self._due)) >> 2)

    def _fetch(self, subqueue: Subqueue) -> None:
        unread = [
            due for due in self._due[self._at :] if due.message is None and due.subqueue is subqueue
        ]
        self._pause.until(self._queue.backlog.fetch(unread))

    def _release(self, entry: QueueEntry, message: Message) -> i64:
        queue, exchange = self._queue, self._queue.delayed_exchange
        message.scan()  # One that was read back has not been.
        if entry.position < entry.subqueue.delivered_until and due_time_ms(entry) < self._began_ms:
            self._flag_as_redelivered(entry, message)
        if exchange is None:
            intake.enqueue_due(queue, entry, message)
            return 0
        intake.route_due(queue, entry, message, entry.subqueue is self.retries)
        return 1 + queue.vhost.router.take_work()

    def _flag_as_redelivered(self, entry: QueueEntry, message: Message) -> None:
        """It may have been released and delivered already, and a crash has undone the release."""
        queue, exchange = self._queue, self._queue.delayed_exchange
        targets = [] if entry.subqueue is self.retries else [queue]  # A retry has its count.
        if exchange is not None:
            targets = []
            with suppress(RefusalError):
                targets = queue.vhost.router.route(exchange, message)
        for subqueue in [
            target.subqueue_for(message) for target in targets if target.remote is None
        ]:
            subqueue.delivered_until = subqueue.next_position + 1
