"""The backend of the parking queue, which keeps the messages that have nowhere to go.

It never refuses a message, and ignores a message's own TTL. When it is over its limit, or would
bring on the disk alarm, it drops the oldest messages of the queue that has parked most.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.events.actor import BROKER
from leveret.broker.queue.backend import RequeueCause
from leveret.broker.queue.features.length_limit import NO_LIMIT
from leveret.broker.queue.local.local_queue import LocalQueue
from leveret.broker.queue.local.parking_order import ParkingOrder
from leveret.broker.queue.moves.dead_letterer import RETRY
from leveret.broker.queue.options import DROP_HEAD, QueueOptions
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.message.headers import MAXLEN
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog

_FIRST_REPORT_MS: Final = 1000
_REPORT_INTERVAL_MS: Final = 60_000
_OVER_LIMIT: Final = BROKER.because("the parking queue was over its limit")


@final
class ParkingQueue(LocalQueue):
    """A local queue with the parking queue's order and limits."""

    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue, backlog)
        self.order = self._parking_order = ParkingOrder(backlog, self.disk_space)
        self._unreported_drops = 0
        self._report_timer = Timer(queue.scheduler, self._report_drops)

    def count_discard(self, cause: str) -> None:
        super().count_discard(cause)
        if cause == MAXLEN:
            self._unreported_drops += 1
            if self._report_timer.when_ms == NEVER:
                self._report_timer.set(self.queue.scheduler.now_ms + _FIRST_REPORT_MS)

    def close(self) -> None:
        self._report_drops()
        self._report_timer.close()
        super().close()

    def _report_drops(self) -> None:
        count, self._unreported_drops = self._unreported_drops, 0
        if count:
            emit_for_queue("parking.dropped", _OVER_LIMIT, self.queue, count, {})
            self._report_timer.set(self.queue.scheduler.now_ms + _REPORT_INTERVAL_MS)

    def effective_options(self, options: QueueOptions) -> QueueOptions:
        options = options.without_message_keys()
        options.overflow, options.parks = DROP_HEAD, False
        if options.bytes_max is None:
            default = self.broker.limits.parked_bytes_max
            options.bytes_max = NO_LIMIT if default is None else default
        return options

    def ttl_with(self, message_ttl_ms: i64) -> i64:
        return self.ttl_ms

    def requeue_move_reason(self, entry: QueueEntry, cause: RequeueCause) -> str | None:
        reason = super().requeue_move_reason(entry, cause)
        return None if reason == RETRY else reason

    def must_trim_to(self, count: i64, size: i64) -> bool:
        order = self._parking_order
        # Once the alarm is on, publishers are blocked, and dropping would prevent nothing.
        if not self.disk_space.is_low:
            size = min(size, order.bytes_allowed())
        is_over = (
            self.backlog.ready + self.delayed() > count
            or order.size() + self.delayed_bytes() > size
        )
        return is_over and order.can_trim()

    def size(self) -> i64:
        return self._parking_order.size()

    def size_max(self) -> i64:
        limit = self.limit
        return (
            i64(0) if limit is None else min(limit.bytes_max, self._parking_order.bytes_allowed())
        )


def parked_bytes(queue: Queue) -> int:
    """Return the size of the parking queue's ready messages, with their headers."""
    backend = queue.backend
    return backend.size() if isinstance(backend, ParkingQueue) else 0


def parked_bytes_max(queue: Queue) -> int:
    """Return the size past which the parking queue drops messages."""
    backend = queue.backend
    return backend.size_max() if isinstance(backend, ParkingQueue) else 0
