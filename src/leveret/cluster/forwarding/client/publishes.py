"""Publishes on their way to one queue on another node, and the credit that bounds them."""

from typing import final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN
from leveret.broker.queue import intake
from leveret.broker.queue.due_times import due_on_broker_clock
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import (
    LINK_CREDIT_BYTES,
    QUEUE_CREDIT_BYTES,
    Batch,
    PeerClient,
)
from leveret.cluster.forwarding.frame_writer import cost_of, flags_of
from leveret.message.message import Message
from leveret.runtime.future import Future


def accept_offer(queue: Queue, message: Message, flags: i64, receipt: Receipt) -> bool:
    """Give a queue of this node a message that was meant for its home. False if it is refused."""
    receipt.is_move, receipt.refused = flags & frames.IS_MOVE != 0, False
    if flags & frames.SPARES and intake.is_full_for(queue, message.size()):
        return False
    if flags & frames.IS_OWED:
        return intake.try_publish(queue, message, receipt)
    intake.publish_to_queue(queue, message, receipt)
    return not receipt.refused


@final
class Offers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._batch: Batch | None = None
        self._is_batch_owed = False
        self._owed: set[Batch] = set()  # Those of moves, whose senders try again.
        self._cost: i64 = 0  # Of those that are not answered.
        self._eased: Future | None = None

    def forward(self, ingress: PeerClient, key: i64, message: Message, receipt: Receipt) -> None:
        """Once. If the link is lost, it counts as refused."""
        batch = self._batch
        is_open = batch is not None and batch.turn == ingress.sender.turn
        if batch is None or not is_open or receipt.sender_keeps_copy != self._is_batch_owed:
            batch = self._batch = ingress.open_batch(self, key)
            self._is_batch_owed = receipt.sender_keeps_copy
            if receipt.sender_keeps_copy:
                self._owed.add(batch)
        if receipt.wants_commit:
            receipt.add_commit(batch.committed)
            if self.may_refuse(receipt):
                self._batch = None  # So that it has an answer of its own.
        flags = flags_of(receipt)
        if self._queue.is_unknown_to_owner():
            flags |= frames.IS_NEW
        self.send(ingress, batch, message, flags, receipt.due_ms)
        if self._cost > QUEUE_CREDIT_BYTES:
            if self._eased is None:
                self._eased = Future()
            receipt.add_pause(self._eased)
        elif ingress.cost > LINK_CREDIT_BYTES:
            receipt.add_pause(ingress.eased())

    def send(
        self, ingress: PeerClient, batch: Batch, message: Message, flags: i64, due_ms: i64
    ) -> None:
        cost = cost_of(message)
        batch.unanswered += 1
        batch.cost += cost
        self._cost += cost
        ingress.cost += cost
        if due_ms < 0 and ingress.takes_wall_times:
            flags |= frames.HAS_WALL_TIME | (~due_ms << frames.LOW_BITS)
        elif due_ms:
            scheduler = self._queue.scheduler
            wait_ms = max(due_on_broker_clock(due_ms, scheduler) - scheduler.now_ms, i64(0))
            flags |= frames.HAS_WAIT | (wait_ms << frames.LOW_BITS)
        ingress.sender.send_message(frames.OFFER, batch.key, batch.number, flags, message, None)

    def may_refuse(self, receipt: Receipt) -> bool:
        options = self._queue.options
        return options.refuses_when_full() or (receipt.refuse_if_full and options.is_limited())

    def note_closed(self, batch: Batch, is_answered: bool) -> None:
        if batch is self._batch:
            self._batch = None
        if not is_answered and not self._queue.is_replicated and batch not in self._owed:
            self._queue.discards().count(NODE_DOWN, batch.unanswered)
        self._owed.discard(batch)
        self._cost -= batch.cost
        eased = self._eased
        if eased is not None and self._cost <= QUEUE_CREDIT_BYTES // 2:
            self._eased = None
            eased.resolve()
