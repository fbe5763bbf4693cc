"""Publishes and settlements that happen together, or not at all.

A commit first makes sure that nothing can fail or wait. Then it does everything within one
journal batch, whatever the number of queues. A large one takes several turns, and holds the batch
open for that long.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.subscription import ACK, REJECT, requeue_cause
from leveret.broker.session.unacked import Settlement
from leveret.message.headers import REJECTED
from leveret.message.message import HAS_DUE_TIME, Message
from leveret.runtime.future import Future, NotYetError, next_turn
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.session.session import Session

_IN_DOUBT: Final = "a queue has changed its leader; the commit may or may not have happened"
_OPERATIONS_PER_MOVE: Final = 16  # Dead-lettering costs about this many publishes.


@final
class Publish:
    def __init__(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        self.message = message
        self.queues = queues
        self.mandatory = mandatory


@final
class Transaction:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._broker = session.client.vhost.broker
        self.publishes: list[Publish] = []
        self.settlements: list[Settlement] = []
        self.operations: i64 = 0
        self._bytes: i64 = 0
        self.applying = Future(True)
        self.committed_remotely: set[Queue] = (
            set()
        )  # Those whose publishes another node has committed.

    def add_publish(self, message: Message, mandatory: bool) -> None:
        """It is routed now, as in RabbitMQ."""
        queues = self.session.publisher.route(message)
        if message.scan_flags & HAS_DUE_TIME:  # Only to check it: a delay counts from the commit.
            take_due_time(message, self._broker.scheduler)
        self.add_routed(message, queues, mandatory)

    def add_routed(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        self._reserve(max(len(queues), 1), message.memory_bytes())
        if message.file is not None:
            self._broker.store.bodies.retain(message.file)
        self.publishes.append(Publish(message, queues, mandatory))

    def add_copy(self, message: Message, queue: Queue) -> None:
        """Add one queue's copy of a message that another node has routed."""
        if self.publishes and self.publishes[-1].message is message:
            self._reserve(1, 0)
            self.publishes[-1].queues.append(queue)
        else:
            self.add_routed(message, [queue], False)

    def add_settlement(self, claim: Settlement) -> None:
        if _exit_of(claim) is None:
            self._reserve(1, 0)
        else:  # Its message must be in memory at the commit.
            inline_max: i64 = self._broker.store.limits.inline_body_bytes_max
            self._reserve(_OPERATIONS_PER_MOVE, min(i64(claim.entry.size), inline_max))
        self.settlements.append(claim)

    def uncommitted(self) -> tuple[int, int]:
        """How many publishes, and how many acks or rejects."""
        return len(self.publishes), len(self.settlements)

    async def commit(self) -> Future:
        """Start the commit. Return a future that is done when all of it is durable."""
        return await self.session.client.retry(self._commit)

    def _commit(self) -> Future:
        peers = self._broker.peers
        if peers is None or not self._needs_other_nodes():
            return self.commit_locally()
        self.applying = Future()
        peers.commit(self, self.applying)
        return self.applying

    def commit_locally(self) -> Future:
        """The part that concerns the queues of this node."""
        journal, limits = self._broker.store.journal, self._broker.limits
        is_large = (
            self.operations > limits.commit_operations_per_turn
            or self._bytes > limits.commit_bytes_per_turn
        )
        if is_large and journal.held_open is not None:
            raise NotYetError(journal.held_open)
        if self._broker.peers is not None:
            self._require_same_leaders()
        self._require_moving_messages()
        self.require_room()
        committed = Future()
        applied = self._broker.scheduler.spawn(self._apply(is_large, committed))
        if self.applying.done:
            self.applying = applied
        return committed

    def queues(self) -> set[Queue]:
        published = {queue for publish in self.publishes for queue in publish.queues}
        return published | {claim.subscription.queue for claim in self.settlements}

    def _needs_other_nodes(self) -> bool:
        if any(claim.subscription.remote_consumer is not None for claim in self.settlements):
            return True
        return any(not queue.is_local() or queue.is_replicated for queue in self.queues())

    def _require_same_leaders(self) -> None:
        is_moved = any(claim.entry.is_stale() for claim in self.settlements) or any(
            not queue.is_local() and queue not in self.committed_remotely
            for publish in self.publishes
            for queue in publish.queues
        )
        if is_moved:
            raise precondition_failed("a queue of the transaction has changed its leader")

    async def _apply(self, is_large: bool, committed: Future) -> None:
        journal = self._broker.store.journal
        # Otherwise a settlement could extend the last entry, and leave the offset as it is.
        self._broker.store.writer.freeze()
        offset_before = journal.end_offset()
        if is_large:
            journal.hold_batch_open()
        is_clustered = self._broker.peers is not None
        led = (
            [queue for queue in self.queues() if queue.backlog.replicator is not None]
            if is_clustered
            else []
        )
        backlogs = [queue.backlog for queue in led]
        moved = [claim.entry.message for claim in self.settlements]  # They may be shed meanwhile.
        # It wants the commit, since a duplicate adds nothing and yet waits for its original.
        options, outcome = PublishOptions(wants_commit=True, ignore_limits=True), PublishOutcome()
        work: i64 = 0
        work_max: i64 = self._broker.limits.commit_operations_per_turn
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
        durable = journal.committed() if changed else Future(True)
        for queue, backlog in zip(led, backlogs, strict=True):
            if queue.backlog is not backlog:
                committed.fail(RefusalError(ReplyCode.INTERNAL_ERROR, _IN_DOUBT))
                return
            durable = durable.join(backlog.committed())
        durable.then(
            lambda: committed.fail(
                durable.error and RefusalError(ReplyCode.INTERNAL_ERROR, _IN_DOUBT)
            )
        )

    def _publish(self, publish: Publish, options: PublishOptions, outcome: PublishOutcome) -> i64:
        message = publish.message
        self.session.publisher.count_publish(len(publish.queues))
        sent, options.due = message, None
        if message.scan_flags & HAS_DUE_TIME:
            sent, options.due = take_due_time(message, self._broker.scheduler)
        for queue in publish.queues:
            is_here = queue.deleted or (queue.is_local() and queue not in self.committed_remotely)
            if is_here and queue.try_publish(sent, options, outcome) is not None:
                queue.discards().count(QUEUE_DELETED)  # Nothing else stops it after `require_room`.
        if not publish.queues:
            self.session.publisher.handle_unroutable(message, publish.mandatory)
        if message.file is not None:
            self._broker.store.bodies.release(message.file)
        return i64(len(publish.queues)) + (message.memory_bytes() >> 9)

    def _settle(self, claim: Settlement, message: Message | None) -> i64:
        if claim.subscription.remote_consumer is not None:
            return 0
        reason, local = _exit_of(claim), local_queue(claim.subscription.queue)
        # The message is not in memory if a policy has only just asked for a move.
        if reason is None or local is None or message is None:
            claim.subscription.settle(claim.entry, claim.outcome)
            return 1
        local.open_dead_letterer().move_now(claim.entry, message, reason)
        claim.subscription.return_credit(claim.entry)
        return _OPERATIONS_PER_MOVE + (message.memory_bytes() >> 9)

    def rollback(self) -> None:
        """The settled tags are outstanding again. Nothing is requeued."""
        for claim in self.settlements:
            claim.entry.subqueue.release_message(claim.entry)
        for publish in self.publishes:
            if publish.message.file is not None:
                self._broker.store.bodies.release(publish.message.file)
        for session in {claim.subscription.session for claim in self.settlements}:
            session.unacked.restore(
                [own for own in self.settlements if own.subscription.session is session]
            )
        self._clear()

    def _reserve(self, operations: i64, size: i64) -> None:
        limits, budget, client = (
            self._broker.limits,
            self._broker.transaction_budget,
            self.session.client,
        )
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
        self._broker.transaction_budget.used -= self._bytes
        self.publishes, self.settlements = [], []
        self.operations = self._bytes = 0
        self.committed_remotely.clear()

    def _require_moving_messages(self) -> None:
        missing = [
            claim
            for claim in self.settlements
            if claim.entry.message is None and _exit_of(claim) is not None
        ]
        if missing:
            queue = missing[0].subscription.queue
            queue.require_undamaged()
            entries: list[QueueEntry] = [claim.entry for claim in missing]
            raise NotYetError(queue.backlog.fetch(entries))

    def require_room(self) -> None:
        incoming: dict[Queue, list[Message]] = {}
        for publish in self.publishes:
            for queue in publish.queues:
                if queue.is_sealed() or queue.backend.may_refuse():
                    incoming.setdefault(queue, []).append(publish.message)
        for queue, messages in incoming.items():
            if queue.is_sealed() or not queue.backend.has_room_for(messages):
                raise precondition_failed("partial tx completion")


def _exit_of(claim: Settlement) -> str | None:
    """Why settling this claim moves its message, if it does."""
    queue = claim.subscription.queue
    local = local_queue(queue)
    if local is None or claim.subscription.remote_consumer is not None:
        return None
    if queue.deleted or claim.entry.is_stale():
        return None
    if claim.outcome == REJECT:
        return REJECTED if queue.options.has_dead_letter_target(REJECTED) else None
    if claim.outcome == ACK:
        return None
    return local.requeue_move_reason(claim.entry, requeue_cause(claim.outcome))
