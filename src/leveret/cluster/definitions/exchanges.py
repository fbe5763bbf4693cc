"""Deleting exchanges. Whether one is unused depends on what other nodes hold."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.exchange import Exchange
from leveret.broker.vhost import VirtualHost
from leveret.cluster.definitions.keys import binding_key
from leveret.cluster.definitions.records import is_temporary
from leveret.cluster.membership.peer import Peer
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.pending import Pending

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_RETRY_SECONDS = 1.0
_CASCADE_DEPTH_AWAITED = 8


class Exchanges:
    def __init__(self, registry: ClusterRegistry, traffic: Traffic) -> None:
        self._registry = registry
        self._members = registry.members
        self._traffic = traffic
        self._unused: set[Exchange] = set()  # Auto-delete exchanges that are being deleted.
        self._first_attempts: set[Pending] = set()
        self._members.handle("exchange.waiting", int, self._count_waiting, in_step=True)

    async def delete(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> None:
        room = exchange.waiting_room
        if if_unused and room is not None and room.remote is not None:
            waiting = await self._members.call(room.home, "exchange.waiting", room.id, int)
            if waiting:
                raise precondition_failed(f"{exchange.description} in use")
        await self._delete(vhost, exchange, if_unused)

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """Every node tries, since the one that removed the last binding may have died."""
        if exchange not in self._unused and self._is_due(vhost, exchange):
            self._unused.add(exchange)
            attempt = self._registry.proposer.start(self._delete_unused(vhost, exchange))
            self._first_attempts.add(attempt)
            attempt.then(partial(self._first_attempts.discard, attempt))

    async def unused_ones_gone(self) -> None:
        """Later attempts are not awaited, or without etcd they would hold up temporary queues."""
        for _ in range(_CASCADE_DEPTH_AWAITED):
            for attempt in list(self._first_attempts):
                await self._registry.wait(attempt)

    def _count_waiting(self, peer: Peer, room_id: int) -> int:
        room = self._traffic.queues.get(room_id)
        return 0 if room is None else room.delayed()

    async def _delete(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> None:
        registry = self._registry
        bindings = [b for b in exchange.bindings.values() if not is_temporary(b.destination)]
        await registry.proposer.agree(
            partial(registry.plans.delete_exchange, vhost, exchange, if_unused)
        )
        if bindings:
            doomed = [binding_key(vhost.name, binding) for binding in bindings]
            registry.proposer.start(registry.delete_keys(doomed))

    def _is_due(self, vhost: VirtualHost, exchange: Exchange) -> bool:
        is_over = exchange.deleted or vhost.deletion is not None or vhost.broker.stopping
        return not is_over and not exchange.bindings

    async def _delete_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        # A running node that this one does not hear may have bound a temporary queue to it.
        if all(peer.is_introduced for peer in self._members.peers.values() if peer.is_live):
            with contextlib.suppress(RefusalError):
                await self._delete(vhost, exchange, True)
        if self._is_due(vhost, exchange):
            self._members.spawn(self._try_later(vhost, exchange))
        else:
            self._unused.remove(exchange)

    async def _try_later(self, vhost: VirtualHost, exchange: Exchange) -> None:
        await asyncio.sleep(_RETRY_SECONDS)
        if self._is_due(vhost, exchange):
            await self._delete_unused(vhost, exchange)
        else:
            self._unused.remove(exchange)
