"""Forwards dead letters and due messages to the queues that cannot take them at once.

Such a target is on another node, is replicated, or is full under at-least-once. Each has a subqueue in
the source queue, so its messages keep their order, go to disk like any backlog, and hold up no
other target. A message leaves once the source has committed it, and is settled once the target has.
So a crash or a lost link may repeat it, and never loses it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i32, i64

from leveret.broker.discards import QUEUE_DELETED, REFUSED
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.features.backpressure import Backpressure
from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.features.target_subqueues import Fanout, TargetSubqueue, TargetSubqueues
from leveret.broker.queue.intake import (
    NO_ROUTE,
    TARGET_DOWN,
    TARGET_FULL,
    is_atomic_move,
    refuses,
    try_publish,
)
from leveret.broker.queue.receipt import Receipt
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

# What may await its answer: from one target, from one that may not take it, and from all.
_WINDOW_BYTES: Final = 2 << 20
_BURST_BYTES: Final = 64 << 10
_SENT_BYTES_MAX: Final = 64 << 20
_FANOUTS_MAX: Final = 1 << 16
_RETRY_MS: Final = 200
_RETRIES_PER_MS: Final = 20
_ANSWER_AWAITED_MS: Final = 5000  # By a source that is being deleted.
_HAND_OVER_WAIT_MS: Final = 1000
_WORK_PER_MESSAGE: Final = 4
_PARKING_ID: Final = 0  # Whichever queue has that name.
# Stored as an entry's count of deliveries: the target may take the message for a duplicate.
_IS_PUBLISH: Final = 1


@final
class Forwarder:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._targets = TargetSubqueues(queue.backlog)
        self._awake: dict[TargetSubqueue, None] = dict.fromkeys(self._targets.by_id.values())
        self._failing: dict[TargetSubqueue, None] = {}
        self._sleeping: dict[TargetSubqueue, None] = {}  # Until the next retry.
        self.count: i64 = sum([target.subqueue.ready for target in self._awake])
        self.size: i64 = sum([target.subqueue.ready_bytes for target in self._awake])
        self._sent_weight: i64 = 0
        self._fanouts: i64 = 0
        self._paused_until_ms: i64 = 0  # For a hand-over, which may not come.
        self._pause = Backpressure(queue)
        self._timer = Timer(queue.scheduler, self.retry_now)
        queue.mark_changed()

    def is_stuck(self) -> bool:
        return len(self._failing) > 0

    def has_messages_for(self, queue: Queue) -> bool:
        target = self._targets.by_id.get(_PARKING_ID if queue.name == PARKED_QUEUE else queue.id)
        return target is not None and target.count() > 0

    def send(self, message: Message, queues: list[Queue], is_move: bool, has_landed: bool) -> None:
        """Keep a message for those queues. It `has_landed` if another has taken it already."""
        fanout: Fanout | None = None
        if (has_landed or len(queues) > 1) and self._fanouts < _FANOUTS_MAX:
            fanout = Fanout(len(queues))
            fanout.has_landed = has_landed
            self._fanouts += len(queues)
        for queue in queues:
            queue_id = i64(_PARKING_ID) if queue.name == PARKED_QUEUE else queue.id
            target = self._targets.open(queue_id, queue.name)
            entry = self._push(target, message, is_move)
            if fanout is not None:
                target.fanouts[entry.position] = fanout

    def send_to_parking(self, labelled: Message) -> None:
        self._push(self._targets.open(_PARKING_ID, PARKED_QUEUE), labelled, True)

    def retry_now(self) -> None:
        self._sleeping = {}
        for target in self._targets.by_id.values():
            self._wake(target)

    def prepare_hand_over(self) -> bool:
        """Stop sending for a while, and return whether the queue can stop being served now.

        The next leader or start would repeat what awaits an answer. The wait for it is short.
        """
        now_ms = self._queue.scheduler.now_ms
        for target in list(self._targets.by_id.values()):
            self._take_answers(target)  # A node that is stopping no longer calls `run`.
        if now_ms >= self._paused_until_ms:
            self._paused_until_ms = now_ms + 2 * _HAND_OVER_WAIT_MS
        return not self._sent_weight or now_ms >= self._paused_until_ms - _HAND_OVER_WAIT_MS

    def run(self, work_max: i64) -> i64:
        """Settle what the targets have answered, and send what may go. Returns the work done."""
        work: i64 = 0
        for target in list(self._awake):
            if work >= work_max:
                break
            del self._awake[target]
            if not self._targets.has(target):  # Its subqueue may be another target's by now.
                continue
            work += self._take_answers(target)
            if self._queue.scheduler.now_ms < self._paused_until_ms:
                self._timer.set_if_sooner(self._paused_until_ms)
            elif target not in self._sleeping:
                work += self._send_ready(target, work_max - work)
            self._await_answer(target)
        if self._targets.is_prune_due() or (not self.count and self._targets.by_id):
            self._targets.prune()
        return work

    def stop(self) -> None:
        self._timer.close()
        self._pause.stop()
        for target in self._targets.by_id.values():
            target.sent.clear()
        self._awake, self._failing, self._sleeping = {}, {}, {}

    def _push(self, target: TargetSubqueue, message: Message, is_move: bool) -> QueueEntry:
        flags = i32(0) if is_move else i32(_IS_PUBLISH)
        entry = target.subqueue.push(message, NEVER, self._queue.persists(message), flags)
        self.count += 1
        self.size += i64(entry.size)
        self._wake(target)
        return entry

    def _wake(self, target: TargetSubqueue) -> None:
        if self._queue.forwarder is self:
            self._awake[target] = None
            self._queue.mark_changed()

    def _find(self, target: TargetSubqueue) -> Queue | None:
        vhost = self._queue.vhost
        if target.queue_id == _PARKING_ID:
            return vhost.parking.queue()
        queue = vhost.find_target(target.name)
        return queue if queue is not None and queue.id == target.queue_id else None

    def _send_ready(self, target: TargetSubqueue, work_max: i64) -> i64:
        source, subqueue = self._queue, target.subqueue
        queue = self._find(target) if subqueue.ready else None
        # A later burst could pass a message that has failed.
        may_fail = target.is_failing or (queue is not None and self._retries_when_full(queue))
        if may_fail and target.sent:
            return 0
        window: i64 = _BURST_BYTES if may_fail else _WINDOW_BYTES
        work: i64 = 0
        while subqueue.ready and target.sent_weight < window and target not in self._sleeping:
            entry = subqueue.peek() if work < work_max and self._may_send(target, work) else None
            if (
                entry is None
                or entry.position >= subqueue.committed_until
                or not source.holds_lease()
            ):
                self._awake[target] = None  # Whatever it waits for marks the queue as changed.
                break
            message = entry.message
            assert message is not None
            work += _WORK_PER_MESSAGE + (message.memory_bytes() >> 10)
            subqueue.take(entry)
            self._offer(target, queue, entry, message)
        return work

    def _retries_when_full(self, queue: Queue) -> bool:
        return queue.options.refuses_when_full() and self._queue.is_at_least_once()

    def _may_send(self, target: TargetSubqueue, work: i64) -> bool:
        has_room = self._sent_weight < _SENT_BYTES_MAX
        return has_room and self._pause.is_over_for(target.subqueue, work == 0)

    def _offer(
        self, target: TargetSubqueue, queue: Queue | None, entry: QueueEntry, message: Message
    ) -> None:
        source, persistent = self._queue, message.persistent
        message.scan()  # One that was read back has not been.
        message.persistent = persistent
        if queue is None or queue.deleted:
            obstacle = TARGET_DOWN if target.queue_id == _PARKING_ID else NO_ROUTE
            self._note_failure(target, entry, message, obstacle)
            return
        remote, receipt = queue.remote, Receipt(entry.deliveries != _IS_PUBLISH)
        receipt.sender_keeps_copy = receipt.wants_commit = not is_atomic_move(source, queue)
        is_down = remote is not None and not remote.is_reachable()
        if is_down or queue.is_sealed or target.is_given_up:
            self._note_failure(target, entry, message, TARGET_DOWN)
            return
        if remote is not None:
            receipt.refuse_after_refusal = len(target.sent) > 0 and self._retries_when_full(queue)
            remote.forward(message, receipt)
        elif (source.is_at_least_once() and refuses(queue, 1, message.size())) or not try_publish(
            queue, message, receipt
        ):
            self._note_failure(target, entry, message, TARGET_FULL)
            return
        if receipt.commit is None:
            self._note_landed(target, entry)
            return
        if not target.sent:
            target.answered_ms = source.scheduler.now_ms
        target.sent.append((entry, message, receipt.commit))
        self._weigh(target, message.memory_bytes())

    def _take_answers(self, target: TargetSubqueue) -> i64:
        source, now_ms = self._queue, self._queue.scheduler.now_ms
        is_late = len(target.sent) > 0 and now_ms - target.answered_ms >= _ANSWER_AWAITED_MS
        may_give_up = source.is_ending() and target.queue_id != _PARKING_ID
        gives_up = target.is_given_up = may_give_up and (is_late or target.is_given_up)
        work: i64 = 0
        while target.sent and (target.sent[0][2].done or gives_up):
            entry, message, answer = target.sent.popleft()
            self._weigh(target, -message.memory_bytes())
            failure, target.answered_ms = answer.error, now_ms
            work += 1
            if answer.done and failure is None:
                self._note_landed(target, entry)
            elif (
                isinstance(failure, RefusalError) and failure.code == ReplyCode.PRECONDITION_FAILED
            ):
                self._note_failure(target, entry, message, TARGET_FULL)
            else:
                self._note_failure(target, entry, message, TARGET_DOWN)
        if work:
            source.mark_changed()  # Another target may have waited for this room.
        return work

    def _await_answer(self, target: TargetSubqueue) -> None:
        if not target.sent:
            return
        answer = target.sent[0][2]
        if answer is not target.watched:
            target.watched = answer
            answer.then(partial(self._wake, target))
        if self._queue.is_ending():
            self._timer.set_if_sooner(self._queue.scheduler.now_ms + _RETRY_MS)

    def _weigh(self, target: TargetSubqueue, weight: i64) -> None:
        target.sent_weight += weight
        self._sent_weight += weight

    def _sleep(self, target: TargetSubqueue) -> None:
        self._sleeping[target] = None
        wait_ms = _RETRY_MS + i64(len(self._failing)) // _RETRIES_PER_MS
        self._timer.set_if_sooner(self._queue.scheduler.now_ms + wait_ms)

    def _note_landed(self, target: TargetSubqueue, entry: QueueEntry) -> None:
        fanout = self._finish(target, entry)
        if fanout is not None:
            fanout.has_landed = True

    def _note_failure(
        self, target: TargetSubqueue, entry: QueueEntry, message: Message, obstacle: str
    ) -> None:
        source = self._queue
        if source.vhost.deletion is not None:
            source.discards().count(QUEUE_DELETED)
            self._finish(target, entry)
        elif self._tries_again(target, obstacle):
            target.subqueue.put_back(entry)
            self._sleep(target)
            if not target.is_failing:
                target.is_failing, self._failing[target] = True, None
                source.vhost.broker.dead_letter_log.warning(
                    "%r holds messages for %r (%s), and will try again.",
                    source.description(),
                    target.name,
                    obstacle,
                )
        else:
            self._give_up(target, entry, message, obstacle)

    def _tries_again(self, target: TargetSubqueue, obstacle: str) -> bool:
        if target.queue_id == _PARKING_ID:
            return self._queue.parks()
        if obstacle == TARGET_DOWN:
            return not self._queue.is_ending()
        return obstacle == TARGET_FULL and self._queue.is_at_least_once()

    def _give_up(
        self, target: TargetSubqueue, entry: QueueEntry, message: Message, obstacle: str
    ) -> None:
        """Park the message, unless the target is full or gone and another has it."""
        source, queue = self._queue, self._find(target)
        fanout = target.fanouts.get(entry.position)
        has_other_copy = fanout is not None and (fanout.has_landed or fanout.undecided > 1)
        if obstacle == TARGET_FULL and queue is not None and source.delayed_exchange is not None:
            source.vhost.parking.park_refused(source, message, queue)
        elif obstacle == NO_ROUTE and has_other_copy:
            source.vhost.discards.count(QUEUE_DELETED)
        elif obstacle == NO_ROUTE and source.is_at_least_once():
            source.open_dead_letterer().hold(message)
        elif (
            obstacle == TARGET_FULL
            and has_other_copy
            and queue is not None
            and not source.options.dead_letters_at_least_once
        ):
            queue.discards().count(REFUSED)
        else:
            source.vhost.parking.park(source, message, obstacle)
        self._finish(target, entry)

    def _finish(self, target: TargetSubqueue, entry: QueueEntry) -> Fanout | None:
        self.count -= 1
        self.size -= i64(entry.size)
        target.subqueue.settle(entry)
        if target.is_failing and not target.sent:
            target.is_failing = False
            del self._failing[target]
        fanout = target.fanouts.pop(entry.position, None) if target.fanouts else None
        if fanout is not None:
            fanout.undecided -= 1
            self._fanouts -= 1
        return fanout
