"""What an operator can do with replicated queues, from any node."""

import asyncio
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from leveret.broker.errors import RefusalError, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.keys import state_key
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup, TargetPlacement
from leveret.cluster.replication.placement import replication_policy_of
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.replica_host import ReplicaHost
from leveret.cluster.replication.replication import Replication
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.runtime.future import do_nothing

_POLL_SECONDS = 0.02
_HAND_OVERS_AT_ONCE = 64


class _Order(Struct):
    queue_id: int
    node: str


class Maintenance:
    def __init__(self, replication: Replication) -> None:
        self._replication = replication
        self._members = members = replication.members
        self._handlers = {
            "replication.add": self._on_add,
            "replication.remove": self._on_remove,
            "replication.hand_over": self._on_hand_over,
            "replication.force": self._on_force,
        }
        for topic, handler in self._handlers.items():
            members.handle(topic, _Order, handler)
        members.handle("replication.has_listed_copy", int, self._has_listed_copy)

    def is_up(self, node: str) -> bool:
        peer = self._members.peers.get(node)
        return node == self._members.local_name if peer is None else peer.is_up

    def is_draining(self, node: str) -> bool:
        return node in self._replication.draining

    def wants_several_replicas(self, queue: Queue) -> bool:
        group, wish = self._replication.groups.get(queue.id), replication_policy_of(queue)
        return group is not None and wish is not None and (group.size or wish.copies) > 1

    def group_of(self, queue: Queue) -> ReplicaGroup:
        group = self._replication.groups.get(queue.id)
        if group is None:
            raise precondition_failed(f"{queue.description()} is not replicated")
        return group

    def critical_queues(self) -> list[Queue]:
        """Those that have several copies, and could commit nothing if this node stopped."""
        own, everything = self._members.local_name, self._replication.traffic.all_queues
        return [
            everything[queue_id]
            for queue_id, group in self._replication.groups.items()
            if queue_id in everything
            and own in group.in_sync.values()
            and len(group.nodes) > 1
            and len(self._up_in_sync(group) - {own}) < group.minimum
        ]

    async def add_replica(self, queue: Queue, node: str) -> None:
        """It returns once the node is a member. Its copy then catches up."""
        self._require_node(node)
        self._require_quorum(queue)
        await self._order(self.group_of(queue).leader, "replication.add", queue, node)

    async def remove_replica(self, queue: Queue, node: str) -> None:
        self._require_quorum(queue)
        group = self.group_of(queue)
        if node not in group.nodes:
            raise precondition_failed(f"node '{node}' is no member of {queue.description()}")
        if group.leader == node:
            others = sorted(self._able_to_lead(group) - {node})
            if not others:
                raise precondition_failed(f"no other node can lead {queue.description()} now")
            await self.hand_over(queue, others[queue.id % len(others)])
        await self._order(self.group_of(queue).leader, "replication.remove", queue, node)

    async def hand_over(self, queue: Queue, node: str) -> None:
        self._require_node(node)
        await self._order(self.group_of(queue).leader, "replication.hand_over", queue, node)
        await self._until(lambda: queue.deleted or self.group_of(queue).leader == node)

    async def force_promote(self, queue: Queue, node: str) -> None:
        """That node's copy leads as it is, or an empty one. Whatever it lacks is lost."""
        self._require_node(node)
        group = self.group_of(queue)
        sound = [
            other
            for other in sorted(self._up_in_sync(group))
            if await self._confirms_its_copy(other, queue)
        ]
        if len(sound) >= group.minimum:
            raise precondition_failed(f"{queue.description()} has enough copies in sync")
        if sound and node not in sound:
            raise precondition_failed(f"node '{sound[0]}' has a copy in sync; promote that one")
        await self._order(node, "replication.force", queue, node)

    async def rebalance(self, queues: list[Queue]) -> int:
        """Even out who leads these. Returns how many changed their leader."""
        known = self._replication.groups
        groups = [(queue, known[queue.id]) for queue in queues if queue.id in known]
        led = Counter(group.leader for _, group in groups)
        moves, turns = [], asyncio.Semaphore(_HAND_OVERS_AT_ONCE)

        async def move(queue: Queue, node: str) -> bool:
            async with turns:
                try:
                    await self.hand_over(queue, node)
                except RefusalError:
                    return False
            return True

        for queue, group in groups:
            able = sorted(self._able_to_lead(group))
            least = min(able, key=led.__getitem__, default=group.leader)
            if group.leader and led[least] + 1 < led[group.leader]:
                led.update({least: 1, group.leader: -1})
                moves.append(move(queue, least))
        return sum(await asyncio.gather(*moves))

    async def drain(self, seconds: float) -> list[Queue]:
        """Give away every queue that this node leads, and take none. Returns those that stay."""
        self._replication.set_draining(True)
        deadline = self._members.now() + seconds
        while True:
            leading = [post for post in self._replication.hosts.values() if post.member.leader]
            moving = [post for post in leading if self._give_away(post)]
            if not moving or self._members.now() > deadline:
                return [post.queue for post in leading]
            await asyncio.sleep(_POLL_SECONDS)
            self._replication.broker.scheduler.read_clock()

    def revive(self) -> None:
        self._replication.set_draining(False)

    def _give_away(self, post: ReplicaHost) -> bool:
        leader = post.member.leader
        assert leader is not None
        able = [node for node in post.member.group.nodes if leader.can_hand_over_to(node)]
        if able and leader.is_serving and _prepare_hand_over(post.queue):
            leader.hand_over(able[post.queue.id % len(able)])
        return bool(able)

    def _up_in_sync(self, group: ReplicaGroup) -> set[str]:
        return set(filter(self.is_up, group.in_sync.values()))

    def _able_to_lead(self, group: ReplicaGroup) -> set[str]:
        return self._up_in_sync(group) - self._replication.draining

    async def _confirms_its_copy(self, node: str, queue: Queue) -> bool:
        """A node that is listed may have come back with an empty disk, or on a backup."""
        if node == self._members.local_name:
            return self._has_listed_copy(None, queue.id)
        try:
            return await self._members.call(node, "replication.has_listed_copy", queue.id, bool)
        except PeerDownError:
            return False

    def _has_listed_copy(self, peer: Peer | None, queue_id: int) -> bool:
        post = self._replication.hosts.get(queue_id)
        copy = None if post is None else post.member.listed_copy()
        return copy is not None and not copy.is_restored

    def _require_quorum(self, queue: Queue) -> None:
        if not queue.options.quorum:
            raise precondition_failed(f"the copies of {queue.description()} follow its policy")

    def _require_node(self, node: str) -> None:
        if node != self._members.local_name and node not in self._members.peers:
            raise not_found(f"no node '{node}' in the cluster")

    async def _order(self, to: str, topic: str, queue: Queue, node: str) -> None:
        order = _Order(queue.id, node)
        try:
            if to == self._members.local_name:
                await self._handlers[topic](None, order)
            else:
                await self._members.call(to, topic, order, type(None))
        except PeerDownError:
            raise precondition_failed(
                f"{queue.description()} has no node that can do that now"
            ) from None
        await self._replication.registry.wait(self._replication.registry.settled())

    async def _until(self, condition: Callable[[], object]) -> None:
        deadline = self._members.now() + self._members.timing.lease
        while not condition():
            if self._members.now() > deadline:
                raise precondition_failed("the change has not happened yet; see the queue's state")
            await asyncio.sleep(_POLL_SECONDS)
        self._replication.broker.scheduler.read_clock()

    async def _leading(self, order: _Order) -> tuple[ReplicaHost, Leader]:
        def serving() -> Leader | None:
            post = self._replication.hosts.get(order.queue_id)
            leader = post and post.member.leader
            return leader if leader and leader.is_serving else None

        await self._until(serving)
        leader = serving()
        assert leader is not None
        return self._replication.hosts[order.queue_id], leader

    async def _reshape(self, order: _Order, is_added: bool) -> None:
        post, _ = await self._leading(order)
        nodes = [node for node in post.member.group.nodes if node != order.node]
        nodes += [order.node] if is_added else []
        post.ordered_shape = TargetPlacement(tuple(nodes), True, len(nodes))
        post.member.review()
        try:
            await self._until(lambda: (order.node in post.member.group.nodes) == is_added)
        except RefusalError:
            post.ordered_shape = None  # Or it would happen when nobody expects it any more.
            raise

    async def _on_add(self, peer: Peer | None, order: _Order) -> None:
        await self._reshape(order, True)

    async def _on_remove(self, peer: Peer | None, order: _Order) -> None:
        await self._reshape(order, False)

    async def _on_hand_over(self, peer: Peer | None, order: _Order) -> None:
        post, leader = await self._leading(order)
        if order.node != self._members.local_name:
            while not _prepare_hand_over(post.queue):
                await asyncio.sleep(_POLL_SECONDS)
                post, leader = await self._leading(order)
            if not leader.can_hand_over_to(order.node):
                raise precondition_failed(f"node '{order.node}' has no copy that is in sync")
            leader.hand_over(order.node)
            await self._until(lambda: post.member.group.epoch > leader.epoch)

    async def _on_force(self, peer: Peer | None, order: _Order) -> None:
        replication, own = self._replication, self._members.local_name
        replica = (await self._join(order.queue_id)).member
        replica.follower.end_session()
        newest = max(replica.copies, key=lambda each: each.index, default=None)
        copy = replica.listed_copy() or newest or replica.create_copy()
        assert isinstance(copy, StoredReplica)
        if copy.backlog.damage is not None:
            raise precondition_failed(
                "its copy is damaged; run 'leveret check --repair' there first"
            )
        copy.save(replace(copy.record, is_retired=False))
        await replication.registry.wait(replication.broker.store.journal.committed())
        before = replica.group.forced_epoch

        def has_happened() -> bool:
            """Another change may get in first, such as a round of a vain election."""
            group, proposal = replica.group, replica.proposal
            if group.forced_epoch == before and (not proposal or proposal.forced_epoch == before):
                epoch = max(group.epoch, replica.fence()) + 1
                floor = max(group.floor, copy.reach()) + EPOCH_GAP
                lead = epoch, own, self._members.boot_id, group.nodes
                replica.propose(ReplicaGroup(*lead, {copy.id: own}, 1, floor, group.size, epoch))
            return group.forced_epoch != before

        await self._until(has_happened)

    async def _join(self, queue_id: int) -> ReplicaHost:
        """No leader is there to add this node to the members."""
        replication, own = self._replication, self._members.local_name
        queue = replication.traffic.all_queues.get(queue_id)
        if queue is None:
            raise not_found("the queue was deleted")
        group = self.group_of(queue)
        if own not in group.nodes:
            entry = self._members.mirror.entries[state_key(queue.vhost.name, queue_id)]
            wider = replace(group, nodes=(*group.nodes, own))
            replication.swap(queue, wider, entry.mod_revision, do_nothing)
            await self._until(lambda: own in self.group_of(queue).nodes)
        return replication.hosts[queue_id]


def _prepare_hand_over(queue: Queue) -> bool:
    return queue.forwarder is None or queue.forwarder.prepare_hand_over()
