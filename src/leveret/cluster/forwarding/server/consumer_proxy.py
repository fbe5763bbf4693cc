"""The home's end of a feed: a session of its own, whose outlet is the link.

A delivery counts toward a delivery limit only once the ingress says that its client has it.
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.counts import Counts
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.undelivered import Undelivered
from leveret.broker.session.client import Client
from leveret.broker.session.session import DeliverySink, Session
from leveret.broker.session.subscription import ACK, Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.frame_writer import FrameWriter, cost_of
from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.storage.entry import QueueEntry

_TAG: Final = "remote"
_SLACK_BYTES: Final = 4 << 20


@final
class LinkSink(DeliverySink):
    def __init__(self, sender: FrameWriter, feed: i64) -> None:
        self._sender = sender
        self._feed = feed
        self.credit: i64 = 0
        self.is_open = False  # The ingress has granted its first credit.
        self.redeliveries: deque[int] = deque()  # Their tags, until the client has them.

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        packed = to.queue.ready() << 1
        if redelivered:
            packed |= 1
            self.redeliveries.append(tag)
        self._sender.send_message(
            frames.DELIVER, self._feed, to.deadline_ms, packed, message, to.queue.backlog
        )
        self._sender.throttle_if_behind()
        self.credit -= cost_of(message)
        if self.credit <= 0:
            to.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        if not self.is_open:
            return 0
        return min(self.credit + _SLACK_BYTES, self._sender.output.spare_bytes())

    def return_unroutable(self, message: Message) -> None:
        """Nothing is routed here."""

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        self._sender.send(frames.REVOKE, self._feed, 0, 0)

    def fail(self, refusal: RefusalError) -> None:
        """Only a consumer timeout does this, and the ingress keeps the same one."""


@final
class ConsumerProxy:
    def __init__(self, sender: FrameWriter, feed: i64, queue: Queue) -> None:
        self._queue = queue
        self._outlet = LinkSink(sender, feed)
        self._client = Client(queue.vhost, queue.vhost.broker.users.local_operator)
        self._client.writable = False
        self.session = Session(self._client, self._outlet, 0)
        self.session.throttle = sender.throttle
        self._passed: i64 = 0  # The last tag that the client is known to have been given.

    def consume(self, exclusive: bool, is_at_work: bool, arguments: bytes) -> None:
        self._require_open()
        consumer = self.session.consume(self._queue.name, _TAG, False, exclusive, arguments)
        if is_at_work:
            self._queue.consumers.release_active(consumer)

    def get(self) -> None:
        self._require_open()
        self.session.get(self._queue.name, False)

    def grant(self, size: i64, prefetch: i64) -> None:
        self._outlet.credit += size
        self._outlet.is_open = True
        if prefetch != self.session.prefetch:
            self.session.set_prefetch(prefetch, True)
        self._client.set_writable(self._outlet.credit > 0)

    def settle(self, first: i64, count: i64, outcome: i64) -> None:
        session, ledger = self.session, self.session.unacked
        last = first + count - 1
        if outcome != ACK:
            self.note_passed(last)
        if ledger.find(first) == ledger.start:
            session.settle(last, True, outcome)
        else:
            for tag in range(first, first + count):
                session.settle(tag, False, outcome)
        self.note_passed(last)

    def note_passed(self, passed: i64) -> None:
        """Count the deliveries up to that tag, which the client has been given."""
        if passed <= self._passed:
            return
        ledger, redeliveries = self.session.unacked, self._outlet.redeliveries
        if self._queue.counts_deliveries:
            for index in range(ledger.index_after(self._passed), ledger.index_after(passed)):
                entry = ledger.entries[index]
                if entry is not None and not entry.is_stale() and not entry.subqueue.dropped:
                    entry.subqueue.count_delivery(entry)
        while redeliveries and redeliveries[0] <= passed:
            redeliveries.popleft()
        self._passed = passed

    def stop_deliveries(self) -> None:
        self._outlet.is_open = False
        self._client.set_writable(False)

    def pause(self, passed: i64) -> int:
        """Deliveries after the tag `passed` have reached no client. Returns the last tag used."""
        self.stop_deliveries()
        self._outlet.credit = 0
        self._take_back(passed, False)
        return self.session.last_tag

    def cancel(self, passed: i64) -> Future | None:
        self.pause(passed)
        return self.session.cancel(_TAG)

    def close(self, passed: i64) -> Future:
        self._take_back(passed, False)
        self.session.counts = Counts()  # The ingress has counted them.
        return self._client.close()

    def abandon(self, peer_reports: bool) -> None:
        """Close the feed after the loss of the link.

        Nobody knows whether the client got the last deliveries, so they are flagged as redelivered.
        They count toward a limit only if the peer runs a release that does not report them.
        """
        if peer_reports and self._queue.counts_deliveries:
            self._take_back(self._passed, True)
        self.close(self.session.last_tag)

    def _require_open(self) -> None:
        if self._queue.deleted or not self._client.is_open():
            raise not_found(f"no {self._queue.description()}")

    def _take_back(self, passed: i64, may_be_seen: bool) -> None:
        """Return the deliveries after that tag to their places, uncounted."""
        self.note_passed(passed)
        ledger, redeliveries = self.session.unacked, set(self._outlet.redeliveries)
        self._outlet.redeliveries.clear()
        for index in range(i64(len(ledger.entries)) - 1, ledger.index_after(passed) - 1, -1):
            entry = ledger.remove(index)
            if entry is None:
                continue
            if not entry.is_stale():
                if may_be_seen:  # In a queue with groups, a delivery has not moved this on.
                    entry.subqueue.delivered_until = max(
                        entry.subqueue.delivered_until, entry.position + 1
                    )
                elif ledger.tags[index] not in redeliveries:
                    self._mark_undelivered(entry)
                self._queue.put_back(entry)
            ledger.subscriptions[index].return_credit(entry)
        ledger.compact()

    def _mark_undelivered(self, entry: QueueEntry) -> None:
        subqueue, consumers = entry.subqueue, self._queue.consumers
        if subqueue.delivered_until == entry.position + 1:
            subqueue.delivered_until -= 1
        elif subqueue.delivered_until > entry.position:
            if consumers.undelivered is None:
                consumers.undelivered = Undelivered()
            consumers.undelivered.add(entry)
