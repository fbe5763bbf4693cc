"""A session's consumer, with its prefetch and its timeout."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.errors import precondition_failed
from leveret.broker.queue.backend import RemoteConsumer, RequeueCause
from leveret.broker.queue.consumers import UNLIMITED, Consumer
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.session.session import Session

# What a client can do with a delivery.
ACK: Final = 0
REJECT: Final = 1
REQUEUE: Final = 2
REQUEUE_ON_CLOSE: Final = 3  # Its session ended.
REQUEUE_FAILED: Final = 4  # By `basic.reject`, which RabbitMQ counts as a failure.

_CHECKS_PER_TIMEOUT: Final = 16


_NACK: Final = RequeueCause.NACK
_REJECT: Final = RequeueCause.REJECT
_SESSION_CLOSED: Final = RequeueCause.SESSION_CLOSED


def requeue_cause(outcome: i64) -> RequeueCause:
    if outcome == REQUEUE:
        return _NACK
    return _SESSION_CLOSED if outcome == REQUEUE_ON_CLOSE else _REJECT


@final
class Subscription(Consumer):
    """One with no tag stands for the session's `get`s from a queue, and is not listed there."""

    def __init__(
        self,
        session: Session,
        queue: Queue,
        tag: str | None,
        auto_ack: bool,
        priority: i64,
        exclusive: bool,
        timeout_ms: i64,
    ) -> None:
        super().__init__(priority, exclusive)
        self.queue = queue
        self.counts_own_deliveries = session.throttle is not None
        self.session = session
        self.tag = tag
        self.encoded_tag = b""  # The protocol's own encoding of what starts each delivery.
        self.auto_ack = auto_ack
        self.prefetch: i64 = session.prefetch
        self.arguments = b""
        self.remote_consumer: RemoteConsumer | None = None  # If its queue lives on another node.
        # Of the delivery that its outlet is being given. The outlet may waive the ack.
        self.position: i64 = 0
        self.deadline_ms: i64 = 0
        self.needs_ack = False
        self._timeout_ms = timeout_ms  # With 0, the queue's counts.
        self._timeout: _Timeout | None = None  # Only while something is unacknowledged.

    def credit(self) -> i64:
        session = self.session
        if not session.client.writable:
            session.client.awaiting_socket.add(self)
            if self.ring is not None and self.remote_consumer is None:
                self.queue.consumers.on_stalled(self)
            return 0
        return self._credit()

    def spare_bytes(self) -> i64:
        slack: i64 = 0
        try:
            if self.session.client.is_open():
                slack = self.session.sink.spare_buffer_bytes()
        except BaseException as error:
            self.session.client.on_protocol_error(error)
        return slack if slack > 0 and self._credit() else i64(0)

    def deliver(self, entry: QueueEntry, message: Message, redelivered: bool) -> None:
        session, unseen = self.session, self.queue.consumers.undelivered
        if unseen is not None:
            redelivered = unseen.is_redelivery(entry, is_flagged=redelivered)
        session.last_tag += 1
        self.position, self.deadline_ms = entry.position, entry.deadline_ms
        self.needs_ack = not self.auto_ack
        try:
            session.sink.deliver(self, session.last_tag, message, redelivered)
        except BaseException as error:
            self.needs_ack = True  # So that the message goes back to its queue.
            session.client.on_protocol_error(error)
        session.counts.count_delivery(self.tag is None, not self.needs_ack, redelivered)
        self.queue.counts.count_delivery(self.tag is None, not self.needs_ack, redelivered)
        if not self.needs_ack:
            if self.remote_consumer is None:
                self.queue.settle(entry)
            else:
                self.remote_consumer.settle(entry, ACK)
            return
        entry.subqueue.release_message(entry)
        session.unacked.add(session.last_tag, entry, self)
        self._count_unacked(1, entry)
        if self._timeout is None and self.timeout_ms():
            self._timeout = _Timeout(self, self.timeout_ms())

    def ready_count(self) -> i64:
        """How many messages its queue has ready, as a `get` is told."""
        feed = self.remote_consumer
        return self.queue.ready() if feed is None else feed.ready_count

    def timeout_ms(self) -> i64:
        return self._timeout_ms or self.queue.consumer_timeout_ms

    def settle(self, entry: QueueEntry, outcome: i64) -> None:
        if outcome == ACK:
            self.session.counts.ack += 1
            self.queue.counts.ack += 1
        if entry.is_stale():
            pass  # Its queue has it back, and delivers it again.
        elif self.remote_consumer is not None:
            self.remote_consumer.settle(entry, outcome)
        elif outcome == ACK:
            self.queue.settle(entry)
        elif outcome == REJECT:
            self.queue.reject(entry)
        else:
            self.queue.requeue(entry, requeue_cause(outcome))
        self.return_credit(entry)

    def return_credit(self, entry: QueueEntry) -> None:
        self._count_unacked(-1, entry)
        self.resume()
        if self.unacked:
            return
        if self.ring is None:
            self.queue.consumers.on_drained(self)
        if self._timeout is not None:
            self._timeout.stop()
            self._timeout = None

    def revoke(self) -> None:
        self.session.remove_subscription(self)
        self.session.client.call_protocol(partial(self.session.sink.on_consumer_cancelled, self))

    def _credit(self) -> i64:
        if self.auto_ack:
            return UNLIMITED
        if not self.prefetch:
            return self.session.shared_credit(self)
        if self.unacked >= self.prefetch:
            return 0
        return min(self.prefetch - self.unacked, self.session.shared_credit(self))

    def _count_unacked(self, change: i64, entry: QueueEntry) -> None:
        self.queue.count_unacked(change, entry)
        self.unacked += change
        self.session.unacked_budget.used += change
        if self.tag is not None:
            self.session.consumer_unacked += change


@final
class _Timeout:
    """Notes the session's last tag now and then, so that no delivery needs a time of its own."""

    def __init__(self, subscription: Subscription, timeout_ms: int) -> None:
        self._subscription = subscription
        self._timeout_ms = timeout_ms
        self._scheduler = subscription.queue.vhost.context.scheduler
        self._timer = Timer(self._scheduler, self._check)
        self._marks: deque[tuple[int, int]] = deque()  # A time, and the last tag delivered by then.
        self._check()

    def stop(self) -> None:
        self._timer.close()

    def _check(self) -> None:
        session, now_ms = self._subscription.session, self._scheduler.now_ms
        overdue_tag = 0
        while self._marks and self._marks[0][0] + self._timeout_ms < now_ms:
            overdue_tag = self._marks.popleft()[1]
        if overdue_tag and session.unacked.has_older(self._subscription, overdue_tag):
            refusal = precondition_failed(
                f"delivery acknowledgement on channel {session.number} timed out."
                f" Timeout value used: {self._timeout_ms} ms."
            )
            session.client.call_protocol(partial(session.sink.fail, refusal))
            return
        self._marks.append((now_ms, session.last_tag))
        self._timer.set(now_ms + 1 + self._timeout_ms // _CHECKS_PER_TIMEOUT)
