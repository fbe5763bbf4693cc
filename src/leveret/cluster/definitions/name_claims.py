"""Keeps this node's claims on queue names in etcd in step with its transient queues.

A claim is a key under the node's lease, and stops other nodes from using the name. The two can
drift apart in both directions: the lease can end while the node runs on, and a claim that timed out
may be written later, for a queue that was never created. A queue whose name the nodes agreed on
without etcd gets its claim when etcd answers again.
"""

import logging
from collections.abc import Callable
from functools import partial

from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.keys import NAME_CLAIMS, name_claim_key, queue_key
from leveret.cluster.definitions.plans import Plans, claimed_queue_id
from leveret.cluster.definitions.proposer import Proposer
from leveret.cluster.definitions.reservations import Intent, Purpose
from leveret.cluster.definitions.temporary_changes import TemporaryChanges
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import Change

_log = logging.getLogger("leveret.cluster")


class NameClaims:
    """Acquires and releases claims, and repairs those that are lost or left over."""

    def __init__(
        self,
        members: Members,
        proposer: Proposer,
        plans: Plans,
        changes: TemporaryChanges,
        local_queues: dict[int, Queue],
        *,
        on_reacquired: Callable[[Queue], object],
        on_lost: Callable[[Queue], object],
    ) -> None:
        self._members = members
        self._proposer = proposer
        self._plans = plans
        self._changes = changes
        self._local_queues = local_queues
        self._on_reacquired = on_reacquired
        self._on_lost = on_lost
        self._acquiring: set[int] = set()  # Queue ids.
        self._unclaimed: dict[int, Queue] = {}  # By id.
        changes.provisional.on_etcd_answered.append(self._claim_all)
        members.mirror.subscribe(self._on_revision)

    async def acquire(
        self, vhost: VirtualHost, name: str, queue_id: int, create: Callable[[], object]
    ) -> None:
        """Claim a name, and call `create` if that succeeds. Release it if no queue results."""
        intent = Intent(Purpose.CREATE, queue_key(vhost.name, name), queue_id)

        def is_free() -> bool:
            vhost.require_open()
            return name not in vhost.queues

        def create_unclaimed() -> None:
            create()
            if queue_id in self._local_queues:
                self._unclaimed[queue_id] = self._local_queues[queue_id]
                self._changes.provisional.write_fence()

        self._acquiring.add(queue_id)
        try:
            plan = partial(self._plans.claim_name, vhost, name, queue_id)
            await self._changes.commit(intent, plan, is_free, create_unclaimed)
            is_reserved = self._changes.reservations.is_reserved(intent.key)
            if self._plans.holds_name(vhost.name, name, queue_id) and not is_reserved:
                create()
        finally:
            self._acquiring.remove(queue_id)
            if queue_id not in self._local_queues:
                self.release(vhost.name, name, queue_id)

    def release(self, vhost: str, name: str, queue_id: int) -> None:
        self._unclaimed.pop(queue_id, None)
        if self._plans.holds_name(vhost, name, queue_id):
            self._release(name_claim_key(vhost, name), queue_id)

    def _release(self, key: str, queue_id: int) -> None:
        plan = partial(self._plans.release_name, key, queue_id)
        self._members.spawn(self._proposer.propose_until_done(plan))

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        for key, old, new in [change for change in changes if change.key.startswith(NAME_CLAIMS)]:
            old_id, new_id = (
                claimed_queue_id(entry, self._members.boot_id) for entry in (old, new)
            )
            if new_id and new_id not in self._local_queues and new_id not in self._acquiring:
                self._release(key, new_id)
            if old_id != new_id and old_id in self._local_queues:
                self._members.spawn(self._reacquire(self._local_queues[old_id]))

    def _claim_all(self) -> None:
        while self._unclaimed:
            self._members.spawn(self._claim(self._unclaimed.popitem()[1]))

    async def _claim(self, queue: Queue) -> None:
        """Claim a queue's name. Another node may first have to release a claim that it has left."""
        vhost = vhost_of(queue)

        def plan() -> Proposal | None:
            is_gone = queue.deleted or vhost.deletion is not None
            return None if is_gone else self._plans.claim_name(vhost, queue.name, queue.id)

        await self._proposer.propose_until_done(plan)

    async def _reacquire(self, queue: Queue) -> None:
        vhost = vhost_of(queue)

        def is_claimed() -> bool:
            return name_claim_key(vhost.name, queue.name) in self._members.mirror.entries

        def plan() -> Proposal | None:
            if is_claimed() or queue.deleted or vhost.deletion is not None:
                return None
            return self._plans.claim_name(vhost, queue.name, queue.id)

        await self._proposer.propose_until_done(plan)
        if queue.deleted or vhost.deletion is not None:
            return
        if self._plans.holds_name(vhost.name, queue.name, queue.id):
            self._on_reacquired(queue)
        elif is_claimed():
            _log.warning("Deleted %r: another node has declared that name.", queue.description())
            self._on_lost(queue)
