"""The part of another node's transaction that concerns the queues of this one."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.counts import Counts, ProtocolCounts
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.session.null_sink import NullSink
from leveret.broker.session.session import Session
from leveret.broker.session.transaction import LEADER_CHANGED, Transaction
from leveret.cluster.forwarding.server.served_queues import ServedQueues
from leveret.message.message import Message


@final
class StagedTransaction:
    """Collects publishes and settlements in a local transaction, until the peer commits it.

    Staging frames get no answer, so a refusal is kept and raised by the commit.
    """

    def __init__(self, queues: ServedQueues, new_client: Callable[[Queue], Client]) -> None:
        self._queues = queues
        self._new_client = new_client
        self._transaction: Transaction | None = None
        self._refusal: RefusalError | None = None

    def publish(self, queue_key: i64, message: Message | None, *, is_replicated: bool) -> None:
        queue = self._queues.find(queue_key)
        if queue is None and (is_replicated or self._queues.may_have_left(queue_key)):
            self._refusal = precondition_failed(LEADER_CHANGED)
        if message is None:
            self._refusal = RefusalError(
                ReplyCode.RESOURCE_ERROR, "the disk of a queue's node is full"
            )
        if message is None or queue is None or queue.deleted or self._refusal is not None:
            return
        try:
            self._open(queue).add_copy(message, queue)
        except RefusalError as refusal:
            self._refusal = refusal

    def settle(self, session: Session, tag: i64, outcome: i64) -> None:
        """Stage the settlement of a delivery that a `ConsumerProxy`'s session has made."""
        if self._refusal is not None:
            return
        try:
            subscription = session.unacked.subscriptions[session.unacked.find(tag)]
            session.transaction = self._open(subscription.queue)
            session.settle(tag, outcome)
        except RefusalError as refusal:
            self._refusal = refusal
        session.transaction = None

    async def commit(self) -> None:
        """Commit what was staged, or roll it back and raise the refusal."""
        try:
            if self._refusal is not None:
                raise self._refusal
            if self._transaction is not None:
                await self._transaction.commit_locally()
        finally:
            self._close()

    async def abandon(self) -> None:
        """Roll back after the loss of the link. A commit that has begun ends first."""
        if self._transaction is not None:
            await self._transaction.applying.wait()
        self._close()

    def _open(self, queue: Queue) -> Transaction:
        if self._transaction is None:
            session = Session(self._new_client(queue), NullSink(), 0)
            session.publisher.protocol_counts = ProtocolCounts()  # The client's node counts these.
            self._transaction = Transaction(session)
        return self._transaction

    def _close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.rollback()
            transaction.session.counts = Counts()
            transaction.session.client.close()
