"""Makes a broker one node of a cluster, by assembling the parts of this package around it."""

import logging
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.queue.local.draining import prepare_hand_over
from leveret.cluster.builtin_etcd.bootstrap import RebuildOrder
from leveret.cluster.builtin_etcd.founding import Status
from leveret.cluster.builtin_etcd.supervisor import BuiltinEtcd
from leveret.cluster.connection_counts import ConnectionCounts
from leveret.cluster.definitions.local_records import count_own_definitions, encoded_definitions
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.environment import Environment
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.generations import KnownGeneration
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.publish_hold import HoldScope
from leveret.cluster.options import ClusterOptions
from leveret.cluster.quota_usage import QuotaUsage
from leveret.cluster.reconciler import Reconciler
from leveret.cluster.replication.maintenance import Maintenance
from leveret.cluster.replication.relocation import Relocation
from leveret.cluster.replication.replicas import create_replica
from leveret.cluster.replication.replication import Replication
from leveret.cluster.restore.backups import BackupDetector
from leveret.cluster.restore.detector import RestoreDetector
from leveret.cluster.restore.etcd_snapshot import encode_snapshot
from leveret.cluster.restore.orphans import OrphanedQueues
from leveret.cluster.restore.rebuild import in_generation, nodes_yet_to_rejoin
from leveret.cluster.tasks import BrokerHost
from leveret.runtime.future import next_turn, wait_all

_CLOSE_CLIENTS_SECONDS = 1
_DRAIN_SECONDS = 5
_POLL_MS = 5

_log = logging.getLogger("leveret.cluster")


class ClusterNode:
    """The cluster's parts on one node.

    Create it before `Broker.start`, call `join` before any client port opens, and call `leave`
    after the clients have been told to go.
    """

    def __init__(
        self,
        options: ClusterOptions,
        broker: Broker,
        host: BrokerHost,
        environment: Environment,
        builtin_etcd: BuiltinEtcd | None = None,
    ) -> None:
        self.builtin_etcd = builtin_etcd
        self._broker = broker
        self._host = host
        self.has_joined = False
        self._is_etcd_restored = options.accepts_restored_etcd
        self._cluster_name = options.etcd.prefix.strip("/").replace("/", "@", 1)
        self._remote_alarm: str | None = None
        self._awaited_nodes: list[str] = []  # After a rebuild of the store.
        self.members = members = Members(options, host, environment)
        self._protection = members.metadata.protection
        broker.dispatcher.halted = True  # Until the node has joined.
        broker.scheduler.peer_clocks.may_be_outdated = self._may_have_outdated_nodes
        self.forwarding = forwarding = Forwarding(broker)
        ConnectionCounts(broker.connections, members)
        QuotaUsage(broker, members)
        members.serve_forwarding(forwarding.connect)
        self.registry = broker.registry = ClusterRegistry(broker, members, forwarding, host.wait)
        orphans, self._backups = OrphanedQueues(self.registry), BackupDetector(self.registry)
        detector = RestoreDetector(
            broker,
            members,
            partial(create_replica, broker),
            etcd_wait_seconds=options.etcd_wait_seconds,
        )
        self._reconciler = Reconciler(self.registry, detector, orphans, self._backups)
        self.replication = Replication(self.registry, forwarding, orphans)
        self.maintenance = Maintenance(self.replication)
        self.relocation = Relocation(self.replication)
        members.on_pause.append(self._pause)
        members.on_resume.append(self._resume)
        members.routing_lease.publish_hold.on_change.append(self._hold_publishes)
        members.monitor.local_alarm = lambda: broker.flow_control.local_alarm
        members.on_reevaluated.append(self._await_nodes_after_rebuild)
        members.on_reevaluated.append(self._apply_peer_alarms)

    async def join(self) -> None:
        """Found or join the cluster, and start serving. Raise `ClusterError` if it refuses."""
        members, broker = self.members, self._broker
        # The id of a new data directory must be durable before the cluster learns of it.
        await self._host.wait(broker.store.journal.committed())
        record = broker.node_record
        if record.cluster:  # A new directory's values, such as `guest`, are not the cluster's.
            self._protection.local_values = partial(encoded_definitions, broker)
            self._protection.is_required = record.requires_encryption
        if self.builtin_etcd is not None:
            await self._open_builtin_etcd(self.builtin_etcd)
        await self._open_store()
        broker.parameters.default_cluster_name = self._cluster_name
        await self._reconciler.catch_up(is_etcd_restored=self._is_etcd_restored)
        members.on_reevaluated.append(self._record_encryption)
        self.replication.open_replicas(is_backup=self._backups.is_backup())
        await members.enter()
        self.replication.start()
        await self._reconciler.remove_leftovers()
        self.has_joined = True
        if members.pause_reason is None:
            self._resume()
        if self.builtin_etcd is not None:
            await self.builtin_etcd.manage(members)
        others = ", ".join(sorted(members.peers)) or "no other node so far"
        _log.info(
            "Node %r is in the cluster %s, with %s.", members.local_name, members.uuid, others
        )

    async def leave(self) -> None:
        """Hand over the queues that this node leads, and leave. A second call does nothing."""
        if self.members.routing_lease.is_leaving:
            return
        try:
            if not self._host.is_halted():
                closing = self._broker.scheduler.spawn(self._close_clients())
                await self._host.wait(closing, _CLOSE_CLIENTS_SECONDS)
                if self.has_joined:
                    await self.maintenance.drain(_DRAIN_SECONDS)
        finally:
            self.replication.stop()
            try:
                await self.members.leave()
            finally:
                if self.builtin_etcd is not None:
                    await self.builtin_etcd.close()

    def pause_if_overdue(self) -> None:
        """Pause the node if its routing lease has run out. Call it before reading a client's input.

        A process that was frozen may see input before any of its timers fire.
        """
        self.members.routing_lease.reevaluate_if_overdue()

    def snapshot_encoder(self) -> Callable[[], bytes]:
        """Return a function that encodes etcd's keys, as they are now, for a backup."""
        return partial(encode_snapshot, list(self.members.mirror.entries.values()))

    async def _open_builtin_etcd(self, builtin_etcd: BuiltinEtcd) -> None:
        members, broker, record = self.members, self._broker, self._broker.node_record

        async def record_generation() -> None:
            broker.node_record = in_generation(broker.node_record, record.ordered_generation)
            await self._host.wait(broker.record_store.add(broker.node_record))

        count = count_own_definitions(broker)
        status = Status(
            members.local_name, members.boot_id, record.cluster, count, generation=record.generation
        )
        order = RebuildOrder(record.ordered_generation, record_generation)
        await builtin_etcd.open(status, order if order.generation else None)

    async def _open_store(self) -> None:
        """Find the cluster in the store, and take on that store's generation."""
        members, record = self.members, self._broker.node_record
        known = KnownGeneration(record.generation, record.ordered_generation, record.changed_at > 0)
        await members.open(record.id, record.cluster, record.revision, known)
        if record.ordered_generation not in (0, members.generation):
            _log.warning("This node rebuilds nothing, since the cluster has a working etcd.")
        record = in_generation(record, members.generation)
        self._broker.node_record = replace(record, ordered_generation=0)

    def _record_encryption(self) -> None:
        """Record on disk that values must be encrypted, where no write to the store can undo it."""
        broker = self._broker
        if self._protection.is_required and not broker.node_record.requires_encryption:
            broker.node_record = replace(broker.node_record, requires_encryption=True)
            broker.record_store.add(broker.node_record)

    async def _close_clients(self) -> None:
        """Close all clients, and wait until their last acks and deletions have been passed on."""
        await wait_all([client.close() for client in list(self._broker.clients)])
        await next_turn()
        busy = list(self.forwarding.local_queues.values())
        while busy := [queue for queue in busy if not prepare_hand_over(queue)]:
            await self._broker.scheduler.sleep(_POLL_MS)

    def _may_have_outdated_nodes(self) -> bool:
        """Return whether the cluster's keys still have the format that release 0.1 can join."""
        return self._protection.plain_while is not None

    def _pause(self, reason: str) -> None:
        broker = self._broker
        broker.dispatcher.halted = True
        broker.pause_reason = f"node '{self.members.local_name}' is paused: {reason}"
        for client in list(broker.clients):
            client.shut_down(broker.pause_reason)

    def _resume(self) -> None:
        broker = self._broker
        if self.has_joined and not broker.stopping:
            broker.pause_reason = None
            broker.dispatcher.halted = False
            broker.dispatcher.run()

    def _await_nodes_after_rebuild(self) -> None:
        awaited = nodes_yet_to_rejoin(self.members)
        if awaited != self._awaited_nodes:
            self._awaited_nodes = awaited
            self._hold_publishes(self.members.routing_lease.publish_hold.scope)
            for name in awaited:
                _log.warning("Publishers wait until node %r has rejoined or is forgotten.", name)

    def _hold_publishes(self, scope: HoldScope) -> None:
        if self._awaited_nodes:
            scope = HoldScope.ALL
        self._broker.flow_control.set_routing_paused(
            scope is not HoldScope.NOTHING, scope is HoldScope.ALL_BUT_BY_QUEUE_NAME
        )

    def _apply_peer_alarms(self) -> None:
        """Block this node's publishers while another node has a resource alarm, or is awaited."""
        peers = self.members.peers.values()
        alarm = next((f"{peer.alarm} on node '{peer.name}'" for peer in peers if peer.alarm), None)
        if self._awaited_nodes:
            alarm = f"waiting for node '{self._awaited_nodes[0]}' to join the rebuilt etcd"
        if alarm != self._remote_alarm:
            self._remote_alarm = alarm
            self._broker.flow_control.set_remote_alarm(alarm)
