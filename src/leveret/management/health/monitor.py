"""Keeps the conditions that hold now, on this node and on its peers."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from traceback import format_exc
from typing import TYPE_CHECKING

from msgspec.structs import replace

from leveret.management.context import Context
from leveret.management.health.conditions import CONDITIONS, Condition, Observations
from leveret.management.health.log import ConditionLog
from leveret.management.health.node import NodeObserver
from leveret.management.health.queues import DOWN_ON_OWNER, QueueScan
from leveret.management.time_slicing import TimeSlicer

if TYPE_CHECKING:
    from leveret.management.health.cluster import ClusterObserver

_OBSERVE_SECONDS = 0.5
_POLL_SECONDS = 1.0
_SCAN_REST_FACTOR = 200  # So scans take at most half a percent of the time.


class HealthMonitor:
    """Observes in the background. A request never waits for etcd, a peer or the disk."""

    def __init__(self, context: Context, slicer: TimeSlicer) -> None:
        self._context = context
        self._slicer = slicer
        self._node = NodeObserver(context)
        self._log = ConditionLog()
        self._first_seen_at: dict[str, float] = {}
        self._is_running = False
        self.observable: list[str] = []  # The conditions that this node can judge now.
        self.active: dict[str, Condition] = {}
        self.scan = QueueScan(context, slicer)  # The last complete one.
        self._scanning = asyncio.Lock()
        self._scan_due_at = 0.0
        self._fingerprint: object = None
        self._cluster: ClusterObserver | None = None
        if context.cluster is not None:  # A single node never imports the cluster's code.
            from leveret.management.health import cluster

            self._cluster = cluster.ClusterObserver(
                context.cluster, lambda: list(self.active.values())
            )
            # A pause closes every connection, so even the shortest must be logged.
            context.cluster.members.on_pause.append(lambda _reason: self._observe())

    async def run(self) -> None:
        """Observe until cancelled."""
        jobs = [self._repeat(self.refresh, _OBSERVE_SECONDS)]
        jobs.append(self._repeat(self._read_certificates, _POLL_SECONDS))
        if self._cluster is not None:
            jobs.append(self._repeat(self._cluster.ask_peers, _POLL_SECONDS))
            jobs.append(self._repeat(self._cluster.probe_etcd, _POLL_SECONDS))
        self._is_running = True
        try:
            await asyncio.gather(*jobs)
        finally:
            self._is_running = False

    async def refresh(self) -> None:
        """Update the conditions. Scan the queues if that is due, or a node or etcd has changed."""
        cluster = self._cluster
        async with self._scanning:
            fingerprint = None if cluster is None else cluster.fingerprint()
            if monotonic() >= self._scan_due_at or fingerprint != self._fingerprint:
                scan = QueueScan(self._context, self._slicer)
                is_writable = cluster is None or cluster.is_etcd_writable()
                await scan.run(self.scan, is_etcd_writable=is_writable)
                self.scan, self._fingerprint = scan, fingerprint
                self._scan_due_at = monotonic() + _SCAN_REST_FACTOR * scan.work_seconds
        self._observe()

    def all_conditions(self, *, with_peers: bool) -> list[Condition]:
        """Return the conditions of this node and any reachable peers, errors first."""
        merged: dict[object, Condition] = {}
        for condition in [*self.active.values(), *(self._of_peers() if with_peers else ())]:
            key = condition.name, None if condition.is_cluster_wide else condition.seen_by[0]
            if (first := merged.get(key)) is not None:
                condition = replace(first, seen_by=sorted(first.seen_by + condition.seen_by))
            merged[key] = condition
        return sorted(merged.values(), key=lambda condition: condition.severity)

    def unavailable_queues(self) -> int:
        """Count the cluster's queues that are down, as this node sees it."""
        reported = self._of_peers(only_serving=True)  # The scan has counted all queues of others.
        return self.scan.unavailable + sum(
            int(condition.parameters["count"])
            for condition in reported
            if condition.name in DOWN_ON_OWNER
        )

    def _of_peers(self, *, only_serving: bool = False) -> list[Condition]:
        if self._cluster is None or self._context.cluster is None:
            return []
        return [
            condition
            for peer in self._context.cluster.members.peers.values()
            if peer.is_serving or not only_serving
            for condition in self._cluster.conditions_of(peer)
        ]

    def _observe(self) -> None:
        if not self._is_running:
            return
        found, now = Observations(self._context.broker.node_name), monotonic()
        self._node.observe(found)
        if self._cluster is not None:
            self._cluster.observe(found)
        found.update(self.scan.found)
        self.observable = [name for name in CONDITIONS if name in found]
        holding = {name: condition for name in self.observable if (condition := found[name])}
        self._first_seen_at = {name: self._first_seen_at.get(name, now) for name in holding}
        self.active = {
            name: condition
            for name, condition in holding.items()
            if name in self.scan.found  # The scan has applied `after_seconds` to each queue.
            or now - self._first_seen_at[name] >= CONDITIONS[name].after_seconds
        }
        self._log.update(self.active, now)

    async def _read_certificates(self) -> None:
        if self._context.certificate_paths():
            await self._context.run_in_thread(self._node.read_certificates)

    async def _repeat(self, job: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            try:
                await job()
            except Exception:  # A monitor that has ended would report good health for ever.
                self._context.broker.hint_log.warning("A health check failed. %s", format_exc())
            await asyncio.sleep(seconds)
