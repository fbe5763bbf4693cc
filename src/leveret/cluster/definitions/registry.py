"""Takes this node's changes of definitions to the cluster. Each ends when all have made it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.records import AdminRecord, PolicyRecord, QueueRecord, UserRecord
from leveret.broker.routing.exchange import Exchange
from leveret.broker.session.client import Client
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import Applier, Wait
from leveret.cluster.definitions.batches import PROPOSAL_OPERATIONS_MAX
from leveret.cluster.definitions.exchange_deletions import ExchangeDeletions
from leveret.cluster.definitions.local_records import is_transient_queue
from leveret.cluster.definitions.placement import Placement
from leveret.cluster.definitions.plans import Plans, is_at_queue_limit
from leveret.cluster.definitions.proposer import CoalescedTask, Plan, Proposer, SerialChanges
from leveret.cluster.definitions.queue_deletions import QueueDeletions
from leveret.cluster.definitions.transient_queues import (
    BindingChange,
    TransientQueues,
    binding_change,
)
from leveret.cluster.errors import PeerDownError
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Put
from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.restore.backups import BackupDetector
from leveret.cluster.restore.orphans import OrphanedQueues
from leveret.runtime.future import Future, NotYetError

_FAILURE_KEPT_SECONDS = 1.0


@dataclass
class _Declare:
    home: str
    ended: Future
    waiters: int = 0


class ClusterRegistry:
    def __init__(self, broker: Broker, members: Members, traffic: Forwarding, wait: Wait) -> None:
        self.broker = broker
        self.members = members
        self.wait = wait
        self.proposer = Proposer(members, broker.scheduler)
        self.plans = Plans(members, self.proposer)
        self.applier = Applier(broker, wait)
        # Makes the copies of a new queue or waiting room, and gives the state that lists them.
        self.prepare_replicas: Callable[
            [VirtualHost, QueueRecord | Exchange], Awaitable[Put | None]
        ]
        self.groups: dict[int, ReplicaGroup] = {}  # Of every replicated queue, by its id.
        self.queues_by_id = traffic.all_queues
        self.orphans = OrphanedQueues(self)
        self.backups = BackupDetector(self)
        self.transient_queues = TransientQueues(self)
        self._placement = Placement(members, traffic.queue_counts)
        self._declares: dict[tuple[str, str], _Declare] = {}
        self._deletions = QueueDeletions(self, traffic)
        self._exchanges = ExchangeDeletions(self, traffic, self._deletions)
        self._settling = CoalescedTask(self.proposer, self._settle_now)
        self._settings = SerialChanges()  # A permission may be set right after its user.
        self._counted = SerialChanges()  # Declares that `max-queues` applies to.
        self.applier.on_queue_replaced.append(self.transient_queues.forget)
        members.handle("queue.declare", QueueRecord, self._on_declare, in_step=True)
        members.handle("queue.link", BindingChange, self._on_link, in_step=True)

    def vhost(self, name: str) -> VirtualHost:
        vhost = self.broker.vhosts.get(name)
        if vhost is None:
            raise not_found(f"no vhost '{name}'")
        return vhost

    def settled(self) -> Future:
        return self._settling.request()

    async def delete_keys(self, doomed: list[str]) -> None:
        for start in range(0, len(doomed), PROPOSAL_OPERATIONS_MAX):
            some = doomed[start : start + PROPOSAL_OPERATIONS_MAX]
            await self.proposer.propose(partial(self.plans.delete_keys, some))

    # Settings

    def put(self, record: AdminRecord) -> Future:
        record = replace(record, id=self.broker.store.new_id())
        if isinstance(record, PolicyRecord):  # Many that are set at once share a transaction.
            return self._change(partial(self.plans.put_admin_record, record))
        return self.proposer.start(
            self._change_setting(partial(self.plans.put_admin_record, record))
        )

    def delete(self, record: AdminRecord) -> Future:
        plan = partial(self.plans.delete_admin_record, record)
        return self.proposer.start(self._change_setting(plan, isinstance(record, UserRecord)))

    async def _change_setting(self, plan: Plan, until_done: bool = False) -> None:
        async with self._settings.lock():
            while await self.proposer.propose(plan) and until_done:
                pass
        await self.applier.wait_for_removals()
        await self._settle()

    # Queues

    def declare_queue(
        self, record: QueueRecord, durable: bool, owner: Client | None, is_generated: bool
    ) -> Queue:
        is_stored, own = durable and owner is None, self.members.local_name
        if is_generated and not is_stored:
            return self.transient_queues.create(replace(record, home=own), durable, owner)
        key = record.vhost, record.name
        declare = self._declares.get(key)
        if declare is None:
            home = own if owner else self._placement.choose_node(self.vhost(record.vhost), record)
            declare = self._begin_declare(replace(record, home=home), durable, owner)
        elif declare.ended.error is not None:
            declare.waiters -= 1
            if not declare.waiters:
                del self._declares[key]
            raise declare.ended.error
        declare.waiters += 1
        raise NotYetError(declare.ended)

    def announce(self, queue: Queue) -> Future:
        return self.transient_queues.announce(queue)

    def delete_queue(self, queue: Queue, if_empty: bool) -> Future:
        return self._deletions.delete(queue, if_empty)

    def delete_unused_queue(self, queue: Queue) -> Future | None:
        return self._deletions.delete_unused(queue)

    def _begin_declare(self, record: QueueRecord, durable: bool, owner: Client | None) -> _Declare:
        key, vhost = (record.vhost, record.name), self.vhost(record.vhost)
        # Only the broker's own, such as the parking queue, get this far once it is full.
        is_counted = vhost.record.queues_max >= 0 and not is_at_queue_limit(vhost)
        self._placement.pending_declares[record.home] += 1
        ended = self.proposer.start(self._declare(record, durable, owner, is_counted))
        declare = self._declares[key] = _Declare(record.home, ended)

        def forget() -> None:
            if self._declares.get(key) is declare:
                del self._declares[key]

        def end() -> None:
            self._placement.pending_declares[record.home] -= 1
            if declare.ended.error is None:
                forget()
            else:  # Those who waited are about to ask again.
                asyncio.get_running_loop().call_later(_FAILURE_KEPT_SECONDS, forget)

        declare.ended.then(end)
        return declare

    async def _declare(
        self, record: QueueRecord, durable: bool, owner: Client | None, is_counted: bool
    ) -> None:
        """If the limit is reached meanwhile it makes nothing, and the next attempt is refused."""
        vhost = self.vhost(record.vhost)
        turn = self._counted.lock() if is_counted else contextlib.nullcontext()
        if durable and owner is None:
            state = await self.prepare_replicas(vhost, record)
            plan = partial(self.plans.declare_queue, vhost, record, state, is_counted)
            async with turn:
                await self.proposer.propose(plan)
        elif record.home == self.members.local_name:
            async with turn:
                if not is_counted or not is_at_queue_limit(vhost):
                    await self.transient_queues.create_named(record, durable, owner)
        else:
            with contextlib.suppress(PeerDownError):  # The next attempt chooses another node.
                await self._call(record.home, "queue.declare", record)
        await self._settle()

    async def _on_declare(self, peer: Peer, record: QueueRecord) -> None:
        declare = self._declares.get((record.vhost, record.name))
        if declare is None:
            declare = self._begin_declare(record, False, None)
        if (
            declare.home == self.members.local_name
        ):  # Or two nodes that chose each other would deadlock.
            await self.wait(declare.ended)

    # Exchanges and bindings

    def declare_exchange(self, vhost: VirtualHost, exchange: Exchange) -> Future:
        async def declare() -> None:
            state = await self.prepare_replicas(vhost, exchange)
            await self.proposer.propose(
                partial(self.plans.declare_exchange, vhost, exchange, state)
            )

        return self.proposer.start(self._then_settle(declare()))

    def delete_exchange(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> Future:
        deletion = self._exchanges.delete(vhost, exchange, if_unused)
        return self.proposer.start(self._then_settle(deletion))

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        self._exchanges.on_unused(vhost, exchange)

    def bind(self, vhost: VirtualHost, binding: Binding) -> Future:
        if is_transient_queue(binding.destination):
            return self._link(vhost, binding, True)
        return self._change(partial(self.plans.bind, vhost, binding))

    def unbind(self, vhost: VirtualHost, binding: Binding) -> Future:
        if is_transient_queue(binding.destination):
            return self._link(vhost, binding, False)
        return self._change(
            partial(self.plans.delete_keys, [keys.binding_key(vhost.name, binding)])
        )

    def _link(self, vhost: VirtualHost, binding: Binding, exists: bool) -> Future:
        queue, link = binding.destination, binding_change(vhost.name, binding, exists)
        assert isinstance(queue, Queue)
        if queue.remote is not None:
            return self.proposer.start(self._call(queue.owner_node, "queue.link", link))
        self.transient_queues.change_binding(link)
        return self.proposer.start(self._finish_link(vhost, binding.source, exists))

    async def _on_link(self, peer: Peer, link: BindingChange) -> None:
        binding = self.transient_queues.change_binding(link)
        if binding is not None:
            await self._finish_link(self.vhost(link.record.vhost), binding.source, link.exists)

    async def _finish_link(self, vhost: VirtualHost, source: Exchange, exists: bool) -> None:
        await self._settle()
        if exists and source.auto_delete:  # A node may have seen it unused just before.
            await self.proposer.propose(partial(self.plans.touch_exchange, vhost, source))

    def _change(self, plan: Plan) -> Future:
        return self.proposer.start(self._then_settle(self.proposer.propose(plan)))

    async def _then_settle(self, work: Coroutine[Any, Any, object]) -> None:
        await work
        await self._settle()

    async def _settle(self) -> None:
        await self.wait(self.settled())

    async def _settle_now(self) -> None:
        """Every node has applied what this one has, and what that has made unused is gone."""
        await self._exchanges.wait_for_auto_deletes()
        await self.proposer.wait_until_applied()
        await self.members.barrier(self.members.mirror.revision)
        await self.members.flush()

    async def _call(self, node: str, topic: str, message: object) -> None:
        await self.members.call(node, topic, message, type(None))
