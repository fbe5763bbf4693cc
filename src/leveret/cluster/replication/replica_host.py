"""What ties one queue's replica to this node: its links, etcd, storage and clients."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from leveret.broker.queue.queue import Queue
from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.placement import (
    ReplicationPolicy,
    choose_placement,
    replication_policy_of,
)
from leveret.cluster.replication.protocol.interfaces import Copy
from leveret.cluster.replication.protocol.member import GroupMember
from leveret.cluster.replication.protocol.messages import Message
from leveret.cluster.replication.serving import Serving
from leveret.cluster.replication.stored_replica import StoredReplica

if TYPE_CHECKING:
    from leveret.cluster.replication.replication import Replication

_LINK_BYTES_MAX = 64 << 20
_HEARTBEATS_UNTIL_UNHEARD = 3.5  # An echo takes up to two. A follower is dropped after four.

_log = logging.getLogger("leveret.replication")


class ReplicaHost:
    def __init__(
        self, replication: Replication, queue: Queue, group: ReplicaGroup, revision: int
    ) -> None:
        self._replication = replication
        self._members = replication.members
        self._broker = replication.broker
        self.queue = queue
        self._serving = Serving(replication.traffic, queue)
        self.node, self.boot_id = self._members.local_name, self._members.boot_id
        self.policy: ReplicationPolicy | None = replication_policy_of(queue)
        self.ordered_shape: TargetPlacement | None = None  # An operator's, until it is reached.
        self._held_back = (0, 0.0)  # A revision, and when a change of it was first proposed.
        copies: list[Copy] = [self._watched(copy) for copy in replication.take_copies(queue.id)]
        throttle, timing = replication.throttle, replication.timing
        self.member = GroupMember(self, copies, group, revision, throttle, timing, queue.id)

    def now(self) -> float:
        return self._members.now()

    def request_ticks(self) -> None:
        self._replication.request_ticks(self)

    def all_nodes(self) -> list[str]:
        return [self.node, *self._members.peers]

    def is_up(self, node: str) -> bool:
        return node == self.node or node in self._replication.links

    def boot_id_of(self, node: str) -> str:
        peer = self._members.peers.get(node)
        return self.boot_id if node == self.node else peer.boot_id if peer and peer.is_live else ""

    def send(self, node: str, message: Message) -> None:
        link, leader = self._replication.links.get(node), self.member.leader
        if link is not None:
            copy = None if leader is None else leader.copy
            link.send(
                self.queue.id, message, copy.backlog if isinstance(copy, StoredReplica) else None
            )

    def is_overloaded(self, node: str) -> bool:
        if node == self.node:
            return self._broker.store.space.is_critical or self._broker.store.is_far_behind()
        link = self._replication.links.get(node)
        return link is not None and link.output.unsent_bytes() > _LINK_BYTES_MAX

    def propose(self, group: ReplicaGroup, revision: int, ended: Callable[[], None]) -> None:
        if self._should_hold_back(group, revision):
            ended()  # It is proposed again.
        else:
            self._replication.swap(self.queue, group, revision, ended)

    def shape(self, group: ReplicaGroup) -> TargetPlacement:
        ordered = self.ordered_shape
        if ordered is not None and (set(group.nodes), group.size) != (
            set(ordered.nodes),
            ordered.size,
        ):
            return ordered
        self.ordered_shape = None
        return choose_placement(self._members, self.queue.id, self.policy, self.node, group)

    def may_lead(self, node: str) -> bool:
        return node not in self._replication.draining

    def create_copy(self) -> Copy:
        return self._watched(
            StoredReplica.create(self._broker, self.queue.id, self.queue.vhost.record.id)
        )

    def serve(self, copy: Copy) -> None:
        assert isinstance(copy, StoredReplica)
        self._serving.begin(copy.backlog, self.member.group.epoch)

    def stop_serving(self) -> None:
        self.ordered_shape = None
        self._serving.end()

    def alarm(self, problem: str) -> None:
        self._broker.hint_log.warning("%r: %s.", self.queue.description(), problem)

    def _should_hold_back(self, proposed: ReplicaGroup, revision: int) -> bool:
        """A node that has etcd, but is cut off from most others, gives them a lease to act first.

        A mirrored queue needs only one copy. It would otherwise stay where few clients can reach.
        A paused node serves none at all.
        """
        group = self.member.group
        if proposed.leader != self.node or proposed.forced_epoch != group.forced_epoch:
            return False
        if self._members.pause_reason is not None:
            return True
        if self._held_back[0] != revision:
            self._held_back = revision, self.now()
        is_early = self.now() - self._held_back[1] < self._members.timing.lease
        return is_early and not self._majority_elsewhere().isdisjoint(group.in_sync.values())

    def _majority_elsewhere(self) -> set[str]:
        """The running nodes that this one is out of touch with, if they are the most."""
        running = [
            each for each in self._members.peers.values() if each.is_live and not each.is_dead
        ]
        unheard = {
            peer.name
            for peer in running
            if self.now() - peer.heartbeat.echo
            > _HEARTBEATS_UNTIL_UNHEARD * peer.timing.retry_interval
        }
        return unheard if 2 * len(unheard) > len(running) + 1 else set()

    def _watched(self, copy: StoredReplica) -> StoredReplica:
        copy.on_retired = self._on_retired
        return copy

    def _on_retired(self) -> None:
        _log.error(
            "This node's copy of %r is damaged, and will be replaced.", self.queue.description()
        )
        self.member.on_damage()
