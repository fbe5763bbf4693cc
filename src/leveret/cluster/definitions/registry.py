"""The `DefinitionRegistry` of a node in a cluster."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.broker import Broker
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.definitions.registry import DefinitionRegistry
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import not_found
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.queue import Queue
from leveret.broker.records import AdminRecord, PolicyRecord, QueueRecord, UserRecord, VhostRecord
from leveret.broker.routing.exchange import Exchange, binding_record, source_of
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import Applier
from leveret.cluster.definitions.barrier import ChangeBarrier
from leveret.cluster.definitions.deleters import Deleters
from leveret.cluster.definitions.exchange_deletions import ExchangeDeletions
from leveret.cluster.definitions.local_records import is_transient_queue, vhost_named
from leveret.cluster.definitions.placement import LeaderLocator
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import ChangeLock, Plan, Proposer, Wait
from leveret.cluster.definitions.provisional import ProvisionalDefinitions
from leveret.cluster.definitions.queue_creations import QueueCreations
from leveret.cluster.definitions.queue_deletions import QueueDeletions
from leveret.cluster.definitions.reservations import Intent, Purpose, Reservations
from leveret.cluster.definitions.temporary_changes import (
    TemporaryChanges,
    is_temporary_exchange,
    is_temporary_queue,
)
from leveret.cluster.definitions.transient_queues import (
    BindingChange,
    TransientQueues,
    binding_change,
)
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Put
from leveret.cluster.replica_group import ReplicaGroup
from leveret.runtime.future import Future


class ClusterRegistry(DefinitionRegistry):
    """Has the cluster agree on each change, and waits until every node has applied it."""

    def __init__(
        self, broker: Broker, members: Members, forwarding: Forwarding, wait: Wait
    ) -> None:
        super().__init__(placement=forwarding)
        self.broker = broker
        self.members = members
        self.wait = wait
        self.queues_by_id = forwarding.all_queues
        self.groups: dict[int, ReplicaGroup] = {}  # For each replicated queue, by its id.
        # Until this node has caught up with etcd, its definitions may be stale.
        self.has_caught_up = False
        # Set by replication. It creates this node's replica of a new queue or delayed exchange, and
        # returns the write that records the replica group.
        self.prepare_replicas: Callable[
            [VirtualHost, QueueRecord | Exchange], Awaitable[Put | None]
        ]

        self.proposer = proposer = Proposer(members, broker.scheduler, wait)
        self.plans = plans = Plans(members)
        self.applier = Applier(
            broker, wait, on_queue_replaced=lambda queue: self.transient_queues.forget(queue)
        )
        # This comes first, so that a new link carries an exchange before the bindings from it.
        provisional = ProvisionalDefinitions(broker, members, proposer, plans, self.applier)
        self._changes = changes = TemporaryChanges(
            members, proposer, provisional, Reservations(broker, members, provisional)
        )
        self.transient_queues = TransientQueues(broker, members, proposer, plans, changes)
        self.barrier = barrier = ChangeBarrier(members, proposer, self.transient_queues.snapshots)
        self._creations = QueueCreations(
            vhosts=broker.vhosts,
            members=members,
            proposer=proposer,
            plans=plans,
            changes=changes,
            barrier=barrier,
            transient_queues=self.transient_queues,
            locator=LeaderLocator(members, forwarding.queue_counts),
            prepare_replicas=lambda vhost, record: self.prepare_replicas(vhost, record),
        )
        self._queue_deletions = QueueDeletions(
            members=members,
            proposer=proposer,
            plans=plans,
            changes=changes,
            barrier=barrier,
            applier=self.applier,
            transient_queues=self.transient_queues,
            local_queues=forwarding.local_queues,
            groups=self.groups,
        )
        forwarding.delete_leaderless = self._queue_deletions.delete_leaderless
        self._exchange_deletions = ExchangeDeletions(
            members=members,
            proposer=proposer,
            plans=plans,
            changes=changes,
            barrier=barrier,
            queue_deletions=self._queue_deletions,
            queues_by_id=self.queues_by_id,
        )
        self._deleters = Deleters(members, broker.vhosts, forwarding.local_queues)
        self._admin_lock = ChangeLock()  # A permission may be set right after its user.
        members.handle("queue.link", BindingChange, self._on_peer_binding, after_metadata=True)

    def in_effect(self, change: Future | None) -> Future:
        return change or Future(done=True)

    def last_removal(self) -> Future:
        return self.barrier.request()

    # Virtual hosts, users, permissions, policies and parameters

    def put(self, record: AdminRecord) -> Future:
        plan = partial(self.plans.put_admin_record, replace(record, id=self.broker.store.new_id()))
        if isinstance(record, PolicyRecord):  # Many that are set at once can share a transaction.
            return self._start(self.proposer.propose(plan))
        return self._start(self._propose_in_order(plan, repeat=False))

    def delete(self, record: AdminRecord) -> Future:
        plan = partial(self.plans.delete_admin_record, record)
        vhost = self.broker.vhosts.get(record.name) if isinstance(record, VhostRecord) else None
        repeat = isinstance(record, UserRecord)
        return self._start(self._propose_in_order(plan, repeat=repeat, deleted_vhost=vhost))

    async def _propose_in_order(
        self, plan: Plan, *, repeat: bool, deleted_vhost: VirtualHost | None = None
    ) -> None:
        """Propose after earlier changes. With `repeat`, go on until the plan has nothing left."""
        async with self._admin_lock.held():
            if deleted_vhost is not None:
                await self._deleters.tell_peers(deleted_vhost)
            while await self.proposer.propose(plan) and repeat:
                pass
        await self.applier.wait_for_removals()

    # Queues

    def create_queue(
        self, record: QueueRecord, declaration: QueueDeclaration, options: QueueOptions
    ) -> Future:
        return self._creations.create(record, declaration)

    def replica_nodes(self, queue: Queue) -> list[str]:
        group = self.groups.get(queue.id)
        return [queue.owner_node] if group is None else sorted(group.nodes)

    def announce_reply_queue(self, queue: Queue) -> Future:
        return self.transient_queues.announce(queue)

    def delete_queue(self, queue: Queue, *, seal: bool) -> Future:
        if not queue.is_local():
            self._deleters.hand_to_owner(queue)
        return self._queue_deletions.delete(queue, seal=seal)

    def delete_unused_queue(self, queue: Queue) -> Future | None:
        return self._queue_deletions.delete_unused(queue)

    def expire_queue(self, queue: Queue) -> None:
        # A queue is not idle while no client could have reached it.
        is_being_declared = queue.declare_commit is not None and not queue.declare_commit.done
        if not self.has_caught_up or is_being_declared or self.broker.dispatcher.halted:
            queue.restart_idle_timer()
        else:
            self.delete_unused_queue(queue)

    # Exchanges and bindings

    def create_exchange(self, exchange: Exchange) -> Future:
        vhost = self._vhost(exchange.vhost_name)

        def is_still_needed() -> bool:
            vhost.require_open()
            if exchange.name in vhost.exchanges:
                vhost.exchanges[exchange.name].require_equivalent(exchange)
            return exchange.name not in vhost.exchanges

        async def create(declared: Exchange) -> None:
            group = await self.prepare_replicas(vhost, declared)
            plan = partial(self.plans.declare_exchange, vhost, declared, group)
            purpose = Purpose.CREATE if group is None else Purpose.CREATE_REPLICATED
            intent = Intent(purpose, keys.exchange_key(vhost.name, declared.name), declared.id)
            if is_temporary_exchange(declared):
                await self._changes.create(intent, plan, declared.to_record(), is_still_needed)
            else:
                await self._changes.propose(intent, plan)
            if (
                declared.id in self.applier.tombstones and is_still_needed()
            ):  # A rival came and went.
                record = replace(declared.to_record(), id=self.broker.store.new_id())
                await create(Exchange(record, declared.matcher))

        return self._start(create(exchange))

    def delete_exchange(self, exchange: Exchange, *, if_unused: bool) -> Future:
        return self._start(self._exchange_deletions.delete(exchange, if_unused=if_unused))

    def on_exchange_unused(self, exchange: Exchange) -> bool:
        if self.has_caught_up:
            self._exchange_deletions.on_unused(self._vhost(exchange.vhost_name), exchange)
        return False

    def bind(self, binding: Binding) -> Future:
        if binding.existing() is None:  # Let the exchange refuse it now, before etcd has it.
            binding.source.matcher.add(binding)
            binding.source.matcher.remove(binding)
        if is_transient_queue(binding.destination):
            return self._change_transient_binding(binding, exists=True)
        return self.proposer.start(self._bind_stored(binding))

    async def _bind_stored(self, binding: Binding) -> None:
        source, record = source_of(binding), binding_record(binding)
        plan = partial(self.plans.bind, self._vhost(record.vhost), binding)

        def is_still_needed() -> bool:
            if source.deleted or binding.destination.deleted:
                raise not_found(f"no exchange '{record.source}' or no queue '{record.destination}'")
            return binding.existing() is None

        intent = Intent(Purpose.BIND, keys.binding_key(record.vhost, binding), binding.id)
        if is_temporary_queue(binding.destination):
            await self._changes.create(intent, plan, record, is_still_needed)
        else:
            await self.proposer.propose(plan)
        bypassed_etcd = intent.key in self.plans.unwritten
        await self.barrier.wait()
        # Only etcd puts a binding and an auto-delete in order, and either may have bypassed it.
        if source.auto_delete and (bypassed_etcd or source.id in self.applier.tombstones):
            await self._exchange_deletions.keep(source)

    def unbind(self, binding: Binding) -> Future:
        if is_transient_queue(binding.destination):
            return self._change_transient_binding(binding, exists=False)
        return self._start(self.proposer.propose(partial(self.plans.unbind, binding)))

    def _change_transient_binding(self, binding: Binding, *, exists: bool) -> Future:
        """Have the owner node of a transient queue bind or unbind it, and tell the others."""
        queue, change = binding.destination, binding_change(binding, exists=exists)
        assert isinstance(queue, Queue)
        if not queue.is_local():
            call = self.members.call(queue.owner_node, "queue.link", change, type(None))
            return self.proposer.start(call)
        self.transient_queues.change_binding(change)
        return self.proposer.start(self._confirm_binding(change, source_of(binding)))

    async def _on_peer_binding(self, peer: Peer, change: BindingChange) -> None:
        binding = self.transient_queues.change_binding(change)
        if binding is not None:
            await self._confirm_binding(change, source_of(binding))

    async def _confirm_binding(self, change: BindingChange, source: Exchange) -> None:
        snapshots = self.transient_queues.snapshots
        version = snapshots.version
        await self.barrier.wait()
        if change.exists:
            snapshots.require_known(version)
        if change.exists and source.auto_delete:  # A node may have seen it unused just before.
            await self._exchange_deletions.keep(source)

    def _vhost(self, name: str) -> VirtualHost:
        return vhost_named(self.broker.vhosts, name)

    def _start(self, change: Coroutine[Any, Any, object]) -> Future:
        """Run a change, and then wait until every node has applied it."""

        async def run() -> None:
            await change
            await self.barrier.wait()

        finished = self.proposer.start(run())
        finished.then(change.close)  # It has never run if the node stops first.
        return finished
