"""The part of another node's transaction that concerns the queues of this one."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.client import Client
from leveret.broker.counts import Counts
from leveret.broker.errors import Code, RefusalError, precondition_failed
from leveret.broker.no_outlet import NoOutlet
from leveret.broker.queue import Queue
from leveret.broker.session import Session
from leveret.broker.transaction import Transaction
from leveret.cluster.traffic.supply import Supply
from leveret.message.message import Message
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Procedure


@final
class Staging:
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
            self._refusal = RefusalError(Code.RESOURCE_ERROR, "the disk of a queue's home is full")
        if message is None or queue is None or queue.deleted or self._refusal is not None:
            return
        try:
            self._open(queue).add_copy(message, queue)
        except RefusalError as refusal:
            self._refusal = refusal

    def settle(self, supply: Supply | None, tag: i64, outcome: i64) -> None:
        if supply is None or self._refusal is not None:
            return
        session = supply.session
        try:
            session.transaction = self._open(session.ledger.owners[session.ledger.find(tag)].queue)
            session.settle(tag, False, outcome)
        except RefusalError as refusal:
            self._refusal = refusal
        session.transaction = None

    def commit(self) -> Pending:
        transaction = self._transaction
        try:
            if self._refusal is not None:
                raise self._refusal
            committed = Pending(True) if transaction is None else transaction.commit_here()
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
            self._transaction = Transaction(Session(client, NoOutlet(), 0))
        return self._transaction

    def _close(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.rollback()
            transaction.session.counts = Counts()  # The ingress has counted them.
            transaction.session.client.close()
