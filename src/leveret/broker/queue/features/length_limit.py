"""Length limits, which count ready and waiting messages and their bodies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.parking_order import ParkingOrder
from leveret.broker.queue.options import DROP_HEAD
from leveret.message.headers import MAXLEN
from leveret.runtime.future import Future
from leveret.storage.queue.subqueue import Subqueue

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

_NO_LIMIT: Final = 1 << 61


def _or_no_limit(limit: int | None) -> i64:
    return _NO_LIMIT if limit is None else min(limit, _NO_LIMIT)


@final
class LengthLimit:
    def __init__(
        self, queue: Queue, length_max: int | None, bytes_max: int | None, overflow: str
    ) -> None:
        self._queue = queue
        self._length_max = _or_no_limit(length_max)
        self._bytes_max = _or_no_limit(bytes_max)
        self.overflow = overflow
        self.drops_head = overflow == DROP_HEAD
        self._trimmed: Future | None = None
        self._consumer_room: i64 = 0  # A lower bound, cached until the queue's next update.
        self._is_all_room_counted = False

    def refuses(self, messages: i64, size: i64) -> bool:
        return not self.drops_head and self.is_passed_by(messages, size)

    def refuses_after_commit(self, messages: i64, size: i64) -> bool:
        """Like `refuses`, but leave out the messages that consumers will take after the commit."""
        queue, ready = self._queue, self._queue.ready()
        if self._consumer_room < ready and not self._is_all_room_counted:
            self._consumer_room = queue.consumers.credit(2 * ready)
            self._is_all_room_counted = self._consumer_room < 2 * ready
        taken = min(self._consumer_room, ready)
        taken_bytes = int(queue.ready_bytes()) * int(taken) // max(int(ready), 1)
        return self.refuses(messages - taken, size - i64(taken_bytes))

    def forget_consumer_room(self) -> None:
        self._consumer_room, self._is_all_room_counted = 0, False

    def is_passed_by(self, messages: i64, size: i64) -> bool:
        """Dead letters that have nowhere to go count too, or they could grow without end."""
        queue = self._queue
        messages += queue.ready() + queue.delayed()
        size += queue.ready_bytes() + queue.delayed_bytes()
        if queue.options.backoff is not None or queue.options.quorum:  # A requeue takes a turn.
            exits = queue.open_dead_letterer()
            messages, size = messages + exits.returning, size + exits.returning_bytes
        if queue.has_stuck_outgoing():
            messages, size = messages + queue.outgoing_count(), size + queue.outgoing_bytes()
        return messages > self._length_max or size > self._bytes_max

    def needs_trim(self) -> bool:
        if not self.drops_head:
            return False
        queue = self._queue
        count, size = queue.ready() + queue.delayed(), queue.ready_bytes() + queue.delayed_bytes()
        order = queue.order
        if isinstance(order, ParkingOrder):
            size = order.size() + queue.delayed_bytes()
            # Once the alarm is on, publishers are blocked, and dropping would prevent nothing.
            bytes_max = (
                self._bytes_max if queue.vhost.context.store.space.is_low else self.bytes_max()
            )
            return (count > self._length_max or size > bytes_max) and order.can_trim()
        return count > self._length_max or size > self._bytes_max

    def bytes_max(self) -> i64:
        """The limit in bytes. That of the parking queue also depends on the room on the disk."""
        order = self._queue.order
        if isinstance(order, ParkingOrder):
            return min(self._bytes_max, order.bytes_allowed())
        return self._bytes_max

    def trim(self, count_max: i64) -> i64:
        """Drop from the head, as far as that is in memory. Returns how many."""
        queue = self._queue
        dropped: i64 = 0
        while dropped < count_max and self.needs_trim() and queue.can_dead_letter():
            subqueue = self._subqueue_to_trim()
            entry = subqueue.peek()
            if entry is None:
                break
            subqueue.take(entry)
            queue.dead_letter(entry, MAXLEN)
            dropped += 1
        if not self.needs_trim():
            self.stop_waiting()
        return dropped

    def trimmed(self) -> Future:
        if self._trimmed is None:
            self._trimmed = Future()
        return self._trimmed

    def stop_waiting(self) -> None:
        trimmed, self._trimmed = self._trimmed, None
        if trimmed is not None:
            trimmed.resolve()

    def _subqueue_to_trim(self) -> Subqueue:
        """Waiting messages stand behind the ready ones, the longest waiting first."""
        queue = self._queue
        if queue.ready() or queue.delays is None:
            return queue.main_subqueue if queue.order is None else queue.order.subqueue_to_trim()
        for subqueue in queue.delays.subqueues:
            if subqueue.ready:
                return subqueue
        return queue.delays.delays
