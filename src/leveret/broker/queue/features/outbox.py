"""Routes the dead letters that a queue holds. Those with no route stay, and hold up no other."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final
from zlib import crc32

from mypy_extensions import i64

from leveret.broker.queue.features.backpressure import Backpressure
from leveret.broker.queue.intake import EXCHANGE_REFUSED
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.queue.seek import find_ready, first_ready
from leveret.storage.queue.subqueue import Subqueue

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

_WORK_PER_MOVE: Final = 32
_RETRY_MS: Final = 1000
_LETTERS_TRIED_PER_MS: Final = 50
_ADDRESS_BUCKETS: Final = 1 << 16


def work_of_moving(queue: Queue, moved: Message) -> i64:
    """The cost of routing and enqueuing that message, against a turn's budget."""
    size = len(moved.body) + 64 * len(moved.properties)
    return _WORK_PER_MOVE + (size >> 10) + queue.vhost.router.take_work()


@final
class OutboxScan:
    """Goes through the outbox in order, and again when the bindings have changed."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._router = queue.vhost.router
        self._pause = Backpressure(queue)
        self._timer = Timer(queue.scheduler, self._retry)
        self._position: i64 = 0
        # The router's version when the first letter of this pass had no route.
        self._version: i64 = -1
        self._passed_over: dict[int, int] = {}  # The same for each address, by its hash.
        self.is_stuck = False  # A letter had no route, and the outbox has not emptied since.

    def start_again(self) -> None:
        self._position, self._passed_over = 0, {}
        self._timer.cancel()
        self._queue.mark_changed()

    def run(self, outbox: Subqueue, forward: Callable[[Message], str | None], work_max: i64) -> i64:
        """Pass letters to `forward`, which says why one must stay. Returns the work done."""
        work: i64 = 0
        while work < work_max:
            position = first_ready(outbox, self._position) if outbox.ready else i64(NEVER)
            if position == NEVER:
                self._end_pass(outbox)
                break
            if not self._pause.is_over_for(outbox, work == 0):
                break
            entry = find_ready(outbox, position)
            if entry is None or entry.message is None:
                outbox.open_segment_list().load_from(position)
                break
            self._position = position + 1
            letter = entry.message.copy_with(entry.message.address, entry.message.properties)
            letter.scan()
            outbox.take_out_of_order(entry)
            if self._try(letter, forward):
                outbox.settle(entry)
            else:
                outbox.release_message(entry)
                outbox.put_back(entry)
            work += work_of_moving(self._queue, letter)
        return work

    def stop(self) -> None:
        self._timer.close()
        self._pause.stop()

    def _try(self, letter: Message, forward: Callable[[Message], str | None]) -> bool:
        version, bucket = self._router.version, crc32(letter.address) % _ADDRESS_BUCKETS
        if self._passed_over.get(bucket, version) != version:
            return False  # It might overtake a letter that has a route by now.
        obstacle = forward(letter)
        if obstacle is None:
            return True
        if not self._passed_over:
            self._version = version
            self._queue.vhost.broker.dead_letter_log.warning(
                "%r holds a dead letter that has nowhere to go (%s), and will try again.",
                self._queue.description(),
                obstacle,
            )
        if obstacle == EXCHANGE_REFUSED:  # A plugin may recover with no change of bindings.
            self._version = -1
        self._passed_over[bucket], self.is_stuck = version, True
        return False

    def _end_pass(self, outbox: Subqueue) -> None:
        self._position = outbox.next_position
        if outbox.ready:
            wait_ms = _RETRY_MS + outbox.ready // _LETTERS_TRIED_PER_MS
            self._timer.set_if_sooner(self._queue.scheduler.now_ms + wait_ms)
        elif self.is_stuck:
            self.is_stuck, self._passed_over = False, {}
            self._timer.cancel()

    def _retry(self) -> None:
        if self._version != self._router.version:
            self.start_again()
        else:
            self._queue.mark_changed()
