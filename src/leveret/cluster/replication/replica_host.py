"""Connects one queue's `GroupMember` to this node's links, etcd, storage and clients."""

import logging
from collections.abc import Callable, Container
from dataclasses import dataclass

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.members import Members
from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.group_store import GroupStore
from leveret.cluster.replication.link import ReplicationLink
from leveret.cluster.replication.placement import choose_placement
from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.member import GroupMember
from leveret.cluster.replication.protocol.messages import ReplicationMessage
from leveret.cluster.replication.protocol.state import GroupTiming
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle
from leveret.cluster.replication.queue_replica import QueueReplica
from leveret.cluster.replication.replicas import create_replica
from leveret.cluster.replication.serving import ServingSwitch
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.replication.stream.replica import StreamReplica
from leveret.cluster.replication.stream.service import StreamService
from leveret.cluster.replication_policy import replication_policy_of

_LINK_UNSENT_BYTES_MAX = 64 << 20
# A peer echoes a heartbeat within two intervals, and a silent follower is dropped after four.
_HEARTBEATS_UNTIL_UNHEARD = 3.5

_log = logging.getLogger("leveret.replication")


@dataclass(frozen=True)
class HostContext:
    """What all the replica hosts of a node share."""

    broker: Broker
    members: Members
    forwarding: Forwarding
    streams: StreamService
    group_store: GroupStore
    links: dict[str, ReplicationLink]
    drained_nodes: set[str]  # The nodes that should lead nothing.
    throttle: CatchUpThrottle
    timing: GroupTiming
    request_ticks: Callable[["ReplicaHost"], None]


class ReplicaHost:
    """The real `Environment` of one queue's member. That interface describes the public methods."""

    def __init__(
        self,
        context: HostContext,
        queue: Queue,
        replicas: list[StoredReplica],
        group: ReplicaGroup,
        revision: int,
    ) -> None:
        self._context = context
        self._members = context.members
        self._broker = context.broker
        self.queue = queue
        self._serving = ServingSwitch(context.forwarding, queue)
        self.node, self.boot_id = self._members.local_name, self._members.boot_id
        self.policy = replication_policy_of(queue, has_group=True)
        self.requested_placement: TargetPlacement | None = None  # An operator's, until reached.
        # The revision at which this node has been holding back a proposal, and since when.
        self._held_back_revision, self._held_back_since = 0, 0.0
        self.member = GroupMember(
            self,
            [self._adopt(replica) for replica in replicas],
            group,
            revision,
            context.throttle,
            context.timing,
            seed=queue.id,
        )

    def now(self) -> float:
        return self._members.now()

    def request_ticks(self) -> None:
        self._context.request_ticks(self)

    def all_nodes(self) -> list[str]:
        return [self.node, *self._members.peers]

    def is_up(self, node: str) -> bool:
        return node == self.node or node in self._context.links

    def boot_id_of(self, node: str) -> str:
        if node == self.node:
            return self.boot_id
        peer = self._members.peers.get(node)
        return peer.boot_id if peer and peer.is_live else ""

    def send(self, node: str, message: ReplicationMessage) -> None:
        link, leader = self._context.links.get(node), self.member.leader
        if link is not None:
            replica = None if leader is None else leader.replica
            source = replica.body_owner if isinstance(replica, StoredReplica) else None
            link.send(self.queue.id, message, source)

    def is_overloaded(self, node: str) -> bool:
        if node == self.node:
            store = self._broker.store
            return store.space.is_critical or store.is_far_behind()
        link = self._context.links.get(node)
        return link is not None and link.output.unsent_bytes() > _LINK_UNSENT_BYTES_MAX

    def propose(self, group: ReplicaGroup, revision: int, on_ended: Callable[[], None]) -> None:
        if self._should_hold_back(group, revision):
            on_ended()  # The member proposes it again later.
        else:
            self._context.group_store.compare_and_swap(self.queue, group, revision, on_ended)

    def target_placement(self, group: ReplicaGroup) -> TargetPlacement:
        requested = self.requested_placement
        if requested is not None and (
            set(group.nodes) != set(requested.nodes) or group.size != requested.size
        ):
            return requested
        self.requested_placement = None
        target = choose_placement(
            self._members, self.queue.id, self.policy, self.node, group, self.is_up
        )
        if group.destination and group.destination not in target.nodes:
            return replace(target, nodes=(*target.nodes, group.destination))
        return target

    def may_lead(self, node: str) -> bool:
        return node not in self._context.drained_nodes

    def create_replica(self) -> Replica:
        queue, vhost_id = self.queue, vhost_of(self.queue).record.id
        replica = create_replica(self._broker, queue.id, vhost_id, queue.stream is not None)
        replica.set_standing(is_behind=True)
        return self._adopt(replica)

    def on_options_changed(self) -> None:
        self.policy = replication_policy_of(self.queue, has_group=True)
        for replica in self.member.replicas:
            self._configure(replica)

    def record_whether_in_sync(self, group: ReplicaGroup) -> None:
        """Note on disk which replicas are in sync. That is read where the group is gone."""
        for replica in [] if group.needs_recovery else self.member.replicas:
            assert isinstance(replica, StoredReplica)
            is_in_sync = replica.id in group.in_sync
            is_sole = is_in_sync and len(group.in_sync) == 1
            replica.set_standing(is_behind=not is_in_sync, is_sole=is_sole)

    def choose_replica_to_read(self, in_sync: Container[int]) -> None:
        """Have a stream's readers use this node's replica if it is in sync, or else the leader."""
        if self.queue.stream is not None:
            usable = (
                replica
                for replica in self.member.replicas
                if isinstance(replica, StreamReplica) and replica.id in in_sync
                if not replica.is_damaged and not replica.is_restored
            )
            self._context.streams.read_from(self.queue, next(usable, None))

    def serve(self, replica: Replica) -> None:
        if isinstance(replica, StreamReplica):
            self._context.streams.serve(self.queue, replica, self.member.group.epoch)
        else:
            assert isinstance(replica, QueueReplica)
            self._serving.begin(replica.backlog, self.member.group.epoch)

    def stop_serving(self) -> None:
        self.requested_placement = None
        if self.queue.stream is None:
            self._serving.end()
        else:
            self._context.streams.stop_serving(self.queue)

    def warn_operator(self, problem: str) -> None:
        self._broker.hint_log.warning("%r: %s.", self.queue.description(), problem)

    def _should_hold_back(self, proposed: ReplicaGroup, revision: int) -> bool:
        """Return whether to delay a proposal that has this node lead, so that others act first.

        A paused node serves nobody, so it always holds back. A node that reaches etcd but not most
        other nodes does so for one lease. Otherwise it could keep leading a mirrored queue, which
        commits with one replica, where few clients can reach it.
        """
        group = self.member.group
        if proposed.leader != self.node or proposed.forced_epoch != group.forced_epoch:
            return False
        if self._members.pause_reason is not None:
            return True
        if self._held_back_revision != revision:
            self._held_back_revision, self._held_back_since = revision, self.now()
        is_early = self.now() - self._held_back_since < self._members.timing.node_lease
        return is_early and not self._unreachable_majority().isdisjoint(group.in_sync.values())

    def _unreachable_majority(self) -> set[str]:
        """Return the running nodes that do not hear this one, if they are a majority."""
        peers = self._members.peers.values()
        running = [peer for peer in peers if peer.is_live and not peer.seems_dead]
        unheard = {
            peer.name
            for peer in running
            if peer.is_silent
            or self.now() - peer.heartbeat.echo
            > _HEARTBEATS_UNTIL_UNHEARD * peer.timing.retry_interval
        }
        return unheard if 2 * len(unheard) > len(running) + 1 else set()

    def _configure(self, replica: Replica) -> None:
        if isinstance(replica, StreamReplica):
            self._context.streams.configure(self.queue, replica)

    def _adopt(self, replica: StoredReplica) -> Replica:
        replica.on_damaged = self._on_replica_damaged
        self._configure(replica)
        return replica

    def _on_replica_damaged(self) -> None:
        _log.error(
            "This node's replica of %r is damaged, and will be replaced.", self.queue.description()
        )
        self.member.on_replica_damaged()
        self.choose_replica_to_read(self.member.group.in_sync)
