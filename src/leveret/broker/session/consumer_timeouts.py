"""Takes deliveries back from a consumer that leaves one unacknowledged for too long.

The consumer's own node enforces its timeout, by closing its session. A consumer of a quorum queue
is first only cancelled, as in RabbitMQ 4.3, if its client can be told of that. Its session is then
closed a while later, unless the client consumes again: one that ignores the cancel would stay idle.
"""

from collections import deque
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import precondition_failed
from leveret.broker.session.subscription import BaseSession, Subscription
from leveret.runtime.scheduler import Timer

_CHECKS_PER_TIMEOUT: Final = 16
_CLOSE_AFTER_CANCEL_MS_MIN: Final = 5000


@final
class _Watch:
    """Times one subscription's deliveries.

    It samples the session's last delivery tag now and then, so that no delivery needs a timestamp.
    """

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.samples: deque[tuple[int, int]] = deque()  # A time, and a tag delivered by then.


@final
class ConsumerTimeouts:
    """The timeouts of one session's consumers and `get`s."""

    def __init__(self, session: BaseSession) -> None:
        self._session = session
        self._scheduler = session.context.scheduler
        self._watches: dict[Subscription, _Watch] = {}
        self._closing: Timer | None = None
        self._is_stopped = False
        self.requeued_through: i64 = 0  # Up to this tag, a timeout may have taken a delivery back.

    def watch(self, subscription: Subscription, since_ms: i64, tag: i64) -> None:
        """Start to time a subscription, which had been given that tag by that time."""
        if not self._is_stopped:
            watch = _Watch(Timer(self._scheduler, partial(self._check, subscription)))
            self._watches[subscription], subscription.is_timed = watch, True
            watch.samples.append((since_ms, tag))
            watch.timer.set(since_ms + 1 + subscription.timeout_ms() // _CHECKS_PER_TIMEOUT)

    def unwatch(self, subscription: Subscription) -> None:
        subscription.is_timed = False
        self._watches.pop(subscription).timer.close()

    async def review(self) -> None:
        """Apply the present timeouts to earlier deliveries, after a policy or setting changed."""
        for watch in self._watches.values():
            watch.timer.set(self._scheduler.now_ms)
        await self._session.visit_deliveries(self._watch_if_untimed, 1, self._session.last_tag)

    def keep_session_open(self) -> None:
        """Call off the close of the session that was to follow a timed-out consumer's cancel."""
        if self._closing is not None:
            self._closing.close()
            self._closing = None

    def stop(self) -> None:
        self._is_stopped = True
        self.keep_session_open()
        for subscription in list(self._watches):
            self.unwatch(subscription)

    def _watch_if_untimed(self, index: i64) -> None:
        unacked = self._session.unacked
        subscription = unacked.subscriptions[index]
        if not subscription.is_timed and subscription.timeout_ms():
            # This is its oldest delivery, which it has held since it last settled one, or longer.
            self.watch(subscription, subscription.waiting_since_ms, unacked.tags[index])

    def _check(self, subscription: Subscription) -> None:
        session, now_ms = self._session, self._scheduler.now_ms
        watch, timeout_ms = self._watches[subscription], subscription.timeout_ms()
        overdue_tag = 0
        while watch.samples and watch.samples[0][0] + timeout_ms < now_ms:
            overdue_tag = watch.samples.popleft()[1]
        if not timeout_ms or not subscription.unacked:
            self.unwatch(subscription)
        elif overdue_tag and session.unacked.has_older(subscription, overdue_tag):
            self._time_out(subscription, timeout_ms)
        else:
            watch.samples.append((now_ms, session.last_tag))
            watch.timer.set(now_ms + 1 + timeout_ms // _CHECKS_PER_TIMEOUT)

    def _time_out(self, subscription: Subscription, timeout_ms: i64) -> None:
        session, queue = self._session, subscription.queue
        if subscription.has_link_credit:
            refusal = precondition_failed(f"a delivery was not settled within {timeout_ms} ms")
            session.client.call_protocol(partial(session.sink.time_out, subscription, refusal))
            return
        is_live = session.subscriptions.get(subscription.tag or "") is subscription
        if not (queue.options.quorum and is_live and session.can_cancel_on_timeout()):
            self._close_session(timeout_ms)
            return
        session.context.connection_log.warning(
            "Cancelled the consumer %r of %r, and requeued its %d deliveries:"
            " one had not been acknowledged for %d ms.",
            subscription.tag,
            queue.description(),
            subscription.unacked,
            timeout_ms,
        )
        if self._closing is None:
            self._closing = Timer(self._scheduler, partial(self._close_session, timeout_ms))
            wait_ms = max(timeout_ms, i64(_CLOSE_AFTER_CANCEL_MS_MIN))
            self._closing.set(self._scheduler.now_ms + wait_ms)
        self.requeued_through = session.last_tag
        queue.unsubscribe(subscription)
        subscription.cancel_by_broker()
        session.requeue_deliveries(subscription)

    def _close_session(self, timeout_ms: i64) -> None:
        session = self._session
        refusal = precondition_failed(
            f"delivery acknowledgement on channel {session.number} timed out."
            f" Timeout value used: {timeout_ms} ms."
        )
        session.client.call_protocol(partial(session.sink.fail, refusal))
