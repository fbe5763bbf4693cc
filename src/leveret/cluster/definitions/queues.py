"""Deleting queues. Its home does, since it alone knows whether one is empty or unused."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from leveret.broker.queue import Queue
from leveret.cluster.membership.peer import Peer
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.pending import Pending

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_RETRY_SECONDS = 1.0


class QueueDeletions:
    def __init__(self, registry: ClusterRegistry, traffic: Traffic) -> None:
        self._registry = registry
        self._members = registry.members
        self._traffic = traffic
        self._members.handle("queue.delete", int, self._on_delete, in_step=True)
        traffic.delete_leaderless = self._delete_leaderless

    def delete(self, queue: Queue, if_empty: bool) -> Pending:
        """Until that is agreed it takes no consumer, and with `if_empty` no message."""
        registry = self._registry
        if queue.deleted or queue.vhost.deletion is not None:
            return Pending(True)
        if queue.remote is not None:
            call = self._members.call(queue.home, "queue.delete", queue.id, type(None))
            deletion = registry.proposer.start(call)
        elif not queue.stored:
            deletion = registry.temporaries.delete(queue).joined(registry.settled())
        elif queue.doom is not None:
            deletion = queue.doom
        else:
            deletion = queue.doom = registry.proposer.start(self._delete_stored(queue))
            if if_empty:
                _seal(queue, True)
            deletion.then(partial(self._after_deletion, queue))
        return registry.applier.unless_doomed(queue.vhost, deletion)

    def _delete_leaderless(self, queue: Queue) -> Pending:
        deletion = self._registry.proposer.start(self._delete_stored(queue))
        return self._registry.applier.unless_doomed(queue.vhost, deletion)

    async def _on_delete(self, peer: Peer, queue_id: int) -> None:
        queue = self._traffic.queues.get(queue_id)
        if queue is not None:
            await self._registry.wait(self.delete(queue, False))

    async def _delete_stored(self, queue: Queue) -> None:
        registry = self._registry
        await registry.proposer.agree(partial(registry.plans.delete_queue, queue))
        ending = queue.vhost.removals.ending.get((True, queue.name))
        if ending is not None:  # Its last dead letters are on their way.
            await registry.wait(ending)
        await registry.wait(registry.settled())

    def _after_deletion(self, queue: Queue) -> None:
        queue.doom = None
        if queue.deleted or self._registry.broker.stopping:
            return
        queue.renew_lease()
        if queue.is_sealed and queue.loss is None:
            self._members.spawn(self._unseal(queue))
        if queue.auto_delete:  # Nobody else would try again.
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._delete_if_unused, queue)

    async def _unseal(self, queue: Queue) -> None:
        """A deletion that timed out may yet go through, and it was meant for an empty queue."""
        await self._registry.proposer.insist(partial(self._registry.plans.touch_queue, queue))
        if queue.doom is None and not queue.deleted:
            _seal(queue, False)

    def _delete_if_unused(self, queue: Queue) -> None:
        is_decided_here = queue.remote is None and not self._registry.broker.stopping
        if is_decided_here and not queue.consumers.all:
            self.delete(queue, False)


def _seal(queue: Queue, is_sealed: bool) -> None:
    queue.is_sealed = is_sealed
    queue.configure(queue.options)
