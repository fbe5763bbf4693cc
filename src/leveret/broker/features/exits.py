"""Messages that leave their place for another: dead letters, retries, returns to the back.

A move settles the old entry and enqueues the new one within one turn, hence in one journal batch:
no crash loses or doubles the message. Moves wait here while their message is read back from disk,
and so that a chain of queues is a loop in the dispatcher, never a recursion.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i32, i64

from leveret.broker.discards import NOT_PARKED
from leveret.broker.errors import RefusalError
from leveret.broker.features.pause import Pause
from leveret.broker.intake import (
    EXCHANGE_REFUSED,
    NO_ROUTE,
    TARGET_FULL,
    needs_courier,
    offer,
    refuses,
)
from leveret.broker.receipt import Receipt
from leveret.message.headers import DELIVERY_LIMIT, dead_letter, queues_in_cycle
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import Entry
from leveret.storage.lane_keys import OUTBOX_LANE

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

TO_THE_BACK: Final = "requeued"
RETRY: Final = "retry"

# Why a dead letter has nowhere to go, beside those of `intake` and DELIVERY_LIMIT with no exchange.
EXCHANGE_MISSING: Final = "exchange_missing"
CYCLE: Final = "cycle"

_ELSEWHERE: Final = "elsewhere"  # No obstacle, but a target on another node.

_WAITING_MAX: Final = 8192  # The queue stops while this many moves wait.
_WAITING_ON_A_FULL_DISK_MAX: Final = 1 << 19
_FETCH_COUNT: Final = 2048
_FETCH_BYTES: Final = 1 << 20
_WORK_PER_MOVE: Final = 32
_WORK_PER_RETURN: Final = 2
_RETRY_MS: Final = 200
_UNROUTABLE_RETRY_MS: Final = 1000
_ROTATIONS_PER_RETRY: Final = 64


def _stays(reason: str) -> bool:
    return reason in (TO_THE_BACK, RETRY)


@final
class Exits:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._broker = queue.vhost.broker
        self._entries: list[Entry] = []
        self._reasons: list[str] = []
        self._at: i64 = 0
        self.returning: i64 = 0  # Requeued, and back in the queue as soon as they have been read.
        self.returning_bytes: i64 = 0
        self._pause = Pause(queue)
        self._receipt = Receipt(True)
        self._retry = Timer(self._broker.scheduler, queue.mark_changed)
        self._targets: list[Queue] = []  # Of the last letter that must go elsewhere.
        self._target_is_full = False
        self._rotations: i64 = 0  # How many held letters may still go to the back before a pause.
        self.stuck = False  # A letter had nowhere to go, and the outbox has not emptied since.

    def waiting(self) -> i64:
        return len(self._entries) - self._at

    def has_room(self, for_consumer: bool) -> bool:
        """While the disk is full, consumers must still get past the messages that have to move."""
        is_stuck = for_consumer and self._broker.store.space.scarce
        return self.waiting() < (_WAITING_ON_A_FULL_DISK_MAX if is_stuck else _WAITING_MAX)

    def retry_now(self) -> None:
        self._retry.cancel()
        self._queue.mark_changed()

    def add(self, entry: Entry, reason: str) -> None:
        if entry.is_stale():
            return
        entry.lane.lighten(entry)
        entry.lane.touch()  # A clean stop may come first, and must remember that it was delivered.
        self._entries.append(entry)
        self._reasons.append(reason)
        if _stays(reason):
            self.returning += 1
            self.returning_bytes += i64(entry.size)
        self._queue.mark_changed()

    def move(self, entry: Entry, message: Message, reason: str) -> None:
        queue = self._queue
        if _stays(reason):
            queue.replace(entry, self._reenter(entry, message, reason), message)
            return
        if not queue.moves_on(reason):  # A policy has taken its exchange away meanwhile.
            queue.discards().count(reason)
        elif queue.options.dead_letter_exchange is None:
            self._give_up(self._letter(message, reason), DELIVERY_LIMIT)
        else:
            self._send(self._letter(message, reason))
        queue.settle(entry)

    def turn_away(self, message: Message, reason: str) -> None:
        """Dead-letter a message that never entered the queue."""
        self._hold(self._letter(message, reason))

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
                _WORK_PER_RETURN + (message.weight() >> 10)
                if _stays(reason)
                else self._work_of(message)
            )
        if 2 * self._at >= len(self._entries):
            del self._entries[: self._at], self._reasons[: self._at]
            self._at = 0
        return work + self._forward_held(work_max - work)

    def stop(self) -> None:
        self._retry.retire()
        self._pause.stop()

    def _work_of(self, moved: Message) -> i64:
        size = len(moved.body) + 64 * len(moved.properties)
        return _WORK_PER_MOVE + (size >> 10) + self._queue.vhost.router.take_work()

    def _reenter(self, entry: Entry, message: Message, reason: str) -> Entry:
        queue, backoff = self._queue, self._queue.options.backoff
        if reason == RETRY:
            wait_ms = i64(0) if backoff is None else backoff.wait_ms(int(entry.deliveries))
            waiting, due_ms = queue.open_waiting(), queue.scheduler.now_ms + wait_ms
            # Uncounted if a policy has only just asked for retries, and yet a redelivery.
            return waiting.hold(waiting.retries, message, due_ms, max(entry.deliveries, i32(1)))
        message.scan()  # One that was read back has not been.
        lane = queue.lane_for(message)
        back = lane.push(message, entry.deadline_ms, queue.keeps(message), entry.deliveries)
        queue.note_return(back)
        return back

    def _to_fetch(self) -> list[Entry]:
        wanted: list[Entry] = []
        size: i64 = 0
        for entry in self._entries[self._at : self._at + _FETCH_COUNT]:
            if entry.message is None and size < _FETCH_BYTES:
                wanted.append(entry)
                size += i64(entry.size)
        return wanted

    def _letter(self, message: Message, reason: str) -> Message:
        queue = self._queue
        exchange = queue.options.dead_letter_exchange
        return dead_letter(
            message,
            queue.name,
            reason,
            message.exchange() if exchange is None else exchange,
            queue.options.dead_letter_key,
            self._broker.scheduler.now_ms,
        )

    def _send(self, letter: Message) -> None:
        if self._target_is_full and self._queue.outbox_ready():
            self._hold(letter)  # Behind those that wait for the same room.
            return
        obstacle = self._forward(letter)
        if obstacle is None:
            return
        if obstacle == _ELSEWHERE:
            self._hold(letter)
        elif self._retries():
            self._hold(letter)
            self._retry_later(obstacle)
        else:
            self._give_up(letter, obstacle)

    def _forward(self, letter: Message) -> str | None:
        """Enqueue the letter where its address leads, or say what stands in the way."""
        vhost = self._queue.vhost
        if vhost.broker.peers is not None and self._queue.options.dead_letter_exchange is None:
            return DELIVERY_LIMIT  # It was held only to be parked on another node.
        exchange = vhost.exchanges.get(letter.exchange())
        if exchange is None:
            return EXCHANGE_MISSING
        try:
            routed = vhost.router.route(exchange, letter)
        except RefusalError:
            return EXCHANGE_REFUSED
        visited = queues_in_cycle(letter)
        targets = [target for target in routed if target.name not in visited]
        if not targets:
            return CYCLE if routed else NO_ROUTE
        if needs_courier(self._queue, targets):
            self._targets = targets
            return _ELSEWHERE
        full = [target for target in targets if refuses(target, 1, letter.size())]
        if full and self._retries():
            return TARGET_FULL
        if len(full) == len(targets) and not any(target.passes_on_refused() for target in full):
            return TARGET_FULL
        for target in targets:
            offer(target, letter, self._receipt)
        return None

    def _give_up(self, letter: Message, obstacle: str) -> None:
        queue = self._queue
        if not queue.parks():
            queue.discards().count(DELIVERY_LIMIT if obstacle == DELIVERY_LIMIT else NOT_PARKED)
        elif queue.vhost.parking.is_beside(queue):
            queue.vhost.parking.park_here(queue.vhost.parking.label(letter, queue, obstacle))
        else:
            self._hold(letter)

    def _hold(self, letter: Message) -> None:
        queue = self._queue
        queue.outbox = queue.backlog.lane(OUTBOX_LANE)
        queue.outbox.push(letter, NEVER, queue.keeps(letter), 0)
        queue.mark_changed()

    def _retry_later(self, obstacle: str) -> None:
        self.stuck, self._target_is_full = True, obstacle == TARGET_FULL
        self._rotations = min(self._queue.outbox_ready() - 1, i64(_ROTATIONS_PER_RETRY))
        wait_ms = _RETRY_MS if self._target_is_full else _UNROUTABLE_RETRY_MS
        self._retry.set_by(self._broker.scheduler.now_ms + wait_ms)
        self._broker.dead_letter_log.warning(
            "%r holds a dead letter that has nowhere to go (%s), and will try again.",
            self._queue.description(),
            obstacle,
        )

    def _forward_held(self, work_max: i64) -> i64:
        outbox = self._queue.outbox
        if outbox is None or self._retry.when_ms != NEVER:
            return 0
        work: i64 = 0
        # Reading a letter back may itself be what congests memory, so the first does not wait.
        is_read = outbox.weight > 0 and not self._broker.store.space.scarce
        while (
            outbox.ready and work < work_max and ((is_read and not work) or self._pause.is_over())
        ):
            courier = self._queue.courier
            entry = outbox.peek() if courier is None or courier.has_room() else None
            if entry is None or entry.message is None:
                break
            letter = entry.message.amended(entry.message.address, entry.message.properties)
            letter.scan()
            obstacle = self._forward(letter)
            work += self._work_of(letter)
            if obstacle == _ELSEWHERE:
                outbox.take(entry)
                self._queue.open_courier().send(entry, letter, self._targets, True)
                self._targets = []
                continue
            if obstacle is not None and (obstacle == DELIVERY_LIMIT or not self._retries()):
                outbox.take(entry)
                self._queue.open_courier().park(entry, letter, obstacle)
                continue
            if obstacle == NO_ROUTE and self._rotations > 0 and self._has_varied_keys():
                self._rotations -= 1 + (len(letter.body) >> 14)
                self._hold(letter)  # At the back, so that it holds up none that has a route.
            elif obstacle is not None:
                self._retry_later(obstacle)
                break
            outbox.take(entry)
            outbox.settle(entry)
        self.stuck = self.stuck and outbox.ready > 0
        return work

    def _retries(self) -> bool:
        return self._queue.options.retries_dead_letters and not self._queue.deleted

    def _has_varied_keys(self) -> bool:
        return self._queue.options.dead_letter_key is None
