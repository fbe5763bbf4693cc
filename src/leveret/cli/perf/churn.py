"""A run of connections or queues that come and go. Each producer waits for every answer."""

import math
import time
from collections.abc import Iterator

from leveret.cli.errors import CommandError
from leveret.cli.perf.connections import Link
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.summary import Summary
from leveret.client.perf.topology import declare_queue, delete_queue, digits
from leveret.client.perf.tracker import MessageTracker


class ChurnRun:
    def __init__(self, stage: RunContext) -> None:
        self._stage = stage
        self._ledger = MessageTracker(stage.workload)
        self._begun = self._done = 0
        self._stop_ns = 0
        self.leftovers: set[str] = set()  # Queues that may be there.

    def run(self) -> Summary:
        stage, network, summary = self._stage, self._stage.network, Summary()
        of_connections = stage.workload.churn == "connections"
        workers = [
            self._connections() if of_connections else self._queues(self._connect())
            for _ in range(stage.workload.producers)
        ]
        unit = "connections" if of_connections else "queues"
        start_ns = stage.meter.start(
            lambda: {unit: self._done}, self._ledger, stage.workload.warmup
        )
        self._stop_ns = stage.stop_ns(start_ns)
        try:
            self._work(workers)
        except CommandError as error:
            summary.error = str(error)
        network.interruptions = 0
        stage.meter.finish(summary, time.monotonic_ns())
        return summary

    def _work(self, workers: list[Iterator[Link]]) -> None:
        """A worker yields the connection whose answer it waits for."""
        network, moved_ns = self._stage.network, time.monotonic_ns()
        waiting = {worker: link for worker in workers if (link := next(worker, None))}
        while waiting:
            network.exchange()
            now_ns = time.monotonic_ns()
            self._stage.meter.tick(now_ns)
            for worker in [worker for worker, link in waiting.items() if not link.awaited]:
                moved_ns = now_ns
                waiting.pop(worker).replies.clear()
                if link := next(worker, None):
                    waiting[worker] = link
            if now_ns - moved_ns > network.timeout_s * 1e9:
                raise CommandError(f"the broker did not answer in {network.timeout_s:g} s")

    def _rounds(self) -> Iterator[int]:
        """Numbers them over all workers, and times each."""
        count = self._stage.workload.count or math.inf
        while self._begun < count and not self._stage.network.interruptions:
            if (began_ns := time.monotonic_ns()) >= self._stop_ns:
                return
            self._begun += 1
            yield self._begun
            self._done += 1
            self._ledger.latency_ns.record(time.monotonic_ns() - began_ns, 1)

    def _connect(self) -> Link:
        return self._stage.network.connect(self._stage.producer_address, self._stage.topology.name)

    def _connections(self) -> Iterator[Link]:
        stage = self._stage
        for _ in self._rounds():
            link = stage.network.dial(stage.producer_address, stage.topology.name)
            yield link
            link.say_goodbye()
            yield link

    def _queues(self, link: Link) -> Iterator[Link]:
        topology = self._stage.topology
        is_durable = self._stage.workload.churn == "durable-queues"
        arguments = topology.queue_arguments()
        for number in self._rounds():
            name = topology.queue_name(digits(number))
            if is_durable:
                self.leftovers.add(name)
            link.request(declare_queue(name, is_durable, arguments, no_wait=False))
            yield link
            link.request(delete_queue(name, no_wait=False))
            yield link
            self.leftovers.discard(name)
