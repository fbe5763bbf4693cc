"""A connection's local transactions, each backed by an atomic transaction of the broker.

Any session of the connection may add to any of them. The deliveries that a transaction holds must
return to their session before that closes, so a session's end rolls the transaction back.
"""

from collections.abc import Callable
from functools import partial

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import REQUEUE_AS_FAILURE
from leveret.broker.session.transaction import NO_ROOM, Settlement, Transaction
from leveret.message.message import Message
from leveret.protocols.amqp10.errors import INTERNAL_ERROR, RESOURCE_LIMIT_EXCEEDED, AmqpError
from leveret.protocols.amqp10.termini import Transactions
from leveret.runtime.future import Future, next_turn, wait_all

_UNKNOWN_ID = "amqp:transaction:unknown-id"
_ROLLBACK = "amqp:transaction:rollback"
_TRANSACTIONS_MAX = 4096
_DELIVERIES_PER_TURN = 2048


class InDoubtError(AmqpError):
    """A commit has failed, and part or all of it may have happened."""


def unknown_id(txn_id: bytes) -> AmqpError:
    return AmqpError(_UNKNOWN_ID, f"there is no open transaction with the id {txn_id[:32].hex()}")


class OpenTransaction:
    """A transaction between its declare and the end of its discharge."""

    def __init__(self, txn_id: bytes, session: Session) -> None:
        self.id = txn_id
        self.work = Transaction(session)
        self.failure: str | None = None  # Why it can no longer commit.
        self.partial_messages = 0
        # The deliveries that the client has not settled, by session and tag. Each has the function
        # that settles it for the client after a commit. The coordinator's session is here too.
        self.unsettled: dict[Session, dict[int, Callable[[int], None]]] = {}
        self.discharged: Future | None = None


class LocalTransactions(Transactions):
    """Collects the work of each open transaction, and commits it or rolls it back."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._open: dict[bytes, OpenTransaction] = {}
        self._by_session: dict[Session, dict[OpenTransaction, None]] = {}
        self._last_number = 0

    def declare(self, session: Session) -> OpenTransaction:
        if len(self._open) >= _TRANSACTIONS_MAX:
            detail = f"a connection may have {_TRANSACTIONS_MAX} open transactions"
            raise AmqpError(RESOURCE_LIMIT_EXCEEDED, detail)
        self._last_number += 1
        transaction = OpenTransaction(self._last_number.to_bytes(8, "big"), session)
        self._open[transaction.id] = transaction
        self._enlist(transaction, session)
        session.named_transactions[transaction.work] = None
        return transaction

    def discharge(self, transaction: OpenTransaction, *, commit: bool) -> Future:
        """Commit or roll back. The work goes on even if its link or its connection ends."""
        del self._open[transaction.id]
        transaction.discharged = Future()
        ending = self._broker.scheduler.spawn(self._discharge(transaction, commit))
        ending.then(partial(self._forget, transaction))
        transaction.discharged.complete_with(ending)
        return transaction.discharged

    # Called by the links

    def publish(self, txn_id: bytes, message: Message) -> bool:
        work = self._find(txn_id).work
        work.add_publish(message, False)
        return bool(work.publishes[-1].queues)

    def fail(self, txn_id: bytes, reason: str) -> None:
        transaction = self._open.get(txn_id)
        if transaction is not None:
            transaction.failure = transaction.failure or reason

    def count_partial(self, txn_id: bytes, change: int) -> None:
        transaction = self._open.get(txn_id)
        if transaction is not None:
            transaction.partial_messages += change

    def fail_unless_unsettled(self, txn_id: bytes, session: Session, tags: range) -> None:
        transaction = self._open.get(txn_id)
        if transaction is None or transaction.failure is not None:
            return
        held = transaction.unsettled.get(session, {})
        if not all(tag in held or session.unacked.find(tag) >= 0 for tag in tags):
            transaction.failure = "one of its deliveries had been requeued"

    def settle(
        self,
        txn_id: bytes,
        session: Session,
        tags: range,
        outcome: int,
        on_commit: Callable[[int], None] | None,
    ) -> None:
        unacked = session.unacked
        indexes = range(unacked.index_after(tags.start - 1), unacked.index_after(tags.stop - 1))
        held = [unacked.tags[index] for index in indexes if unacked.entries[index] is not None]
        if not held:  # A client may repeat a state, also after the discharge.
            return
        transaction = self._find(txn_id)
        unsettled = self._enlist(transaction, session)
        session.transaction = transaction.work  # A session settles within the one that it is given.
        try:
            for tag in held:
                session.settle(tag, outcome)
                if on_commit is not None:
                    unsettled[tag] = on_commit
        except RefusalError as refusal:
            self.fail(txn_id, refusal.detail)
            raise
        finally:
            session.transaction = None

    def note_settled(self, session: Session, tags: range) -> int:
        work = 0
        for transaction in self._by_session.get(session, ()):
            unsettled = transaction.unsettled[session]
            work += 1 + min(len(tags), len(unsettled))
            for tag in tags if len(tags) < len(unsettled) else list(unsettled):
                if tag in tags:
                    unsettled.pop(tag, None)
        return work

    # Sessions

    def _find(self, txn_id: bytes) -> OpenTransaction:
        transaction = self._open.get(txn_id)
        if transaction is None:
            raise unknown_id(txn_id)
        return transaction

    def _enlist(
        self, transaction: OpenTransaction, session: Session
    ) -> dict[int, Callable[[int], None]]:
        if session not in self._by_session:
            self._by_session[session] = {}
            session.before_close = partial(self._release, session)
        self._by_session[session][transaction] = None
        return transaction.unsettled.setdefault(session, {})

    def _forget(self, transaction: OpenTransaction) -> None:
        for session in transaction.unsettled:
            self._by_session.get(session, {}).pop(transaction, None)
            session.named_transactions.pop(transaction.work, None)

    def _release(self, session: Session) -> Future:
        """Give a closing session its deliveries back, or wait for the commits that have them."""
        endings: list[Future] = []
        for transaction in self._by_session.pop(session):
            transaction.unsettled[session].clear()
            if transaction.discharged is None:
                self.fail(transaction.id, "a session has ended while it held its deliveries")
                endings.append(self._broker.scheduler.spawn(_roll_back(transaction)))
            else:
                endings.append(transaction.discharged)
        return self._broker.scheduler.spawn(wait_all(endings))

    # Discharging

    async def _discharge(self, transaction: OpenTransaction, commit: bool) -> None:
        error = await self._commit(transaction) if commit else None
        if commit and error is None:
            await _settle_for_client(transaction)
            return
        await _roll_back(transaction, keeps_unsettled=not isinstance(error, InDoubtError))
        if error is not None:
            raise error

    async def _commit(self, transaction: OpenTransaction) -> AmqpError | None:
        """Commit, and wait until that is durable. Return the error for the client, if it fails."""
        work = transaction.work
        if transaction.failure is not None:
            return _rolled_back(transaction.failure)
        if transaction.partial_messages:
            return _rolled_back("one of its messages has not arrived in full")
        operations = work.operations
        try:
            await (await work.commit(self._broker.coordinate_commit))
        except RefusalError as refusal:
            is_certain = refusal.code is not ReplyCode.INTERNAL_ERROR and not (
                work.committed_remotely or work.operations != operations
            )
            if not is_certain:
                return InDoubtError(INTERNAL_ERROR, f"the commit may be partial: {refusal.detail}")
            return _rolled_back("a queue is full" if refusal.detail == NO_ROOM else refusal.detail)
        return None


def _rolled_back(reason: str) -> AmqpError:
    return AmqpError(_ROLLBACK, f"the transaction is rolled back: {reason}")


async def _settle_for_client(transaction: OpenTransaction) -> None:
    for unsettled in transaction.unsettled.values():
        for count, (tag, settle) in enumerate(list(unsettled.items()), 1):
            if tag in unsettled:
                settle(tag)
            if count % _DELIVERIES_PER_TURN == 0:
                await next_turn()


async def _roll_back(transaction: OpenTransaction, keeps_unsettled: bool = True) -> None:
    """Undo the work, and requeue each delivery to which the client can give no other outcome."""
    settlements = transaction.work.settlements
    transaction.work.rollback()
    for count, settlement in enumerate(settlements, 1):
        session, tag = _session_of(settlement), settlement.tag
        consumer = settlement.subscription
        is_kept = keeps_unsettled and tag in transaction.unsettled[session]
        is_attached = session.subscriptions.get(consumer.tag or "") is consumer
        if not (is_kept and is_attached) and session.unacked.find(tag) >= 0:
            session.settle(tag, REQUEUE_AS_FAILURE)
        if count % _DELIVERIES_PER_TURN == 0:
            await next_turn()
    for unsettled in transaction.unsettled.values():
        unsettled.clear()


def _session_of(settlement: Settlement) -> Session:
    session = settlement.subscription.session
    assert isinstance(session, Session)
    return session
