"""What an operator can do with replicated queues, from any node."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from leveret.broker.errors import not_found, precondition_failed
from leveret.broker.queue import Queue
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replication.copy import StoredCopy
from leveret.cluster.replication.post import Post
from leveret.cluster.replication.protocol.group import EPOCH_GAP, Group, Shape
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.replication import Replication

_POLL_SECONDS = 0.02


class _Order(Struct):
    queue_id: int
    node: str


class Operations:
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

    def group_of(self, queue: Queue) -> Group:
        group = self._replication.groups.get(queue.id)
        if group is None:
            raise precondition_failed(f"{queue.description()} is not replicated")
        return group

    def critical_queues(self) -> list[Queue]:
        """Those that have several copies, and could commit nothing if this node stopped."""
        own, peers = self._members.name, self._members.peers
        critical = []
        for queue_id, group in self._replication.groups.items():
            others = [
                node for node in group.in_sync.values() if node in peers and peers[node].is_up
            ]
            if (
                own in group.in_sync.values()
                and len(group.nodes) > 1
                and len(others) < group.minimum
            ):
                critical.append(self._replication.traffic.everything[queue_id])
        return critical

    async def add_copy(self, queue: Queue, node: str) -> None:
        """It returns once the node is a member. Its copy then catches up."""
        self._require_node(node)
        await self._order(self.group_of(queue).leader, "replication.add", queue, node)

    async def remove_copy(self, queue: Queue, node: str) -> None:
        if self.group_of(queue).leader == node:
            group = self.group_of(queue)
            others = [other for other in group.in_sync.values() if other != node]
            if not others:
                raise precondition_failed(f"node '{node}' has the only copy that is in sync")
            await self.hand_over(queue, others[0])
        await self._order(self.group_of(queue).leader, "replication.remove", queue, node)

    async def hand_over(self, queue: Queue, node: str) -> None:
        await self._order(self.group_of(queue).leader, "replication.hand_over", queue, node)
        await self._until(lambda: queue.deleted or self.group_of(queue).leader == node)

    async def force_promote(self, queue: Queue, node: str) -> None:
        """That node's copy leads as it is, or an empty one. Whatever it lacks is lost."""
        self._require_node(node)
        self.group_of(queue)
        await self._order(node, "replication.force", queue, node)

    async def rebalance(self, queues: list[Queue]) -> int:
        """Even out who leads these. Returns how many changed their leader."""
        groups = [(queue, self.group_of(queue)) for queue in queues]
        led = Counter(group.leader for _, group in groups)
        moves = []
        for queue, group in groups:
            able = [
                node for node in group.in_sync.values() if node not in self._replication.draining
            ]
            least = min(able, key=led.__getitem__, default=group.leader)
            if group.leader and led[least] + 1 < led[group.leader]:
                led.update({least: 1, group.leader: -1})
                moves.append(self.hand_over(queue, least))
        return (await asyncio.gather(*moves, return_exceptions=True)).count(None)

    async def drain(self, seconds: float) -> list[Queue]:
        """Give away every queue that this node leads, and take none. Returns those that stay."""
        self._replication.set_draining(True)
        deadline = time.monotonic() + seconds
        while True:
            leading = [post for post in self._replication.posts.values() if post.replica.leader]
            moving = [post for post in leading if self._give_away(post)]
            if not moving or time.monotonic() > deadline:
                return [post.queue for post in leading]
            await asyncio.sleep(_POLL_SECONDS)
            self._replication.broker.scheduler.read_clock()

    def revive(self) -> None:
        self._replication.set_draining(False)

    def _give_away(self, post: Post) -> bool:
        leader = post.replica.leader
        assert leader is not None
        able = [node for node in post.replica.group.nodes if leader.can_hand_over_to(node)]
        if able and leader.is_serving:
            leader.hand_over(able[post.queue.id % len(able)])
        return bool(able)

    def _require_node(self, node: str) -> None:
        if node != self._members.name and node not in self._members.peers:
            raise not_found(f"no node '{node}' in the cluster")

    async def _order(self, to: str, topic: str, queue: Queue, node: str) -> None:
        order = _Order(queue.id, node)
        try:
            if to == self._members.name:
                await self._handlers[topic](None, order)
            else:
                await self._members.call(to, topic, order, type(None))
        except PeerDownError:
            raise precondition_failed(
                f"{queue.description()} has no node that can do that now"
            ) from None
        await self._replication.registry.wait(self._replication.registry.settled())

    async def _until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._members.timing.lease
        while not condition():
            if time.monotonic() > deadline:
                raise precondition_failed("the change has not happened yet; see the queue's state")
            await asyncio.sleep(_POLL_SECONDS)
        self._replication.broker.scheduler.read_clock()

    async def _leading(self, order: _Order) -> tuple[Post, Leader]:
        def serving() -> Leader | None:
            post = self._replication.posts.get(order.queue_id)
            leader = post and post.replica.leader
            return leader if leader and leader.is_serving else None

        await self._until(serving)
        leader = serving()
        assert leader is not None
        return self._replication.posts[order.queue_id], leader

    async def _reshape(self, order: _Order, is_added: bool) -> None:
        post, _ = await self._leading(order)
        if post.wish is None or not post.wish.is_quorum:
            raise precondition_failed(f"the copies of {post.queue.description()} follow its policy")
        nodes = [node for node in post.replica.group.nodes if node != order.node]
        nodes += [order.node] if is_added else []
        post.ordered_shape = Shape(tuple(nodes), True, len(nodes))
        post.replica.review()
        await self._until(lambda: (order.node in post.replica.group.nodes) == is_added)

    async def _on_add(self, peer: Peer | None, order: _Order) -> None:
        await self._reshape(order, True)

    async def _on_remove(self, peer: Peer | None, order: _Order) -> None:
        await self._reshape(order, False)

    async def _on_hand_over(self, peer: Peer | None, order: _Order) -> None:
        post, leader = await self._leading(order)
        if order.node != self._members.name:
            if not leader.can_hand_over_to(order.node):
                raise precondition_failed(f"node '{order.node}' has no copy that is in sync")
            leader.hand_over(order.node)
            await self._until(lambda: post.replica.group.epoch > leader.epoch)

    async def _on_force(self, peer: Peer | None, order: _Order) -> None:
        replication, own = self._replication, self._members.name
        post = replication.posts.get(order.queue_id)
        if post is None:
            raise precondition_failed(f"node '{own}' is no member of the queue")
        replica, peers = post.replica, self._members.peers
        others = [node for node in replica.group.in_sync.values() if node != own]
        if any(node in peers and peers[node].is_up for node in others):
            raise precondition_failed("a copy that is in sync can be reached; nothing was forced")
        replica.follower.end_session()
        copy = (
            max(replica.copies, key=lambda each: each.index, default=None) or replica.create_copy()
        )
        assert isinstance(copy, StoredCopy)
        if copy.backlog.damage is not None:
            raise precondition_failed(
                "its copy is damaged; run 'leveret check --repair' there first"
            )
        copy.save(replace(copy.record, is_retired=False))
        await replication.registry.wait(replication.broker.store.journal.committed())
        group = replica.group
        epoch = max(group.epoch, replica.fence()) + 1
        floor = max(group.floor, copy.reach()) + EPOCH_GAP
        replica.propose(
            Group(
                epoch,
                own,
                self._members.boot_id,
                group.nodes,
                {copy.id: own},
                1,
                floor,
                group.size,
                epoch,
            )
        )
        await self._until(lambda: replica.group.forced_epoch == epoch)
