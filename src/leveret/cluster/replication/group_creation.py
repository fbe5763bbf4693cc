"""How a queue comes to be replicated: when it is declared, or later with its messages."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.queue import Queue
from leveret.broker.records import QueueRecord
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.placement import policy_for
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import CreatedAt, Put, Unchanged
from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup
from leveret.cluster.replication.placement import (
    BY_MAJORITY,
    choose_placement,
    parse_replication_policy,
)
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.restore.orphans import has_messages

if TYPE_CHECKING:
    from leveret.cluster.replication.replication import Replication

_LEASES_UNTIL_ABANDONED = 30

_log = logging.getLogger("leveret.replication")


class GroupCreation:
    def __init__(self, replication: Replication) -> None:
        self._replication = replication
        self._broker = replication.broker
        self._members = replication.members
        self._converting: set[int] = set()
        self._members.handle("replication.create", tuple[int, int], self._on_create)
        replication.registry.prepare_replicas = self._prepare

    def convert(self, queue: Queue) -> None:
        """Its messages here become the first copy, from which the others are filled."""
        if queue.id not in self._converting and queue.down_reason is None:
            self._converting.add(queue.id)
            self._members.spawn(self._convert(queue))

    def offer_own_messages(self, queue: Queue) -> None:
        """Turn an unreplicated queue of this node into a copy, which may prove the newest."""
        if queue.remote is None and queue.id not in self._broker.replica_records:
            copy = StoredReplica.create(self._broker, queue.id, queue.vhost.record.id, queue.id)
            self._replication.keep_idle(copy)

    def sweep(self, stateless: dict[int, list[StoredReplica]]) -> None:
        """At the start. A copy with messages is deleted on an order, never for want of a key."""
        orders = self._members.mirror.entries
        for queue_id, copies in list(stateless.items()):
            record, queue = copies[0].record, self._replication.traffic.all_queues.get(queue_id)
            owners = (queue_id, record.vhost_id)
            is_kept = queue is not None and not queue.deleted and queue.vhost.deletion is None
            if queue is not None and is_kept and any(copy.index >= EPOCH_GAP for copy in copies):
                self._replication.registry.orphans.write_back_group(queue)
            elif queue is not None and is_kept and record.backlog_id == queue_id:
                self.convert(queue)  # A crash has cut that short.
            elif any(keys.drop_key(self._members.local_name, owner) in orders for owner in owners):
                self._discard(queue_id)
            elif not any(has_messages(copy.backlog) for copy in copies):
                self._discard_unless_used(queue_id)
            else:
                _log.warning("Keeping a copy of a queue that etcd does not know (%x).", queue_id)

    async def _prepare(self, vhost: VirtualHost, new: QueueRecord | Exchange) -> Put | None:
        """The empty copies are durable before etcd lists them."""
        if isinstance(new, QueueRecord):
            home, wish = (
                new.home,
                parse_replication_policy(new.name, new.arguments, policy_for(vhost, new)),
            )
        else:
            has_room = new.type == DELAYED_EXCHANGE_TYPE and new.stored
            home, wish = self._members.local_name, BY_MAJORITY if has_room else None
        if wish is None:
            return None
        shape = choose_placement(self._members, new.id, wish, home, None)
        made = await asyncio.gather(*[self._create_on(node, new.id, vhost) for node in shape.nodes])
        in_sync = {
            copy_id: node for copy_id, node in zip(made, shape.nodes, strict=True) if copy_id
        }
        minimum = shape.minimum_for(len(shape.nodes))
        if len(in_sync) < minimum:
            kind = "queue" if isinstance(new, QueueRecord) else "exchange"
            raise RefusalError(
                ReplyCode.INTERNAL_ERROR,
                f"cannot declare {kind} '{new.name}': it needs {minimum} of the nodes"
                f" {', '.join(shape.nodes)}, and {len(in_sync)} can be reached",
            )
        leader = home if home in in_sync.values() else next(iter(in_sync.values()))
        peer = self._members.peers.get(leader)
        boot_id = self._members.boot_id if peer is None else peer.boot_id
        group = ReplicaGroup(1, leader, boot_id, shape.nodes, in_sync, minimum, EPOCH_GAP)
        return Put(keys.state_key(vhost.name, new.id), msgspec.json.encode(group))

    async def _create_on(self, node: str, queue_id: int, vhost: VirtualHost) -> int:
        """The id of the copy, or 0."""
        ids = queue_id, vhost.record.id
        with contextlib.suppress(PeerDownError, TimeoutError):
            async with asyncio.timeout(self._members.timing.silence_timeout):
                if node == self._members.local_name:
                    return await self._on_create(None, ids)
                return await self._members.call(node, "replication.create", ids, int)
        return 0

    async def _on_create(self, peer: Peer | None, ids: tuple[int, int]) -> int:
        copy = StoredReplica.create(self._broker, *ids)
        self._replication.keep_idle(copy)
        self._discard_unless_used(ids[0])
        await self._replication.registry.wait(self._broker.store.journal.committed())
        return copy.id

    def _discard_unless_used(self, queue_id: int) -> None:
        wait_ms = round(1000 * _LEASES_UNTIL_ABANDONED * self._members.timing.lease)
        self._broker.scheduler.sleep(wait_ms).then(partial(self._discard, queue_id))

    def _discard(self, queue_id: int) -> None:
        for copy in [] if self._broker.stopping else self._replication.take_copies(queue_id):
            copy.discard()

    async def _convert(self, queue: Queue) -> None:
        replication, registry = self._replication, self._replication.registry
        await (
            registry.proposer.wait_until_applied()
        )  # Its state may be in the revision that declares it.
        if not queue.deleted and queue.id not in replication.groups:
            if not replication.idle_copies(queue.id):
                vhost_id = queue.vhost.record.id
                replication.keep_idle(
                    StoredReplica.create(self._broker, queue.id, vhost_id, queue.id)
                )
            copy = replication.idle_copies(queue.id)[-1]
            await registry.wait(self._broker.store.journal.committed())
            while not queue.deleted and queue.id not in replication.groups:
                with contextlib.suppress(RefusalError):
                    await registry.proposer.propose(partial(self._plan_conversion, queue, copy))
                await asyncio.sleep(0 if queue.id in replication.groups else 0.2)
            if queue.deleted:
                await registry.applier.wait_for_removals()
                self._discard(queue.id)
        self._converting.discard(queue.id)

    def _plan_conversion(self, queue: Queue, copy: StoredReplica) -> Proposal | None:
        members, vhost = self._members, queue.vhost.name
        exchange, key = queue.delayed_exchange, keys.state_key(vhost, queue.id)
        if queue.deleted or key in members.mirror.entries:
            return None
        owner_key = (
            keys.exchange_key(vhost, exchange.name)
            if exchange
            else keys.queue_key(vhost, queue.name)
        )
        owner = members.mirror.entries.get(owner_key)
        if owner is None:
            return None
        own, floor = members.local_name, copy.reach() + EPOCH_GAP
        group = ReplicaGroup(0, own, members.boot_id, (own,), {copy.id: own}, 1, floor)
        return Proposal(
            [Unchanged(key, 0), CreatedAt(owner_key, owner.create_revision)],
            [Put(key, msgspec.json.encode(group))],
        )
