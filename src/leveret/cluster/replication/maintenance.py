"""What an operator can do with replicated queues, from any node.

A command is checked where it is given, and then sent to the node that must carry it out. That is
the queue's leader, except for a forced promotion.
"""

import asyncio
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from leveret.broker.errors import RefusalError, not_found, precondition_failed
from leveret.broker.queue.local.draining import prepare_hand_over
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.keys import group_key
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.replica_host import ReplicaHost
from leveret.cluster.replication.replication import Replication
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.replication_policy import is_of_mqtt_session, replication_policy_of
from leveret.runtime.future import do_nothing

_POLL_SECONDS = 0.02
_CONCURRENT_HAND_OVERS_MAX = 64

# Topics on the control link.
_ADD_REPLICA = "replication.add"
_REMOVE_REPLICA = "replication.remove"
_HAND_OVER = "replication.hand_over"
_FORCE_PROMOTE = "replication.force"
_HAS_IN_SYNC_REPLICA = "replication.has_listed_copy"


class _Command(Struct):
    """A queue, and the node to add, remove or make its leader."""

    queue_id: int
    node: str
    if_unused: bool = False  # Hand the queue over only if no client is using it.


class Maintenance:
    """Adds and removes replicas, moves leaders, and drains this node."""

    def __init__(self, replication: Replication) -> None:
        self._replication = replication
        self._members = members = replication.members
        self._broker = replication.broker
        self._all_queues = replication.forwarding.all_queues
        self._handlers = {
            _ADD_REPLICA: self._on_add_replica,
            _REMOVE_REPLICA: self._on_remove_replica,
            _HAND_OVER: self._on_hand_over,
            _FORCE_PROMOTE: self._on_force_promote,
        }
        for topic, handler in self._handlers.items():
            members.handle(topic, _Command, handler)
        members.handle(_HAS_IN_SYNC_REPLICA, int, self._has_in_sync_replica)

    # Questions

    def is_up(self, node: str) -> bool:
        peer = self._members.peers.get(node)
        return node == self._members.local_name if peer is None else peer.is_up

    def is_node_drained(self, node: str) -> bool:
        return node in self._replication.drained_nodes

    def wants_several_replicas(self, queue: Queue) -> bool:
        group, policy = self._replication.groups.get(queue.id), replication_policy_of(queue)
        return group is not None and policy is not None and (group.size or policy.replica_count) > 1

    def group_of(self, queue: Queue) -> ReplicaGroup:
        """Return a queue's group, or refuse if the queue is not replicated."""
        group = self._replication.groups.get(queue.id)
        if group is None:
            raise precondition_failed(f"{queue.description()} is not replicated")
        return group

    def can_commit(self, queue: Queue) -> bool:
        """Return whether a replicated queue has a leader and enough replicas, as seen from here."""
        group = self._replication.groups.get(queue.id)
        if group is None:
            return False
        # A leader that has restarted, perhaps with an empty disk, must be elected again.
        peer = self._members.peers.get(group.leader)
        has_leader = queue.is_local() if peer is None else peer.boot_id == group.boot_id
        in_sync = self._up_and_in_sync(group)
        return has_leader and group.leader in in_sync and len(in_sync) >= group.minimum

    def critical_queues(self) -> list[Queue]:
        """Return the queues with several replicas that could not commit if this node stopped."""
        own = self._members.local_name
        return [
            self._all_queues[queue_id]
            for queue_id, group in self._replication.groups.items()
            if queue_id in self._all_queues
            and own in group.in_sync.values()
            and len(group.nodes) > 1
            and len(self._up_and_in_sync(group) - {own}) < group.minimum
        ]

    # Commands, where they are given

    async def add_replica(self, queue: Queue, node: str) -> None:
        """Make a node a member of a quorum queue or a stream. Its replica then catches up."""
        self._require_node(node)
        self._require_quorum(queue)
        await self._send(self.group_of(queue).leader, _ADD_REPLICA, queue, node)

    async def remove_replica(self, queue: Queue, node: str) -> None:
        """Remove a member of a quorum queue or a stream. A leader hands over first."""
        self._require_quorum(queue)
        group = self.group_of(queue)
        if node not in group.nodes:
            raise precondition_failed(f"node '{node}' is no member of {queue.description()}")
        if group.leader == node:
            others = sorted(self._able_to_lead(group) - {node})
            if not others:
                raise precondition_failed(f"no other node can lead {queue.description()} now")
            await self.hand_over(queue, others[queue.id % len(others)])
        await self._send(self.group_of(queue).leader, _REMOVE_REPLICA, queue, node)

    async def hand_over(self, queue: Queue, node: str, *, if_unused: bool = False) -> None:
        """Make an in-sync follower the leader, without losing or refusing a publish."""
        self._require_node(node)
        await self._send(self.group_of(queue).leader, _HAND_OVER, queue, node, if_unused=if_unused)
        await self._wait_until(lambda: queue.deleted or self.group_of(queue).leader == node)

    async def force_promote(self, queue: Queue, node: str) -> None:
        """Make a node lead with its replica as it is, or an empty one. What that lacks is lost."""
        self._require_node(node)
        group = self.group_of(queue)
        intact = [
            member
            for member in sorted(self._up_and_in_sync(group))
            if await self._still_has_replica(member, queue)
        ]
        if len(intact) >= group.minimum:
            raise precondition_failed(f"{queue.description()} has enough replicas in sync")
        if intact and node not in intact:
            raise precondition_failed(f"node '{intact[0]}' has a replica in sync; promote that one")
        await self._send(node, _FORCE_PROMOTE, queue, node)

    async def rebalance(self, queues: list[Queue]) -> int:
        """Spread the leaders of these queues evenly. Return how many have changed.

        MQTT sessions are spread separately, or thousands of idle ones would push all busy queues
        onto one node. A connected one stays, since a move would close it and publish its will.
        """
        sessions = [queue for queue in queues if is_of_mqtt_session(queue)]
        others = [queue for queue in queues if not is_of_mqtt_session(queue)]
        moved = await self._spread(others, if_unused=False)
        return moved + await self._spread(sessions, if_unused=True)

    async def _spread(self, queues: list[Queue], *, if_unused: bool) -> int:
        known = self._replication.groups
        groups = [(queue, known[queue.id]) for queue in queues if queue.id in known]
        led_counts = Counter(group.leader for _, group in groups)
        moves, slots = [], asyncio.Semaphore(_CONCURRENT_HAND_OVERS_MAX)

        async def move(queue: Queue, node: str) -> bool:
            async with slots:
                try:
                    await self.hand_over(queue, node, if_unused=if_unused)
                except RefusalError:
                    return False
            return True

        for queue, group in groups:
            candidates = sorted(self._able_to_lead(group))
            least_busy = min(candidates, key=led_counts.__getitem__, default=group.leader)
            if group.leader and led_counts[least_busy] + 1 < led_counts[group.leader]:
                led_counts.update({least_busy: 1, group.leader: -1})
                moves.append(move(queue, least_busy))
        return sum(await asyncio.gather(*moves))

    async def drain(self, seconds: float) -> list[Queue]:
        """Hand over every queue that this node leads, and accept none. Return those that stay."""
        self._replication.set_node_drained(is_drained=True)
        deadline = self._members.now() + seconds
        while True:
            leading = [host for host in self._replication.hosts.values() if host.member.leader]
            moving = [host for host in leading if _hand_over_to_any(host)]
            if not moving or self._members.now() > deadline:
                return [host.queue for host in leading]
            await asyncio.sleep(_POLL_SECONDS)
            self._broker.scheduler.read_clock()

    def revive(self) -> None:
        """Let this node lead again after `drain`."""
        self._replication.set_node_drained(is_drained=False)

    def _up_and_in_sync(self, group: ReplicaGroup) -> set[str]:
        return set(filter(self.is_up, group.in_sync.values()))

    def _able_to_lead(self, group: ReplicaGroup) -> set[str]:
        return self._up_and_in_sync(group) - self._replication.drained_nodes

    async def _still_has_replica(self, node: str, queue: Queue) -> bool:
        """Ask an in-sync node, since it may have come back with an empty disk or on a backup."""
        if node == self._members.local_name:
            return self._has_in_sync_replica(None, queue.id)
        try:
            return await self._members.call(node, _HAS_IN_SYNC_REPLICA, queue.id, bool)
        except PeerDownError:
            return False

    def _require_quorum(self, queue: Queue) -> None:
        if queue.options.queue_type == "classic":
            raise precondition_failed(f"the replicas of {queue.description()} follow its policy")

    def _require_node(self, node: str) -> None:
        if node != self._members.local_name and node not in self._members.peers:
            raise not_found(f"no node '{node}' in the cluster")

    async def _send(
        self, executor: str, topic: str, queue: Queue, node: str, *, if_unused: bool = False
    ) -> None:
        """Have a node carry out a command, and wait until every node has seen the result."""
        command, registry = _Command(queue.id, node, if_unused), self._replication.registry
        try:
            if executor == self._members.local_name:
                await self._handlers[topic](None, command)
            else:
                await self._members.call(executor, topic, command, type(None))
        except PeerDownError:
            raise precondition_failed(
                f"{queue.description()} has no node that can do that now"
            ) from None
        await registry.barrier.wait()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        """Poll a condition for up to one lease, and refuse if it stays false."""
        deadline = self._members.now() + self._members.timing.node_lease
        while not condition():
            if self._members.now() > deadline:
                raise precondition_failed("the change has not happened yet; see the queue's state")
            await asyncio.sleep(_POLL_SECONDS)
        self._broker.scheduler.read_clock()

    # Commands, where they are carried out

    def _has_in_sync_replica(self, peer: Peer | None, queue_id: int) -> bool:
        host = self._replication.hosts.get(queue_id)
        replica = None if host is None else host.member.in_sync_replica()
        return replica is not None and not replica.is_restored

    async def _on_add_replica(self, peer: Peer | None, command: _Command) -> None:
        await self._set_membership(command, is_member=True)

    async def _on_remove_replica(self, peer: Peer | None, command: _Command) -> None:
        await self._set_membership(command, is_member=False)

    async def _set_membership(self, command: _Command, *, is_member: bool) -> None:
        host, _ = await self._wait_until_serving(command.queue_id)
        nodes = [node for node in host.member.group.nodes if node != command.node]
        nodes += [command.node] if is_member else []
        host.requested_placement = TargetPlacement(tuple(nodes), by_majority=True, size=len(nodes))
        host.member.reconcile()
        try:
            await self._wait_until(lambda: (command.node in host.member.group.nodes) == is_member)
        except RefusalError:
            host.requested_placement = None  # Or it would happen when nobody expects it any more.
            raise

    async def _on_hand_over(self, peer: Peer | None, command: _Command) -> None:
        host, leader = await self._wait_until_serving(command.queue_id)
        if command.if_unused and _is_used(host.queue):
            raise precondition_failed(f"{host.queue.description()} is in use")
        if command.node != self._members.local_name:
            while not prepare_hand_over(host.queue):
                await asyncio.sleep(_POLL_SECONDS)
                host, leader = await self._wait_until_serving(command.queue_id)
            if not leader.can_hand_over_to(command.node):
                raise precondition_failed(f"node '{command.node}' has no replica that is in sync")
            leader.hand_over(command.node)
            await self._wait_until(lambda: host.member.group.epoch > leader.epoch)

    async def _wait_until_serving(self, queue_id: int) -> tuple[ReplicaHost, Leader]:
        def serving_leader() -> Leader | None:
            host = self._replication.hosts.get(queue_id)
            leader = host and host.member.leader
            return leader if leader and leader.is_serving else None

        await self._wait_until(serving_leader)
        leader = serving_leader()
        assert leader is not None
        return self._replication.hosts[queue_id], leader

    async def _on_force_promote(self, peer: Peer | None, command: _Command) -> None:
        member = (await self._join_group(command.queue_id)).member
        member.follower.end_session()
        longest = max(member.replicas, key=lambda replica: replica.index, default=None)
        replica = member.in_sync_replica() or longest or member.create_replica()
        assert isinstance(replica, StoredReplica)
        if replica.damage is not None:
            raise precondition_failed(
                "its replica is damaged; run 'leveret check --repair' there first"
            )
        replica.save(replace(replica.record, is_damaged=False))
        await self._replication.registry.wait(self._broker.record_store.committed())
        last_forced = member.group.forced_epoch

        def propose_until_promoted() -> bool:
            # Another change may get in first, such as a claim that cannot commit.
            group, proposal = member.group, member.proposal
            if group.forced_epoch != last_forced:
                return True
            if proposal is None or proposal.forced_epoch == last_forced:
                member.propose(self._forced_group(group, member.fence_epoch(), replica))
            return False

        await self._wait_until(propose_until_promoted)

    def _forced_group(
        self, group: ReplicaGroup, fence_epoch: int, replica: StoredReplica
    ) -> ReplicaGroup:
        """Return the group in which this node leads, with that replica as the only one in sync."""
        epoch, own = max(group.epoch, fence_epoch) + 1, self._members.local_name
        return replace(
            group,
            epoch=epoch,
            leader=own,
            boot_id=self._members.boot_id,
            in_sync={replica.id: own},
            minimum=1,
            epoch_start=max(group.epoch_start, replica.highest_position()) + EPOCH_GAP,
            forced_epoch=epoch,
        )

    async def _join_group(self, queue_id: int) -> ReplicaHost:
        """Add this node to a group's members, since no leader is there to do so."""
        queue, own = self._all_queues.get(queue_id), self._members.local_name
        if queue is None:
            raise not_found("the queue was deleted")
        group = self.group_of(queue)
        if own not in group.nodes:
            entry = self._members.mirror.entries[group_key(queue.vhost.name, queue_id)]
            joined = replace(group, nodes=(*group.nodes, own))
            store = self._replication.group_store
            store.compare_and_swap(queue, joined, entry.mod_revision, do_nothing)
            await self._wait_until(lambda: own in self.group_of(queue).nodes)
        return self._replication.hosts[queue_id]


def _is_used(queue: Queue) -> bool:
    has_client = queue.stored_state is not None and queue.stored_state.has_client
    return has_client or bool(queue.consumers.all)


def _hand_over_to_any(host: ReplicaHost) -> bool:
    """Hand a queue over as soon as it is ready for that. Return False if no node can take it."""
    leader = host.member.leader
    assert leader is not None
    candidates = [node for node in host.member.group.nodes if leader.can_hand_over_to(node)]
    if candidates and leader.is_serving and prepare_hand_over(host.queue):
        leader.hand_over(candidates[host.queue.id % len(candidates)])
    return bool(candidates)
