"""Deliveries from another node, on their way to one consumer or to one session's `get`s.

To their home they are all unacknowledged, even for a consumer that does not acknowledge, until this
node has passed them on. So what is in flight when a consumer goes is not lost. Credit in bytes
bounds the inbox. It grows while the client keeps up, out of a budget for the whole node.
Since a client may have many consumers, what arrives beyond its share of all inboxes is given back.
So is an inbox from which the client has taken nothing for a while.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.queue.remote import RemoteConsumer
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import REQUEUE_ON_CLOSE, Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import PeerClient, Question
from leveret.cluster.forwarding.frame_writer import cost_of
from leveret.message.message import Message
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.cluster.forwarding.client.queue_proxy import QueueProxy

_WINDOW_BYTES_MIN: Final = 64 << 10
_WINDOW_BYTES_MAX: Final = 4 << 20
_INBOX_BYTES_PER_CLIENT: Final = 16 << 20
_REST_MS: Final = 500  # After giving back for lack of space, lest the same come again at once.
_STALLED_MS: Final = 3000


@final
class PeerConsumer(RemoteConsumer):
    def __init__(
        self, proxy: QueueProxy, ingress: PeerClient, session: Session, number: i64
    ) -> None:
        super().__init__()
        self._proxy = proxy
        self.ingress = ingress
        self._broker = ingress.traffic.broker
        self.session = session
        self.number = number
        self._key = proxy.key
        self.question: Question | None = None  # A consume or a get, until its answer is taken.
        self._consumer: Subscription | None = None
        self._is_cancelled = False
        self._pause: Future | None = None  # While it has no credit. Done once the home knows.
        self._inbox: deque[tuple[Message, int, bool]] = deque()
        self._passed: i64 = 0  # The home's tag of the last delivery that the client was given.
        self._unsettled: i64 = 0
        self._window: i64 = _WINDOW_BYTES_MIN
        self._spent: i64 = 0
        self._prefetch: i64 = 0  # As the home was last told.
        self._is_report_due = False
        self._stall: Timer | None = None  # Once a delivery has had to wait.
        self._progress_ms: i64 = 0
        ingress.feeds[number] = self
        session.remote_consumers[self] = proxy.feeds[self] = None

    def take_answer(self) -> Question:
        question = self.question
        assert question is not None
        if not question.answered.done:
            raise NotYetError(question.answered)
        self.question = None
        if question.answered.error is not None:
            raise question.answered.error
        if self._is_cancelled:
            raise not_found("the queue was deleted")
        return question

    def begin(self, consumer: Subscription) -> None:
        self._consumer, consumer.remote_consumer = consumer, self
        self._pause = Future(True)
        self.pass_on()

    def pull(self, puller: Subscription) -> bool:
        puller.remote_consumer = self
        if self.question is None:
            self.question = self.ingress.ask(frames.GET, self._key, self.number)
        try:
            self.take_answer()
        except RefusalError:
            self._close_if_idle()
            raise
        if not self._inbox:
            self._close_if_idle()
            return False
        self._pass_first(puller)
        return True

    def arrive(self, message: Message | None, deadline_ms: i64, redelivered: bool) -> None:
        consumer = self._consumer
        if self._is_cancelled or self._pause is not None:
            return
        if consumer is not None and consumer.ring is None:
            return  # This node has seen its queue deleted. The home is about to say so.
        if message is None:
            self._stop_arrivals()
            refusal = RefusalError(ReplyCode.RESOURCE_ERROR, "this node's disk is full")
            self.session.client.call_protocol(lambda: self.session.sink.fail(refusal))
        elif consumer is not None and not self._inbox and consumer.credit():
            self._pass(consumer, message, deadline_ms, redelivered)
        elif consumer is not None and self._shares_no_room():
            self._give_back(Future(True))
        elif consumer is not None and self._has_no_space():
            self._narrow()
            self._give_back(self._broker.scheduler.sleep(_REST_MS))
        else:
            self._count_inbox(cost_of(message))
            if message.file is not None:
                self._broker.store.bodies.retain(message.file)
            self._inbox.append((message, deadline_ms, redelivered))
            if consumer is not None and len(self._inbox) == 1:
                self._watch_for_stall()

    def pass_on(self) -> i64:
        """As much as the consumer has room for. Returns how many."""
        consumer, before = self._consumer, self._passed
        if consumer is None:  # It waits for a new leader.
            return 0
        while consumer.credit() and self._inbox:
            self._pass_first(consumer)
        if self._pause is None:
            self.on_prefetch_changed()
        elif self._pause.done and consumer.credit():
            self._pause, self._spent = None, 0
            self._grant(self._window)
        return self._passed - before

    def on_prefetch_changed(self) -> None:
        consumer, is_paused = self._consumer, self._pause is not None
        if consumer is not None and not is_paused and self._prefetch != self._prefetch_of(consumer):
            self._grant(0)

    def report_passed(self) -> None:
        """Tell the home which deliveries the client has been given."""
        self._is_report_due = False
        if self._unsettled and not self.ended:  # Otherwise its settlements tell the home.
            self.ingress.sender.send(frames.PASSED, self.number, self._passed, 0)

    def conclude(self, entry: QueueEntry, outcome: i64) -> None:
        """ABANDON tells the home nothing: it knows already, or will at the close."""
        self._unsettled -= 1
        if not self.ended and outcome != REQUEUE_ON_CLOSE:
            self.ingress.sender.settle(self.number, entry.position, outcome)
        if not self._unsettled and self._consumer is None:
            self._close_if_idle()

    def sync(self) -> Future:
        return self.ingress.ask(
            frames.SYNC, self._key, int(self._proxy.failover is not None)
        ).answered

    def cancel(self) -> Future:
        """What was passed on stays outstanding. The home takes back the rest."""
        self._stop_arrivals()
        self._consumer = None
        if not self._unsettled or self.ended:
            return self.close()
        return self._answered(self.ingress.ask(frames.CANCEL, self.number, self._passed))

    def revoke(self) -> None:
        """The home has let go of the consumer."""
        if self._proxy.fails_over():
            self._proxy.detach()
            return
        consumer = self._consumer
        self._stop_arrivals()
        self._consumer = None
        if consumer is not None and consumer in consumer.queue.consumers.all:
            consumer.queue.consumers.remove(consumer)
            consumer.revoke()
        if self.question is None and not self.ended:
            self.cancel()

    def lose(self) -> None:
        """With the link. The home has requeued what was outstanding, so its acks mean nothing."""
        if not self.ended:
            self._end()
            self.revoke()

    def close(self) -> Future:
        if self.ended:
            return Future(True)
        self._end()
        self._consumer = None
        return self._answered(self.ingress.ask(frames.CLOSE, self.number, self._passed))

    def _shares_no_room(self) -> bool:
        return 0 < self.session.shared_prefetch <= self.session.consumer_unacked

    def _has_no_space(self) -> bool:
        own = self.session.client.remote_buffered_bytes
        return own > _INBOX_BYTES_PER_CLIENT or (
            own > 0 and not self.ingress.traffic.inboxes.has_room(0)
        )

    def _watch_for_stall(self) -> None:
        if self._stall is None:
            self._stall = Timer(self._broker.scheduler, self._give_back_if_stalled, steady=True)
        self._progress_ms = self._broker.scheduler.now_ms
        self._stall.set_if_sooner(self._progress_ms + _STALLED_MS)

    def _give_back_if_stalled(self) -> None:
        consumer = self._consumer
        if consumer is None or self._stall is None or not self._inbox:
            return
        if self._broker.scheduler.now_ms < self._progress_ms + _STALLED_MS:
            self._stall.set(self._progress_ms + _STALLED_MS)
        elif not self._may_be_dropped_at_home(consumer):
            self._narrow()
            self._give_back(Future(True))

    def _may_be_dropped_at_home(self, consumer: Subscription) -> bool:
        """Whether the inbox has messages that a TTL of 0 or a length limit would discard.

        A consumer at the queue's home keeps those in its socket's buffer, too.
        """
        options = consumer.queue.options
        if options.message_ttl_ms == 0 or (options.is_limited() and options.overflow == DROP_HEAD):
            return True
        return any(message.ttl_ms == 0 for message, _, _ in self._inbox)

    def _count_inbox(self, cost: i64) -> None:
        self.session.client.remote_buffered_bytes += cost
        self.ingress.traffic.inboxes.used += cost

    def _give_back(self, rest: Future) -> None:
        """Let other consumers have these. It asks for no more until `rest` is done."""
        self._empty_inbox()
        question = self.ingress.ask(frames.PAUSE, self.number, self._passed)
        pause = self._pause = self._answered(question).join(rest)

        def paused() -> None:
            self._passed = max(self._passed, question.first)
            if self._consumer is not None:
                self._consumer.resume()

        pause.then(paused)

    def _answered(self, question: Question) -> Future:
        """A lost link serves as well."""
        return self._broker.scheduler.spawn(iter([question.answered]))

    def _close_if_idle(self) -> None:
        if not self._unsettled and self.question is None and not self.ended:
            self.session.on_remote_consumer_closing(self.close())

    def _end(self) -> None:
        self.ended = True
        self._stop_arrivals()
        self.ingress.forget_feed(self)
        self._proxy.forget_feed(self)
        del self.session.remote_consumers[self]

    def _stop_arrivals(self) -> None:
        self._is_cancelled = True
        if self._stall is not None:
            self._stall.close()
        self._narrow()
        self._empty_inbox()

    def _narrow(self) -> None:
        self.ingress.traffic.windows.used -= self._window - _WINDOW_BYTES_MIN
        self._window = _WINDOW_BYTES_MIN

    def _empty_inbox(self) -> None:
        for message, _, _ in self._inbox:
            self._count_inbox(-cost_of(message))
            if message.file is not None:
                self._broker.store.bodies.release(message.file)
        self._inbox.clear()

    def _pass_first(self, to: Subscription) -> None:
        message, deadline_ms, redelivered = self._inbox.popleft()
        self._progress_ms = self._broker.scheduler.now_ms
        self._count_inbox(-cost_of(message))
        self._pass(to, message, deadline_ms, redelivered)
        if message.file is not None:
            self._broker.store.bodies.release(message.file)

    def _pass(
        self, to: Subscription, message: Message, deadline_ms: i64, redelivered: bool
    ) -> None:
        self._passed += 1
        self._unsettled += 1
        if (
            not self._is_report_due
            and not to.auto_ack
            and to.queue.options.counts_deliveries
            and self.ingress.peer_revision >= frames.REVISION_WITH_PASSED
        ):
            self._is_report_due = True
            self.ingress.report_later(self)
        to.deliver(
            QueueEntry(to.queue.main_subqueue, self._passed, message.size(), deadline_ms),
            message,
            redelivered,
        )
        if self._consumer is not None:
            self._spent += cost_of(message)
            if self._spent > self._window >> 2:
                self._renew()

    def _renew(self) -> None:
        windows, more = self.ingress.traffic.windows, self._spent
        if not self._inbox and self._window < _WINDOW_BYTES_MAX and windows.has_room(self._window):
            windows.used += self._window
            more += self._window
            self._window *= 2
        self._spent = 0
        self._grant(more)

    def _grant(self, size: i64) -> None:
        assert self._consumer is not None
        self._prefetch = self._prefetch_of(self._consumer)
        self.ingress.sender.send(frames.CREDIT, self.number, size, self._prefetch)

    def _prefetch_of(self, consumer: Subscription) -> i64:
        """The prefetch to ask of the home, less what an earlier leader's deliveries take up."""
        own, shared = consumer.prefetch, self.session.shared_prefetch
        if consumer.auto_ack or not own + shared:
            return 0
        limit = min(own, shared) if own and shared else own + shared
        return max(limit - (consumer.unacked - self._unsettled), i64(1))
