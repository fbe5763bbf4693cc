"""Keeps this node's claims on names in step with its temporary queues.

A claim goes with the lease, which can end while the node runs on. And one that timed out may be
written later, when it would keep its name from every other node.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.keys import NAMES, name_key
from leveret.cluster.definitions.plans import claimed_queue_id
from leveret.cluster.metadata.operations import Change

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_log = logging.getLogger("leveret.cluster")


class NameClaims:
    def __init__(self, registry: ClusterRegistry, own: dict[int, Queue]) -> None:
        self._registry = registry
        self._plans = registry.plans
        self._members = registry.members
        self._own = own
        self._acquiring: set[int] = set()
        self._members.mirror.subscribe(self._on_revision)

    async def acquire(
        self, vhost: VirtualHost, name: str, queue_id: int, create: Callable[[], object]
    ) -> None:
        """`create` is called if the name is won, and may decide not to use it."""
        self._acquiring.add(queue_id)
        try:
            await self._registry.proposer.propose(
                partial(self._plans.claim_name, vhost, name, queue_id)
            )
            if self._plans.holds_name(vhost, name, queue_id):
                create()
        finally:
            self._acquiring.remove(queue_id)
            if queue_id not in self._own:
                self.release(vhost, name, queue_id)

    def release(self, vhost: VirtualHost, name: str, queue_id: int) -> None:
        if self._plans.holds_name(vhost, name, queue_id):
            self._release(name_key(vhost.name, name), queue_id)

    def _release(self, key: str, queue_id: int) -> None:
        plan = partial(self._plans.release_name, key, queue_id)
        self._members.spawn(self._registry.proposer.propose_until_done(plan))

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        for key, old, new in [change for change in changes if change.key.startswith(NAMES)]:
            lost, won = (claimed_queue_id(entry, self._members.boot_id) for entry in (old, new))
            if won and won not in self._own and won not in self._acquiring:
                self._release(key, won)
            if lost != won and lost in self._own:
                self._members.spawn(self._reacquire(self._own[lost]))

    async def _reacquire(self, queue: Queue) -> None:
        vhost, temporaries = queue.vhost, self._registry.transient_queues

        def plan() -> Proposal | None:
            is_taken = name_key(vhost.name, queue.name) in self._members.mirror.entries
            if is_taken or queue.deleted or vhost.deletion is not None:
                return None
            return self._plans.claim_name(vhost, queue.name, queue.id)

        await self._registry.proposer.propose_until_done(plan)
        if queue.deleted or vhost.deletion is not None:
            return
        if self._plans.holds_name(vhost, queue.name, queue.id):
            temporaries.announce(queue)  # Some may have preferred a rival meanwhile.
        elif name_key(vhost.name, queue.name) in self._members.mirror.entries:
            _log.warning("Deleted %r: another node has its name.", queue.description())
            temporaries.delete(queue)
