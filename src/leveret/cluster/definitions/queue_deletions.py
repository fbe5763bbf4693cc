"""Deletes a queue on its owner node, which alone knows whether the queue is empty or unused.

While etcd decides, a stored queue takes no new consumer and, if sealed, no message, so that what
was checked stays true. A proposal that timed out may still be committed later. So the queue returns
to service only after its key has been rewritten, which makes such a proposal fail.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from functools import partial
from typing import Any

from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.broker.queue.lifecycle import QueueEvent
from leveret.broker.queue.local.draining import drain
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.applier import Applier
from leveret.cluster.definitions.barrier import ChangeBarrier
from leveret.cluster.definitions.keys import queue_key
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import Plan, Proposer
from leveret.cluster.definitions.reservations import Intent, Purpose
from leveret.cluster.definitions.temporary_changes import (
    TemporaryChanges,
    is_temporary_queue,
)
from leveret.cluster.definitions.transient_queues import TransientQueues
from leveret.cluster.links.handshake import FORWARDING
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replica_group import ReplicaGroup
from leveret.runtime.future import Future

_RETRY_SECONDS = 1.0


class QueueDeletions:
    """Deletes queues at a client's request, by auto-delete, and by `x-expires`."""

    def __init__(
        self,
        *,
        members: Members,
        proposer: Proposer,
        plans: Plans,
        changes: TemporaryChanges,
        barrier: ChangeBarrier,
        applier: Applier,
        transient_queues: TransientQueues,
        local_queues: dict[int, Queue],
        groups: dict[int, ReplicaGroup],
    ) -> None:
        self._members = members
        self._proposer = proposer
        self._plans = plans
        self._changes = changes
        self._barrier = barrier
        self._applier = applier
        self._transient_queues = transient_queues
        self._local_queues = local_queues
        self._groups = groups
        self._retrying: set[Queue] = set()
        self._automatic: set[Queue] = set()  # Being deleted by auto-delete or `x-expires`.
        members.handle("queue.delete", int, self._on_peer_request, after_metadata=True)

    def delete(self, queue: Queue, *, seal: bool) -> Future:
        """Delete a queue. Meanwhile it takes no consumer, and with `seal` no message."""
        vhost = vhost_of(queue)
        if queue.deleted or vhost.deletion is not None:
            return Future(done=True)
        if not queue.is_local():
            call = self._members.call(queue.owner_node, "queue.delete", queue.id, type(None))
            deletion = self._proposer.start(call)
        elif not queue.stored:
            deletion = self._transient_queues.delete(queue).join(self._barrier.request())
        elif queue.pending_delete is not None:
            deletion = queue.pending_delete
        else:
            plan = self.in_this_epoch(queue, partial(self._plans.delete_queue, queue))
            deletion = self.begin(queue, self._delete_stored(queue, plan), seal=seal)
        return self._applier.until_vhost_deleted(vhost, deletion)

    def delete_leaderless(self, queue: Queue) -> Future:
        """Delete a replicated queue that has no leader to ask."""
        plan = partial(self._plans.delete_queue, queue)
        deletion = self._proposer.start(self._delete_stored(queue, plan))
        return self._applier.until_vhost_deleted(vhost_of(queue), deletion)

    def delete_unused(self, queue: Queue) -> Future | None:
        """Delete a queue by auto-delete or `x-expires`. Return None if that is put off.

        For a stored queue, it is put off while this node is paused or a running node is
        unreachable. The queue may look unused only because its clients cannot reach it.
        """
        if not queue.is_local():
            return None
        if (queue.stored or queue.is_replicated) and not self._can_reach_all_peers():
            self._retry_later(queue, could_reach_peers=False)
            return None
        is_first = queue.pending_delete is None
        deletion = self.delete(queue, seal=False)
        if is_first and queue.pending_delete is not None:
            self._automatic.add(queue)
        return deletion

    def in_this_epoch(self, queue: Queue, plan: Plan) -> Plan:
        """Return a plan that is refused unless this node has led the queue ever since this call."""
        return partial(self._plans.as_leader, queue, self._epoch_of(queue), plan)

    def begin(self, queue: Queue, deletion: Coroutine[Any, Any, None], *, seal: bool) -> Future:
        """Close a local stored queue to consumers, send its dead letters, and run `deletion`."""
        finished = self._proposer.start(self._run_after_draining(queue, deletion))
        queue.begin_delete(finished, seal=seal)
        finished.then(partial(self._on_finished, queue, finished))
        return finished

    async def _run_after_draining(self, queue: Queue, deletion: Coroutine[Any, Any, None]) -> None:
        with closing(deletion):
            await self._proposer.wait(queue.scheduler.spawn(drain(queue)))
            await deletion

    async def _on_peer_request(self, peer: Peer, queue_id: int) -> None:
        queue = self._local_queues.get(queue_id)
        if queue is not None:
            await self._proposer.wait(self.delete(queue, seal=False))

    async def _delete_stored(self, queue: Queue, plan: Plan) -> None:
        if is_temporary_queue(queue):
            await self._delete_temporary(queue, plan)
        else:
            await self._proposer.propose(plan)
        removal = vhost_of(queue).removals.in_progress_for("queue", queue.name)
        if removal is not None:  # Its last dead letters are on their way.
            await self._proposer.wait(removal)
        await self._barrier.wait()

    async def _delete_temporary(self, queue: Queue, plan: Plan) -> None:
        def is_still_needed() -> bool:
            if not queue.deleted and (queue.is_replicated or not queue.is_local()):
                raise not_found(f"{queue.description()} has changed its leader")
            return not queue.deleted

        intent = Intent(Purpose.DELETE, queue_key(queue.vhost.name, queue.name), queue.id)
        delete = partial(self._changes.provisional.delete, intent.key, queue.id)
        await self._changes.commit(intent, plan, is_still_needed, delete)
        if queue.id in self._applier.tombstones:  # No drop order would finish it after a crash.
            await self._applier.wait_for_removal(queue)
            await self._proposer.wait(queue.vhost.context.record_store.committed())

    def _on_finished(self, queue: Queue, finished: Future) -> None:
        """Put a queue back in service if its deletion has failed."""
        was_automatic, error = queue in self._automatic, finished.error
        self._automatic.discard(queue)
        queue.end_delete()
        if queue.deleted or queue.vhost.context.stopping:
            return
        timed_out = isinstance(error, RefusalError) and error.code == ReplyCode.INTERNAL_ERROR
        if was_automatic and timed_out:  # It may yet be committed, so no consumer may come.
            cancelled = self._proposer.start(self._cancel_proposals(queue))
            queue.await_delete_outcome(cancelled)
            cancelled.then(partial(self._on_finished, queue, cancelled))
            return
        if queue.is_sealed() and queue.down_reason is None:
            self._members.spawn(self._unseal(queue))
        self._retry_later(queue, could_reach_peers=True)

    async def _cancel_proposals(self, queue: Queue) -> None:
        await self._proposer.propose_until_done(partial(self._plans.touch_queue, queue))

    async def _unseal(self, queue: Queue) -> None:
        """Let a queue take messages again, once no deletion meant for an empty queue can commit."""
        await self._cancel_proposals(queue)
        if queue.pending_delete is None and not queue.deleted:
            queue.transition(QueueEvent.UNSEAL)

    def _epoch_of(self, queue: Queue) -> int:
        """Return the queue's epoch. It is 0 without replicas, and adding some leaves it at 0."""
        group = self._groups.get(queue.id)
        return 0 if group is None else group.epoch

    def _can_reach_all_peers(self) -> bool:
        """Return whether each running node has lately heard this one, and can reach its queues."""
        now = self._members.now()
        return self._members.pause_reason is None and all(
            FORWARDING in peer.data_links
            and now - peer.heartbeat.echo < peer.timing.silence_timeout
            for peer in self._members.peers.values()
            if peer.is_live and not peer.seems_dead
        )

    def _retry_later(self, queue: Queue, *, could_reach_peers: bool) -> None:
        queue.restart_idle_timer()
        if queue.auto_delete and queue not in self._retrying:  # Nothing else would try again.
            self._retrying.add(queue)
            epoch = self._epoch_of(queue)
            retry = partial(self._retry, queue, epoch, could_reach_peers=could_reach_peers)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, retry)

    def _retry(self, queue: Queue, epoch: int, *, could_reach_peers: bool) -> None:
        self._retrying.remove(queue)
        local = local_queue(queue)
        if local is None or self._epoch_of(queue) != epoch:
            return
        if queue.deleted or queue.consumers.all or queue.vhost.context.stopping:
            return
        if could_reach_peers:
            local.delete_as_unused()
        else:  # Consumers get a whole period to come back over a new link.
            self._retry_later(queue, could_reach_peers=self._can_reach_all_peers())
