"""Sees a queue's dead letters, or a delayed exchange's messages, through to other nodes.

A message stays taken in its own queue until every target has committed it. So a crash or a lost
link may repeat it, and never loses it. A target that is out of reach is tried again until it is
back or deleted.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.discards import NOT_PARKED, QUEUE_DELETED, REFUSED
from leveret.broker.errors import Code, RefusalError
from leveret.broker.intake import NO_ROUTE, TARGET_FULL, try_offer
from leveret.broker.receipt import Receipt
from leveret.message.headers import MAXLEN, dead_letter
from leveret.message.message import Message
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import Entry

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

_WEIGHT_MAX: Final = 4 << 20
_RETRY_MS: Final = 200
_WORK_PER_PARCEL: Final = 4


@final
class _Parcel:
    def __init__(self, entry: Entry, message: Message, is_move: bool) -> None:
        self.entry = entry
        self.message = message
        self.weight = message.weight()
        self.is_move = is_move
        self.is_for_parking = False
        self.targets: list[Queue] = []  # Those that do not have it yet.
        self.awaited: list[tuple[Queue, Pending]] = []
        self.has_landed = False
        self.refusers: list[Queue] = []
        self.to_park: list[Message] = []  # After `message`.


@final
class Courier:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._sent: deque[_Parcel] = deque()
        self._stuck: list[_Parcel] = []
        self._weight: i64 = 0
        self._watched: Pending | None = None
        self._timer = Timer(queue.scheduler, self._retry, steady=True)

    def count(self) -> i64:
        return i64(len(self._sent)) + len(self._stuck)

    def has_room(self) -> bool:
        return self._weight < _WEIGHT_MAX

    def is_stuck(self) -> bool:
        return len(self._stuck) > 0

    def send(self, entry: Entry, message: Message, targets: list[Queue], is_move: bool) -> None:
        parcel = _Parcel(entry, message, is_move)
        parcel.targets = targets
        self._weight += parcel.weight
        self._attempt(parcel)

    def park(self, entry: Entry, message: Message, obstacle: str) -> None:
        parcel = _Parcel(entry, message, True)
        self._weight += parcel.weight
        self._park(parcel, [message], obstacle)

    def park_refused(self, entry: Entry, message: Message, refusers: list[Queue]) -> None:
        parcel = _Parcel(entry, message, True)
        self._weight += parcel.weight
        parcel.refusers = refusers
        self._review(parcel)

    def run(self) -> i64:
        """Settle what has landed. Returns the work done."""
        work: i64 = 0
        while self._sent:
            parcel = self._sent[0]
            for _, answer in parcel.awaited:
                if not answer.done:
                    if answer is not self._watched:
                        self._watched = answer
                        answer.then(self._queue.mark_changed)
                    return work
            self._review(self._sent.popleft())
            work += _WORK_PER_PARCEL
            self._queue.mark_changed()  # There is room for more.
        return work

    def stop(self) -> None:
        self._timer.retire()
        self._sent.clear()
        self._stuck = []

    def _attempt(self, parcel: _Parcel) -> None:
        if parcel.is_for_parking:
            parking = self._queue.vhost.parking.queue()
            parcel.targets = [] if parking is None else [parking]
        targets, parcel.targets = parcel.targets, []
        for target in [target for target in targets if not target.deleted]:
            receipt, remote = Receipt(parcel.is_move), target.remote
            receipt.is_owed = receipt.wants_commit = True
            if remote is None:
                has_landed = try_offer(target, parcel.message, receipt)
                if has_landed and receipt.commit is not None:
                    parcel.awaited.append((target, receipt.commit))
                else:
                    self._note(parcel, target, has_landed)
            elif remote.is_reachable():
                remote.forward(parcel.message, receipt)
                assert receipt.commit is not None
                parcel.awaited.append((target, receipt.commit))
            else:
                parcel.targets.append(target)
        if parcel.awaited:
            self._sent.append(parcel)
            self._queue.mark_changed()
        else:
            self._review(parcel)

    def _note(self, parcel: _Parcel, target: Queue, has_landed: bool) -> None:
        if has_landed:
            parcel.has_landed = True
        elif self._queue.options.retries_dead_letters and not self._queue.deleted:
            parcel.targets.append(target)
        else:
            parcel.refusers.append(target)

    def _review(self, parcel: _Parcel) -> None:
        queue = self._queue
        awaited, parcel.awaited = parcel.awaited, []
        for target, answer in awaited:
            failure = answer.failure
            if isinstance(failure, RefusalError) and failure.code != Code.PRECONDITION_FAILED:
                parcel.targets.append(target)
            else:
                self._note(parcel, target, failure is None)
        if parcel.targets or (parcel.is_for_parking and not parcel.has_landed):
            self._keep(parcel)
        elif parcel.to_park:
            self._park_next(parcel)
        elif parcel.refusers and queue.delayed_exchange is not None:
            self._park(parcel, _as_died_in(parcel.refusers, parcel.message), TARGET_FULL)
        elif not parcel.has_landed:
            self._park(parcel, [parcel.message], TARGET_FULL if parcel.refusers else NO_ROUTE)
        else:
            for target in parcel.refusers:
                target.discards().count(REFUSED)
            self._finish(parcel)

    def _park(self, parcel: _Parcel, letters: list[Message], obstacle: str) -> None:
        queue = self._queue
        if not queue.parks():
            queue.discards().count(NOT_PARKED)
            self._finish(parcel)
            return
        parcel.to_park = [queue.vhost.parking.label(each, queue, obstacle) for each in letters]
        self._park_next(parcel)

    def _park_next(self, parcel: _Parcel) -> None:
        parking = self._queue.vhost.parking
        while parcel.to_park and parking.is_beside(self._queue):
            parking.park_here(parcel.to_park.pop(0))
        if not parcel.to_park:
            self._finish(parcel)
            return
        parcel.message = parcel.to_park.pop(0)
        parcel.is_for_parking = parcel.is_move = True
        parcel.has_landed, parcel.refusers = False, []
        self._attempt(parcel)

    def _keep(self, parcel: _Parcel) -> None:
        queue = self._queue
        if queue.deleted and (parcel.targets or queue.vhost.deletion is not None):
            queue.discards().count(QUEUE_DELETED)  # Its deletion cannot wait for a node.
            self._finish(parcel)
            return
        self._stuck.append(parcel)
        self._timer.set_by(queue.scheduler.now_ms + _RETRY_MS)

    def _finish(self, parcel: _Parcel) -> None:
        self._weight -= parcel.weight
        self._queue.settle(parcel.entry)

    def _retry(self) -> None:
        if not self._queue.vhost.broker.stopping:
            stuck, self._stuck = self._stuck, []
            for parcel in stuck:
                self._attempt(parcel)
            self._queue.mark_changed()
            self._queue.backlog.wake_readers()


def _as_died_in(full: list[Queue], message: Message) -> list[Message]:
    """A copy for each, so that sending it back doubles the message in no other queue."""
    exchange, now_ms = message.exchange(), full[0].scheduler.now_ms
    return [dead_letter(message, queue.name, MAXLEN, exchange, None, now_ms) for queue in full]
