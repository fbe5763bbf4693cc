"""The dead letters that a queue has stored, and has yet to route.

A dead letter with no route stays, and holds up only later ones with the same exchange and key. The
outbox is gone through in order, and again from its start when the bindings have changed.
"""

from collections.abc import Callable
from typing import Final, final
from zlib import crc32

from mypy_extensions import i64

from leveret.broker.queue.moves.backpressure import Backpressure
from leveret.broker.queue.moves.context import MoveContext
from leveret.broker.queue.publishing import EXCHANGE_REFUSED
from leveret.broker.queue.queue import VhostView
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.queue.seek import find_ready, first_ready
from leveret.storage.subqueue_keys import OUTBOX_SUBQUEUE

_WORK_PER_MOVE: Final = 32
_RETRY_MS: Final = 1000
_MESSAGES_TRIED_PER_MS: Final = 50
_EAGER_RESCAN_MAX: Final = 1024  # A longer outbox is gone through again only by its timer.
_ADDRESS_BUCKETS: Final = 1 << 16


def work_of_moving(message: Message, vhost: VhostView) -> i64:
    """Return what routing and enqueuing a message has cost, against a turn's budget."""
    size = len(message.body) + 64 * len(message.properties)
    return _WORK_PER_MOVE + (size >> 10) + vhost.take_routing_work()


@final
class Outbox:
    """The subqueue of unrouted dead letters, and how far the current pass through it has come."""

    def __init__(self, queue: MoveContext) -> None:
        self._queue = queue
        self._vhost = queue.vhost
        self._log = queue.broker.dead_letter_log
        self.subqueue = queue.backlog.subqueue(OUTBOX_SUBQUEUE)
        self._backpressure = Backpressure(queue)
        self._timer = Timer(queue.scheduler, self._retry)
        self._position: i64 = 0
        # The version of the routes when the first message of this pass had none.
        self._routes_version: i64 = -1
        # By the hash of an address: the version of the routes when a message for it had none.
        self._skipped: dict[int, int] = {}
        self.is_stuck = False  # A message had no route, and the outbox has not emptied since.

    def add(self, dead_letter: Message) -> None:
        # Skipped messages may have a route by now, and a new one must not overtake them.
        is_outdated = self.is_stuck and self._routes_version != self._vhost.routes_version()
        if is_outdated and self.subqueue.ready <= _EAGER_RESCAN_MAX:
            self.start_again()
        self.subqueue.push(
            dead_letter, NEVER, durable=self._queue.persists(dead_letter), deliveries=0
        )
        self._queue.mark_changed()

    def start_again(self) -> None:
        self._position, self._skipped = 0, {}
        self._timer.cancel()
        self._queue.mark_changed()

    def run(self, send: Callable[[Message], str | None], work_max: i64) -> i64:
        """Pass messages to `send`, which returns why one must stay. Return the work done."""
        subqueue = self.subqueue
        work: i64 = 0
        while work < work_max:
            position = first_ready(subqueue, self._position) if subqueue.ready else i64(NEVER)
            if position == NEVER:
                self._end_pass()
                break
            if not self._backpressure.allows_move_from(subqueue, is_first=work == 0):
                break
            entry = find_ready(subqueue, position)
            if entry is None or entry.message is None:
                subqueue.open_segment_list().load_from(position)
                break
            self._position = position + 1
            dead_letter = entry.message.copy_with(entry.message.address, entry.message.properties)
            dead_letter.scan()
            subqueue.take_out_of_order(entry)
            if self._try_to_send(dead_letter, send):
                subqueue.remove(entry)
            else:
                subqueue.release_message(entry)
                subqueue.put_back(entry)
            work += work_of_moving(dead_letter, self._vhost)
        return work

    def stop(self) -> None:
        self._timer.close()
        self._backpressure.stop()

    def _try_to_send(self, dead_letter: Message, send: Callable[[Message], str | None]) -> bool:
        version = self._vhost.routes_version()
        bucket = crc32(dead_letter.address) % _ADDRESS_BUCKETS
        if self._skipped.get(bucket, version) != version:
            return False  # It might overtake a skipped message that has a route by now.
        obstacle = send(dead_letter)
        if obstacle is None:
            return True
        if not self._skipped:
            self._routes_version = version
            self._log.warning(
                "%r holds a dead letter that has nowhere to go (%s), and will try again.",
                self._queue.description(),
                obstacle,
            )
        if obstacle == EXCHANGE_REFUSED:  # A plugin may recover with no change of bindings.
            self._routes_version = -1
        self._skipped[bucket], self.is_stuck = version, True
        return False

    def _end_pass(self) -> None:
        self._position = self.subqueue.next_position
        if self.subqueue.ready:
            wait_ms = _RETRY_MS + self.subqueue.ready // _MESSAGES_TRIED_PER_MS
            self._timer.set_if_sooner(self._queue.scheduler.now_ms + wait_ms)
        elif self.is_stuck:
            self.is_stuck, self._skipped = False, {}
            self._timer.cancel()

    def _retry(self) -> None:
        if self._routes_version != self._vhost.routes_version():
            self.start_again()
        else:
            self._queue.mark_changed()
