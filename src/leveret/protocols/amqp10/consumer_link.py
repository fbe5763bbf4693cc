"""A link that consumes from a queue, and the sink through which a session's queues reach it."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import DeliverySink, Subscription
from leveret.message.amqp10.encoder import COUNT_IN_HEADERS, MessageEncoder
from leveret.message.amqp10.reading import ABSENT
from leveret.message.amqp10.types import Symbol
from leveret.message.amqp10.values import encode
from leveret.message.amqp10.writing import patch_u32
from leveret.message.message import Message
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError, queue_deleted
from leveret.protocols.amqp10.link import LinkSession
from leveret.protocols.amqp10.outgoing import OutgoingLink
from leveret.protocols.amqp10.performatives import Attach
from leveret.protocols.amqp10.sender import LargeDelivery
from leveret.protocols.amqp10.termini import SourceNode
from leveret.protocols.amqp10.transfers import (
    RELEASED_STATE,
    TRANSFER_BYTES,
    FlowFields,
    write_disposition,
    write_transfer,
)
from leveret.protocols.common.output_buffer import COPIED_BODY_BYTES_MAX, OutputBuffer
from leveret.runtime.future import Future, next_turn, wait_all
from leveret.storage.errors import DamageError
from leveret.storage.queue.backlog import Backlog

_NO_LIMIT: Final = 1 << 40


@final
class ConsumerLink(OutgoingLink):
    """Writes a subscription's deliveries. The link credit is kept by that subscription."""

    def __init__(
        self,
        session: LinkSession,
        attach: Attach,
        handle: i64,
        node: SourceNode,
        sink: "SessionSink",
        subscription: Subscription,
    ) -> None:
        super().__init__(session, attach, handle, node)
        self._sink = sink
        self._output = session.connection.output
        self._sender = session.sender
        self._channel = session.channel
        self._encoder = MessageEncoder()
        self._bytes_max: i64 = _NO_LIMIT
        if attach.max_message_size and attach.max_message_size < _NO_LIMIT:  # It may exceed an i64.
            self._bytes_max = attach.max_message_size
        self._small_bytes_max = min(
            self._bytes_max, session.connection.frame_bytes_max - TRANSFER_BYTES
        )
        self.subscription = subscription
        self._is_failing = False
        self._has_had_flow = False
        self._was_active: bool | None = None  # What the client has been told.
        self.released_tags: list[int] = []  # Those that a timeout has taken back.
        sink.links[subscription] = self

    # Deliveries

    def deliver(self, tag: i64, message: Message, redelivered: bool) -> None:
        count: i64 = 0
        if redelivered:
            count = COUNT_IN_HEADERS
        if message.file is not None or len(message.body) > COPIED_BODY_BYTES_MAX:
            self._deliver_large(tag, message, redelivered, count)
            return
        out, encoder = self._output.begin(), self._encoder
        start = i64(len(out))
        write_transfer(out, self._channel, self.handle, tag - 1, self.subscription.auto_ack, 0)
        encoder.write_head(out, message, redelivered, count)
        out.write(encoder.body(message))
        if len(encoder.tail):
            out.write(encoder.tail)
        size = i64(len(out)) - start
        if size - TRANSFER_BYTES <= self._small_bytes_max:
            patch_u32(out, start, size)
            self._sender.count_frame()
        else:
            out.truncate(start)
            self._deliver_large(tag, message, redelivered, count)

    def _deliver_large(self, tag: i64, message: Message, redelivered: bool, count: i64) -> None:
        subscription = self.subscription
        encoder = self._encoder
        head, tail = encoder.head(message, redelivered, count), encoder.tail
        size = len(head) + message.size() + len(encoder.prefixes) + len(tail)
        if size > self._bytes_max:
            detail = f"a message of {size} bytes is larger than the link's max-message-size"
            subscription.needs_ack = True  # So that it goes back to its queue.
            self._sender.send_aborted(self.handle, tag - 1)
            self._fail_soon(AmqpError(errors.MESSAGE_SIZE_EXCEEDED, detail))
            return
        parts = [head, encoder.body(message), tail] if message.file is None else [head]
        delivery = LargeDelivery(self.handle, tag - 1, subscription.auto_ack, parts)
        if message.file is not None:
            on_damage = partial(self._on_damage, subscription.queue.backlog)
            delivery.add_file(message.file, encoder.prefixes, tail, on_damage)
        self.send_large(delivery)

    def _on_damage(self, source: Backlog, damage: DamageError) -> None:
        source.report_damage(damage)
        self.fail(AmqpError(errors.INTERNAL_ERROR, "the body of a message is damaged"))

    def _fail_soon(self, error: AmqpError) -> None:
        """End the link once its queue is no longer in the middle of a delivery."""
        self._is_failing, self.subscription.link_credit = True, 0
        self.run(_raise_in_next_turn(error))

    # Credit

    def credit(self) -> i64:
        return self.subscription.link_credit

    def set_credit(self, count: i64) -> None:
        if not self._is_failing:
            self.subscription.set_link_credit(count)

    async def count_available(self, drain: bool) -> int:
        while self._is_subscribed():
            consumer, queue = self.subscription, self.subscription.queue
            count = await (queue.drain(consumer) if drain else queue.count_available(consumer))
            if count is not None:
                return count
        return 0

    def on_flow(self, flow: FlowFields) -> None:
        super().on_flow(flow)
        if not self._has_had_flow:
            self._has_had_flow = True
            self.report_activity()

    def report_activity(self) -> None:
        """Tell the client whether it is the active consumer, as RabbitMQ's quorum queues do."""
        is_active, options = self.subscription.is_single_active, self.subscription.queue.options
        if options.quorum and not options.single_active_consumer:
            is_active = True
        if is_active is not None and is_active is not self._was_active and self._has_had_flow:
            self._was_active = is_active
            self.send_flow(ABSENT, False, encode({Symbol("rabbitmq:active"): is_active}))

    # Ending

    def on_cancelled(self) -> None:
        queue = self.subscription.queue
        if queue.deleted or (not queue.is_local() and queue.backend.is_reachable()):
            error = queue_deleted(queue.description())  # Its owner may be the first to know.
        else:
            error = AmqpError(errors.ILLEGAL_STATE, f"{queue.description()} is down")
        self.run(self._fail_after_last_frame(error))

    async def _fail_after_last_frame(self, error: AmqpError) -> None:
        await self._sender.sent_all(self.handle)
        await self.session.nodes.requests_answered()
        raise error

    def time_out(self, refusal: RefusalError) -> None:
        """Take back the deliveries of a consumer that has held one for too long.

        As in RabbitMQ, a quorum queue's consumer is told that they are released, and goes on once
        it settles one of them. Any other is detached.
        """
        subscription, unacked = self.subscription, self.session.core.unacked
        if not subscription.queue.options.quorum or not self._sender.sent_all(self.handle).done:
            self.fail(refusal)
            return
        self.connection.log_refusal(f"the consumer on the link {self.name[:100]!r}", refusal)
        self.released_tags = [
            unacked.tags[index]
            for index in range(unacked.start, len(unacked.entries))
            if unacked.subscriptions[index] is subscription and unacked.entries[index] is not None
        ]
        self._send_released(self.released_tags)
        self._sink.timed_out[self] = None
        self._unsubscribe()

    def resubscribe(self) -> None:
        """Consume again after a timeout, with the credit that was left."""
        self.released_tags = []
        del self._sink.timed_out[self]
        self.run(self._subscribe_again())

    async def _subscribe_again(self) -> None:
        old = self.subscription
        new = await self.session.core.subscribe(
            old.queue.name, exclusive=old.exclusive, arguments=old.arguments
        )
        self.subscription, self._sink.links[new] = new, self
        new.set_link_credit(old.link_credit)
        self.report_activity()

    def _send_released(self, tags: list[int]) -> None:
        first = 0
        for index, tag in enumerate(tags):
            if index + 1 == len(tags) or tags[index + 1] != tag + 1:
                out, first_id = self._output.begin(), tags[first] - 1
                write_disposition(
                    out, self._channel, False, first_id, tag - 1, False, RELEASED_STATE
                )
                first = index + 1

    def stop(self) -> Future | None:
        super().stop()
        self._sink.timed_out.pop(self, None)
        if self.session.has_ended:  # The broker's session requeues for all its links at once.
            self._sink.forget(self.subscription)
            return None
        return self._unsubscribe()

    def _is_subscribed(self) -> bool:
        tag = self.subscription.tag or ""
        return self.session.core.subscriptions.get(tag) is self.subscription

    def _unsubscribe(self) -> Future:
        """Cancel the subscription and requeue its deliveries. The future is done after both."""
        core, subscription = self.session.core, self.subscription
        self._sink.forget(subscription)
        cancelled = core.cancel(subscription.tag or "") if self._is_subscribed() else None
        if subscription.unacked:
            self.session.taken_back_through = core.last_tag
            self.connection.work += core.unacked.count >> 3
        requeued = core.requeue_deliveries(subscription)
        return core.context.scheduler.spawn(self._wait_until_in_effect(cancelled, requeued))

    async def _wait_until_in_effect(self, cancelled: Future | None, requeued: Future) -> None:
        core = self.session.core
        await requeued.wait()
        in_effect = core.client.vhost.registry.in_effect(cancelled)
        await wait_all([in_effect, core.remote_consumers_closed()])


async def _raise_in_next_turn(error: AmqpError) -> None:
    await next_turn()
    raise error


@final
class SessionSink(DeliverySink):
    """Passes what the queues do for a session's subscriptions to their links."""

    def __init__(self, output: OutputBuffer) -> None:
        self._output = output
        self.links: dict[Subscription, ConsumerLink] = {}
        self.timed_out: dict[ConsumerLink, None] = {}
        self.session: LinkSession | None = None  # Until it ends, for the HTTP API.
        self.on_failure: Callable[[Exception], None] | None = None
        self._last: ConsumerLink | None = None

    def forget(self, subscription: Subscription) -> None:
        self.links.pop(subscription, None)
        self._last = None

    def deliver(
        self, subscription: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        link = self._last
        if link is None or link.subscription is not subscription:
            link = self._last = self.links[subscription]
        link.deliver(tag, message, redelivered)
        if not self._output.wants_deliveries():
            subscription.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        if subscription in self.links:
            self.links[subscription].on_cancelled()

    def on_single_active_changed(self, subscription: Subscription) -> None:
        if subscription in self.links:
            self.links[subscription].report_activity()

    def time_out(self, subscription: Subscription, refusal: RefusalError) -> None:
        if subscription in self.links:
            self.links[subscription].time_out(refusal)

    def fail(self, refusal: RefusalError) -> None:
        if self.on_failure is not None:
            self.on_failure(refusal)
