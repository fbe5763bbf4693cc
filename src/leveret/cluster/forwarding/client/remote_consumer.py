"""Passes the deliveries from another node to one consumer, or to one session's `get`s.

To the queue's owner every delivery is unacknowledged until this node has passed it on, even for an
auto-ack consumer. So what is in flight when a consumer goes away is not lost.

A delivery for which the client has no room waits in an inbox. The consumer pauses, and gives its
inbox back to the owner for other consumers, if the client's inboxes are over their limit or the
client has stopped reading. It does so too when link credit is taken back, since the owner may have
used that already.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.session.origin import arguments_with_origin
from leveret.broker.session.subscription import REQUEUE_ON_CLOSE, BaseSession, Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.address import QueueAddress
from leveret.cluster.forwarding.client.credit import ClientLimits
from leveret.cluster.forwarding.client.inbox import CreditWindow, Inbox
from leveret.cluster.forwarding.client.peer_client import ConsumerFrameHandler, PeerClient
from leveret.cluster.forwarding.handlers import Reply
from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer
from leveret.storage.bodies import BodyFiles
from leveret.storage.entry import QueueEntry
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE

_OVERFLOW_PAUSE_MS: Final = 500  # Without it, the messages given back would return at once.
_STALL_MS: Final = 3000


@final
class RemoteConsumer(ConsumerFrameHandler):
    """This node's end of a `ConsumerProxy`. It lasts until all its deliveries are settled."""

    def __init__(
        self,
        peer: PeerClient,
        address: QueueAddress,
        session: BaseSession,
        limits: ClientLimits,
        bodies: BodyFiles,
        on_leader_lost: Callable[[], None],
        on_ended: "Callable[[RemoteConsumer], None]",
    ) -> None:
        super().__init__(peer.new_id())
        self.peer = peer
        self.session = session
        self._writer = peer.writer
        self._address = address
        self._queue_key = address.queue_key
        self._scheduler = address.queue.scheduler
        self._on_leader_lost = on_leader_lost
        self._on_ended = on_ended
        self._pending_requests: i64 = 0  # The consume or the gets whose callers still wait.
        self._subscription: Subscription | None = None
        self._subqueue = address.queue.backlog.subqueue(MAIN_SUBQUEUE)
        self._is_cancelled = False
        self._pause: Future | None = None  # Set while there is no credit. Done when it may resume.
        self._inbox = Inbox(session.client, limits.inboxes, bodies)
        self._window = CreditWindow(limits.windows)
        self._delivered_tag: i64 = 0  # The owner's tag of the last delivery given to the client.
        self._unsettled: i64 = 0
        self._last_sync: Future | None = None  # Covers all its acks, once the leader has changed.
        self._sent_prefetch: i64 = 0
        self._sent_last_tag: i64 = -1  # The owner has link credit up to this tag.
        self._pause_count: i64 = 0
        self._progress: Future | None = None  # What a drain waits for while the client is behind.
        self._is_report_due = False
        self._stall_timer: Timer | None = None  # Made when a delivery first has to wait.
        self._last_progress_ms: i64 = 0
        peer.add_consumer(self)
        session.remote_consumers[self] = None

    # Starting

    def request_consume(self, subscription: Subscription) -> Future[Reply]:
        """Ask the owner to start the consumer. Call `start` once it has."""
        frames.write_consume(
            self._writer.begin(),
            self.id,
            self._queue_key,
            exclusive=subscription.exclusive,
            has_unacked=subscription.unacked > 0,
            arguments=arguments_with_origin(subscription),
        )
        self._pending_requests += 1
        return self.peer.reply_to(self.id)

    def start(self, subscription: Subscription) -> None:
        """Begin to deliver to a subscription, by granting the first credit."""
        self._pending_requests -= 1
        self._subscription, subscription.remote_consumer = subscription, self
        self._pause = Future(done=True)
        self._send_link_credit(subscription)
        self.deliver_waiting()

    def request_get(self, getter: bytes) -> Future[Reply]:
        """Ask the owner for one message. Call `end_get` in the end, whatever the outcome."""
        self._pending_requests += 1
        request_id = self.peer.new_id()
        frames.write_get(self._writer.begin(), request_id, self._queue_key, self.id, getter)
        return self.peer.reply_to(request_id)

    def deliver_fetched(self, subscription: Subscription) -> bool:
        """Deliver the message that came ahead of a get's reply. Return False if none did."""
        if not self._inbox.deliveries:
            return False
        subscription.remote_consumer = self
        self._deliver_from_inbox(subscription)
        return True

    def end_get(self) -> None:
        self._pending_requests -= 1
        self._close_if_idle()

    def error_of(self, request: Future[Reply]) -> Exception | None:
        """Return why a consume or a get has failed, even if that came after its reply."""
        if request.error is None and self._is_cancelled:
            return not_found("the queue was deleted")
        return request.error

    # Deliveries

    def on_delivery(self, message: Message | None, deadline_ms: i64, redelivered: bool) -> None:
        subscription, inbox = self._subscription, self._inbox
        if self._is_cancelled or self._pause is not None:
            return  # The owner takes it back when it reads the cancel or the pause.
        if subscription is not None and subscription.active_ring is None:
            return  # This node has seen the queue deleted, and the owner is about to say so.
        if message is None:
            self._stop_deliveries()
            refusal = RefusalError(ReplyCode.RESOURCE_ERROR, "this node's disk is full")
            self.session.client.call_protocol(partial(self.session.sink.fail, refusal))
        elif subscription is None:  # For a get, whose reply follows.
            inbox.add(message, deadline_ms, redelivered)
        elif not inbox.deliveries and subscription.credit():
            self._deliver(subscription, message, deadline_ms, redelivered)
        elif _exceeds_link_credit(subscription, len(inbox.deliveries) + 1):
            self._pause_until(Future(done=True))
        elif 0 < self.session.shared_prefetch <= self.session.consumer_unacked:
            self._pause_until(Future(done=True))  # Other consumers have used the shared prefetch.
        elif inbox.is_over_limit():
            self._window.shrink()
            self._pause_until(self._scheduler.sleep(_OVERFLOW_PAUSE_MS))
        else:
            inbox.add(message, deadline_ms, redelivered)
            if len(inbox.deliveries) == 1:
                self._watch_for_stall()

    def deliver_waiting(self) -> i64:
        """Deliver from the inbox while the client has room, and end a pause. Return how many."""
        subscription, tag_before = self._subscription, self._delivered_tag
        if subscription is None:  # It waits for a new leader.
            return 0
        while subscription.credit() and self._inbox.deliveries:
            self._deliver_from_inbox(subscription)
        if self._pause is None:
            self.on_prefetch_changed()
        elif self._pause.done and subscription.credit():
            self._pause = None
            self._send_link_credit(subscription)
            self._send_credit(self._window.open())
        self._note_progress()
        return self._delivered_tag - tag_before

    def report_deliveries(self) -> None:
        self._is_report_due = False
        if self._unsettled and not self.ended:  # Otherwise the settlements have told the owner.
            frames.write_delivery_report(self._writer.begin(), self.id, self._delivered_tag)

    def settle(self, entry: QueueEntry, outcome: i64) -> None:
        self._unsettled -= 1
        # The owner requeues by itself when the consumer is closed.
        if not self.ended and outcome != REQUEUE_ON_CLOSE:
            self._writer.settle(self.id, entry.position, outcome)
        if not self._unsettled and self._subscription is None:
            self._close_if_idle()

    def modify(self, entry: QueueEntry, outcome: i64, headers: bytes) -> None:
        if self.ended or not self._writer.peer_has_link_credit():
            self.settle(entry, outcome)
            return
        frames.write_modify(self._writer.begin(), self.id, entry.position, outcome, headers)
        self.settle(entry, REQUEUE_ON_CLOSE)  # This sends nothing more.

    async def drain(self) -> int | None:
        """Wait until the client has all that the owner has for it now, or has no link credit.

        Return how many messages the owner has left, or None if the call must be repeated.
        """
        await self._until_caught_up()
        subscription, pause_count = self._subscription, self._pause_count
        if subscription is None or self.ended:
            return None
        request_id = self.peer.new_id()
        if self._writer.peer_has_link_credit() and self._pause is None:
            frames.write_drain(self._writer.begin(), request_id, self.id)
        else:  # The owner delivers what it has in memory before it answers any request.
            frames.write_count(self._writer.begin(), request_id, self._queue_key)
        request = self.peer.reply_to(request_id)
        await request.wait()
        await self._until_caught_up()
        is_interrupted = self._is_cancelled or pause_count != self._pause_count
        return None if request.error is not None or is_interrupted else int(request.result().value)

    async def _until_caught_up(self) -> None:
        """Wait while link credit is unused because of this node: its inbox, or a pause."""
        while (
            self._subscription is not None
            and not self._is_cancelled
            and self._subscription.link_credit > 0
            and (self._pause is not None or self._inbox.deliveries)
        ):
            if self._progress is None:
                self._progress = Future()
            await self._progress

    def _note_progress(self) -> None:
        if self._progress is not None:
            progress, self._progress = self._progress, None
            progress.resolve()

    def on_single_active(self, is_active: bool) -> None:
        if self._subscription is not None:
            self._subscription.set_single_active(is_active)

    def sync(self) -> Future:
        if self._last_sync is not None:
            return self._last_sync
        request_id, is_replicated = self.peer.new_id(), self._address.queue.is_replicated
        frames.write_sync(
            self._writer.begin(), request_id, self._queue_key, is_replicated=is_replicated
        )
        return self._scheduler.spawn(_discard_reply(self.peer.reply_to(request_id)))

    def _deliver_from_inbox(self, subscription: Subscription) -> None:
        delivery = self._inbox.deliveries.popleft()
        self._last_progress_ms = self._scheduler.now_ms
        self._deliver(subscription, delivery.message, delivery.deadline_ms, delivery.redelivered)
        self._inbox.release(delivery)

    def _deliver(
        self, subscription: Subscription, message: Message, deadline_ms: i64, redelivered: bool
    ) -> None:
        self._delivered_tag += 1
        self._unsettled += 1
        queue = subscription.queue
        if (
            not self._is_report_due
            and not subscription.auto_ack
            and queue.options.counts_deliveries
            and self._writer.peer_reports_deliveries()
        ):
            self._is_report_due = True
            self.peer.report_at_end_of_turn(self)
        # The entry only stands in for the owner's, so its position holds the owner's tag.
        entry = QueueEntry(self._subqueue, self._delivered_tag, message.size(), deadline_ms)
        subscription.deliver(entry, message, redelivered)
        if self._subscription is not None and self._window.spend(message):
            self._send_credit(self._window.renew(may_grow=not self._inbox.deliveries))

    # Credit

    def on_prefetch_changed(self) -> None:
        subscription = self._subscription
        self._note_progress()
        if subscription is None or self._pause is not None:
            return
        if _exceeds_link_credit(subscription, len(self._inbox.deliveries)):
            self._pause_until(Future(done=True))
            return
        self._send_link_credit(subscription)
        if self._sent_prefetch != self._prefetch_at_owner(subscription):
            self._send_credit(0)

    def _send_link_credit(self, subscription: Subscription) -> None:
        if subscription.has_link_credit and self._writer.peer_has_link_credit():
            last_tag = self._delivered_tag + subscription.link_credit
            if last_tag != self._sent_last_tag:
                self._sent_last_tag = last_tag
                frames.write_link_credit(self._writer.begin(), self.id, last_tag)

    def _send_credit(self, credit_bytes: i64) -> None:
        assert self._subscription is not None
        self._sent_prefetch = self._prefetch_at_owner(self._subscription)
        frames.write_credit(self._writer.begin(), self.id, credit_bytes, self._sent_prefetch)

    def _prefetch_at_owner(self, subscription: Subscription) -> i64:
        """Return the prefetch count, less the unacked deliveries from an earlier leader."""
        if subscription.has_link_credit and not self._writer.peer_has_link_credit():
            return max(self._unsettled + subscription.link_credit, i64(1))  # The nearest it has.
        own, shared = subscription.prefetch, self.session.shared_prefetch
        if subscription.auto_ack or not own + shared:
            return 0
        limit = min(own, shared) if own and shared else own + shared
        return max(limit - (subscription.unacked - self._unsettled), i64(1))

    def _pause_until(self, earliest: Future) -> None:
        """Give the inbox back to the owner, and grant no more credit before `earliest`."""
        self._inbox.clear()
        self._pause_count += 1
        request_id = self.peer.new_id()
        frames.write_pause(self._writer.begin(), request_id, self.id, self._delivered_tag)
        paused = self.peer.reply_to(request_id)
        self._pause = _when_answered(paused).join(earliest)
        self._pause.then(partial(self._resume, paused))

    def _resume(self, paused: Future[Reply]) -> None:
        if paused.error is None:  # Skip the tags of the deliveries that the owner took back.
            self._delivered_tag = max(self._delivered_tag, paused.result().value)
        if self._subscription is not None:
            self._subscription.resume()

    def _watch_for_stall(self) -> None:
        if self._stall_timer is None:
            self._stall_timer = Timer(self._scheduler, self._pause_if_stalled, steady=True)
        self._last_progress_ms = self._scheduler.now_ms
        self._stall_timer.set_if_sooner(self._last_progress_ms + _STALL_MS)

    def _pause_if_stalled(self) -> None:
        if self._subscription is None or self._stall_timer is None or not self._inbox.deliveries:
            return
        if self._scheduler.now_ms < self._last_progress_ms + _STALL_MS:
            self._stall_timer.set(self._last_progress_ms + _STALL_MS)
        elif not self._owner_would_drop_inbox():
            self._window.shrink()
            self._pause_until(Future(done=True))

    def _owner_would_drop_inbox(self) -> bool:
        """Return whether a TTL of 0 or a length limit would discard messages that are given back.

        A consumer on the owner's node would keep those too, in its socket's buffer.
        """
        options = self._address.queue.options
        if options.message_ttl_ms == 0 or (options.is_limited() and options.overflow == DROP_HEAD):
            return True
        return any(delivery.message.ttl_ms == 0 for delivery in self._inbox.deliveries)

    # Ending

    def cancel(self) -> Future:
        """Cancel the consumer. What its client has been given can still be settled."""
        self._stop_deliveries()
        self._subscription = None
        if not self._unsettled or self.ended:
            return self.close()
        request_id = self.peer.new_id()
        frames.write_cancel(self._writer.begin(), request_id, self.id, self._delivered_tag)
        return _when_answered(self.peer.reply_to(request_id))

    def close(self) -> Future:
        if self.ended:
            return Future(done=True)
        self._end()
        self._subscription = None
        request_id = self.peer.new_id()
        frames.write_close(self._writer.begin(), request_id, self.id, self._delivered_tag)
        return _when_answered(self.peer.reply_to(request_id))

    def leave_old_leader(self) -> None:
        """Close, and ask now whether the acks are stored, since that node may be about to stop."""
        if self._delivered_tag and not self._unsettled and not self.ended:
            self._last_sync = self.sync()
        self.close()

    def on_cancelled(self) -> None:
        if self._address.can_fail_over():
            self._on_leader_lost()
            return
        subscription = self._subscription
        self._stop_deliveries()
        self._subscription = None
        if subscription is not None and subscription in subscription.queue.consumers.all:
            subscription.queue.consumers.remove(subscription)
            subscription.cancel_by_broker()
        if not self._pending_requests and not self.ended:
            self.cancel()

    def on_link_lost(self) -> None:
        if not self.ended:
            self._end()
            self.on_cancelled()

    def _close_if_idle(self) -> None:
        if not self._unsettled and not self._pending_requests and not self.ended:
            self.session.on_remote_consumer_closing(self.close())

    def _end(self) -> None:
        self.ended = True
        self._stop_deliveries()
        self.peer.remove_consumer(self)
        self._on_ended(self)
        del self.session.remote_consumers[self]

    def _stop_deliveries(self) -> None:
        self._is_cancelled = True
        if self._stall_timer is not None:
            self._stall_timer.close()
        self._window.shrink()
        self._inbox.clear()
        self._note_progress()


def _exceeds_link_credit(subscription: Subscription, count: i64) -> bool:
    return subscription.has_link_credit and count > subscription.link_credit


def _when_answered(request: Future[Reply]) -> Future:
    """Return a future that succeeds once a request is answered, or its link is lost."""
    answered = Future()
    request.then(answered.resolve)
    return answered


async def _discard_reply(request: Future[Reply]) -> None:
    await request
