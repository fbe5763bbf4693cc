"""Consumes from a queue of this node on behalf of a consumer on another node.

A delivery that has been sent may never reach a client. So it counts toward a delivery limit, and
makes the message a redelivery, only once the peer reports that its client has it.
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.counts import Counts
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.redelivery import flag_as_redelivered
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, DeliverySink, Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.frame_writer import FrameWriter, credit_cost
from leveret.message.message import Message
from leveret.runtime.future import Future

_CONSUMER_TAG: Final = "remote"
_OVERDRAFT_BYTES: Final = 4 << 20  # Beyond the credit, for messages that would else be dropped.


@final
class LinkSink(DeliverySink):
    """Sends one consumer's deliveries over the link, while it has credit."""

    def __init__(self, writer: FrameWriter, consumer_id: i64) -> None:
        self._writer = writer
        self._consumer_id = consumer_id
        self.credit_bytes: i64 = 0
        self.is_open = False  # The peer has granted credit since the start or the last pause.
        self.redelivered_tags: deque[int] = deque()  # Until the client has those deliveries.

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        if redelivered:
            self.redelivered_tags.append(tag)
        writer, queue = self._writer, to.queue
        payload = writer.prepare_message(message, queue.backlog)
        frames.write_deliver(
            writer.begin(), self._consumer_id, to.deadline_ms, queue.ready(), redelivered, payload
        )
        writer.throttle_if_behind()
        self.credit_bytes -= credit_cost(message)
        if self.credit_bytes <= 0:
            to.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        if not self.is_open:
            return 0
        return min(self.credit_bytes + _OVERDRAFT_BYTES, self._writer.output.spare_bytes())

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        frames.write_consumer_cancelled(self._writer.begin(), self._consumer_id)

    def on_single_active_changed(self, subscription: Subscription) -> None:
        is_active = subscription.is_single_active
        if is_active is not None:
            frames.write_single_active(self._writer.begin(), self._consumer_id, is_active)

    def fail(self, refusal: RefusalError) -> None:
        """Do nothing: the consumer's own node enforces its timeout and its permissions."""


@final
class ConsumerProxy:
    """An ordinary session with one consumer, or with `get`s, whose sink is the link."""

    def __init__(self, writer: FrameWriter, consumer_id: i64, queue: Queue, client: Client) -> None:
        self._writer = writer
        self._queue = queue
        self._sink = LinkSink(writer, consumer_id)
        self._client = client
        self._client.writable = False
        self.session = Session(client, self._sink, 0)
        self.session.throttle = writer.throttle
        self._delivered_tag: i64 = 0  # The last that the client is known to have.
        self._has_filter = False  # Only their counts then flag its deliveries as redelivered.

    async def consume(self, arguments: bytes, *, exclusive: bool, has_unacked: bool) -> None:
        consumer = await self.session.subscribe(
            self._queue.name,
            _CONSUMER_TAG,
            exclusive=exclusive,
            arguments=arguments,
            check=self._require_open,
        )
        self._has_filter = consumer.filter is not None
        if has_unacked:  # It was the single active consumer under the last leader, and stays so.
            self._queue.consumers.release_active(consumer)

    async def get(self, getter: bytes) -> None:
        if len(getter):
            self.session.remote_getter = getter
        await self.session.get_message(self._queue.name, check=self._require_open)

    def is_on_standby(self) -> bool:
        """Return whether the consumer waits behind a single active consumer."""
        return any(consumer.active_ring is None for consumer in self.session.subscriptions.values())

    def add_credit(self, credit_bytes: i64, prefetch: i64) -> None:
        self._sink.credit_bytes += credit_bytes
        self._sink.is_open = True
        if prefetch != self.session.prefetch:
            self.session.set_prefetch(prefetch, for_live_consumers=True)
        self._client.set_writable(self._sink.credit_bytes > 0)

    def set_link_credit(self, last_tag: i64) -> None:
        for consumer in self.session.subscriptions.values():
            if not consumer.has_link_credit:
                self._sink.on_single_active_changed(consumer)
            consumer.set_link_credit(max(last_tag - self.session.last_tag, i64(0)))

    async def drain(self) -> int:
        """Deliver all that the consumer can have now, and return how many messages are left."""
        consumer = self.session.subscriptions.get(_CONSUMER_TAG)
        available = None if consumer is None else await self._queue.backend.drain(consumer)
        if available is None:
            raise not_found(f"no {self._queue.description()}")
        return available

    def modify(self, tag: i64, outcome: i64, headers: bytes) -> None:
        self.mark_delivered(tag)
        self.session.settle_between(tag, tag, outcome, headers)

    def settle(self, first_tag: i64, count: i64, outcome: i64) -> None:
        session, unacked = self.session, self.session.unacked
        last_tag = first_tag + count - 1
        # An acked message is gone, so only a history has a use for the count of its delivery.
        if outcome != ACK or self._queue.options.history is not None:
            self.mark_delivered(last_tag)
        if unacked.find(first_tag) == unacked.start:
            session.settle(last_tag, outcome, multiple=True)
        else:
            for tag in range(first_tag, first_tag + count):
                session.settle(tag, outcome)
        self.mark_delivered(last_tag)

    def mark_delivered(self, delivered_tag: i64) -> None:
        """Count the deliveries up to a tag, which the client has been given."""
        if delivered_tag <= self._delivered_tag:
            return
        unacked, redelivered_tags = self.session.unacked, self._sink.redelivered_tags
        if self._queue.options.counts_deliveries or self._has_filter:
            start = unacked.index_after(self._delivered_tag)
            for index in range(start, unacked.index_after(delivered_tag)):
                entry = unacked.entries[index]
                if entry is not None and not entry.is_stale() and not entry.subqueue.dropped:
                    entry.subqueue.count_delivery(entry)
        while redelivered_tags and redelivered_tags[0] <= delivered_tag:
            redelivered_tags.popleft()
        self._delivered_tag = delivered_tag

    def stop_deliveries(self) -> None:
        self._sink.is_open = False
        self._client.set_writable(False)

    def pause(self, delivered_tag: i64) -> i64:
        """Take back the credit, and the deliveries after a tag. Return the last tag used."""
        self.stop_deliveries()
        self._sink.credit_bytes = 0
        for consumer in self.session.subscriptions.values():
            consumer.end_drain()
        self._take_back(delivered_tag, may_have_arrived=False)
        return self.session.last_tag

    def cancel(self, delivered_tag: i64) -> Future | None:
        """Cancel the consumer. The deliveries up to the tag can still be settled."""
        self.pause(delivered_tag)
        return self.session.cancel(_CONSUMER_TAG)

    def close(self, delivered_tag: i64) -> Future:
        """End the session, and requeue all that is not settled."""
        self._take_back(delivered_tag, may_have_arrived=False)
        self.session.counts = Counts()  # The client's node has counted these.
        return self._client.close()

    def abandon(self) -> None:
        """Close the session after the loss of the link.

        Nobody knows whether the client got the last deliveries, so they are flagged as redelivered.
        They count toward a limit only if the peer runs release 0.1, which does not report them.
        """
        if self._writer.peer_reports_deliveries() and self._queue.options.counts_deliveries:
            self._take_back(self._delivered_tag, may_have_arrived=True)
        self.close(self.session.last_tag)

    def _require_open(self) -> None:
        if self._queue.deleted or not self._queue.is_local() or not self._client.is_open():
            raise not_found(f"no {self._queue.description()}")

    def _take_back(self, delivered_tag: i64, *, may_have_arrived: bool) -> None:
        """Return the deliveries after a tag to their places in the queue, uncounted."""
        self.mark_delivered(delivered_tag)
        unacked, redelivered_tags = self.session.unacked, set(self._sink.redelivered_tags)
        self._sink.redelivered_tags.clear()
        first_index = unacked.index_after(delivered_tag)
        for index in range(i64(len(unacked.entries)) - 1, first_index - 1, -1):
            entry = unacked.remove(index)
            if entry is None:
                continue
            if not entry.is_stale():
                if may_have_arrived:
                    flag_as_redelivered(entry)
                elif unacked.tags[index] not in redelivered_tags:
                    self._queue.consumers.mark_undelivered(entry)
                self._queue.put_back(entry)
            unacked.subscriptions[index].return_credit(entry)
        unacked.compact()
