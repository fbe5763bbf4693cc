"""Enqueues the messages that another node publishes, and confirms them in batches."""

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, ReplyCode, as_refusal, not_found
from leveret.broker.queue.due_times import DueTime
from leveret.broker.queue.publishing import PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.handlers import NOT_SET, PublishFields
from leveret.cluster.forwarding.local_publish import publish_locally
from leveret.cluster.forwarding.server.served_queues import ServedQueues
from leveret.message.message import Message

_REFUSALS_MAX: Final = 4096


@final
class _Confirm:
    """The CONFIRM for those publishes of one batch that were read together."""

    def __init__(self, batch_id: i64) -> None:
        self.batch_id = batch_id
        self.count: i64 = 0
        self.outcome = PublishOutcome()
        self.refusal: RefusalError | None = None


@final
class PublishReceiver:
    """Handles the PUBLISH frames of one link."""

    def __init__(self, broker: Broker, queues: ServedQueues, writer: FrameWriter) -> None:
        self._scheduler = broker.scheduler
        self._flow_control = broker.flow_control
        self._queues = queues
        self._writer = writer
        self._is_up = True
        self._confirms: dict[int, _Confirm] = {}  # By batch id.
        self._last_confirm: _Confirm | None = None
        self._last_queue: Queue | None = None
        self._refusals: dict[int, RefusalError] = {}  # By key, if the queue refused its last move.

    def receive(
        self, queue_key: i64, batch_id: i64, fields: PublishFields, message: Message | None
    ) -> None:
        confirm, queue = self._last_confirm, self._last_queue
        if confirm is None or confirm.batch_id != batch_id:
            confirm = self._last_confirm = self._confirms.get(batch_id) or _Confirm(batch_id)
            self._confirms[batch_id] = confirm
            queue = self._last_queue = self._queues.find(queue_key)
        confirm.count += 1
        refusal: RefusalError | None
        if message is None:
            refusal = RefusalError(ReplyCode.RESOURCE_ERROR, "the disk of its node is full")
        elif queue is None or queue.deleted:
            if self._must_refuse_if_missing(queue_key, fields):
                confirm.refusal = not_found("the queue is not there")
            return
        elif fields.refuse_if_last_refused and queue_key in self._refusals:
            refusal = self._refusals[queue_key]
        else:
            refusal = self._enqueue(queue, message, fields, confirm.outcome)
        if refusal is not None:
            confirm.refusal = refusal
        if fields.sender_keeps_copy:
            self._remember_answer(queue_key, refusal)

    def confirm_received(self) -> None:
        """Confirm the publishes received so far, each batch as soon as it is committed."""
        if self._confirms:
            confirms, self._confirms = self._confirms, {}
            self._last_confirm = self._last_queue = None
            for confirm in confirms.values():
                self._send_when_due(confirm)

    def on_link_lost(self) -> None:
        self._is_up = False

    def _must_refuse_if_missing(self, queue_key: i64, fields: PublishFields) -> bool:
        """Return whether a publish must be refused if its queue is not here.

        Otherwise the queue was deleted, and the publish counts as having come just before that.
        """
        return (
            fields.sender_keeps_copy
            or fields.is_replicated
            or fields.is_new_queue
            or queue_key in self._queues.replicated_ids
            or self._queues.may_have_left(queue_key)
        )

    def _remember_answer(self, queue_key: i64, refusal: RefusalError | None) -> None:
        """Remember a refused move, for those that are on their way behind it."""
        self._refusals.pop(queue_key, None)
        if refusal is not None:
            self._refusals[queue_key] = refusal
            if len(self._refusals) > _REFUSALS_MAX:
                del self._refusals[next(iter(self._refusals))]

    def _enqueue(
        self, queue: Queue, message: Message, fields: PublishFields, outcome: PublishOutcome
    ) -> RefusalError | None:
        fields.wants_commit = fields.wants_commit or queue.is_replicated
        fields.due = None
        if fields.delay_ms != NOT_SET:
            fields.due = DueTime(self._scheduler.now_ms + fields.delay_ms, is_wall_clock=False)
        elif fields.due_wall_ms != NOT_SET:
            fields.due = DueTime(fields.due_wall_ms, is_wall_clock=True)
        return publish_locally(queue, message, fields, outcome)

    def _send_when_due(self, confirm: _Confirm) -> None:
        """Send a confirm after its commit, and after whatever would hold up a local publisher.

        A confirm returns credit, so holding it back is what slows the publisher on the other node.
        """
        flow_control, outcome = self._flow_control, confirm.outcome
        awaited = flow_control.next_change() if flow_control.is_disk_behind() else None
        for future in (outcome.commit, outcome.pause):
            if future is not None and not future.done:
                awaited = future
        if awaited is None:
            refusal = confirm.refusal
            if outcome.commit is not None and outcome.commit.error is not None:
                refusal = as_refusal(outcome.commit.error)
            frames.write_confirm(self._writer.begin(), confirm.batch_id, confirm.count, refusal)
        elif self._is_up:
            awaited.then(partial(self._send_when_due, confirm))
