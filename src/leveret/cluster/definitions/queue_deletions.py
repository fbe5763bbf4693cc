"""Deleting queues. Its home does, since it alone knows whether one is empty or unused."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.ending import close, reopen
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.proposer import Plan
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.links.handshake import FORWARDING
from leveret.cluster.membership.peer import Peer
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_RETRY_SECONDS = 1.0


class QueueDeletions:
    def __init__(self, registry: ClusterRegistry, traffic: Forwarding) -> None:
        self._registry = registry
        self._members = registry.members
        self._traffic = traffic
        self._retrying: set[Queue] = set()
        self._automatic: set[Queue] = set()  # Those being deleted by auto-delete or `x-expires`.
        self._members.handle("queue.delete", int, self._on_delete, in_step=True)
        traffic.delete_leaderless = self._delete_leaderless

    def delete(self, queue: Queue, if_empty: bool) -> Future:
        """Until that is agreed it takes no consumer, and with `if_empty` no message."""
        registry = self._registry
        if queue.deleted or queue.vhost.deletion is not None:
            return Future(True)
        if queue.remote is not None:
            call = self._members.call(queue.owner_node, "queue.delete", queue.id, type(None))
            deletion = registry.proposer.start(call)
        elif not queue.stored:
            deletion = registry.transient_queues.delete(queue).join(registry.settled())
        elif queue.pending_delete is not None:
            deletion = queue.pending_delete
        else:
            plan = self.in_this_epoch(queue, partial(registry.plans.delete_queue, queue))
            deletion = self.begin(queue, self._delete_stored(queue, plan), if_empty)
        return registry.applier.until_vhost_deleted(queue.vhost, deletion)

    def delete_unused(self, queue: Queue) -> Future | None:
        """Delete a queue by auto-delete or `x-expires`. None if that is put off.

        A replicated queue may be in use on a node that its leader is out of touch with: consumers
        there are not cancelled, but wait for a leader. Nor does a stored queue expire while the
        clients of such a node cannot reach it.
        """
        if queue.remote is not None:
            return None
        may_be_wanted = queue.is_replicated or (queue.stored and not queue.auto_delete)
        if may_be_wanted and not self._can_reach_all_peers():
            self._try_later(queue, was_in_touch=False)
            return None
        is_first = queue.pending_delete is None
        deletion = self.delete(queue, False)
        if is_first and queue.pending_delete is not None:
            self._automatic.add(queue)
        return deletion

    def in_this_epoch(self, queue: Queue, plan: Plan) -> Plan:
        """Bind a plan to the epoch in which this node serves the queue now."""
        epoch = self._epoch_of(queue)
        return partial(self._registry.plans.as_leader, queue, epoch, plan)

    def begin(self, queue: Queue, deletion: Coroutine[Any, Any, None], if_empty: bool) -> Future:
        """Run the deletion of a stored queue, or of a delayed exchange, that this node serves."""
        ended = queue.pending_delete = self._registry.proposer.start(
            self._after(close(queue), deletion)
        )
        if if_empty:
            _seal(queue, True)
        ended.then(partial(self._after_deletion, queue, ended))
        return ended

    async def _after(self, closed: Future, deletion: Coroutine[Any, Any, None]) -> None:
        with closing(deletion):
            await self._registry.wait(closed)
            await deletion

    def _delete_leaderless(self, queue: Queue) -> Future:
        plan = partial(self._registry.plans.delete_queue, queue)
        deletion = self._registry.proposer.start(self._delete_stored(queue, plan))
        return self._registry.applier.until_vhost_deleted(queue.vhost, deletion)

    async def _on_delete(self, peer: Peer, queue_id: int) -> None:
        queue = self._traffic.local_queues.get(queue_id)
        if queue is not None:
            await self._registry.wait(self.delete(queue, False))

    async def _delete_stored(self, queue: Queue, plan: Plan) -> None:
        registry = self._registry
        await registry.proposer.propose(plan)
        ending = queue.vhost.removals.in_progress.get((True, queue.name))
        if ending is not None:  # Its last dead letters are on their way.
            await registry.wait(ending)
        await registry.wait(registry.settled())

    def _after_deletion(self, queue: Queue, ended: Future) -> None:
        was_automatic, failure, queue.pending_delete = queue in self._automatic, ended.error, None
        self._automatic.discard(queue)
        if queue.deleted or self._registry.broker.stopping:
            return
        reopen(queue)
        if (
            was_automatic
            and isinstance(failure, RefusalError)
            and failure.code == ReplyCode.INTERNAL_ERROR
        ):
            # It timed out and may yet go through, so no consumer may come until it cannot.
            proposer = self._registry.proposer
            plan = partial(self._registry.plans.touch_queue, queue)
            queue.pending_delete = proposer.start(proposer.propose_until_done(plan))
            queue.pending_delete.then(partial(self._after_deletion, queue, queue.pending_delete))
            return
        if queue.is_sealed and queue.down_reason is None:
            self._members.spawn(self._unseal(queue))
        self._try_later(queue, was_in_touch=True)

    async def _unseal(self, queue: Queue) -> None:
        """A deletion that timed out may yet go through, and it was meant for an empty queue."""
        await self._registry.proposer.propose_until_done(
            partial(self._registry.plans.touch_queue, queue)
        )
        if queue.pending_delete is None and not queue.deleted:
            _seal(queue, False)

    def _epoch_of(self, queue: Queue) -> int:
        """The queue's epoch. An unreplicated one has 0, in which it begins if it gains copies."""
        group = self._registry.groups.get(queue.id)
        return 0 if group is None else group.epoch

    def _can_reach_all_peers(self) -> bool:
        """Whether every running node has heard from this one lately, and can reach its queues."""
        now, members = self._members.now(), self._members
        return members.pause_reason is None and all(
            FORWARDING in peer.data_links
            and now - peer.heartbeat.echo < peer.timing.silence_timeout
            for peer in members.peers.values()
            if peer.is_live and not peer.is_dead
        )

    def _try_later(self, queue: Queue, was_in_touch: bool) -> None:
        queue.restart_idle_timer()
        if queue.auto_delete and queue not in self._retrying:  # Nobody else would try again.
            self._retrying.add(queue)
            retry = partial(self._retry, queue, self._epoch_of(queue), was_in_touch)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, retry)

    def _retry(self, queue: Queue, epoch: int, was_in_touch: bool) -> None:
        self._retrying.remove(queue)
        is_served = queue.remote is None and self._epoch_of(queue) == epoch
        if not is_served or queue.deleted or queue.consumers.all or self._registry.broker.stopping:
            return
        if was_in_touch:
            queue.delete_as_unused()
        else:  # Consumers get a whole period to come back over a new link.
            self._try_later(queue, self._can_reach_all_peers())


def _seal(queue: Queue, is_sealed: bool) -> None:
    queue.is_sealed = is_sealed
    queue.configure(queue.options)
