"""Publishes on their way to one queue on another node, and the credit that bounds them."""

from typing import final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN
from leveret.broker.queue import Queue
from leveret.broker.queue_options import DROP_HEAD
from leveret.broker.receipt import Receipt
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.ingress import LINK_CREDIT_BYTES, QUEUE_CREDIT_BYTES, Batch, Ingress
from leveret.cluster.traffic.sender import cost_of, flags_of
from leveret.message.message import Message
from leveret.runtime.pending import Pending


@final
class Offers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._batch: Batch | None = None
        self._cost: i64 = 0  # Of those that are not answered.
        self._eased: Pending | None = None

    def forward(self, ingress: Ingress, key: i64, message: Message, receipt: Receipt) -> None:
        """Once. If the link is lost, it counts as refused."""
        batch = self._batch
        if batch is None or batch.turn != ingress.sender.turn:
            batch = self._batch = ingress.open_batch(self, key)
        if receipt.wants_commit:
            receipt.add_commit(batch.committed)
            if self.may_refuse(receipt):
                self._batch = None  # So that it has an answer of its own.
        flags = flags_of(receipt)
        if self._queue.is_unknown_at_home():
            flags |= frames.IS_NEW
        self.send(ingress, batch, message, flags, receipt.due_ms)
        if self._cost > QUEUE_CREDIT_BYTES:
            if self._eased is None:
                self._eased = Pending()
            receipt.pause = self._eased
        elif ingress.cost > LINK_CREDIT_BYTES:
            receipt.pause = ingress.eased()

    def send(
        self, ingress: Ingress, batch: Batch, message: Message, flags: i64, due_ms: i64
    ) -> None:
        cost = cost_of(message)
        batch.unanswered += 1
        batch.cost += cost
        self._cost += cost
        ingress.cost += cost
        if due_ms:
            wait_ms = max(due_ms - self._queue.scheduler.now_ms, i64(0))
            flags |= frames.HAS_WAIT | (wait_ms << frames.LOW_BITS)
        ingress.sender.send_message(frames.OFFER, batch.key, batch.number, flags, message, None)

    def may_refuse(self, receipt: Receipt) -> bool:
        options = self._queue.options
        is_limited = options.length_max is not None or options.bytes_max is not None
        return is_limited and (receipt.spares or options.overflow != DROP_HEAD)

    def note_closed(self, batch: Batch, is_answered: bool) -> None:
        if batch is self._batch:
            self._batch = None
        if not is_answered and not self._queue.is_replicated:
            self._queue.discards().count(NODE_DOWN, batch.unanswered)
        self._cost -= batch.cost
        eased = self._eased
        if eased is not None and self._cost <= QUEUE_CREDIT_BYTES // 2:
            self._eased = None
            eased.resolve()
