"""A run that opens and closes connections, or declares and deletes queues, and sends no message."""

import math
import time
from collections.abc import Iterator

from leveret.cli.perf.connections import PerfConnection
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.summary import Summary
from leveret.client.errors import ClientError
from leveret.client.perf.topology import declare_queue, delete_queue, digits
from leveret.client.perf.tracker import MessageTracker

# A worker yields a connection, and is resumed when that connection has had its replies.
_Worker = Iterator[PerfConnection]


class ChurnRun:
    """Runs one worker for each producer. A worker waits for every reply before it goes on."""

    def __init__(self, context: RunContext, leftovers: set[str]) -> None:
        self._leftovers = leftovers  # Durable queues that may still exist.
        self._context, self._workload, self._pool = context, context.workload, context.pool
        self._tracker = MessageTracker(context.workload)
        self._rounds_begun = self._rounds_done = 0
        self._stop_ns = 0

    def run(self) -> Summary:
        workload, meter, summary = self._workload, self._context.meter, Summary()
        unit = "connections" if workload.churn == "connections" else "queues"
        workers = [
            self._churn_queues(self._connect()) if unit == "queues" else self._churn_connections()
            for _ in range(workload.producers)
        ]
        start_ns = meter.start(lambda: {unit: self._rounds_done}, self._tracker, workload.warmup)
        self._stop_ns = self._context.stop_ns(start_ns)
        try:
            self._drive(workers)
        except ClientError as error:
            summary.error = str(error)
        self._pool.interruptions = 0
        meter.finish(summary, time.monotonic_ns())
        return summary

    def _drive(self, workers: list[_Worker]) -> None:
        pool, progress_ns = self._pool, time.monotonic_ns()
        waiting = {worker: connection for worker in workers if (connection := next(worker, None))}
        while waiting:
            pool.poll()
            now_ns = time.monotonic_ns()
            self._context.meter.tick(now_ns)
            for worker in [worker for worker in waiting if not waiting[worker].expected_replies]:
                progress_ns = now_ns
                waiting.pop(worker).take_replies()
                if connection := next(worker, None):
                    waiting[worker] = connection
            if now_ns - progress_ns > pool.timeout_s * 1e9:
                raise ClientError(f"the broker did not answer in {pool.timeout_s:g} s")

    def _rounds(self) -> Iterator[int]:
        """Yield round numbers, which are unique among all workers, and time each round."""
        count = self._workload.count or math.inf
        while self._rounds_begun < count and not self._pool.interruptions:
            if (began_ns := time.monotonic_ns()) >= self._stop_ns:
                return
            self._rounds_begun += 1
            yield self._rounds_begun
            self._rounds_done += 1
            self._tracker.latency_ns.record(time.monotonic_ns() - began_ns, 1)

    def _connect(self) -> PerfConnection:
        return self._pool.connect(self._context.producer_address, self._context.topology.name)

    def _churn_connections(self) -> _Worker:
        context = self._context
        for _ in self._rounds():
            connection = self._pool.begin_connect(context.producer_address, context.topology.name)
            yield connection
            connection.send_close()
            yield connection
            self._pool.remove(connection)

    def _churn_queues(self, connection: PerfConnection) -> _Worker:
        topology = self._context.topology
        is_durable = self._workload.churn == "durable-queues"
        arguments = topology.queue_arguments()
        for number in self._rounds():
            name = topology.queue_name(digits(number))
            if is_durable:
                self._leftovers.add(name)
            for method, values in (
                declare_queue(name, arguments, is_durable=is_durable, no_wait=False),
                delete_queue(name, no_wait=False),
            ):
                connection.send_request(method, *values)
                yield connection
            self._leftovers.discard(name)
