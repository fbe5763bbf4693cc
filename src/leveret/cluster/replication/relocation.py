"""Begins the move of a classic queue to another node, or its conversion to a quorum queue.

Invariant: one write to etcd is all that a request does. A move sets the `destination` of the
queue's replica group, and a conversion rewrites the queue's record. Whichever node leads the queue
does the rest, with the steps of replication, so no crash and no late write can lose a message.
`relocating_queues.py` carries out a move. A converted queue gains replicas as usual.
"""

import asyncio
from collections import Counter
from functools import partial
from typing import cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from leveret.broker.definitions.conversion import (
    converted_arguments,
    is_converted,
    require_convertible,
    require_replicable,
)
from leveret.broker.errors import RefusalError, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.records import QueueRecord, decode_record, encode_record
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.proposer import RetryLaterError
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Put
from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.replication.relocating_queues import RelocatingQueues
from leveret.cluster.replication.replication import Replication
from leveret.cluster.replication_policy import replication_policy_of

_POLL_SECONDS = 0.02

# Topics on the control link.
_MOVE = "relocation.move"
_CONVERT = "relocation.convert"
_FREE_BYTES = "relocation.free_bytes"


class _Request(Struct):
    queue_id: int
    node: str = ""  # The destination of a move.
    may_change_policy: bool = False


class Relocation:
    """Takes the requests on any node, and has the queue's owner node check and record them."""

    def __init__(self, replication: Replication) -> None:
        self._replication = replication
        self._registry = replication.registry
        self._members = members = replication.members
        self._broker = replication.broker
        self.moves = RelocatingQueues(replication)
        self._handlers = {_MOVE: self._on_move, _CONVERT: self._on_convert}
        for topic, handler in self._handlers.items():
            members.handle(topic, _Request, handler, after_metadata=True)
        members.handle(_FREE_BYTES, type(None), self._free_bytes)

    # Where a request is made

    async def move(self, queue: Queue, node: str) -> None:
        """Begin to move a queue. Naming the node that it is on takes back an unfinished move."""
        if node != self._members.local_name and node not in self._members.peers:
            raise not_found(f"no node '{node}' in the cluster")
        await self._ask_owner(_MOVE, queue, _Request(queue.id, node))

    async def convert(self, queue: Queue, *, may_change_policy: bool) -> None:
        """Make a queue a quorum queue. Its other replicas catch up after this returns."""
        await self._ask_owner(_CONVERT, queue, _Request(queue.id, "", may_change_policy))

    def destination_of(self, queue: Queue) -> str:
        """Return the node that a queue is moving to, or the empty string."""
        group = self._replication.groups.get(queue.id)
        return "" if group is None else group.destination

    def spread(self, queues: list[Queue]) -> dict[Queue, str]:
        """Choose another node for each queue, so that the nodes come to have equally many.

        A queue that is moving keeps its destination. Others are left out if no node can take one.
        """
        counts = self._replication.forwarding.queue_counts
        able = [node for node in sorted(self._members.peers) if not self.moves.obstacle_at(node)]
        planned, chosen = Counter({node: counts.get(node, 0) for node in able}), {}
        for queue in queues:
            if node := self.destination_of(queue) or min(able, key=planned.__getitem__, default=""):
                planned[node] += 1
                chosen[queue] = node
        return chosen

    async def _ask_owner(self, topic: str, queue: Queue, request: _Request) -> None:
        if self._broker.scheduler.peer_clocks.may_be_outdated():
            raise precondition_failed(
                "no queue can be moved or converted until every node runs this release"
            )
        try:
            if queue.owner_node == self._members.local_name:
                await self._handlers[topic](None, request)
            else:
                await self._members.call(queue.owner_node, topic, request, type(None))
        except PeerDownError:
            raise precondition_failed(
                f"node '{queue.owner_node}' of {queue.description()} is down or inaccessible"
            ) from None
        await self._registry.barrier.wait()
        self._broker.scheduler.read_clock()

    # On the queue's owner node

    async def _on_move(self, peer: Peer | None, request: _Request) -> None:
        queue, node = self._served_queue(request.queue_id), request.node
        _require_movable(queue, node)
        if node != self._members.local_name and node != self.destination_of(queue):
            await self._require_room(queue, node)
            if queue.id not in self._replication.groups:
                require_replicable(queue, "move")
                self._replication.replicate(queue)
        elif queue.id not in self._replication.groups:
            return
        await self._registry.proposer.propose(partial(self._plan_move, queue, node))

    def _plan_move(self, queue: Queue, node: str) -> Proposal | None:
        require_replicable(queue, "move")
        entry = self._members.mirror.entries.get(keys.group_key(queue.vhost.name, queue.id))
        if entry is None:
            raise RetryLaterError  # Its transient messages are still being made durable.
        group = msgspec.json.decode(entry.value, type=ReplicaGroup)
        if node == (group.destination or group.leader):
            return None
        if group.destination and node != group.leader:
            raise precondition_failed(
                f"{queue.description()} is moving to node '{group.destination}' already"
            )
        write = Put(entry.key, msgspec.json.encode(replace(group, destination=node)))
        return Proposal([self._members.mirror.unchanged(entry.key)], [write])

    async def _require_room(self, queue: Queue, node: str) -> None:
        """Refuse a destination that cannot take a queue, or would run low on disk with this one."""
        obstacle, group = self.moves.obstacle_at(node), self._replication.groups.get(queue.id)
        if not obstacle and (group is None or node not in group.in_sync.values()):
            needed = _body_bytes(queue)
            try:
                async with asyncio.timeout(self._members.timing.silence_timeout):
                    free = await self._members.call(node, _FREE_BYTES, None, int)
                if free < needed:
                    obstacle = f"has room for {max(free, 0):,} of its {needed:,} bytes"
            except (PeerDownError, TimeoutError):
                obstacle = "does not answer"
            self._broker.scheduler.read_clock()
        if obstacle:
            raise precondition_failed(
                f"cannot move {queue.description()}: node '{node}' {obstacle}"
            )

    def _free_bytes(self, peer: Peer, _: None) -> int:
        return self._broker.store.space.headroom_bytes

    async def _on_convert(self, peer: Peer | None, request: _Request) -> None:
        queue = self._served_queue(request.queue_id)
        await self._registry.proposer.propose(partial(self._plan_conversion, queue, request))
        # The answer should show the queue with its members, and its transient messages on disk.
        deadline = self._members.now() + self._members.timing.node_lease
        while self._lacks_members(queue) and self._members.now() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def _lacks_members(self, queue: Queue) -> bool:
        host = self._replication.hosts.get(queue.id)
        if host is None or not queue.is_local():
            return queue.is_local() and not queue.deleted
        group = host.member.group
        return not set(host.target_placement(group).nodes) <= set(group.nodes)

    def _plan_conversion(self, queue: Queue, request: _Request) -> Proposal | None:
        entry = self._members.mirror.entries.get(keys.queue_key(queue.vhost.name, queue.name))
        record = None if entry is None else cast(QueueRecord, decode_record(entry.value))
        if record is not None and record.id == queue.id and is_converted(record):
            return None
        require_convertible(queue, may_change_policy=request.may_change_policy)
        if entry is None or record is None or record.id != queue.id:
            raise RetryLaterError  # etcd has lost the queue, and this node is writing it back.
        converted = replace(record, arguments=converted_arguments(record.arguments))
        write = Put(entry.key, encode_record(converted))
        return Proposal([self._members.mirror.unchanged(entry.key)], [write])

    def _served_queue(self, queue_id: int) -> Queue:
        queue = self._replication.forwarding.all_queues.get(queue_id)
        if queue is None:
            raise not_found("the queue has been deleted")
        if not queue.is_local():
            raise precondition_failed(f"{queue.description()} has no leader now; try again")
        return queue


def _require_movable(queue: Queue, node: str) -> None:
    require_replicable(queue, "move")
    policy = replication_policy_of(queue)
    if queue.options.quorum:
        raise _cannot_move(queue, "it is a quorum queue, so add and delete members instead")
    if queue.stream is not None:
        raise _cannot_move(queue, "it is a stream, so add and delete replicas instead")
    if policy is not None and policy.nodes is not None and node not in policy.nodes:
        raise _cannot_move(queue, f"the 'ha-params' of its policy do not name node '{node}'")


def _cannot_move(queue: Queue, cause: str) -> RefusalError:
    return precondition_failed(f"cannot move {queue.description()}: {cause}")


def _body_bytes(queue: Queue) -> int:
    ready = sum(subqueue.ready_bytes for subqueue in queue.backlog.subqueues.values())
    return ready + queue.unacked_bytes
