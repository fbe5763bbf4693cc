"""The home's end of a feed: a session of its own, whose outlet is the link."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.client import Client
from leveret.broker.counts import Counts
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.queue import Queue
from leveret.broker.session import Outlet, Session
from leveret.broker.subscription import Subscription
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.sender import Sender, cost_of
from leveret.message.message import Message
from leveret.runtime.pending import Pending

_TAG: Final = "remote"
_SLACK_BYTES: Final = 4 << 20


@final
class LinkOutlet(Outlet):
    def __init__(self, sender: Sender, feed: i64) -> None:
        self._sender = sender
        self._feed = feed
        self.credit: i64 = 0
        self.is_open = False  # The ingress has granted its first credit.
        self.last_redelivery: i64 = 0

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        packed = to.queue.ready() << 1
        if redelivered:
            packed, self.last_redelivery = packed | 1, tag
        self._sender.send_message(
            frames.DELIVER, self._feed, to.deadline_ms, packed, message, to.queue.backlog
        )
        self._sender.throttle_if_behind()
        self.credit -= cost_of(message)
        if self.credit <= 0:
            to.session.client.writable = False

    def slack(self) -> i64:
        if not self.is_open:
            return 0
        return min(self.credit + _SLACK_BYTES, self._sender.output.slack())

    def return_unroutable(self, message: Message) -> None:
        """Nothing is routed here."""

    def cancelled(self, subscription: Subscription) -> None:
        self._sender.send(frames.REVOKE, self._feed, 0, 0)

    def fail(self, refusal: RefusalError) -> None:
        """Only a consumer timeout does this, and the ingress keeps the same one."""


@final
class Supply:
    def __init__(self, sender: Sender, feed: i64, queue: Queue) -> None:
        self._queue = queue
        self._outlet = LinkOutlet(sender, feed)
        self._client = Client(queue.vhost, queue.vhost.broker.users.local_operator)
        self._client.writable = False
        self.session = Session(self._client, self._outlet, 0)
        self.session.throttle = sender.throttle

    def consume(self, exclusive: bool, is_at_work: bool, arguments: bytes) -> None:
        self._require_open()
        consumer = self.session.consume(self._queue.name, _TAG, False, exclusive, arguments)
        if is_at_work:
            self._queue.consumers.fill_place(consumer)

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
        session, ledger = self.session, self.session.ledger
        if ledger.find(first) == ledger.start:
            session.settle(first + count - 1, True, outcome)
        else:
            for tag in range(first, first + count):
                session.settle(tag, False, outcome)

    def stop_deliveries(self) -> None:
        self._outlet.is_open = False
        self._client.set_writable(False)

    def pause(self, passed: i64) -> int:
        """Deliveries after the tag `passed` have reached no client. Returns the last tag used."""
        self.stop_deliveries()
        self._outlet.credit = 0
        self._take_back(passed)
        return self.session.last_tag

    def cancel(self, passed: i64) -> Pending | None:
        self.pause(passed)
        return self.session.cancel(_TAG)

    def close(self, passed: i64) -> Pending:
        self._take_back(passed)
        self.session.counts = Counts()  # The ingress has counted them.
        return self._client.close()

    def _require_open(self) -> None:
        if self._queue.deleted or not self._client.is_open():
            raise not_found(f"no {self._queue.description()}")

    def _take_back(self, passed: i64) -> None:
        """As if they had not been delivered."""
        ledger, queue = self.session.ledger, self._queue
        for index in range(i64(len(ledger.entries)) - 1, ledger.index_after(passed) - 1, -1):
            entry = ledger.remove(index)
            if entry is None:
                continue
            if entry.is_stale():
                ledger.owners[index].return_credit(entry)
                continue
            is_first = ledger.tags[index] > self._outlet.last_redelivery
            if is_first and entry.lane.delivered_until == entry.position + 1:
                entry.lane.delivered_until -= 1
            if entry.deliveries and queue.counts_deliveries:
                entry.deliveries -= 1
            queue.put_back(entry)
            ledger.owners[index].return_credit(entry)
        ledger.tidy()
