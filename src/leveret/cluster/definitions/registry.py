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
from leveret.broker.client import Client
from leveret.broker.errors import not_found
from leveret.broker.exchange import Exchange
from leveret.broker.queue import Queue
from leveret.broker.records import PolicyRecord, QueueRecord, Setting, UserRecord
from leveret.broker.vhost import VirtualHost
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import Applier, Wait
from leveret.cluster.definitions.batches import PROPOSAL_OPERATIONS_MAX
from leveret.cluster.definitions.exchanges import Exchanges
from leveret.cluster.definitions.placement import Placement
from leveret.cluster.definitions.plans import Plans, is_full
from leveret.cluster.definitions.proposer import Plan, Proposer, Shared, Turns
from leveret.cluster.definitions.queues import QueueDeletions
from leveret.cluster.definitions.records import is_temporary
from leveret.cluster.definitions.temporary import BindingChange, Temporaries, link_of
from leveret.cluster.errors import PeerDownError
from leveret.cluster.etcd.operations import Put
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replication.protocol.group import Group
from leveret.cluster.restore.backups import Backups
from leveret.cluster.restore.orphans import Orphans
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.pending import NotYetError, Pending

_FAILURE_KEPT_SECONDS = 1.0


@dataclass
class _Declare:
    home: str
    ended: Pending
    waiters: int = 0


class ClusterRegistry:
    def __init__(self, broker: Broker, members: Members, traffic: Traffic, wait: Wait) -> None:
        self.broker = broker
        self.members = members
        self.wait = wait
        self.proposer = Proposer(members, broker.scheduler)
        self.plans = Plans(members, self.proposer)
        self.applier = Applier(broker, wait)
        # Makes the copies of a new queue or waiting room, and gives the state that lists them.
        self.prepare_copies: Callable[[VirtualHost, QueueRecord | Exchange], Awaitable[Put | None]]
        self.groups: dict[int, Group] = {}  # Of every replicated queue, by its id.
        self.everything = traffic.everything
        self.orphans = Orphans(self)
        self.backups = Backups(self)
        self.temporaries = Temporaries(self)
        self._placement = Placement(members, traffic.homes)
        self._declares: dict[tuple[str, str], _Declare] = {}
        self._deletions = QueueDeletions(self, traffic)
        self._exchanges = Exchanges(self, traffic, self._deletions)
        self._settling = Shared(self.proposer, self._settle_now)
        self._settings = Turns()  # A permission may be set right after its user.
        self._counted = Turns()  # Declares that `max-queues` applies to.
        self.applier.on_displaced.append(self.temporaries.forget)
        members.handle("queue.declare", QueueRecord, self._on_declare, in_step=True)
        members.handle("queue.link", BindingChange, self._on_link, in_step=True)

    def vhost(self, name: str) -> VirtualHost:
        vhost = self.broker.vhosts.get(name)
        if vhost is None:
            raise not_found(f"no vhost '{name}'")
        return vhost

    def settled(self) -> Pending:
        return self._settling.next()

    async def delete_keys(self, doomed: list[str]) -> None:
        for start in range(0, len(doomed), PROPOSAL_OPERATIONS_MAX):
            some = doomed[start : start + PROPOSAL_OPERATIONS_MAX]
            await self.proposer.agree(partial(self.plans.delete_keys, some))

    # Settings

    def put(self, record: Setting) -> Pending:
        record = replace(record, id=self.broker.store.new_id())
        if isinstance(record, PolicyRecord):  # Many that are set at once share a transaction.
            return self._change(partial(self.plans.put_setting, record))
        return self.proposer.start(self._change_setting(partial(self.plans.put_setting, record)))

    def delete(self, record: Setting) -> Pending:
        plan = partial(self.plans.delete_setting, record)
        return self.proposer.start(self._change_setting(plan, isinstance(record, UserRecord)))

    async def _change_setting(self, plan: Plan, until_done: bool = False) -> None:
        async with self._settings.take():
            while await self.proposer.agree(plan) and until_done:
                pass
        await self.applier.removals_ended()
        await self._settle()

    # Queues

    def declare_queue(
        self, record: QueueRecord, durable: bool, owner: Client | None, is_generated: bool
    ) -> Queue:
        is_stored, own = durable and owner is None, self.members.name
        if is_generated and not is_stored:
            return self.temporaries.create(replace(record, home=own), durable, owner)
        key = record.vhost, record.name
        declare = self._declares.get(key)
        if declare is None:
            home = own if owner else self._placement.home_for(self.vhost(record.vhost), record)
            declare = self._begin_declare(replace(record, home=home), durable, owner)
        elif declare.ended.failure is not None:
            declare.waiters -= 1
            if not declare.waiters:
                del self._declares[key]
            raise declare.ended.failure
        declare.waiters += 1
        raise NotYetError(declare.ended)

    def announce(self, queue: Queue) -> Pending:
        return self.temporaries.announce(queue)

    def delete_queue(self, queue: Queue, if_empty: bool) -> Pending:
        return self._deletions.delete(queue, if_empty)

    def delete_unused_queue(self, queue: Queue) -> Pending | None:
        return self._deletions.delete_unused(queue)

    def _begin_declare(self, record: QueueRecord, durable: bool, owner: Client | None) -> _Declare:
        key, vhost = (record.vhost, record.name), self.vhost(record.vhost)
        # Only the broker's own, such as the parking queue, get this far once it is full.
        is_counted = vhost.record.queues_max >= 0 and not is_full(vhost)
        self._placement.coming[record.home] += 1
        ended = self.proposer.start(self._declare(record, durable, owner, is_counted))
        declare = self._declares[key] = _Declare(record.home, ended)

        def forget() -> None:
            if self._declares.get(key) is declare:
                del self._declares[key]

        def end() -> None:
            self._placement.coming[record.home] -= 1
            if declare.ended.failure is None:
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
        turn = self._counted.take() if is_counted else contextlib.nullcontext()
        if durable and owner is None:
            state = await self.prepare_copies(vhost, record)
            plan = partial(self.plans.declare_queue, vhost, record, state, is_counted)
            async with turn:
                await self.proposer.agree(plan)
        elif record.home == self.members.name:
            async with turn:
                if not is_counted or not is_full(vhost):
                    await self.temporaries.create_named(record, durable, owner)
        else:
            with contextlib.suppress(PeerDownError):  # The next attempt chooses another node.
                await self._call(record.home, "queue.declare", record)
        await self._settle()

    async def _on_declare(self, peer: Peer, record: QueueRecord) -> None:
        declare = self._declares.get((record.vhost, record.name))
        if declare is None:
            declare = self._begin_declare(record, False, None)
        if declare.home == self.members.name:  # Or two nodes that chose each other would deadlock.
            await self.wait(declare.ended)

    # Exchanges and bindings

    def declare_exchange(self, vhost: VirtualHost, exchange: Exchange) -> Pending:
        async def declare() -> None:
            state = await self.prepare_copies(vhost, exchange)
            await self.proposer.agree(partial(self.plans.declare_exchange, vhost, exchange, state))

        return self.proposer.start(self._then_settle(declare()))

    def delete_exchange(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> Pending:
        deletion = self._exchanges.delete(vhost, exchange, if_unused)
        return self.proposer.start(self._then_settle(deletion))

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        self._exchanges.note_unused(vhost, exchange)

    def bind(self, vhost: VirtualHost, binding: Binding) -> Pending:
        if is_temporary(binding.destination):
            return self._link(vhost, binding, True)
        return self._change(partial(self.plans.bind, vhost, binding))

    def unbind(self, vhost: VirtualHost, binding: Binding) -> Pending:
        if is_temporary(binding.destination):
            return self._link(vhost, binding, False)
        return self._change(
            partial(self.plans.delete_keys, [keys.binding_key(vhost.name, binding)])
        )

    def _link(self, vhost: VirtualHost, binding: Binding, exists: bool) -> Pending:
        queue, link = binding.destination, link_of(vhost.name, binding, exists)
        assert isinstance(queue, Queue)
        if queue.remote is not None:
            return self.proposer.start(self._call(queue.home, "queue.link", link))
        self.temporaries.link(link)
        return self.proposer.start(self._finish_link(vhost, binding.source, exists))

    async def _on_link(self, peer: Peer, link: BindingChange) -> None:
        binding = self.temporaries.link(link)
        if binding is not None:
            await self._finish_link(self.vhost(link.record.vhost), binding.source, link.exists)

    async def _finish_link(self, vhost: VirtualHost, source: Exchange, exists: bool) -> None:
        await self._settle()
        if exists and source.auto_delete:  # A node may have seen it unused just before.
            await self.proposer.agree(partial(self.plans.touch_exchange, vhost, source))

    def _change(self, plan: Plan) -> Pending:
        return self.proposer.start(self._then_settle(self.proposer.agree(plan)))

    async def _then_settle(self, work: Coroutine[Any, Any, object]) -> None:
        await work
        await self._settle()

    async def _settle(self) -> None:
        await self.wait(self.settled())

    async def _settle_now(self) -> None:
        """Every node has applied what this one has, and what that has made unused is gone."""
        await self._exchanges.unused_ones_gone()
        await self.proposer.caught_up()
        await self.members.barrier(self.members.mirror.revision)
        await self.members.flush()

    async def _call(self, node: str, topic: str, message: object) -> None:
        await self.members.call(node, topic, message, type(None))
