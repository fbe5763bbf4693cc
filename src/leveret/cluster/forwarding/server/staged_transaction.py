"""The part of another node's transaction that concerns the queues of this one."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.counts import Counts
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.session.null_sink import NullSink
from leveret.broker.session.session import Session
from leveret.broker.session.transaction import Transaction
from leveret.cluster.forwarding.server.consumer_proxy import ConsumerProxy
from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure


@final
class StagedTransaction:
    def __init__(self, served: Callable[[int], Queue | None], replicated: set[int]) -> None:
        self._served = served
        self._replicated = replicated  # The other node may not have heard of one yet.
        self._transaction: Transaction | None = None
        self._refusal: RefusalError | None = None

    def offer(self, key: i64, is_replicated: bool, message: Message | None) -> None:
        queue = self._served(key)
        if queue is None and (is_replicated or key in self._replicated):
            self._refusal = precondition_failed("a queue of the transaction has changed its leader")
        if message is None:
            self._refusal = RefusalError(
                ReplyCode.RESOURCE_ERROR, "the disk of a queue's home is full"
            )
        if message is None or queue is None or queue.deleted or self._refusal is not None:
            return
        try:
            self._open(queue).add_copy(message, queue)
        except RefusalError as refusal:
            self._refusal = refusal

    def settle(self, supply: ConsumerProxy | None, tag: i64, outcome: i64) -> None:
        if supply is None or self._refusal is not None:
            return
        session = supply.session
        try:
            session.transaction = self._open(
                session.unacked.subscriptions[session.unacked.find(tag)].queue
            )
            session.settle(tag, False, outcome)
        except RefusalError as refusal:
            self._refusal = refusal
        session.transaction = None

    def commit(self) -> Future:
        transaction = self._transaction
        try:
            if self._refusal is not None:
                raise self._refusal
            committed = Future(True) if transaction is None else transaction.commit_locally()
        except RefusalError:
            self._close()
            raise
        committed.then(self._close)
        return committed

    def abandon(self) -> Procedure:
        if self._transaction is not None:
            yield self._transaction.applying
        self._close()

    def _open(self, queue: Queue) -> Transaction:
        if self._transaction is None:
            client = Client(queue.vhost, queue.vhost.broker.users.local_operator)
            self._transaction = Transaction(Session(client, NullSink(), 0))
        return self._transaction

    def _close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.rollback()
            transaction.session.counts = Counts()  # The ingress has counted them.
            transaction.session.client.close()
