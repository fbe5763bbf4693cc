"""Reads the counters every few seconds, for rates and their history."""

import asyncio
import contextlib

from leveret.broker.counts import COUNT_NAMES
from leveret.broker.inspection.oldest import HeadTimestamps
from leveret.management.context import Context
from leveret.management.statistics import readings
from leveret.management.statistics.history import SAMPLE_MS, History
from leveret.management.time_slicing import TimeSlicer


class Sampler:
    """Records the histories. A series is keyed by its object, and a total by the broker."""

    def __init__(self, context: Context, slicer: TimeSlicer) -> None:
        self._context = context
        self._broker = context.broker
        self._scheduler = context.broker.scheduler
        self._slicer = slicer
        self._activity: object = None
        self.head_timestamps = HeadTimestamps(context.broker)
        started = context.started_at_ms
        self.messages = History(len(COUNT_NAMES), started, readings.with_deliver_get)
        self.lengths = History(2, started, readings.with_sum, only_rises=False)
        self.exchanges = History(2, started)
        self.octets = History(2, started)
        self.churn = History(len(readings.churn_of(self._broker)), started)
        self.resources = History(len(readings.Resources._fields), started, only_rises=False)
        self._histories = (
            self.messages, self.lengths, self.exchanges, self.octets, self.churn, self.resources
        )  # fmt: skip

    def forget_samples(self) -> None:
        for history in self._histories:
            history.forget_until(self._scheduler.now_ms)

    async def run(self) -> None:
        while True:
            await self.sample()
            await asyncio.sleep(SAMPLE_MS / 1000)

    async def sample(self) -> None:
        self._scheduler.read_clock()
        for history in self._histories:
            history.advance(self._scheduler.now_ms)
            history.wall_ahead_ms = self._scheduler.wall_clock.ahead_ms
        activity = self._activity_fingerprint()
        if activity != self._activity:  # An idle broker's queues are not walked.
            self._activity = activity
            await self._sample_messaging()
        await self._sample_connections()
        churn = readings.churn_of(self._broker)
        self.churn.record(self._broker, self._scheduler.now_ms, churn, is_total=True)
        self.churn.finish()
        with contextlib.suppress(OSError):
            resources = await readings.read_resources(self._context)
            self.resources.record(self._broker, self._scheduler.now_ms, resources, is_total=True)
            self.resources.finish()

    def _activity_fingerprint(self) -> object:
        broker = self._broker
        return (
            broker.counts().values(),
            readings.churn_of(broker),
            sum(broker.discards.by_cause.values()),
            broker.unacked_budget.used,
            broker.store.memory.used,
            broker.store.journal.sealed_offset,
            sum(vhost.router.version for vhost in broker.vhosts.values()),
        )

    async def _sample_messaging(self) -> None:
        broker, scheduler, slicer = self._broker, self._scheduler, self._slicer
        messages, lengths = self.messages, self.lengths
        messages.record(broker, scheduler.now_ms, broker.counts().values(), is_total=True)
        all_ready = all_unacked = 0
        async for vhost in slicer.iterate(list(broker.vhosts.values())):
            messages.record(vhost, scheduler.now_ms, broker.vhost_counts(vhost).values())
            ready = unacked = 0
            async for queue in slicer.iterate(readings.local_queues(list(vhost.queues.values()))):
                length = readings.lengths_of(queue)
                ready, unacked = ready + length[0], unacked + length[1]
                lengths.record(queue, scheduler.now_ms, length)
                messages.record(queue, scheduler.now_ms, queue.counts.values())
            lengths.record(vhost, scheduler.now_ms, (ready, unacked))
            all_ready, all_unacked = all_ready + ready, all_unacked + unacked
            async for exchange in slicer.iterate(list(vhost.exchanges.values())):
                published = exchange.publish_in, exchange.publish_out
                self.exchanges.record(exchange, scheduler.now_ms, published)
        lengths.record(broker, scheduler.now_ms, (all_ready, all_unacked), is_total=True)
        async for session in slicer.iterate(readings.sessions_of(broker.clients)):
            messages.record(session, scheduler.now_ms, session.counts.values())
        for history in (messages, lengths, self.exchanges):
            history.finish()

    async def _sample_connections(self) -> None:
        async for vhost in self._slicer.iterate(list(self._broker.vhosts.values())):
            octets = readings.octets_of(self._broker.connections.of_vhost(vhost))
            self.octets.record(vhost, self._scheduler.now_ms, octets)
        async for client in self._slicer.iterate(list(self._broker.clients)):
            self.octets.record(client, self._scheduler.now_ms, readings.octets_of([client]))
        self.octets.finish()
