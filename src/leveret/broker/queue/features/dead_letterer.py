"""Messages that leave their place for another: dead letters, retries, returns to the back.

A move settles the old entry and enqueues the new one within one turn, hence in one journal batch:
no crash loses or doubles the message. Moves wait here while their message is read back from disk,
and so that a chain of queues is a loop in the dispatcher, never a recursion.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i32, i64

from leveret.broker.errors import RefusalError
from leveret.broker.queue.features.backpressure import Backpressure
from leveret.broker.queue.features.outbox import OutboxScan, work_of_moving
from leveret.broker.queue.intake import (
    EXCHANGE_REFUSED,
    NO_ROUTE,
    TARGET_FULL,
    needs_forwarder,
    publish_to_queue,
    refuses,
)
from leveret.broker.queue.receipt import Receipt
from leveret.message.headers import DELIVERY_LIMIT, make_dead_letter, queues_in_cycle
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.subqueue_keys import OUTBOX_SUBQUEUE

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

TO_THE_BACK: Final = "requeued"
RETRY: Final = "retry"

# Why a dead letter has nowhere to go, beside those of `intake` and DELIVERY_LIMIT with no exchange.
EXCHANGE_MISSING: Final = "exchange_missing"
CYCLE: Final = "cycle"

_WAITING_MAX: Final = 8192  # The queue stops while this many moves wait.
_WAITING_ON_A_FULL_DISK_MAX: Final = 1 << 19
_FETCH_COUNT: Final = 16384
_FETCH_BYTES: Final = 4 << 20
_WORK_PER_RETURN: Final = 2


def _stays(reason: str) -> bool:
    return reason in (TO_THE_BACK, RETRY)


@final
class DeadLetterer:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._broker = queue.vhost.broker
        self._entries: list[QueueEntry] = []
        self._reasons: list[str] = []
        self._at: i64 = 0
        self.returning: i64 = 0  # Requeued, and back in the queue as soon as they have been read.
        self.returning_bytes: i64 = 0
        self._pause = Backpressure(queue)
        self._receipt = Receipt(True)
        self.outbox_scan = OutboxScan(queue)

    def waiting(self) -> i64:
        return len(self._entries) - self._at

    def has_room(self, for_consumer: bool) -> bool:
        """While the disk is full, consumers must still get past the messages that have to move."""
        is_stuck = for_consumer and self._broker.store.space.is_critical
        return self.waiting() < (_WAITING_ON_A_FULL_DISK_MAX if is_stuck else _WAITING_MAX)

    def retry_now(self) -> None:
        self.outbox_scan.start_again()

    def add(self, entry: QueueEntry, reason: str) -> None:
        if entry.is_stale():
            return
        entry.subqueue.release_message(entry)
        entry.subqueue.mark_dirty()  # A clean stop may come first, and must remember that it was delivered.
        self._entries.append(entry)
        self._reasons.append(reason)
        if _stays(reason):
            self.returning += 1
            self.returning_bytes += i64(entry.size)
        self._queue.mark_changed()

    def move(self, entry: QueueEntry, message: Message, reason: str) -> None:
        queue = self._queue
        if _stays(reason):
            queue.replace(entry, self._reenter(entry, message, reason), message)
            return
        if not queue.has_dead_letter_target(
            reason
        ):  # A policy has taken its exchange away meanwhile.
            queue.discards().count(reason)
        elif queue.options.dead_letter_exchange is None:
            queue.vhost.parking.park(queue, self._letter(message, reason), DELIVERY_LIMIT)
        else:
            self._send(self._letter(message, reason))
        queue.settle(entry)

    def turn_away(self, message: Message, reason: str) -> None:
        """Dead-letter a message that never entered the queue."""
        self.hold(self._letter(message, reason))

    def hold(self, letter: Message) -> None:
        """Put a dead letter in the outbox, from where it is routed."""
        queue = self._queue
        queue.outbox = queue.backlog.subqueue(OUTBOX_SUBQUEUE)
        queue.outbox.push(letter, NEVER, queue.persists(letter), 0)
        queue.mark_changed()

    def run(self, work_max: i64) -> i64:
        """Make the moves that can be made now. Returns the work done."""
        work: i64 = 0
        while self._at < len(self._entries) and work < work_max and self._pause.is_over():
            entry = self._entries[self._at]
            message = entry.message
            if message is None:
                self._pause.until(self._queue.backlog.fetch(self._to_fetch()))
                break
            reason = self._reasons[self._at]
            self._at += 1
            if _stays(reason):
                self.returning -= 1
                self.returning_bytes -= i64(entry.size)
            self.move(entry, message, reason)
            work += (
                _WORK_PER_RETURN + (message.memory_bytes() >> 10)
                if _stays(reason)
                else work_of_moving(self._queue, message)
            )
        if 2 * self._at >= len(self._entries):
            del self._entries[: self._at], self._reasons[: self._at]
            self._at = 0
        outbox = self._queue.outbox
        if outbox is not None and outbox.ready:
            work += self.outbox_scan.run(outbox, self._forward_or_park, work_max - work)
        return work

    def stop(self) -> None:
        self.outbox_scan.stop()
        self._pause.stop()

    def _reenter(self, entry: QueueEntry, message: Message, reason: str) -> QueueEntry:
        queue, backoff = self._queue, self._queue.options.backoff
        if reason == RETRY:
            wait_ms = i64(0) if backoff is None else backoff.wait_ms(int(entry.deliveries))
            waiting, due_ms = queue.open_delays(), queue.scheduler.now_ms + wait_ms
            # Uncounted if a policy has only just asked for retries, and yet a redelivery.
            return waiting.hold(waiting.retries, message, due_ms, max(entry.deliveries, i32(1)))
        message.scan()  # One that was read back has not been.
        subqueue = queue.subqueue_for(message)
        back = subqueue.push(message, entry.deadline_ms, queue.persists(message), entry.deliveries)
        queue.on_returned(back)
        return back

    def _to_fetch(self) -> list[QueueEntry]:
        wanted: list[QueueEntry] = []
        size: i64 = 0
        for entry in self._entries[self._at : self._at + _FETCH_COUNT]:
            if entry.message is None and size < _FETCH_BYTES:
                wanted.append(entry)
                size += i64(entry.size)
        return wanted

    def _letter(self, message: Message, reason: str) -> Message:
        queue = self._queue
        exchange = queue.options.dead_letter_exchange
        return make_dead_letter(
            message,
            queue.name,
            reason,
            message.exchange() if exchange is None else exchange,
            queue.options.dead_letter_routing_key,
            self._broker.scheduler.wall_ms(),
        )

    def _send(self, letter: Message) -> None:
        if self._queue.outbox_ready() or self._forward_or_park(letter) is not None:
            self.hold(letter)

    def _forward_or_park(self, letter: Message) -> str | None:
        """Send the letter on, or say why it must stay in the outbox."""
        queue = self._queue
        obstacle = self._forward(letter)
        if obstacle is None or (obstacle != DELIVERY_LIMIT and queue.is_at_least_once()):
            return obstacle
        queue.vhost.parking.park(queue, letter, obstacle)
        return None

    def _forward(self, letter: Message) -> str | None:
        """Enqueue the letter where its address leads, or say what stands in the way."""
        queue, vhost = self._queue, self._queue.vhost
        if vhost.broker.peers is not None and queue.options.dead_letter_exchange is None:
            return DELIVERY_LIMIT  # Stored outboxes may have letters that only await parking.
        exchange = vhost.exchanges.get(letter.exchange())
        if exchange is None:
            return EXCHANGE_MISSING
        try:
            routed = vhost.router.route(exchange, letter)
        except RefusalError:
            return EXCHANGE_REFUSED
        visited = queues_in_cycle(letter)
        at_once: list[Queue] = []
        later: list[Queue] = []
        is_taken = False
        for target in [target for target in routed if target.name not in visited]:
            is_full = refuses(target, 1, letter.size())
            if needs_forwarder(queue, target) or (is_full and queue.is_at_least_once()):
                later.append(target)
            else:
                at_once.append(target)
                is_taken = is_taken or not is_full or target.dead_letters_refused()
        if later:
            queue.open_forwarder().send(letter, later, True, is_taken)
        elif not at_once:
            return CYCLE if routed else NO_ROUTE
        elif not is_taken:
            return TARGET_FULL
        self._receipt.reset(len(at_once))
        for target in at_once:
            publish_to_queue(target, letter, self._receipt)
        return None
