"""A broker as one node of a cluster."""

import logging
from functools import partial

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.cluster.connection_counts import ConnectionCounts
from leveret.cluster.definitions.local_records import encoded_definitions
from leveret.cluster.definitions.reconciler import Reconciler
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.environment import Environment
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.publish_hold import HoldScope
from leveret.cluster.options import ClusterOptions
from leveret.cluster.replication.maintenance import Maintenance
from leveret.cluster.replication.replication import Replication
from leveret.cluster.tasks import BrokerHost
from leveret.runtime.scheduler import Procedure

_PARTING_SECONDS = 1
_DRAIN_SECONDS = 5
_POLL_MS = 5

_log = logging.getLogger("leveret.cluster")


class ClusterNode:
    """Made before `Broker.start`. It joins before any port opens, and leaves after clients have."""

    def __init__(
        self, options: ClusterOptions, broker: Broker, loop: BrokerHost, environment: Environment
    ) -> None:
        self._broker = broker
        self._loop = loop
        self._has_joined = False
        self._is_etcd_restored = options.accepts_restored_etcd
        self._cluster_name = options.etcd.prefix.strip("/").replace("/", "@", 1)
        self._remote_alarm: str | None = None
        self.members = members = Members(options, loop, environment)
        broker.dispatcher.halted = True
        broker.scheduler.peer_clocks.may_be_outdated = self._admits_earlier_releases
        self.traffic = traffic = Forwarding(broker)
        ConnectionCounts(broker, members)
        members.serve_forwarding(traffic.connect)
        self.registry = ClusterRegistry(broker, members, traffic, loop.wait)
        self.replication = Replication(self.registry, traffic)
        self.maintenance = Maintenance(self.replication)
        members.on_pause.append(self._pause)
        members.on_resume.append(self._resume)
        members.monitor.routing_lease.publish_hold.on_change.append(self._hold)
        members.monitor.local_alarm = lambda: broker.flow_control.local_alarm
        members.monitor.on_review.append(self._share_alarms)

    async def join(self) -> None:
        """Raises ClusterError if this node is refused."""
        members, broker = self.members, self._broker
        await self._loop.wait(broker.store.journal.committed())  # The id of a new directory.
        if broker.node_record.cluster:  # A new directory's `guest` is not the cluster's.
            members.metadata.protection.local_values = partial(encoded_definitions, broker)
            members.metadata.protection.is_required = broker.node_record.requires_encryption
        await members.open(broker.id, broker.node_record.cluster, broker.node_record.revision)
        broker.parameters.default_cluster_name = self._cluster_name
        definitions = Reconciler(self.registry)
        await definitions.catch_up(self._is_etcd_restored)
        members.monitor.on_review.append(self._record_encryption)
        self.replication.catch_up()
        await members.enter()
        self.replication.start()
        await definitions.remove_leftovers()
        self._has_joined = True
        if members.pause_reason is None:
            self._resume()
        others = ", ".join(sorted(members.peers)) or "no other node so far"
        _log.info(
            "Node %r is in the cluster %s, with %s.", members.local_name, members.uuid, others
        )

    async def leave(self) -> None:
        """A second call does nothing."""
        if self.members.monitor.routing_lease.has_left:
            return
        try:
            if not self._loop.is_halted():  # So that their last acks and deletions are passed on.
                await self._loop.wait(self._broker.scheduler.spawn(self._part()), _PARTING_SECONDS)
                if self._has_joined:
                    await self.maintenance.drain(_DRAIN_SECONDS)
        finally:
            self.replication.stop()
            await self.members.leave()

    def pause_if_overdue(self) -> None:
        """Before a client's input is read: a process that thaws may get that before any timer."""
        self.members.routing_lease.review_if_overdue()

    def _record_encryption(self) -> None:
        """Keep the switch to encrypted values on this disk, where no write to etcd can undo it."""
        broker = self._broker
        if (
            self.members.metadata.protection.is_required
            and not broker.node_record.requires_encryption
        ):
            broker.node_record = replace(broker.node_record, requires_encryption=True)
            broker.record_store.add(broker.node_record)

    def _part(self) -> Procedure:
        yield from [client.close() for client in list(self._broker.clients)]
        yield None
        couriers = [each.forwarder for each in self.traffic.local_queues.values() if each.forwarder]
        while couriers := [each for each in couriers if not each.prepare_hand_over()]:
            yield self._broker.scheduler.sleep(_POLL_MS)

    def _admits_earlier_releases(self) -> bool:
        """Whether the cluster's keys still have the format that an earlier release can join."""
        return self.members.metadata.protection.plain_while is not None

    def _pause(self, reason: str) -> None:
        broker = self._broker
        broker.dispatcher.halted = True
        broker.pause_reason = f"node '{self.members.local_name}' is paused: {reason}"
        for client in list(broker.clients):
            client.shut_down(broker.pause_reason)

    def _resume(self) -> None:
        broker = self._broker
        if self._has_joined and not broker.stopping:
            broker.pause_reason = None
            broker.dispatcher.halted = False
            broker.dispatcher.run()

    def _hold(self, held: HoldScope) -> None:
        self._broker.flow_control.set_routing_paused(
            held is not HoldScope.NOTHING, held is HoldScope.ALL_BUT_BY_QUEUE_NAME
        )

    def _share_alarms(self) -> None:
        peers = self.members.peers.values()
        alarm = next((f"{peer.alarm} on node '{peer.name}'" for peer in peers if peer.alarm), None)
        if alarm != self._remote_alarm:
            self._remote_alarm = alarm
            self._broker.flow_control.set_remote_alarm(alarm)
