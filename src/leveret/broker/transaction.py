"""Publishes and settlements that happen together, or not at all.

A commit first makes sure that nothing can fail or wait. Then it does everything within one call,
and so within one journal batch, whatever the number of queues.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.errors import precondition_failed
from leveret.broker.ledger import Claim
from leveret.broker.queue import Queue
from leveret.broker.receipt import Receipt
from leveret.broker.subscription import REJECT, REQUEUE
from leveret.message.headers import REJECTED
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError, Pending
from leveret.storage.entry import Entry

if TYPE_CHECKING:
    from leveret.broker.session import Session

_OPERATIONS_PER_MOVE: Final = 16  # Dead-lettering costs about this many publishes.


@final
class _Publish:
    def __init__(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        self.message = message
        self.queues = queues
        self.mandatory = mandatory


@final
class Transaction:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._broker = session.client.vhost.broker
        self._publishes: list[_Publish] = []
        self._claims: list[Claim] = []
        self.operations: i64 = 0
        self._bytes: i64 = 0

    def add_publish(self, message: Message, mandatory: bool) -> None:
        """It is routed now, as in RabbitMQ."""
        queues = self._session.publisher.route(message)
        self._reserve(max(len(queues), 1), message.weight())
        if message.file is not None:
            self._broker.store.bodies.hold(message.file)
        self._publishes.append(_Publish(message, queues, mandatory))

    def add_claim(self, claim: Claim) -> None:
        if _exit_of(claim) is None:
            self._reserve(1, 0)
        else:  # Its message must be in memory at the commit.
            inline_max: i64 = self._broker.store.limits.inline_body_bytes_max
            self._reserve(_OPERATIONS_PER_MOVE, min(i64(claim.entry.size), inline_max))
        self._claims.append(claim)

    def commit(self) -> Pending | None:
        """Returns what the answer must wait for."""
        self._require_moving_messages()
        self._require_room()
        journal = self._broker.store.journal
        offset_before = journal.end_offset()
        receipt = Receipt()
        for publish in self._publishes:
            for queue in publish.queues:
                if queue.deleted:
                    queue.discards().count(QUEUE_DELETED)
                else:
                    queue.enqueue(publish.message, receipt)
            if not publish.queues:
                self._session.publisher.turn_back(publish.message, publish.mandatory)
        for claim in self._claims:
            reason, entry = _exit_of(claim), claim.entry
            if reason is None:
                claim.owner.conclude(entry, claim.outcome)
            else:
                assert entry.message is not None
                claim.owner.queue.move_now(entry, entry.message, reason)
                claim.owner.return_credit()
        self._session.release_waiting()
        self._clear()
        return journal.committed() if journal.end_offset() != offset_before else None

    def rollback(self) -> None:
        """The settled tags are outstanding again. Nothing is requeued."""
        for claim in self._claims:
            claim.entry.lane.lighten(claim.entry)
        self._session.ledger.restore(self._claims)
        self._clear()

    def _reserve(self, operations: i64, size: i64) -> None:
        limits, budget, client = (
            self._broker.limits,
            self._broker.transactions,
            self._session.client,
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
        for publish in self._publishes:
            if publish.message.file is not None:
                self._broker.store.bodies.release(publish.message.file)
        self._session.client.transaction_bytes -= self._bytes
        self._broker.transactions.used -= self._bytes
        self._publishes, self._claims = [], []
        self.operations = self._bytes = 0

    def _require_moving_messages(self) -> None:
        missing = [
            claim
            for claim in self._claims
            if claim.entry.message is None and _exit_of(claim) is not None
        ]
        if missing:
            queue = missing[0].owner.queue
            queue.require_undamaged()
            entries: list[Entry] = [claim.entry for claim in missing]
            raise NotYetError(queue.backlog.fetch(entries))

    def _require_room(self) -> None:
        sizes: dict[Queue, list[int]] = {}
        for publish in self._publishes:
            for queue in publish.queues:
                if queue.may_refuse():
                    sizes.setdefault(queue, []).append(publish.message.size())
        for queue, incoming in sizes.items():
            # Those that go straight to a waiting consumer take no room.
            staying = incoming if queue.ready() else incoming[queue.consumers.room() :]
            if queue.refuses(max(len(staying), 1), sum(staying)):
                raise precondition_failed("partial tx completion")


def _exit_of(claim: Claim) -> str | None:
    """Why settling this claim moves its message, if it does."""
    queue = claim.owner.queue
    if queue.deleted:
        return None
    if claim.outcome == REJECT:
        return REJECTED if queue.moves_on(REJECTED) else None
    return queue.requeue_exit(claim.entry, True) if claim.outcome == REQUEUE else None
