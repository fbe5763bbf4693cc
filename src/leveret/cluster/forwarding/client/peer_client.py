"""Matches one peer's answers and deliveries with what this node has under way there."""

from abc import abstractmethod
from typing import final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.backend import BaseRemoteConsumer
from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.client.credit import LINK_CREDIT_BYTES, RESEND_CREDIT_BYTES, Credit
from leveret.cluster.forwarding.delivered_positions import DeliveredPositions
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.handlers import ClientHandler, Reply
from leveret.message.message import Message
from leveret.message.table import MalformedError
from leveret.runtime.future import Future, failed
from leveret.runtime.scheduler import NEVER, STORE, PhaseTask, Scheduler


class ConsumerFrameHandler(BaseRemoteConsumer):
    """The part of a `RemoteConsumer` that its link calls, for each frame from the owner node."""

    def __init__(self, consumer_id: i64) -> None:
        super().__init__()
        self.id = consumer_id

    @abstractmethod
    def on_delivery(self, message: Message | None, deadline_ms: i64, redelivered: bool) -> None:
        """Take a delivery. `message` is None if this node's disk had no room for its body."""

    @abstractmethod
    def on_cancelled(self) -> None:
        """React to the owner's cancelling of the consumer."""

    @abstractmethod
    def on_single_active(self, is_active: bool) -> None: ...

    @abstractmethod
    def on_link_lost(self) -> None:
        """End the consumer. The owner requeues its unacked deliveries, so acks mean nothing."""

    @abstractmethod
    def report_deliveries(self) -> None:
        """Tell the owner which deliveries the client has been given."""


@final
class PublishBatch:
    """Publishes to one queue in one turn, which are confirmed or refused together."""

    def __init__(
        self, batch_id: i64, queue: Queue, queue_credit: Credit, turn: i64, sender_keeps_copy: bool
    ) -> None:
        self.id = batch_id
        self.queue = queue
        self.queue_credit = queue_credit
        self.turn = turn
        self.sender_keeps_copy = sender_keeps_copy
        self.unanswered: i64 = 0
        self.accepted: i64 = 0
        self.credit_bytes: i64 = 0
        self.resent_bytes: i64 = 0
        self.refusal: RefusalError | None = None
        self.committed = Future()


@final
class PeerClient(ClientHandler):
    """The client side of one link. `ClientHandler` describes each frame that it handles."""

    def __init__(
        self,
        scheduler: Scheduler,
        node: str,
        writer: FrameWriter,
        delivered_positions: DeliveredPositions,
    ) -> None:
        self.node = node
        self.writer = writer
        self.is_up = True
        self.credit = Credit(LINK_CREDIT_BYTES)
        self.resend_credit = Credit(RESEND_CREDIT_BYTES)
        # A node of release 0.1 reports no clock, and understands a due time only as a delay.
        self.knows_wall_times = not scheduler.peer_clocks.is_outdated(node)
        self._clock_ahead_ms = scheduler.peer_clocks.ahead_ms(node)
        self._delivered_positions = delivered_positions
        self._last_id: i64 = 0
        self._requests: dict[int, Future[Reply]] = {}
        self._batches: dict[int, PublishBatch] = {}
        self._consumers: dict[int, ConsumerFrameHandler] = {}
        self._last_consumer: ConsumerFrameHandler | None = None
        self._reports_due: list[ConsumerFrameHandler] = []
        self._end_of_turn = PhaseTask(scheduler, STORE, self._report_deliveries)

    def new_id(self) -> i64:
        """Return an id for a request, a batch, a consumer or a transaction on this link."""
        self._last_id += 1
        return self._last_id

    def link_lost_error(self) -> RefusalError:
        return RefusalError(ReplyCode.NOT_FOUND, f"the link to node '{self.node}' was lost")

    def on_revision(self, revision: i64) -> None:
        self.writer.peer_revision = revision

    def on_delivered_position(self, queue_key: i64, subqueue_key: i64, position: i64) -> None:
        self._delivered_positions.record(queue_key, subqueue_key, position)

    def on_link_lost(self) -> None:
        """Fail all that is not answered. Any of it may or may not have happened."""
        self.is_up = False
        self._end_of_turn.close()
        self._reports_due = []
        for consumer in list(self._consumers.values()):
            consumer.on_link_lost()
        for batch in list(self._batches.values()):
            if not batch.queue.is_replicated and not batch.sender_keeps_copy:  # Nobody resends.
                batch.queue.discards().count(NODE_DOWN, batch.unanswered)
            batch.refusal = self.link_lost_error()
            self._close_batch(batch)
        requests, self._requests = self._requests, {}
        for request in requests.values():
            request.fail(self.link_lost_error())

    # Requests

    def reply_to(self, request_id: i64) -> Future[Reply]:
        """Return the future of a request that has just been written. It fails with a refusal."""
        if not self.is_up:
            return failed(self.link_lost_error())
        request: Future[Reply] = Future()
        self._requests[request_id] = request
        return request

    def on_reply(self, request_id: i64, reply: Reply) -> None:
        self._take_request(request_id).set_result(reply)

    def on_refusal(self, request_id: i64, refusal: RefusalError) -> None:
        self._take_request(request_id).fail(refusal)

    def _take_request(self, request_id: i64) -> Future[Reply]:
        request = self._requests.pop(request_id, None)
        if request is None:
            raise MalformedError(f"it answered the unknown request {request_id}")
        return request

    # Publishes

    def open_batch(self, queue: Queue, credit: Credit, *, sender_keeps_copy: bool) -> PublishBatch:
        batch = PublishBatch(self.new_id(), queue, credit, self.writer.turn, sender_keeps_copy)
        self._batches[batch.id] = batch
        return batch

    def can_extend(self, batch: PublishBatch) -> bool:
        """Return whether another publish may join a batch, which lasts for one turn."""
        return batch.turn == self.writer.turn and not batch.committed.done

    def on_confirm(self, batch_id: i64, count: i64, refusal: RefusalError | None) -> None:
        batch = self._batches.get(batch_id)
        if batch is None:
            raise MalformedError(f"it confirmed the unknown batch {batch_id}")
        batch.unanswered -= count
        if refusal is None:
            batch.accepted += count
        else:
            batch.refusal = refusal
        if not batch.unanswered:
            self._close_batch(batch)

    def _close_batch(self, batch: PublishBatch) -> None:
        del self._batches[batch.id]
        if batch.refusal is None:
            batch.committed.resolve()
        else:
            batch.committed.fail(batch.refusal)
        batch.queue_credit.give_back(batch.credit_bytes)
        self.credit.give_back(batch.credit_bytes)
        self.resend_credit.give_back(batch.resent_bytes)

    # Consumers

    def add_consumer(self, consumer: ConsumerFrameHandler) -> None:
        self._consumers[consumer.id] = consumer

    def remove_consumer(self, consumer: ConsumerFrameHandler) -> None:
        self._consumers.pop(consumer.id, None)
        self._last_consumer = None

    def on_deliver(
        self,
        consumer_id: i64,
        deadline_ms: i64,
        ready_count: i64,
        redelivered: bool,
        message: Message | None,
    ) -> None:
        consumer = self._last_consumer
        if consumer is None or consumer.id != consumer_id:
            consumer = self._last_consumer = self._consumers.get(consumer_id)
        if consumer is not None:
            consumer.ready_count = ready_count
            if deadline_ms != NEVER:
                deadline_ms -= self._clock_ahead_ms
            consumer.on_delivery(message, deadline_ms, redelivered)

    def on_consumer_cancelled(self, consumer_id: i64) -> None:
        consumer = self._consumers.get(consumer_id)
        if consumer is not None:
            consumer.on_cancelled()

    def on_single_active(self, consumer_id: i64, is_active: bool) -> None:
        consumer = self._consumers.get(consumer_id)
        if consumer is not None:
            consumer.on_single_active(is_active)

    def report_at_end_of_turn(self, consumer: ConsumerFrameHandler) -> None:
        """Have a consumer report its deliveries at the end of this turn."""
        self._reports_due.append(consumer)
        self._end_of_turn.schedule()
        self.writer.output.begin()  # So that the link is written before the client's socket.

    def _report_deliveries(self) -> None:
        consumers, self._reports_due = self._reports_due, []
        for consumer in consumers:
            consumer.report_deliveries()
