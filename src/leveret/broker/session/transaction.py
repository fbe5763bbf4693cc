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
from leveret.broker.queue import intake
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.broker.session.subscription import ACK, REJECT, REQUEUE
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
            take_due_time(message, Receipt(), self._broker.scheduler)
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
        return any(queue.remote is not None or queue.is_replicated for queue in self.queues())

    def _require_same_leaders(self) -> None:
        is_moved = any(claim.entry.is_stale() for claim in self.settlements) or any(
            queue.remote is not None and queue not in self.committed_remotely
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
        receipt = Receipt()
        receipt.wants_commit = True  # A duplicate adds nothing, yet waits for its original.
        work: i64 = 0
        work_max: i64 = self._broker.limits.commit_operations_per_turn
        for number in range(len(self.publishes) + len(self.settlements)):
            if number < len(self.publishes):
                work += self._publish(self.publishes[number], receipt)
            else:
                index = number - len(self.publishes)
                work += self._settle(self.settlements[index], moved[index])
            if is_large and work >= work_max:
                work = 0
                await next_turn()
        self.session.resume_consumers()
        self._clear()
        changed = journal.end_offset() != offset_before or receipt.commit is not None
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

    def _publish(self, publish: Publish, receipt: Receipt) -> i64:
        message = publish.message
        self.session.publisher.count_publish(len(publish.queues))
        sent, receipt.due_ms = message, 0
        if message.scan_flags & HAS_DUE_TIME:
            sent = take_due_time(message, receipt, self._broker.scheduler)
        for queue in publish.queues:
            if queue.deleted:
                queue.discards().count(QUEUE_DELETED)
            elif queue.remote is None and queue not in self.committed_remotely:
                intake.try_publish(queue, sent, receipt, insists=True)
        if not publish.queues:
            self.session.publisher.handle_unroutable(message, publish.mandatory)
        if message.file is not None:
            self._broker.store.bodies.release(message.file)
        return i64(len(publish.queues)) + (message.memory_bytes() >> 9)

    def _settle(self, claim: Settlement, message: Message | None) -> i64:
        if claim.subscription.remote_consumer is not None:
            return 0
        reason = _exit_of(claim)
        if reason is None or message is None:  # The latter if a policy has just asked for a move.
            claim.subscription.settle(claim.entry, claim.outcome)
            return 1
        claim.subscription.queue.open_dead_letterer().move(claim.entry, message, reason)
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
                if queue.may_refuse() or queue.is_sealed or queue.deduplication is not None:
                    incoming.setdefault(queue, []).append(publish.message)
        for queue, messages in incoming.items():
            if queue.is_sealed or not _has_room(queue, messages):
                raise precondition_failed("partial tx completion")


def _has_room(queue: Queue, messages: list[Message]) -> bool:
    keys, count = queue.deduplication, len(messages)
    if keys is not None:
        if not queue.may_refuse() and queue.vhost.context.deduplication_budget.has_room(count):
            return True
        digests = [keys.digest_of(message) for message in messages]
        firsts = dict(zip(reversed(digests), reversed(messages), strict=True))
        new = [
            first
            for digest, first in firsts.items()
            if digest and not keys.is_duplicate(digest, queue.stored and first.persistent)
        ]
        if new and not intake.has_room_for_keys(queue, len(new)):
            return False
        messages = new + [messages[index] for index in range(count) if not digests[index]]
    if not messages:
        return True
    # Those that go straight to a waiting consumer take no room.
    must_wait = any(message.scan_flags & HAS_DUE_TIME for message in messages)
    if not queue.ready() and queue.groups is None and not must_wait:
        messages = messages[queue.consumers.credit(len(messages)) :]
    size = sum([int(message.size()) for message in messages])
    return not intake.refuses(queue, max(len(messages), 1), size)


def _exit_of(claim: Settlement) -> str | None:
    """Why settling this claim moves its message, if it does."""
    queue = claim.subscription.queue
    if queue.deleted or claim.subscription.remote_consumer is not None or claim.entry.is_stale():
        return None
    if claim.outcome == REJECT:
        return REJECTED if queue.has_dead_letter_target(REJECTED) else None
    if claim.outcome == ACK:
        return None
    return queue.requeue_move_reason(claim.entry, True, claim.outcome != REQUEUE)
