"""Deleting exchanges. Whether one is unused depends on what other nodes hold."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.cluster.definitions.keys import binding_key
from leveret.cluster.definitions.local_records import is_transient_queue
from leveret.cluster.definitions.proposer import Plan
from leveret.cluster.definitions.queue_deletions import QueueDeletions
from leveret.cluster.errors import PeerDownError
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.peer import Peer
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_RETRY_SECONDS = 1.0
_LEADER_POLL_SECONDS = 0.02
_CASCADE_DEPTH_AWAITED = 8


class ExchangeDeletions:
    def __init__(
        self, registry: ClusterRegistry, traffic: Forwarding, deletions: QueueDeletions
    ) -> None:
        self._registry = registry
        self._members = registry.members
        self._traffic = traffic
        self._deletions = deletions
        self._unused: set[Exchange] = set()  # Auto-delete exchanges that are being deleted.
        self._first_attempts: set[Future] = set()
        self._members.handle("exchange.waiting", int, self._count_waiting, in_step=True)
        for topic, if_unused in (("exchange.delete", False), ("exchange.delete_unused", True)):
            self._members.handle(topic, int, partial(self._on_delete, if_unused), in_step=True)

    async def delete(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> None:
        """Delete an exchange on every node.

        With `if_unused`, a delayed exchange needs a leader, for which this waits up to a lease.
        """
        room, deadline = exchange.delay_queue, self._members.now() + self._members.timing.lease
        while not exchange.deleted:
            try:
                return await self._try_to_delete(vhost, exchange, if_unused)
            except (RefusalError, PeerDownError) as error:
                is_unserved = isinstance(error, PeerDownError) or error.code == ReplyCode.NOT_FOUND
                if not (
                    is_unserved and room and room.is_replicated and self._members.now() < deadline
                ):
                    raise
            await asyncio.sleep(_LEADER_POLL_SECONDS)

    async def _try_to_delete(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> None:
        room = exchange.delay_queue
        if room is None:
            await self._delete(vhost, exchange, self._plan(vhost, exchange, if_unused))
        elif room.remote is None:
            await self._delete_here(room, if_unused)
        elif if_unused:
            await self._ask_to_delete(exchange, room)
        else:
            # Its leader first sends on what is due. It can be deleted without a leader too.
            with contextlib.suppress(RefusalError, PeerDownError):
                revision = await self._members.call(
                    room.owner_node, "exchange.delete", room.id, int
                )
                await self._members.wait_applied(revision)
            await self._delete(vhost, exchange, self._plan(vhost, exchange, False))

    def on_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """Every node tries, since the one that removed the last binding may have died."""
        if exchange not in self._unused and self._is_unused(vhost, exchange):
            self._unused.add(exchange)
            attempt = self._registry.proposer.start(self._delete_unused(vhost, exchange))
            self._first_attempts.add(attempt)
            attempt.then(partial(self._first_attempts.discard, attempt))

    async def wait_for_auto_deletes(self) -> None:
        """Later attempts are not awaited, or without etcd they would hold up temporary queues."""
        for _ in range(_CASCADE_DEPTH_AWAITED):
            for attempt in list(self._first_attempts):
                await self._registry.wait(attempt)

    async def _ask_to_delete(self, exchange: Exchange, room: Queue) -> None:
        """Have the leader delete an unused delayed exchange, since only it knows what waits."""
        members, plan = self._members, self._plan(room.vhost, exchange, True)
        try:
            revision = await members.call(room.owner_node, "exchange.delete_unused", room.id, int)
        except RefusalError as refusal:
            if refusal.code == ReplyCode.PRECONDITION_FAILED:  # A link does not carry the cause.
                refusal.because("in_use")
            if refusal.code != ReplyCode.NOT_IMPLEMENTED:
                raise
            # That node runs an earlier release, and can only count.
            if await members.call(room.owner_node, "exchange.waiting", room.id, int):
                raise precondition_failed(f"{exchange.description} in use").because(
                    "in_use"
                ) from None
            await self._delete(room.vhost, exchange, plan)
        else:
            await members.wait_applied(revision)

    async def _on_delete(self, if_unused: bool, peer: Peer, room_id: int) -> int:
        if room_id in self._traffic.all_queues:
            await self._delete_here(self._served(room_id), if_unused)
        return self._members.mirror.revision

    async def _count_waiting(self, peer: Peer, room_id: int) -> int:
        """Count a delayed exchange's messages for a node of an earlier release.

        That node does not ask again, so this waits for a change of leader to end.
        """
        room = self._traffic.all_queues.get(room_id)
        deadline = self._members.now() + self._members.timing.request_timeout
        while room and not room.deleted and room.remote and self._members.now() < deadline:
            await asyncio.sleep(_LEADER_POLL_SECONDS)
        return 0 if room is None or room.deleted else self._served(room_id).unreleased()

    def _served(self, room_id: int) -> Queue:
        room = self._traffic.all_queues[room_id]
        if room.remote is not None:
            raise not_found(f"{room.description()} has changed its leader")
        return room

    async def _delete_here(self, room: Queue, if_unused: bool) -> None:
        """Delete a delayed exchange. With `if_unused`, it takes no message meanwhile."""
        exchange = room.delayed_exchange
        if exchange is None or room.deleted:
            return
        deletion = room.pending_delete
        if deletion is None:
            if if_unused and (exchange.bindings or room.unreleased()):
                raise precondition_failed(f"{exchange.description} in use").because("in_use")
            plan = self._deletions.in_this_epoch(room, self._plan(room.vhost, exchange, if_unused))
            agreement = self._delete(room.vhost, exchange, plan)
            deletion = self._deletions.begin(room, agreement, if_unused)
        await self._registry.wait(deletion)

    def _plan(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> Plan:
        return partial(self._registry.plans.delete_exchange, vhost, exchange, if_unused)

    async def _delete(self, vhost: VirtualHost, exchange: Exchange, plan: Plan) -> None:
        registry = self._registry
        bindings = [b for b in exchange.bindings.values() if not is_transient_queue(b.destination)]
        await registry.proposer.propose(plan)
        if bindings:
            doomed = [binding_key(vhost.name, binding) for binding in bindings]
            registry.proposer.start(registry.delete_keys(doomed))

    def _is_unused(self, vhost: VirtualHost, exchange: Exchange) -> bool:
        is_over = exchange.deleted or vhost.deletion is not None or vhost.broker.stopping
        return not is_over and not exchange.bindings

    async def _delete_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        # A running node that this one does not hear may have bound a temporary queue to it.
        if all(peer.has_initial_state for peer in self._members.peers.values() if peer.is_live):
            with contextlib.suppress(RefusalError, PeerDownError):
                await self._try_to_delete(vhost, exchange, True)
        if self._is_unused(vhost, exchange):
            self._members.spawn(self._try_later(vhost, exchange))
        else:
            self._unused.remove(exchange)

    async def _try_later(self, vhost: VirtualHost, exchange: Exchange) -> None:
        await asyncio.sleep(_RETRY_SECONDS)
        if self._is_unused(vhost, exchange):
            await self._delete_unused(vhost, exchange)
        else:
            self._unused.remove(exchange)
