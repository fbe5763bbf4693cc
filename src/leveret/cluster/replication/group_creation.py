"""Makes a queue replicated: when it is declared, or later, with the messages that it has.

Replicas are durable before etcd lists them as in sync. So for a while a replica exists whose group
does not, and a crash or a failed declare can leave it so. Such a replica is called unattached.
"""

import asyncio
import contextlib
import logging
from functools import partial

import msgspec

from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.records import QueueRecord
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.placement import policy_for
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import CreatedAt, Put, Unchanged
from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup
from leveret.cluster.replication.placement import choose_placement
from leveret.cluster.replication.replicas import create_replica
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.replication_policy import BY_MAJORITY, parse_replication_policy
from leveret.cluster.restore.orphans import (
    OrphanedQueues,
    has_own_messages,
    has_replica_with_messages,
)

_LEASES_UNTIL_ABANDONED = 30
_CONVERSION_RETRY_SECONDS = 0.2
_CREATE_TOPIC = "replication.create"
_CREATE_STREAM_TOPIC = "replication.create_stream"

_log = logging.getLogger("leveret.replication")


class GroupCreation:
    """Creates first replicas and first groups, and keeps the replicas that are unattached."""

    def __init__(
        self, registry: ClusterRegistry, all_queues: dict[int, Queue], orphans: OrphanedQueues
    ) -> None:
        self._orphans = orphans
        self._registry = registry
        self._broker = registry.broker
        self._members = registry.members
        self._groups = registry.groups
        self._all_queues = all_queues
        self.unattached: dict[int, list[StoredReplica]] = {}  # By queue id, oldest first.
        self._converting_ids: set[int] = set()
        for topic in (_CREATE_TOPIC, _CREATE_STREAM_TOPIC):
            self._members.handle(topic, tuple[int, int], partial(self._on_create, topic))
        registry.prepare_replicas = self._prepare_replicas

    # A new queue

    async def _prepare_replicas(
        self, vhost: VirtualHost, declared: QueueRecord | Exchange
    ) -> Put | None:
        """Create the empty replicas of a new queue or delayed exchange, if it is to have any.

        Return the write of its first group, for the transaction that declares it.
        """
        if isinstance(declared, QueueRecord):
            kind, owner, definition = "queue", declared.owner_node, policy_for(vhost, declared)
            policy = parse_replication_policy(declared.name, declared.arguments, definition)
        else:
            kind, owner = "exchange", self._members.local_name
            has_queue = declared.type == DELAYED_EXCHANGE_TYPE and declared.stored
            policy = BY_MAJORITY if has_queue else None
        if policy is None:
            return None
        if policy.is_stream and self._broker.scheduler.peer_clocks.may_be_outdated():
            raise precondition_failed(
                f"cannot declare stream '{declared.name}' until every node of the cluster runs"
                " this release, or has been forgotten"
            )
        target = choose_placement(self._members, declared.id, policy, owner, None)
        minimum = target.minimum_for(len(target.nodes))
        topic = _CREATE_STREAM_TOPIC if policy.is_stream else _CREATE_TOPIC
        ids = declared.id, vhost.record.id
        in_sync = await self._create_on_all(target.nodes, minimum, topic, ids)
        if len(in_sync) < minimum:
            raise RefusalError(
                ReplyCode.INTERNAL_ERROR,
                f"cannot declare {kind} '{declared.name}': it needs {minimum} of the nodes"
                f" {', '.join(target.nodes)}, and {len(in_sync)} can be reached",
            )
        leader = owner if owner in in_sync.values() else next(iter(in_sync.values()))
        peer = self._members.peers.get(leader)
        group = ReplicaGroup(
            epoch=1,
            leader=leader,
            boot_id=self._members.boot_id if peer is None else peer.boot_id,
            nodes=target.nodes,
            in_sync=in_sync,
            minimum=minimum,
            epoch_start=EPOCH_GAP,
        )
        return Put(keys.group_key(vhost.name, declared.id), msgspec.json.encode(group))

    async def _create_on_all(
        self, nodes: tuple[str, ...], minimum: int, topic: str, ids: tuple[int, int]
    ) -> dict[int, str]:
        """Return the new replicas with their nodes. Silent nodes are awaited only if needed."""
        peers = self._members.peers
        calls = {node: asyncio.create_task(self._create_on(node, topic, ids)) for node in nodes}
        try:
            while True:
                answers = [(call.result(), node) for node, call in calls.items() if call.done()]
                created = {replica_id: node for replica_id, node in answers if replica_id}
                awaited = {node: call for node, call in calls.items() if not call.done()}
                are_silent = all(node in peers and peers[node].is_silent for node in awaited)
                if not awaited or (are_silent and len(created) >= minimum):
                    return created
                await asyncio.wait(
                    awaited.values(),
                    timeout=self._members.timing.heartbeat_interval / 4,
                    return_when=asyncio.FIRST_COMPLETED,
                )
        finally:
            for call in calls.values():
                call.cancel()

    async def _create_on(self, node: str, topic: str, ids: tuple[int, int]) -> int | None:
        """Have a node create an empty replica. Return its id, or None if the node is silent."""
        with contextlib.suppress(PeerDownError, TimeoutError):
            async with asyncio.timeout(self._members.timing.silence_timeout):
                if node == self._members.local_name:
                    return await self._on_create(topic, None, ids)
                return await self._members.call(node, topic, ids, int)
        return None

    async def _on_create(self, topic: str, peer: Peer | None, ids: tuple[int, int]) -> int:
        queue_id, vhost_id = ids
        replica = create_replica(self._broker, queue_id, vhost_id, topic == _CREATE_STREAM_TOPIC)
        self.add_unattached(replica)
        self._discard_later(queue_id)
        await self._registry.wait(self._broker.record_store.committed())
        return replica.id

    # An existing queue

    def convert(self, queue: Queue) -> None:
        """Begin to replicate a queue of this node. Its messages become the first replica."""
        if queue.id not in self._converting_ids and queue.down_reason is None:
            self._converting_ids.add(queue.id)
            self._members.spawn(self._convert(queue))

    def keep_messages_for_recovery(self, queue: Queue, group: ReplicaGroup) -> None:
        """Turn a queue that is unreplicated here into a replica, which may prove the newest.

        An empty one counts only on a member. Elsewhere it may have just been written back by a node
        that has yet to join, and would be elected in place of that node's replica.
        """
        is_member = self._members.local_name in group.nodes
        is_candidate = (is_member and queue.is_local()) or has_own_messages(self._broker, queue)
        if is_candidate and queue.id not in self._broker.replica_records:
            self._add_own_messages(queue)

    def keep_messages_from_backup(self, queue: Queue) -> None:
        """Turn the messages that a queue had before it was replicated into a replica.

        Only an old copy of the disk has such messages. They may be all that is left of the queue.
        """
        if queue.id not in self._broker.replica_records and has_own_messages(self._broker, queue):
            self._add_own_messages(queue)
            self.unattached[queue.id][-1].set_restored(is_restored=True)

    def _add_own_messages(self, queue: Queue) -> None:
        vhost_id, is_stream = vhost_of(queue).record.id, queue.stream is not None
        self.add_unattached(create_replica(self._broker, queue.id, vhost_id, is_stream, queue.id))

    async def _convert(self, queue: Queue) -> None:
        registry = self._registry

        def needs_group() -> bool:
            return not queue.deleted and queue.id not in self._groups

        # The revision that declares the queue may hold its group too.
        await registry.proposer.wait_until_applied()
        if needs_group():
            if queue.id not in self.unattached:
                self._add_own_messages(queue)
            replica = self.unattached[queue.id][-1]
            await registry.wait(self._broker.record_store.committed())
            while needs_group():
                with contextlib.suppress(RefusalError):
                    await registry.proposer.propose(partial(self._plan_conversion, queue, replica))
                await asyncio.sleep(0 if queue.id in self._groups else _CONVERSION_RETRY_SECONDS)
            if queue.deleted:
                await registry.applier.wait_for_removals()
                self._discard(queue.id)
        self._converting_ids.discard(queue.id)

    def _plan_conversion(self, queue: Queue, replica: StoredReplica) -> Proposal | None:
        """Return the write of a group with this node alone, which its leader then grows."""
        members, vhost, exchange = self._members, queue.vhost.name, queue.delayed_exchange
        group_key = keys.group_key(vhost, queue.id)
        if exchange is None:
            definition_key = keys.queue_key(vhost, queue.name)
        else:
            definition_key = keys.exchange_key(vhost, exchange.name)
        definition = members.mirror.entries.get(definition_key)
        if queue.deleted or definition is None or group_key in members.mirror.entries:
            return None
        group = ReplicaGroup(
            epoch=0,  # So the key in forwarded frames, the id plus the epoch, stays the same.
            leader=members.local_name,
            boot_id=members.boot_id,
            nodes=(members.local_name,),
            in_sync={replica.id: members.local_name},
            minimum=1,
            epoch_start=replica.highest_position() + EPOCH_GAP,
        )
        return Proposal(
            [Unchanged(group_key, 0), CreatedAt(definition_key, definition.create_revision)],
            [Put(group_key, msgspec.json.encode(group))],
        )

    # Unattached replicas

    def add_unattached(self, replica: StoredReplica) -> None:
        self.unattached.setdefault(replica.record.queue_id, []).append(replica)

    def reconcile_unattached(self) -> None:
        """Decide, at the node's start, what becomes of each replica whose group etcd lacks.

        A replica with messages is deleted only if etcd orders that, never because a key is absent.
        """
        for queue_id, replicas in list(self.unattached.items()):
            record, queue = replicas[0].record, self._all_queues.get(queue_id)
            if queue is not None and (queue.deleted or queue.vhost.is_being_deleted()):
                queue = None
            if queue is not None and any(replica.index >= EPOCH_GAP for replica in replicas):
                self._orphans.write_back_group(queue)  # It has had a group before.
            elif queue is not None and record.backlog_id == queue_id:
                self.convert(queue)  # A crash has interrupted its conversion.
            elif any(map(self._orphans.has_drop_order, (queue_id, record.vhost_id))):
                self._discard(queue_id)
            elif not has_replica_with_messages(self._broker, queue_id):
                self._discard_later(queue_id)
            else:
                _log.warning("Keeping a replica of a queue that etcd does not know (%x).", queue_id)

    def _discard_later(self, queue_id: int) -> None:
        """Discard a queue's replicas if they are still unattached when its declare must be over."""
        wait_ms = round(1000 * _LEASES_UNTIL_ABANDONED * self._members.timing.node_lease)
        self._broker.scheduler.sleep(wait_ms).then(partial(self._discard, queue_id))

    def _discard(self, queue_id: int) -> None:
        if not self._broker.stopping:
            for replica in self.unattached.pop(queue_id, []):
                replica.discard()
