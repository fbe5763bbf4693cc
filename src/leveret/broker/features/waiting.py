"""Messages that are not due yet: those that a publisher delayed, and those that await a retry.

When one is due it is enqueued anew and settled here within one turn, hence in one journal batch.
A delayed exchange keeps its messages in a queue that is listed nowhere, and routes them when due.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i32, i64

from leveret.broker import intake
from leveret.broker.errors import RefusalError
from leveret.broker.features.pause import Pause
from leveret.message.message import Message
from leveret.runtime.pending import do_nothing
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.agenda import Agenda
from leveret.storage.deadlines import time_to_look
from leveret.storage.delay_agenda import DelayAgenda, steady_deadline
from leveret.storage.entry import Entry
from leveret.storage.lane import Lane
from leveret.storage.lane_keys import DELAY_LANE, RETRY_LANE, WALL_CLOCK_LANE

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

_BATCH_COUNT: Final = 8192
_BATCH_BYTES: Final = 2 << 20


@final
class Waiting:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._scheduler = queue.scheduler
        self.retries = queue.backlog.lane(RETRY_LANE)
        self.delays = queue.backlog.lane(DELAY_LANE)
        self.scheduled = queue.backlog.lane(WALL_CLOCK_LANE)  # Due at a time of day.
        self.lanes = [self.retries, self.delays, self.scheduled]
        self._retry_agenda = Agenda(self.retries)
        self._delay_agenda = DelayAgenda(self.delays, self.scheduled, self._scheduler.wall_clock)
        self._due: list[Entry] = []  # Taken, and on their way.
        self._at: i64 = 0
        self._due_bytes: i64 = 0
        self._is_light = True  # None of those holds a message that can be read again.
        self._soonest_ms: i64 = 0 if self.count() else NEVER  # None is due before this.
        self._began_ms: i64 = self._scheduler.now_ms
        self._looks = True
        self._timer = Timer(self._scheduler, self.look_again)
        self._pause = Pause(queue)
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

    def hold(self, lane: Lane, message: Message, due_ms: i64, deliveries: i32) -> Entry:
        """Keep a message in a waiting lane until `due_ms`.

        That is a time of day for `scheduled`, and on the broker's clock for the other lanes.
        """
        steady_ms = due_ms
        if lane is self.scheduled:
            steady_ms -= self._scheduler.wall_clock.ahead_ms
            self._scheduler.wall_clock.listeners[self._on_step] = None
        if steady_ms < self._soonest_ms:
            self._soonest_ms = steady_ms
            self._timer.set_by(time_to_look(steady_ms, self._scheduler.now_ms))
        return lane.push(message, due_ms, self._queue.keeps(message), deliveries)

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
                self._fetch(entry.lane)
                break
            self._at += 1
            self._due_bytes -= i64(entry.size)
            work += 1 + (message.weight() >> 10) + self._release(entry, message)
        if self._at and self._at == len(self._due):
            self._due, self._at = [], 0
        if self.count() < count_before:
            self._queue.renew_lease()  # So that `x-expires` starts over.
        return work

    def purge(self) -> None:
        for entry in self._due[self._at :]:
            entry.lane.settle(entry)
        self._due, self._at, self._due_bytes = [], 0, 0
        for lane in self.lanes:
            if lane.ready:
                lane.purge()
        self.look_again()

    def stop(self) -> None:
        self._timer.retire()
        self._pause.stop()
        self._scheduler.wall_clock.listeners.pop(self._on_step, None)
        self._on_step = do_nothing

    def _note_wall_step(self) -> None:
        if self.scheduled.ready:
            self._soonest_ms = 0
            self.look_again()

    def _may_release(self) -> bool:
        """Whether the disk, the other copies and the dead letters have kept up."""
        return self._pause.is_over() and self._queue.can_expel()

    def _lighten(self) -> None:
        """The budget cannot spill what is taken, and this may be a long wait."""
        if not self._is_light:
            self._is_light = True
            for entry in self._due[self._at :]:
                entry.lane.lighten(entry)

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
        for lane in self.lanes:
            segments += 0 if lane.shelf is None else len(lane.shelf.segments)
        for entry in self._due:
            self._due_bytes += i64(entry.size)
        self._looks = look_ms < now_ms
        self._timer.set(NEVER if self._looks else time_to_look(look_ms, now_ms))
        return 1 + ((segments + len(self._due)) >> 2)

    def _fetch(self, lane: Lane) -> None:
        unread = [due for due in self._due[self._at :] if due.message is None and due.lane is lane]
        self._pause.until(self._scheduler.spawn(iter(self._queue.backlog.fetch_all(unread))))

    def _release(self, entry: Entry, message: Message) -> i64:
        queue, exchange = self._queue, self._queue.delayed_exchange
        message.scan()  # One that was read back has not been.
        if entry.position < entry.lane.delivered_until and steady_deadline(entry) < self._began_ms:
            self._flag_as_redelivered(entry, message)
        if exchange is None:
            intake.enqueue_due(queue, entry, message)
            return 0
        intake.route_due(queue, entry, message, entry.lane is self.retries)
        return 1 + queue.vhost.router.take_work()

    def _flag_as_redelivered(self, entry: Entry, message: Message) -> None:
        """It may have been released and delivered already, and a crash has undone the release."""
        queue, exchange = self._queue, self._queue.delayed_exchange
        targets = [] if entry.lane is self.retries else [queue]  # A retry has its count.
        if exchange is not None:
            targets = []
            with suppress(RefusalError):
                targets = queue.vhost.router.route(exchange, message)
        for lane in [target.lane_for(message) for target in targets if target.remote is None]:
            lane.delivered_until = lane.next_position + 1
