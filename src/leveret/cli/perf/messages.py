"""A run that sends messages: it publishes, waits for those in flight, and accounts for the rest."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from leveret.cli.perf.clients import Clients
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.summary import Summary
from leveret.cli.text import print_notice
from leveret.client.errors import ClientError
from leveret.client.perf.pacer import NEVER_NS, PacedPublisher, Pacer
from leveret.client.perf.tracker import MessageTracker
from leveret.client.sockets import TICK_NS


class MessageRun:
    """Connects the producers and consumers of a workload, and runs them to the end."""

    def __init__(self, context: RunContext, clients: Clients) -> None:
        self._context, self._workload, self._pool = context, context.workload, context.pool
        self._tracker = MessageTracker(context.workload)
        self._summary = Summary()
        self._clients = clients
        self._has_consumers = context.workload.consumers > 0
        self._wants_answers = clients.wants_answers
        self._progress = 0  # A sum of counts that changes whenever a message moves.
        self._progress_ns = self._last_tick_ns = self._end_ns = 0
        self._blocked_reason: str | None = None
        self._has_stalled = False

    def run(self) -> Summary:
        context, summary = self._context, self._summary
        publishers = self._clients.connect(self._tracker)
        if not self._workload.backlog:
            self._clients.start_consumers()
        start_ns = context.meter.start(self._counts, self._tracker, self._workload.warmup)
        self._progress_ns = self._last_tick_ns = start_ns
        try:
            try:
                self._publish(publishers, start_ns)
                self._drain()
            finally:
                context.meter.finish(summary, self._end_ns or time.monotonic_ns())
            self._count_lost_messages()
        except ClientError as error:
            summary.error = str(error)
        with suppress(ClientError):
            self._clients.close_producers()
            self._clients.close_consumers()
        self._record_failed_checks()
        if self._has_stalled and not (summary.error or summary.failed_checks()):
            summary.error = f"publishing stood still after {self._tracker.published:,} messages"
        return summary

    def _counts(self) -> dict[str, int]:
        tracker = self._tracker
        counts = {"published": tracker.published}
        if self._wants_answers:
            counts["confirmed"] = tracker.answered - tracker.nacked
        if self._has_consumers:
            counts["received"] = tracker.received
        return counts

    def _publish(self, publishers: list[PacedPublisher], start_ns: int) -> None:
        pool, tracker = self._pool, self._tracker
        pacer = Pacer(self._workload, tracker, publishers, start_ns)
        stop_ns, count = self._context.stop_ns(start_ns), self._workload.count or math.inf
        now_ns = start_ns
        while now_ns < stop_ns and int(tracker.published) < count and not pool.interruptions:
            pool.poll(pacer.publish(now_ns))
            now_ns = time.monotonic_ns()
            if now_ns - self._last_tick_ns >= TICK_NS:
                if pacer.overdue(now_ns) <= 0:
                    self._progress_ns = now_ns
                # A run with a duration sits out a stall, in order to measure it.
                may_give_up = self._workload.count and stop_ns == NEVER_NS
                if not self._tick(now_ns) and may_give_up and not self._resumes_when_probed():
                    self._has_stalled = True
                    break
        if self._workload.rate:
            # Messages that fell due in the last tick may merely have missed the last iteration.
            self._summary.behind_schedule = max(0, pacer.overdue(now_ns - TICK_NS))
        if pool.interruptions:
            pool.interruptions -= 1
            print_notice("Waiting for the messages that are on their way. Ctrl-C again gives up.")
        self._clients.finish_publishing()

    def _drain(self) -> None:
        """Wait for the outstanding confirms and deliveries."""
        self._progress_ns = stopped_ns = time.monotonic_ns()
        is_done = self._wait_until(self._has_published_all)
        if self._workload.backlog and is_done:
            if self._workload.replay:
                self._context.meter.restart()
            self._clients.start_consumers()
        if self._has_consumers and is_done:
            is_done = self._wait_until(lambda: not self._tracker.in_flight())
        self._end_ns = time.monotonic_ns() if is_done else max(stopped_ns, self._progress_ns)
        self._clients.ack_all()

    def _has_published_all(self) -> bool:
        if self._wants_answers:
            return self._tracker.answered == self._tracker.published
        return self._clients.are_producers_writable()

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Poll until `condition` holds. Return False if messages stall for the whole timeout."""
        while not condition():
            self._pool.check_interrupt()
            self._pool.poll()
            now_ns = time.monotonic_ns()
            has_stalled = now_ns - self._last_tick_ns >= TICK_NS and not self._tick(now_ns)
            if has_stalled and not self._resumes_when_probed():
                return False
        return True

    def _resumes_when_probed(self) -> bool:
        """Make a round trip on every connection, and return whether messages have moved since.

        A broker that has merely stalled sends what it holds before it replies to a later request.
        """
        if self._clients.blocked_reason() is not None or not self._clients.are_producers_writable():
            return False
        self._clients.probe()
        return self._tick(time.monotonic_ns())

    def _tick(self, now_ns: int) -> bool:
        """Do the periodic work, and return whether any message has moved within the timeout."""
        self._context.meter.tick(now_ns)
        self._clients.on_tick()
        self._report_blocking(now_ns)
        self._last_tick_ns, tracker = now_ns, self._tracker
        progress = tracker.published + tracker.answered + tracker.settled
        if progress != self._progress:
            self._progress, self._progress_ns = progress, now_ns
        else:  # The broker may be waiting for an ack that a consumer holds back.
            self._clients.ack_all()
        return now_ns - self._progress_ns < self._context.stall_timeout_s * 1e9

    def _report_blocking(self, now_ns: int) -> None:
        reason = self._clients.blocked_reason()
        if reason is not None:
            self._summary.blocked_seconds += (now_ns - self._last_tick_ns) / 1e9
        if reason != self._blocked_reason:
            self._blocked_reason = reason
            print_notice(
                "Unblocked." if reason is None else f"The broker blocks publishers: {reason}"
            )

    def _count_lost_messages(self) -> None:
        """Count the messages that the broker accepted, did not deliver, and holds in no queue."""
        tracker, summary = self._tracker, self._summary
        stall = f"nothing has moved for {self._context.stall_timeout_s:g} s"
        reason = self._clients.blocked_reason()
        if reason is not None and (not self._has_published_all() or tracker.in_flight()):
            raise ClientError(f"the broker still blocks publishers: {reason}")
        if not self._clients.are_producers_writable():
            raise ClientError(f"{stall}: the broker has stopped reading")
        if self._wants_answers:
            summary.unconfirmed = tracker.published - tracker.answered
        if not self._has_consumers:
            self._clients.close_producers()
            summary.lost = self._count_missing_from_queues()
        elif tracker.in_flight() and (queued := self._clients.count_queued()):
            raise ClientError(f"{stall}, though the queues hold {queued:,} messages")
        else:
            summary.lost = tracker.in_flight()

    def _count_missing_from_queues(self) -> int:
        """Count again until the result settles: a broker may count before it has enqueued all."""
        fewest_missing, since = math.inf, time.monotonic()
        while (missing := int(self._tracker.in_flight()) - self._clients.count_queued()) > 0:
            if missing < fewest_missing:
                fewest_missing, since = missing, time.monotonic()
            elif time.monotonic() - since > self._context.stall_timeout_s:
                return missing
            self._pool.poll()
        return 0

    def _record_failed_checks(self) -> None:
        tracker, summary = self._tracker, self._summary
        summary.nacked, summary.returned = tracker.nacked, tracker.returned
        summary.unexpected = tracker.unexpected
        if self._has_consumers:
            summary.duplicated = tracker.duplicated
            summary.out_of_order = tracker.out_of_order if self._workload.promises_order else None
