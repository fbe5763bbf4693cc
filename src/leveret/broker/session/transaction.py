"""Transactions: publishes and settlements that happen together, or not at all.

A commit first makes sure that nothing can fail or wait. Then it does everything within one journal
batch, whatever the number of queues. A large commit takes several turns, and holds the batch open
for that long.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final, final

from mypy_extensions import i64

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.subscription import (
    ACK,
    REJECT,
    BaseSession,
    Subscription,
    requeue_cause,
)
from leveret.message.headers import REJECTED
from leveret.message.message import HAS_DUE_TIME, Message
from leveret.runtime.future import Future, next_turn
from leveret.storage.entry import QueueEntry

# Nothing has been applied by then. Other nodes know this refusal by its text.
LEADER_CHANGED: Final = "a queue of the transaction has changed its leader"
NO_ROOM: Final = "partial tx completion"  # RabbitMQ's text, although nothing has been applied.

_IN_DOUBT: Final = "a queue has changed its leader; the commit may or may not have happened"
_OPERATIONS_PER_MOVE: Final = 16  # Dead-lettering costs about this many publishes.


@final
class Publish:
    """A routed message that is published at the commit."""

    def __init__(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        self.message = message
        self.queues = queues
        self.mandatory = mandatory


@final
class Settlement:
    """An ack, a reject or a requeue that takes effect at the commit."""

    def __init__(
        self, tag: i64, entry: QueueEntry, subscription: Subscription, outcome: i64
    ) -> None:
        self.tag = tag
        self.entry = entry
        self.subscription = subscription
        self.outcome = outcome


@final
class Transaction:
    """Collects a session's publishes and settlements until they are committed or rolled back."""

    def __init__(self, session: BaseSession) -> None:
        self.session = session
        self._context = session.context
        self.publishes: list[Publish] = []
        self.settlements: list[Settlement] = []
        self.operations: i64 = 0
        self._bytes: i64 = 0
        self.applying = Future(done=True)  # Done unless a commit is still using the transaction.
        self.committed_remotely: set[Queue] = set()  # Their own nodes commit their publishes.

    def add_publish(self, message: Message, mandatory: bool) -> None:
        """Add a message. It is routed now and not at the commit, as in RabbitMQ."""
        queues = self.session.publisher.route(message)
        if message.scan_flags & HAS_DUE_TIME:  # Only to check it: a delay counts from the commit.
            take_due_time(message, self._context.scheduler)
        self._add_routed(message, queues, mandatory)

    def _add_routed(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        self._reserve(max(len(queues), 1), message.memory_bytes())
        if message.file is not None:
            self._context.bodies.retain(message.file)
        self.publishes.append(Publish(message, queues, mandatory))

    def add_copy(self, message: Message, queue: Queue) -> None:
        """Add one queue's copy of a message that another node has routed."""
        if self.publishes and self.publishes[-1].message is message:
            self._reserve(1, 0)
            self.publishes[-1].queues.append(queue)
        else:
            self._add_routed(message, [queue], mandatory=False)

    def add_settlement(self, settlement: Settlement) -> None:
        size: i64 = 0
        if _needs_message(settlement):
            size = min(i64(settlement.entry.size), i64(self._context.inline_body_bytes_max))
        self._reserve(1 if _move_reason(settlement) is None else _OPERATIONS_PER_MOVE, size)
        self.settlements.append(settlement)

    def uncommitted(self) -> tuple[int, int]:
        """Return the numbers of publishes and of settlements."""
        return len(self.publishes), len(self.settlements)

    async def commit(self, coordinate: CommitCoordinator) -> Future:
        """Start the commit. Return a future that is done when all of it is durable.

        `coordinate` is asked again after every wait, since a queue may have moved meanwhile.
        """
        while (distributed_commit := coordinate(self)) is None:
            blocker = self._find_blocker()
            if blocker is None:
                return self._start_local_commit()
            await blocker.wait()
        self.applying = Future()
        self.applying.complete_with(self._context.scheduler.spawn(distributed_commit))
        return self.applying

    async def commit_locally(self) -> None:
        """Commit the part that concerns this node's queues, and wait until it is durable."""
        while (blocker := self._find_blocker()) is not None:
            await blocker.wait()
        # A queue may have gained a replica since another node chose to send both halves at once.
        is_whole = len(self.publishes) > 0 and len(self.settlements) > 0
        if is_whole and not all(queue.is_on_one_node() for queue in self.queues()):
            raise precondition_failed(LEADER_CHANGED)
        await self._start_local_commit()

    def _start_local_commit(self) -> Future:
        self._require_same_leaders()
        self.require_room()
        committed = Future()
        applied = self._context.scheduler.spawn(self._apply(committed))
        if self.applying.done:
            self.applying = applied
        return committed

    def queues(self) -> list[Queue]:
        """Return each queue that the transaction touches, once."""
        queues = [queue for publish in self.publishes for queue in publish.queues]
        queues += [settlement.subscription.queue for settlement in self.settlements]
        return list(dict.fromkeys(queues))

    def _is_large(self) -> bool:
        limits = self._context.limits
        return (
            self.operations > limits.commit_operations_per_turn
            or self._bytes > limits.commit_bytes_per_turn
        )

    def _find_blocker(self) -> Future | None:
        """Return what a commit must wait for: another large one, or messages to be read."""
        journal = self._context.store.journal
        if journal.held_open is not None and self._is_large():
            return journal.held_open
        paged_out = [
            settlement
            for settlement in self.settlements
            if settlement.entry.message is None and _needs_message(settlement)
        ]
        if not paged_out:
            return None
        queue = paged_out[0].subscription.queue
        queue.require_undamaged()
        return queue.backlog.fetch([settlement.entry for settlement in paged_out])

    def _require_same_leaders(self) -> None:
        has_new_leader = any(settlement.entry.is_stale() for settlement in self.settlements) or any(
            not queue.is_local() and queue not in self.committed_remotely
            for publish in self.publishes
            for queue in publish.queues
        )
        if has_new_leader:
            raise precondition_failed(LEADER_CHANGED)

    async def _apply(self, committed: Future) -> None:
        store, is_large = self._context.store, self._is_large()
        journal = store.journal
        # Otherwise a settlement could extend the last entry, and leave the offset as it is.
        store.writer.stop_merging()
        offset_before = journal.end_offset()
        if is_large:
            journal.hold_batch_open()
        replicated = {
            queue: queue.backlog
            for queue in self.queues()
            if queue.backlog.replicator is not None
            or (queue.stream is not None and queue.is_replicated and queue.is_local())
        }
        # Hold on to the messages, which may otherwise be paged out between turns.
        moved = [settlement.entry.message for settlement in self.settlements]
        # A duplicate adds nothing to the journal, but must wait for the commit of its original.
        options, outcome = PublishOptions(wants_commit=True, ignore_limits=True), PublishOutcome()
        work: i64 = 0
        work_max: i64 = self._context.limits.commit_operations_per_turn
        for number in range(len(self.publishes) + len(self.settlements)):
            if number < len(self.publishes):
                work += self._publish(self.publishes[number], options, outcome)
            else:
                index = number - len(self.publishes)
                work += self._settle(self.settlements[index], moved[index])
            if is_large and work >= work_max:
                work = 0
                await next_turn()
        self.session.resume_consumers()
        self._clear()
        changed = journal.end_offset() != offset_before or outcome.commit is not None
        if is_large:
            journal.release_batch()
        durable = journal.committed() if changed else Future(done=True)
        for queue, backlog in replicated.items():
            if queue.backlog is not backlog:
                committed.fail(RefusalError(ReplyCode.INTERNAL_ERROR, _IN_DOUBT))
                return
            durable = durable.join(backlog.committed())
        if outcome.commit is not None:  # That of a stream, whose replicas no backlog knows.
            durable = durable.join(outcome.commit)
        durable.then(partial(_end_commit, committed, durable))

    def _publish(self, publish: Publish, options: PublishOptions, outcome: PublishOutcome) -> i64:
        """Publish one message to its local queues, and return the work done."""
        message = publish.message
        self.session.publisher.count_publish(message, len(publish.queues))
        sent, options.due = message, None
        if message.scan_flags & HAS_DUE_TIME:
            sent, options.due = take_due_time(message, self._context.scheduler, was_accepted=True)
        for queue in publish.queues:
            is_here = queue.deleted or (queue.is_local() and queue not in self.committed_remotely)
            if is_here and queue.try_publish(sent, options, outcome) is not None:
                queue.discards().count(QUEUE_DELETED)  # Nothing else stops it after `require_room`.
        if not publish.queues:
            self.session.publisher.handle_unroutable(message, publish.mandatory)
        if message.file is not None:
            self._context.bodies.release(message.file)
        return i64(len(publish.queues)) + (message.memory_bytes() >> 9)

    def _settle(self, settlement: Settlement, message: Message | None) -> i64:
        """Apply one local settlement, and return the work done."""
        if settlement.subscription.remote_consumer is not None:
            return 0
        reason, local = _move_reason(settlement), local_queue(settlement.subscription.queue)
        # The message is not in memory if a policy has only just asked for a move.
        if reason is None or local is None or message is None:
            if settlement.entry.message is None and _needs_message(settlement):
                settlement.entry.message = message
            settlement.subscription.settle(settlement.entry, settlement.outcome)
            return 1
        if settlement.outcome != REJECT:
            local.count_requeue(settlement.entry, requeue_cause(settlement.outcome))
        settlement.subscription.note_in_history(settlement.entry)
        local.open_dead_letterer().move_now(settlement.entry, message, reason)
        settlement.subscription.return_credit(settlement.entry)
        return _OPERATIONS_PER_MOVE + (message.memory_bytes() >> 9)

    def rollback(self) -> None:
        """Drop the publishes, and make the settled tags unacknowledged again, without a requeue."""
        for settlement in self.settlements:
            settlement.entry.subqueue.release_message(settlement.entry)
        for publish in self.publishes:
            if publish.message.file is not None:
                self._context.bodies.release(publish.message.file)
        # The settlements that another node has staged may belong to several sessions.
        by_session: dict[BaseSession, list[tuple[int, QueueEntry, Subscription]]] = {}
        for settlement in self.settlements:
            delivery = int(settlement.tag), settlement.entry, settlement.subscription
            by_session.setdefault(settlement.subscription.session, []).append(delivery)
        for session, deliveries in by_session.items():
            session.unacked.restore(deliveries)
        self._clear()

    def _reserve(self, operations: i64, size: i64) -> None:
        """Count operations and bytes against the limits on transactions, or refuse them."""
        limits, budget = self._context.limits, self._context.transaction_budget
        client = self.session.client
        if self.operations + operations > limits.transaction_operations_max:
            raise precondition_failed(
                f"a transaction may hold {limits.transaction_operations_max} operations;"
                " commit more often"
            )
        if (
            not budget.has_room(size)
            and client.transaction_bytes + size > limits.transaction_bytes_share
        ):
            raise precondition_failed(
                f"open transactions may hold {budget.limit} bytes in all; commit more often"
            )
        self.operations += operations
        self._bytes += size
        client.transaction_bytes += size
        budget.used += size

    def _clear(self) -> None:
        self.session.client.transaction_bytes -= self._bytes
        self._context.transaction_budget.used -= self._bytes
        self.publishes, self.settlements = [], []
        self.operations = self._bytes = 0
        self.committed_remotely.clear()

    def require_room(self) -> None:
        """Refuse the commit if any queue would refuse its messages."""
        incoming: dict[Queue, list[Message]] = {}
        for publish in self.publishes:
            for queue in publish.queues:
                if queue.is_sealed() or queue.backend.may_refuse():
                    incoming.setdefault(queue, []).append(publish.message)
        for queue, messages in incoming.items():
            if queue.is_sealed() or not queue.backend.has_room_for(messages):
                raise precondition_failed(NO_ROOM)
        stored_bytes = self.session.client.vhost.stored_bytes
        if stored_bytes.is_limited and len(incoming) > 1:
            copies = [message for messages in incoming.values() for message in messages]
            if not stored_bytes.admit_all(copies):
                raise precondition_failed(NO_ROOM)


# Returns the commit of a transaction that involves other nodes, or None for any other.
CommitCoordinator = Callable[[Transaction], Coroutine[Any, Any, None] | None]


def _end_commit(committed: Future, durable: Future) -> None:
    if durable.error is None:
        committed.resolve()
    else:
        committed.fail(RefusalError(ReplyCode.INTERNAL_ERROR, _IN_DOUBT))


def _needs_message(settlement: Settlement) -> bool:
    """Return whether a settlement moves or records its message, which must then be in memory."""
    subscription = settlement.subscription
    if subscription.queue.options.history is not None and settlement.outcome in (ACK, REJECT):
        local = local_queue(subscription.queue) if subscription.remote_consumer is None else None
        history = None if local is None else local.history
        if history is not None and history.wants(settlement.entry):
            return True
    return _move_reason(settlement) is not None


def _move_reason(settlement: Settlement) -> str | None:
    """Return why a settlement dead-letters or delays its message, or None if it does neither."""
    queue = settlement.subscription.queue
    local = local_queue(queue)
    if local is None or settlement.subscription.remote_consumer is not None:
        return None
    if queue.deleted or settlement.entry.is_stale():
        return None
    if settlement.outcome == REJECT:
        return REJECTED if queue.options.has_dead_letter_target(REJECTED) else None
    if settlement.outcome == ACK:
        return None
    return local.requeue_move_reason(settlement.entry, requeue_cause(settlement.outcome))
