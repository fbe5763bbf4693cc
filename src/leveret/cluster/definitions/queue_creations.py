"""Creates queues in a cluster: a stored one through etcd, a transient one on its owner node."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.records import QueueRecord
from leveret.cluster.definitions.barrier import ChangeBarrier
from leveret.cluster.definitions.keys import queue_key
from leveret.cluster.definitions.local_records import vhost_named
from leveret.cluster.definitions.placement import LeaderLocator
from leveret.cluster.definitions.plans import Plans, is_at_queue_limit
from leveret.cluster.definitions.proposer import ChangeLock, Proposer
from leveret.cluster.definitions.reservations import Intent, Purpose
from leveret.cluster.definitions.temporary_changes import (
    TemporaryChanges,
)
from leveret.cluster.definitions.transient_queues import TransientQueues
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Put
from leveret.message.table import split_table
from leveret.runtime.future import Future


@dataclass(frozen=True)
class _Attempt:
    """An attempt to create a queue. All declares of its name on this node share it."""

    owner_node: str
    finished: Future


class QueueCreations:
    """The attempts to create a queue that this node has under way."""

    def __init__(
        self,
        *,
        vhosts: dict[str, VirtualHost],
        members: Members,
        proposer: Proposer,
        plans: Plans,
        changes: TemporaryChanges,
        barrier: ChangeBarrier,
        transient_queues: TransientQueues,
        locator: LeaderLocator,
        prepare_replicas: Callable[[VirtualHost, QueueRecord], Awaitable[Put | None]],
    ) -> None:
        self._vhosts = vhosts
        self._members = members
        self._proposer = proposer
        self._plans = plans
        self._changes = changes
        self._barrier = barrier
        self._transient_queues = transient_queues
        self._locator = locator
        self._prepare_replicas = prepare_replicas
        self._attempts: dict[tuple[str, str], _Attempt] = {}  # By virtual host and name.
        self._limited_lock = ChangeLock()  # Under `max-queues`, each must see the ones before it.
        members.handle("queue.declare", QueueRecord, self._on_peer_request, after_metadata=True)

    def create(self, record: QueueRecord, declaration: QueueDeclaration) -> Future:
        """Try to create a queue. See `DefinitionRegistry.create_queue`."""
        vhost, owner_node = vhost_named(self._vhosts, record.vhost), self._members.local_name
        if declaration.is_server_named and not declaration.is_stored():
            self._transient_queues.create(
                vhost, replace(record, owner_node=owner_node), declaration
            )
            return Future(done=True)
        attempt = self._attempts.get((record.vhost, record.name))
        if attempt is None:
            if declaration.exclusive_owner is None:
                owner_node = self._locator.choose_node(vhost, record)
            attempt = self._start(vhost, replace(record, owner_node=owner_node), declaration)
        return attempt.finished

    def _start(
        self, vhost: VirtualHost, record: QueueRecord, declaration: QueueDeclaration
    ) -> _Attempt:
        # In a full virtual host, only a queue that ignores the limit gets this far.
        is_limited = vhost.record.queues_max >= 0 and not is_at_queue_limit(vhost)
        self._locator.pending_declares[record.owner_node] += 1
        finished = self._proposer.start(
            self._run(vhost, record, declaration, is_limited=is_limited)
        )
        attempt = self._attempts[record.vhost, record.name] = _Attempt(record.owner_node, finished)
        finished.then(partial(self._on_finished, record))
        return attempt

    def _on_finished(self, record: QueueRecord) -> None:
        self._locator.pending_declares[record.owner_node] -= 1
        del self._attempts[record.vhost, record.name]

    async def _run(
        self,
        vhost: VirtualHost,
        record: QueueRecord,
        declaration: QueueDeclaration,
        *,
        is_limited: bool,
    ) -> None:
        """Create the queue, or nothing if the limit is reached meanwhile."""
        vhost.require_open()
        in_order = self._limited_lock.held() if is_limited else contextlib.nullcontext()
        if declaration.is_stored():
            group = await self._prepare_replicas(vhost, record)
            async with in_order:
                await self._store(vhost, record, group, is_limited=is_limited)
        elif record.owner_node == self._members.local_name:
            async with in_order:
                if not is_limited or not is_at_queue_limit(vhost):
                    await self._transient_queues.claim_and_create(vhost, record, declaration)
        else:
            with contextlib.suppress(PeerDownError):  # The next attempt chooses another node.
                await self._members.call(record.owner_node, "queue.declare", record, type(None))
        await self._barrier.wait()

    async def _store(
        self, vhost: VirtualHost, record: QueueRecord, group: Put | None, *, is_limited: bool
    ) -> None:
        def is_still_needed() -> bool:
            vhost.require_open()
            return record.name not in vhost.queues and not (is_limited and is_at_queue_limit(vhost))

        plan = partial(self._plans.declare_queue, vhost, record, group, is_limited=is_limited)
        purpose = Purpose.CREATE if group is None else Purpose.CREATE_REPLICATED
        intent = Intent(purpose, queue_key(vhost.name, record.name), record.id)
        if group is None and (record.auto_delete or "x-expires" in split_table(record.arguments)):
            await self._changes.create(intent, plan, record, is_still_needed)
        else:
            await self._changes.propose(intent, plan)

    async def _on_peer_request(self, peer: Peer, record: QueueRecord) -> None:
        """Create a transient queue that another node has placed on this one."""
        attempt = self._attempts.get((record.vhost, record.name))
        if attempt is None:
            vhost = vhost_named(self._vhosts, record.vhost)
            attempt = self._start(vhost, record, QueueDeclaration(record.name, durable=False))
        # Two nodes that have chosen each other would deadlock if both waited.
        if attempt.owner_node == self._members.local_name:
            await self._proposer.wait(attempt.finished)
