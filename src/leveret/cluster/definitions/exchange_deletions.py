"""Deletes exchanges in a cluster, where only all nodes together know whether one is unused.

A delayed exchange is deleted by the node that holds its messages, like a queue.
"""

import asyncio
import contextlib
from functools import partial

from leveret.broker.definitions.topology_events import UNUSED_EXCHANGE, emit_exchange_deleted
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange, delayed_exchange_of
from leveret.cluster.definitions.barrier import ChangeBarrier
from leveret.cluster.definitions.keys import binding_key, exchange_key
from leveret.cluster.definitions.local_records import is_transient_queue
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import Plan, Proposer
from leveret.cluster.definitions.queue_deletions import QueueDeletions
from leveret.cluster.definitions.reservations import Intent, Purpose
from leveret.cluster.definitions.temporary_changes import (
    TemporaryChanges,
    is_temporary_exchange,
)
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer

_DELETE = "exchange.delete"
_DELETE_IF_UNUSED = "exchange.delete_unused"
# Release 0.1 knows neither of those. It asks for a count, and proposes the deletion itself.
_COUNT_DELAYED = "exchange.waiting"
_RETRY_SECONDS = 1.0
_LEADER_POLL_SECONDS = 0.02
_COUNT_SECONDS = 1.0


class ExchangeDeletions:
    """Deletes exchanges at a client's request, and by auto-delete."""

    def __init__(
        self,
        *,
        members: Members,
        proposer: Proposer,
        plans: Plans,
        changes: TemporaryChanges,
        barrier: ChangeBarrier,
        queue_deletions: QueueDeletions,
        queues_by_id: dict[int, Queue],
    ) -> None:
        self._members = members
        self._proposer = proposer
        self._plans = plans
        self._changes = changes
        self._barrier = barrier
        self._queue_deletions = queue_deletions
        self._queues_by_id = queues_by_id
        self._auto_deleting: dict[Exchange, VirtualHost] = {}
        for topic, if_unused in ((_DELETE, False), (_DELETE_IF_UNUSED, True)):
            handler = partial(self._on_peer_request, if_unused=if_unused)
            members.handle(topic, int, handler, after_metadata=True)
        members.handle(_COUNT_DELAYED, int, self._on_count_request, after_metadata=True)

    async def delete(self, exchange: Exchange, *, if_unused: bool) -> None:
        """Delete an exchange on every node.

        With `if_unused`, a delayed exchange needs a leader, for which this waits up to a lease.
        """
        queue = exchange.delay_queue
        deadline = self._members.now() + self._members.timing.node_lease
        if queue is not None and not queue.is_local():  # The count is for the deletion's event.
            with contextlib.suppress(RefusalError, PeerDownError, TimeoutError):
                async with asyncio.timeout(_COUNT_SECONDS):
                    count = await self._members.call(
                        queue.owner_node, _COUNT_DELAYED, queue.id, int
                    )
                exchange.delayed_elsewhere = count
        while not exchange.deleted:
            try:
                return await self._try_to_delete(exchange, if_unused=if_unused)
            except (RefusalError, PeerDownError) as error:
                no_leader = isinstance(error, PeerDownError) or error.code == ReplyCode.NOT_FOUND
                may_get_leader = queue is not None and queue.is_replicated
                if not (no_leader and may_get_leader and self._members.now() < deadline):
                    raise
            await asyncio.sleep(_LEADER_POLL_SECONDS)

    async def keep(self, exchange: Exchange) -> None:
        """Stop any auto-delete that a node began before it had the exchange's newest binding."""

        def require_exists() -> bool:
            if exchange.deleted:
                raise not_found(f"no {exchange.description}")
            return True

        require_exists()
        plan = partial(self._plans.touch_exchange, exchange)
        if is_temporary_exchange(exchange):
            intent = _intent(Purpose.KEEP, exchange)
            await self._changes.commit(intent, plan, require_exists, change=lambda: None)
        else:
            await self._proposer.propose(plan)

    def on_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """Begin an auto-delete. This runs on every node, in case the unbinding node dies."""
        if exchange not in self._auto_deleting and _is_unused(vhost, exchange):
            self._auto_deleting[exchange] = vhost
            # Only the first attempt holds up the barrier. Otherwise transient queues, which need
            # no etcd, could not be declared while etcd is down.
            self._barrier.include(self._proposer.start(self._auto_delete(vhost, exchange)))

    async def _try_to_delete(self, exchange: Exchange, *, if_unused: bool) -> None:
        queue = exchange.delay_queue
        plan = partial(self._plans.delete_exchange, exchange, if_unused=if_unused)
        if queue is None:
            await self._propose(exchange, plan, if_unused=if_unused)
        elif queue.is_local():
            await self._delete_as_owner(queue, if_unused=if_unused)
        elif if_unused:  # Only the owner knows whether messages wait.
            try:
                return await self._ask_owner(queue, _DELETE_IF_UNUSED)
            except RefusalError as refusal:
                if refusal.code != ReplyCode.NOT_IMPLEMENTED:
                    raise
            if await self._members.call(queue.owner_node, _COUNT_DELAYED, queue.id, int):
                raise precondition_failed(f"{exchange.description} in use").because("in_use")
            await self._propose(exchange, plan)
        else:
            # The owner would first send on the messages that are due, but it is not required.
            with contextlib.suppress(RefusalError, PeerDownError):
                await self._ask_owner(queue, _DELETE)
            await self._propose(exchange, plan)

    async def _ask_owner(self, delay_queue: Queue, topic: str) -> None:
        try:
            revision = await self._members.call(delay_queue.owner_node, topic, delay_queue.id, int)
        except RefusalError as refusal:
            if refusal.code == ReplyCode.PRECONDITION_FAILED:  # A link does not carry the cause.
                refusal.because("in_use")
            raise
        await self._members.wait_applied(revision)

    async def _on_peer_request(self, peer: Peer, queue_id: int, *, if_unused: bool) -> int:
        """Delete a delayed exchange, and return a revision of etcd in which it is gone."""
        queue = self._queues_by_id.get(queue_id)
        if queue is not None:
            _require_local(queue)
            await self._delete_as_owner(queue, if_unused=if_unused)
        return self._members.mirror.revision

    async def _on_count_request(self, peer: Peer, queue_id: int) -> int:
        """Count a delayed exchange's messages for a node that is about to delete it.

        That node does not ask again, so this waits for a change of leader to end.
        """
        deadline = self._members.now() + self._members.timing.request_timeout
        while (queue := self._queues_by_id.get(queue_id)) is not None and not queue.deleted:
            if queue.is_local() or self._members.now() >= deadline:
                _require_local(queue)
                return queue.delayed_or_outgoing()
            await asyncio.sleep(_LEADER_POLL_SECONDS)
        return 0

    async def _delete_as_owner(self, delay_queue: Queue, *, if_unused: bool) -> None:
        """Delete a delayed exchange. With `if_unused`, it takes no message meanwhile."""
        exchange = delayed_exchange_of(delay_queue)
        if exchange is None or delay_queue.deleted:
            return
        deletion = delay_queue.pending_delete
        if deletion is None:
            if if_unused:
                exchange.require_unused()
            plan = partial(self._plans.delete_exchange, exchange, if_unused=if_unused)
            proposal = self._propose(
                exchange, self._queue_deletions.in_this_epoch(delay_queue, plan)
            )
            deletion = self._queue_deletions.begin(delay_queue, proposal, seal=if_unused)
        await self._proposer.wait(deletion)

    async def _propose(self, exchange: Exchange, plan: Plan, *, if_unused: bool = False) -> None:
        """Commit the deletion, and then remove the exchange's bindings in the background."""
        bindings = list(exchange.bindings.values())
        # Every node tries to auto-delete it, and the one that succeeds emits that.
        vhost = self._auto_deleting.get(exchange)
        if await self._commit(exchange, plan, if_unused=if_unused) and vhost is not None:
            exchange.note_deleter(exchange.deleted_by or UNUSED_EXCHANGE)
            emit_exchange_deleted(vhost, exchange)
        binding_keys = [
            binding_key(exchange.vhost_name, binding)
            for binding in bindings
            if not is_transient_queue(binding.destination)
        ]
        if binding_keys:
            self._proposer.start(self._proposer.delete_keys(binding_keys))

    async def _commit(self, exchange: Exchange, plan: Plan, *, if_unused: bool) -> bool:
        def is_still_needed() -> bool:
            if if_unused and not exchange.deleted:
                exchange.require_unused()
            return not exchange.deleted

        intent = _intent(Purpose.DELETE, exchange)
        bound = (binding.destination for binding in exchange.bindings.values())
        if not is_temporary_exchange(exchange) or not all(map(is_transient_queue, bound)):
            return await self._changes.propose(intent, plan)
        delete = partial(self._changes.provisional.delete, intent.key, exchange.id)
        return await self._changes.commit(intent, plan, is_still_needed, delete)

    async def _auto_delete(self, vhost: VirtualHost, exchange: Exchange) -> None:
        # A running node that this one has not heard from may have bound a transient queue to it.
        if all(peer.has_initial_state for peer in self._members.peers.values() if peer.is_live):
            with contextlib.suppress(RefusalError, PeerDownError):
                await self._try_to_delete(exchange, if_unused=True)
        if _is_unused(vhost, exchange):
            self._members.spawn(self._auto_delete_later(vhost, exchange))
        else:
            del self._auto_deleting[exchange]

    async def _auto_delete_later(self, vhost: VirtualHost, exchange: Exchange) -> None:
        await asyncio.sleep(_RETRY_SECONDS)
        if _is_unused(vhost, exchange):
            await self._auto_delete(vhost, exchange)
        else:
            del self._auto_deleting[exchange]


def _intent(purpose: Purpose, exchange: Exchange) -> Intent:
    return Intent(purpose, exchange_key(exchange.vhost_name, exchange.name), exchange.id)


def _require_local(delay_queue: Queue) -> None:
    if not delay_queue.is_local():
        raise not_found(f"{delay_queue.description()} has changed its leader")


def _is_unused(vhost: VirtualHost, exchange: Exchange) -> bool:
    is_going = exchange.deleted or vhost.deletion is not None or vhost.context.stopping
    return not is_going and not exchange.bindings
