"""Sends dead letters and due messages to the queues that cannot take them at once.

Such a target is on another node, is replicated, or is full under at-least-once. Each has a subqueue
in the source queue, so its messages keep their order, go to disk like any backlog, and hold up no
other target. A message is removed here once its target has committed it, and is sent again after a
lost link, a restart or a failover. So a crash may repeat a durable message, and never loses one.
"""

from abc import abstractmethod
from functools import partial
from typing import Final, final

from mypy_extensions import i32, i64, trait

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.leadership import holds_leader_lease
from leveret.broker.queue.moves.backpressure import Backpressure
from leveret.broker.queue.moves.context import MoveContext, is_at_least_once, must_wait_for_room
from leveret.broker.queue.moves.target_subqueues import CopyTally, TargetSubqueue, TargetSubqueues
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.publishing import (
    NO_ROUTE,
    TARGET_DOWN,
    TARGET_FULL,
    PublishOptions,
    PublishOutcome,
)
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry

_WINDOW_BYTES: Final = 2 << 20  # How much may be sent to one target, and not yet answered.
_BURST_BYTES: Final = 64 << 10  # The smaller window for a target that may refuse.
_IN_FLIGHT_BYTES_MAX: Final = 64 << 20  # The window for all targets together.
# A message for several targets has a `CopyTally`, so that it is not parked if one has taken it.
_TALLIED_COPIES_MAX: Final = 1 << 16
_RETRY_MS: Final = 200
_RETRIES_PER_MS: Final = 20
_ANSWER_TIMEOUT_MS: Final = 5000  # It applies only while the source is being deleted.
_HAND_OVER_WAIT_MS: Final = 1000
_WORK_PER_MESSAGE: Final = 4
_PARKING_ID: Final = 0  # Stands for whichever queue has the parking queue's name.
# Entries here reuse `deliveries` for this flag: not a move, so a target may drop it as a duplicate.
_IS_PUBLISH: Final = 1


@trait
class UndeliverableHandler:
    """Decides what becomes of a message that the sender will not try again."""

    @abstractmethod
    def on_undeliverable(
        self, message: Message, obstacle: str, target: Queue | None, *, has_other_copy: bool
    ) -> None:
        """Take over a message. It `has_other_copy` if another target has it, or may yet take it."""


@final
class RetryingSender:
    """Stores one queue's routed messages for their targets, and sends them until accepted."""

    def __init__(self, source: MoveContext, handler: UndeliverableHandler) -> None:
        self._source = source
        self._handler = handler
        self._log = source.broker.dead_letter_log
        self._scheduler = source.scheduler
        self._backlog = source.backlog
        self._targets = TargetSubqueues(source.backlog)
        self._awake: dict[TargetSubqueue, None] = dict.fromkeys(self._targets.by_id.values())
        self._failing: dict[TargetSubqueue, None] = {}  # Their last message was not accepted.
        self._sleeping: dict[TargetSubqueue, None] = {}  # Until the next retry.
        self.count: i64 = sum([target.subqueue.ready for target in self._awake])
        self.size: i64 = sum([target.subqueue.ready_bytes for target in self._awake])
        self._in_flight_bytes: i64 = 0
        self._tallied_copies: i64 = 0
        self._paused_until_ms: i64 = 0  # For a hand-over, which may not come.
        self._is_stopped = False
        self._options = PublishOptions(was_stored=True)
        self._outcome = PublishOutcome()
        self._backpressure = Backpressure(source)
        self._timer = Timer(source.scheduler, self.retry_now)
        source.mark_changed()

    def is_stuck(self) -> bool:
        return len(self._failing) > 0

    def has_messages_for(self, queue: Queue) -> bool:
        target = self._targets.by_id.get(_id_of(queue))
        return target is not None and target.count() > 0

    def add(
        self, message: Message, queues: list[Queue], *, is_move: bool, has_other_copy: bool
    ) -> None:
        """Store a message for those queues. It `has_other_copy` if another queue has it already."""
        tally: CopyTally | None = None
        if (has_other_copy or len(queues) > 1) and self._tallied_copies < _TALLIED_COPIES_MAX:
            tally = CopyTally(len(queues))
            tally.is_accepted = has_other_copy
            self._tallied_copies += len(queues)
        for queue in queues:
            target = self._targets.open(_id_of(queue), queue.name)
            entry = self._push(target, message, i32(0) if is_move else i32(_IS_PUBLISH))
            if tally is not None:
                target.tallies[entry.position] = tally

    def add_for_parking(self, labelled: Message) -> None:
        self._push(self._targets.open(_PARKING_ID, PARKED_QUEUE), labelled, 0)

    def retry_now(self) -> None:
        self._sleeping = {}
        for target in self._targets.by_id.values():
            self._wake(target)

    def prepare_hand_over(self) -> bool:
        """Stop sending for a while, and return whether the queue can stop being served now.

        Answers are awaited briefly, since the next leader or start would resend those messages.
        """
        now_ms = self._scheduler.now_ms
        for target in list(self._targets.by_id.values()):
            self._handle_answers(target)  # A node that is stopping no longer calls `run`.
        if now_ms >= self._paused_until_ms:
            self._paused_until_ms = now_ms + 2 * _HAND_OVER_WAIT_MS
        return not self._in_flight_bytes or now_ms >= self._paused_until_ms - _HAND_OVER_WAIT_MS

    def run(self, work_max: i64) -> i64:
        """Handle the targets' answers, and send what may go. Return the work done."""
        work: i64 = 0
        for target in list(self._awake):
            if work >= work_max:
                break
            del self._awake[target]
            if not self._targets.has(target):  # Its subqueue may be another target's by now.
                continue
            work += self._handle_answers(target)
            if self._scheduler.now_ms < self._paused_until_ms:
                self._timer.set_if_sooner(self._paused_until_ms)
            elif target not in self._sleeping:
                work += self._send_ready(target, work_max - work)
            self._watch_for_answer(target)
        if self._targets.is_prune_due() or (not self.count and self._targets.by_id):
            self._targets.prune()
        return work

    def stop(self) -> None:
        self._is_stopped = True
        self._timer.close()
        self._backpressure.stop()
        for target in self._targets.by_id.values():
            target.in_flight.clear()
        self._awake, self._failing, self._sleeping = {}, {}, {}

    def _push(self, target: TargetSubqueue, message: Message, flags: i32) -> QueueEntry:
        entry = target.subqueue.push(
            message, NEVER, durable=self._source.persists(message), deliveries=flags
        )
        self.count += 1
        self.size += i64(entry.size)
        self._wake(target)
        return entry

    def _wake(self, target: TargetSubqueue) -> None:
        if not self._is_stopped:
            self._awake[target] = None
            self._source.mark_changed()

    def _find_queue(self, target: TargetSubqueue) -> Queue | None:
        vhost = self._source.vhost
        if target.queue_id == _PARKING_ID:
            return vhost.parking_queue()
        queue = vhost.find_target(target.name)
        return queue if queue is not None and queue.id == target.queue_id else None

    def _send_ready(self, target: TargetSubqueue, work_max: i64) -> i64:
        subqueue = target.subqueue
        queue = self._find_queue(target) if subqueue.ready else None
        may_fail = target.is_failing or (queue is not None and self._retries_when_full(queue))
        if may_fail and target.in_flight:
            return 0  # A second burst could overtake a message that fails in the first.
        window: i64 = _BURST_BYTES if may_fail else _WINDOW_BYTES
        work: i64 = 0
        while subqueue.ready and target.in_flight_bytes < window and target not in self._sleeping:
            entry = subqueue.peek() if work < work_max and self._may_send(target, work) else None
            # Only a replicated source has to commit a message before it may be sent.
            is_committed = entry is not None and entry.position < subqueue.committed_until
            if entry is None or not is_committed or not holds_leader_lease(self._backlog):
                self._awake[target] = None  # Whatever it waits for marks the queue as changed.
                break
            message = entry.message
            assert message is not None
            work += _WORK_PER_MESSAGE + (message.memory_bytes() >> 10)
            subqueue.take(entry)
            obstacle = self._send(target, queue, entry, message)
            if obstacle is not None:
                self._on_failure(target, entry, message, obstacle)
        return work

    def _retries_when_full(self, queue: Queue) -> bool:
        return queue.options.refuses_when_full() and is_at_least_once(self._source)

    def _may_send(self, target: TargetSubqueue, work: i64) -> bool:
        if self._in_flight_bytes >= _IN_FLIGHT_BYTES_MAX:
            return False
        if len(target.in_flight) and target.in_flight[-1][1].file is not None:
            # A full disk could refuse that body and accept the next message, which reorders them.
            return False
        return self._backpressure.allows_move_from(target.subqueue, is_first=work == 0)

    def _send(
        self, target: TargetSubqueue, queue: Queue | None, entry: QueueEntry, message: Message
    ) -> str | None:
        """Publish a taken message to its target, or return the obstacle."""
        persistent = message.persistent
        message.scan()  # A message that was read back from disk has not been scanned.
        message.persistent = persistent
        if queue is None or queue.deleted:
            return TARGET_DOWN if target.queue_id == _PARKING_ID else NO_ROUTE
        if target.has_timed_out:
            return TARGET_DOWN
        if must_wait_for_room(self._source, queue, message):
            return TARGET_FULL
        options, outcome = self._options, self._outcome
        outcome.reset(1)
        options.is_move = entry.deliveries != _IS_PUBLISH
        is_atomic = self._source.moves_atomically_to(queue)
        options.sender_keeps_copy = options.wants_commit = not is_atomic
        options.refuse_if_last_refused = len(target.in_flight) > 0 and self._retries_when_full(
            queue
        )
        obstacle = queue.try_publish(message, options, outcome)
        if obstacle is not None:
            return obstacle
        commit = outcome.commit
        if commit is None:
            self._on_accepted(target, entry)
            return None
        if not target.in_flight:
            target.answered_ms = self._scheduler.now_ms
        target.in_flight.append((entry, message, commit))
        self._count_in_flight(target, message.memory_bytes())
        return None

    def _handle_answers(self, target: TargetSubqueue) -> i64:
        now_ms = self._scheduler.now_ms
        is_late = len(target.in_flight) > 0 and now_ms - target.answered_ms >= _ANSWER_TIMEOUT_MS
        may_time_out = self._source.is_deleting_or_deleted() and target.queue_id != _PARKING_ID
        target.has_timed_out = may_time_out and (is_late or target.has_timed_out)
        work: i64 = 0
        while target.in_flight and (target.in_flight[0][2].done or target.has_timed_out):
            entry, message, answer = target.in_flight.popleft()
            self._count_in_flight(target, -message.memory_bytes())
            error, target.answered_ms = answer.error, now_ms
            work += 1
            if answer.done and error is None:
                self._on_accepted(target, entry)
            elif isinstance(error, RefusalError) and error.code == ReplyCode.PRECONDITION_FAILED:
                self._on_failure(target, entry, message, TARGET_FULL)
            else:
                self._on_failure(target, entry, message, TARGET_DOWN)
        if work:
            self._source.mark_changed()  # Another target may have waited for this room.
        return work

    def _watch_for_answer(self, target: TargetSubqueue) -> None:
        if not target.in_flight:
            return
        answer = target.in_flight[0][2]
        if answer is not target.watched:
            target.watched = answer
            answer.then(partial(self._wake, target))
        if self._source.is_deleting_or_deleted():
            self._timer.set_if_sooner(self._scheduler.now_ms + _RETRY_MS)

    def _count_in_flight(self, target: TargetSubqueue, size: i64) -> None:
        target.in_flight_bytes += size
        self._in_flight_bytes += size

    def _on_accepted(self, target: TargetSubqueue, entry: QueueEntry) -> None:
        tally = self._remove(target, entry)
        if tally is not None:
            tally.is_accepted = True

    def _on_failure(
        self, target: TargetSubqueue, entry: QueueEntry, message: Message, obstacle: str
    ) -> None:
        if self._source.vhost.is_being_deleted():
            self._source.count_discard(QUEUE_DELETED)
        elif self._should_retry(target, obstacle):
            target.subqueue.put_back(entry)
            self._retry_later(target, obstacle)
            return
        else:
            tally = target.tallies.get(entry.position)
            has_other_copy = tally is not None and (tally.is_accepted or tally.undecided > 1)
            self._handler.on_undeliverable(
                message, obstacle, self._find_queue(target), has_other_copy=has_other_copy
            )
        self._remove(target, entry)

    def _should_retry(self, target: TargetSubqueue, obstacle: str) -> bool:
        if target.queue_id == _PARKING_ID:
            return self._source.options.parks
        if obstacle == TARGET_DOWN:
            return not self._source.is_deleting_or_deleted()
        return obstacle == TARGET_FULL and is_at_least_once(self._source)

    def _retry_later(self, target: TargetSubqueue, obstacle: str) -> None:
        self._sleeping[target] = None
        wait_ms = _RETRY_MS + i64(len(self._failing)) // _RETRIES_PER_MS
        self._timer.set_if_sooner(self._scheduler.now_ms + wait_ms)
        if not target.is_failing:
            target.is_failing, self._failing[target] = True, None
            self._log.warning(
                "%r holds messages for %r (%s), and will try again.",
                self._source.description(),
                target.name,
                obstacle,
            )

    def _remove(self, target: TargetSubqueue, entry: QueueEntry) -> CopyTally | None:
        self.count -= 1
        self.size -= i64(entry.size)
        target.subqueue.remove(entry)
        if target.is_failing and not target.in_flight:
            target.is_failing = False
            del self._failing[target]
        tally = target.tallies.pop(entry.position, None) if target.tallies else None
        if tally is not None:
            tally.undecided -= 1
            self._tallied_copies -= 1
        return tally


def _id_of(queue: Queue) -> i64:
    return i64(_PARKING_ID) if queue.name == PARKED_QUEUE else queue.id
