"""Observes the conditions of queues, exchanges and quotas, in one pass over them all."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from time import monotonic, perf_counter
from typing import TypeVar

from leveret.broker.access.users import User
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import describe
from leveret.broker.queue.features.length_limit import LengthLimit
from leveret.broker.queue.lifecycle import RUNNING, QueueState
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.local.parking_queue import parked_bytes, parked_bytes_max
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.unavailable import UnavailableMatcher
from leveret.management.context import Context
from leveret.management.health.conditions import CONDITIONS, NAMES_IN_DETAIL_MAX, Observations
from leveret.management.time_slicing import TimeSlicer

# Only the node that has such a queue knows that it is down.
DOWN_ON_OWNER = ("queues_lost", "queues_damaged")
_DOWN = (*DOWN_ON_OWNER, "queues_down", "queues_without_leader", "etcd_restored")
_ON_ANY_NODE = (
    "queues_damaged",
    "queues_full",
    "queues_paused",
    "dead_letters_held",
    "parking_full",
)
_IN_A_CLUSTER = (*_DOWN, "queues_sealed", "queues_under_replicated", "queues_recovered")
_IN_DOUBT = (QueueState.SEALED, QueueState.DELETE_IN_DOUBT)
_RECOVERED_NAME = re.compile(r"\.recovered-[0-9a-f]{8,16}\Z")
_NEARLY_FULL = 0.8

_T = TypeVar("_T")


class QueueScan:
    """One pass over all queues, exchanges and quotas, and what it has found. Call `run` once."""

    def __init__(self, context: Context, slicer: TimeSlicer) -> None:
        self._broker = context.broker
        self._cluster = context.cluster
        self._slicer = slicer
        self._queues: defaultdict[str, list[Queue]] = defaultdict(list)
        self._first_seen_at: dict[str, dict[int, float]] = {}  # By condition and queue id.
        self._exchanges: list[str] = []
        self._quotas: list[str] = []
        self._full_vhosts: list[str] = []
        self._throttled: list[str] = []
        self._is_etcd_writable = True
        self.found = Observations(context.broker.node_name)
        self.unavailable = 0  # Queues that are down, for whatever reason.
        self.led = 0  # Replicated queues that this node leads.
        self.unprotected = 0  # Those of them that would stop if one more replica failed.
        self.work_seconds = 0.0

    async def run(self, previous: "QueueScan", *, is_etcd_writable: bool) -> None:
        if self._cluster is not None and not self._cluster.has_joined:
            return
        self._is_etcd_writable = is_etcd_writable
        vhosts = list(self._broker.vhosts.values())
        queues = chain.from_iterable(list(vhost.queues.values()) for vhost in vhosts)
        exchanges = chain.from_iterable(list(vhost.exchanges.values()) for vhost in vhosts)
        await self._visit(queues, self._visit_queue)
        await self._visit(exchanges, self._visit_exchange)
        await self._visit(vhosts, self._visit_vhost)
        await self._visit(list(self._broker.users.by_name.values()), self._visit_user)
        for name in _ON_ANY_NODE + (() if self._cluster is None else _IN_A_CLUSTER):
            affected = await self._lasting(name, previous._first_seen_at.get(name, {}))
            self.found.add(name, affected, queues=affected, count=len(affected))
        for name, names in (
            ("exchanges_unavailable", self._exchanges),
            ("quota_reached", self._quotas),
            ("vhosts_full", self._full_vhosts),
            ("publishers_throttled", self._throttled),
        ):
            self.found.add(name, names, ", ".join(names[:NAMES_IN_DETAIL_MAX]), count=len(names))
        if self._cluster is not None:
            self._observe_sessions()
        self.unavailable = sum(len(self._queues[name]) for name in _DOWN)
        self._queues.clear()  # Or deleted queues would stay in memory until the next scan.

    def _observe_sessions(self) -> None:
        began = perf_counter()
        sessions = self._broker.registry.placement.unreplicated_sessions()
        self.work_seconds += perf_counter() - began
        named = sessions[:NAMES_IN_DETAIL_MAX]
        detail = ", ".join(f"client {client_id!r} in vhost {vhost!r}" for vhost, client_id in named)
        self.found.add("mqtt_sessions_unreplicated", sessions, detail, count=len(sessions))

    async def _lasting(self, name: str, before: dict[int, float]) -> list[Queue]:
        """Return the queues that have been in a state for longer than is normal.

        Each is timed by itself, or a run of short elections would look like one long outage.
        """
        now, normal_seconds = monotonic(), CONDITIONS[name].after_seconds
        first_seen_at = self._first_seen_at[name] = {}
        lasting = []

        def visit(queue: Queue) -> None:
            first_seen_at[queue.id] = since = before.get(queue.id, now)
            if now - since >= normal_seconds:
                lasting.append(queue)

        await self._visit(self._queues[name], visit)
        return lasting

    async def _visit(self, items: Iterable[_T], visit: Callable[[_T], None]) -> None:
        async for batch in self._slicer.batches(items):
            began = perf_counter()
            for item in batch:
                visit(item)
            self.work_seconds += perf_counter() - began

    def _visit_queue(self, queue: Queue) -> None:
        if queue.deleted or queue.state is QueueState.NEW:
            return
        if not queue.is_local():
            if queue.is_replicated:
                self._visit_replicated(queue)
            elif not queue.backend.is_reachable():
                self._queues["queues_down"].append(queue)
        elif queue.down_reason is not None:
            self._queues["queues_lost"].append(queue)
        elif queue.damage() is not None:
            self._queues["queues_damaged"].append(queue)
        else:
            if queue.is_replicated:
                self._visit_replicated(queue)
            self._visit_served(queue)

    def _visit_served(self, queue: Queue) -> None:
        if queue.state is not RUNNING and queue.state in _IN_DOUBT:
            self._queues["queues_sealed"].append(queue)
        if queue.backend.has_stuck_outgoing():
            self._queues["dead_letters_held"].append(queue)
        if queue.throttle is not None and queue.throttle.is_paused:
            self._queues["queues_paused"].append(queue)
        ready = int(queue.ready())
        if not ready:
            return
        if queue.name == PARKED_QUEUE:
            length_max = queue.options.length_max
            is_long = length_max is not None and ready >= _NEARLY_FULL * length_max
            size = parked_bytes(queue)
            if is_long or size + size // ready >= _NEARLY_FULL * parked_bytes_max(queue):
                self._queues["parking_full"].append(queue)
        limit = feature_of(queue, LengthLimit)
        if limit is not None and limit.is_refusing(1, queue.ready_bytes() // ready):
            self._queues["queues_full"].append(queue)
        if _RECOVERED_NAME.search(queue.name):
            self._queues["queues_recovered"].append(queue)

    def _visit_replicated(self, queue: Queue) -> None:
        cluster = self._cluster
        assert cluster is not None
        group = cluster.replication.groups.get(queue.id)
        if group is None:
            return
        self.led += queue.is_local()
        listed = set(group.in_sync.values())
        in_sync = sum(map(cluster.maintenance.is_up, listed))
        # Only a write to etcd can take a failed replica out of the in-sync set.
        is_stuck = in_sync < len(listed) and not self._is_etcd_writable
        if group.needs_recovery:
            self._queues["etcd_restored"].append(queue)
        elif is_stuck or not cluster.maintenance.can_commit(queue):
            self._queues["queues_without_leader"].append(queue)
        elif in_sync < len(group.nodes) or in_sync == group.minimum:
            wants_several = cluster.maintenance.wants_several_replicas(queue)
            self.unprotected += queue.is_local() and in_sync == group.minimum and wants_several
            could_grow = in_sync == 1 and wants_several and bool(cluster.members.peers)
            if in_sync < len(group.nodes) or could_grow:
                self._queues["queues_under_replicated"].append(queue)

    def _visit_exchange(self, exchange: Exchange) -> None:
        if exchange.delay_queue is not None:
            self._visit_queue(exchange.delay_queue)
        if isinstance(exchange.matcher, UnavailableMatcher):
            self._exchanges.append(describe("exchange", exchange.name, exchange.vhost_name))

    def _visit_vhost(self, vhost: VirtualHost) -> None:
        record, queues = vhost.record, len(vhost.queues)
        if (
            0 < record.connections_max <= self._broker.connections.count_in_cluster(vhost)
            or 0 < record.queues_max <= queues
            or 0 < self._broker.limits.queues_max <= queues
        ):
            self._quotas.append(f"vhost '{vhost.name}'")
        if vhost.stored_bytes.is_refusing():
            self._full_vhosts.append(f"vhost '{vhost.name}'")
        self._visit_throttle("vhost", vhost.name)

    def _visit_user(self, user: User) -> None:
        if 0 < user.record.connections_max <= self._broker.connections.user_count_in_cluster(user):
            self._quotas.append(f"user '{user.name}'")
        self._visit_throttle("user", user.name)

    def _visit_throttle(self, kind: str, name: str) -> None:
        throttle = self._broker.publish_throttles.get((kind, name))
        if throttle is not None and throttle.is_holding_back():
            self._throttled.append(f"{kind} '{name}'")
