"""Takes this node's changes of definitions to the cluster. Each ends when all have made it."""

import asyncio
import contextlib
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.broker import Broker
from leveret.broker.client import Client
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.exchange import Exchange
from leveret.broker.queue import Queue
from leveret.broker.records import QueueRecord, Setting, UserRecord
from leveret.broker.vhost import VirtualHost
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import Applier, Wait
from leveret.cluster.definitions.placement import Placement
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import Plan, Proposer
from leveret.cluster.definitions.records import is_temporary
from leveret.cluster.definitions.temporary import Link, Temporaries, link_of
from leveret.cluster.errors import PeerDownError
from leveret.cluster.etcd.operations import OPERATIONS_MAX
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.pending import NotYetError, Pending

_FAILURE_KEPT_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_CASCADE_DEPTH_AWAITED = 8


@dataclass
class _Declare:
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
        self._traffic = traffic
        self._temporaries = Temporaries(self)
        self._placement = Placement(members, traffic.homes)
        self._declares: dict[tuple[str, str], _Declare] = {}
        self._unused: dict[Exchange, Pending] = {}  # Auto-delete exchanges that are being deleted.
        self._in_turn = asyncio.Lock()  # A permission may be set right after its user.
        members.handle("queue.declare", QueueRecord, self._on_declare)
        members.handle("queue.delete", int, self._on_delete)
        members.handle("queue.link", Link, self._on_link)

    def vhost(self, name: str) -> VirtualHost:
        vhost = self.broker.vhosts.get(name)
        if vhost is None:
            raise not_found(f"no vhost '{name}'")
        return vhost

    def settled(self) -> Pending:
        return self.proposer.start(self._settle())

    async def delete_keys(self, doomed: list[str]) -> None:
        for start in range(0, len(doomed), OPERATIONS_MAX):
            some = doomed[start : start + OPERATIONS_MAX]
            await self.proposer.agree(partial(self.plans.delete_keys, some))

    # Settings

    def put(self, record: Setting) -> Pending:
        record = replace(record, id=self.broker.store.new_id())
        return self.proposer.start(self._change_setting(partial(self.plans.put_setting, record)))

    def delete(self, record: Setting) -> Pending:
        plan = partial(self.plans.delete_setting, record)
        return self.proposer.start(self._change_setting(plan, isinstance(record, UserRecord)))

    async def _change_setting(self, plan: Plan, until_done: bool = False) -> None:
        async with self._in_turn:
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
            return self._temporaries.create(replace(record, home=own), durable, owner)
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
        return self._temporaries.announce(queue)

    def delete_queue(self, queue: Queue, if_empty: bool) -> Pending:
        if queue.remote is not None:
            return self.proposer.start(self._call(queue.home, "queue.delete", queue.id))
        if not queue.stored:
            return self._temporaries.delete(queue)
        if queue.doom is not None:
            return queue.doom
        doom = self._change(partial(self.plans.delete_queue, queue))
        queue.await_deletion(doom, if_empty)
        if queue.auto_delete:
            self.members.spawn(self._delete_while_unused(queue, doom))
        return doom

    def _begin_declare(self, record: QueueRecord, durable: bool, owner: Client | None) -> _Declare:
        key = record.vhost, record.name
        self._placement.coming[record.home] += 1
        declare = _Declare(self.proposer.start(self._declare(record, durable, owner)))
        self._declares[key] = declare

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

    async def _declare(self, record: QueueRecord, durable: bool, owner: Client | None) -> None:
        if durable and owner is None:
            vhost = self.vhost(record.vhost)
            await self.proposer.agree(partial(self.plans.declare_queue, vhost, record))
        elif record.home == self.members.name:
            await self._temporaries.create_named(record, durable, owner)
        else:
            with contextlib.suppress(PeerDownError):  # The next attempt chooses another node.
                await self._call(record.home, "queue.declare", record)
        await self._settle()

    async def _on_declare(self, peer: Peer, record: QueueRecord) -> None:
        declare = self._declares.get((record.vhost, record.name))
        if declare is None:  # Waiting for one would deadlock two nodes that chose each other.
            await self.wait(self._begin_declare(record, False, None).ended)

    async def _on_delete(self, peer: Peer, queue_id: int) -> None:
        queue = self._traffic.queues.get(queue_id)
        if queue is not None and not queue.deleted:
            await self.wait(self.delete_queue(queue, False))

    async def _delete_while_unused(self, queue: Queue, doom: Pending) -> None:
        """Nobody else would try again."""
        try:
            await self.wait(doom)
        except RefusalError:
            await asyncio.sleep(_RETRY_SECONDS)
            if not queue.deleted and not queue.consumers.all and not self.broker.stopping:
                self.delete_queue(queue, False)

    # Exchanges and bindings

    def declare_exchange(self, vhost: VirtualHost, exchange: Exchange) -> Pending:
        return self._change(partial(self.plans.declare_exchange, vhost, exchange))

    def delete_exchange(self, vhost: VirtualHost, exchange: Exchange, if_unused: bool) -> Pending:
        return self.proposer.start(
            self._then_settle(self._delete_exchange(vhost, exchange, if_unused))
        )

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        if exchange not in self._unused and vhost.deletion is None and not self.broker.stopping:
            self._unused[exchange] = self.proposer.start(self._delete_unused(vhost, exchange))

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

    async def _delete_exchange(
        self, vhost: VirtualHost, exchange: Exchange, if_unused: bool
    ) -> None:
        bindings = [
            each for each in exchange.bindings.values() if not is_temporary(each.destination)
        ]
        await self.proposer.agree(partial(self.plans.delete_exchange, vhost, exchange, if_unused))
        if bindings:
            self.proposer.start(
                self.delete_keys([keys.binding_key(vhost.name, b) for b in bindings])
            )

    async def _delete_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """Every node tries, since the one that removed the last binding may have died."""
        try:
            await self._delete_exchange(vhost, exchange, True)
        except RefusalError:
            if not exchange.bindings:
                loop = asyncio.get_running_loop()
                loop.call_later(_RETRY_SECONDS, self.note_unused, vhost, exchange)
        finally:
            del self._unused[exchange]

    def _link(self, vhost: VirtualHost, binding: Binding, exists: bool) -> Pending:
        queue, link = binding.destination, link_of(vhost.name, binding, exists)
        assert isinstance(queue, Queue)
        if queue.remote is not None:
            return self.proposer.start(self._call(queue.home, "queue.link", link))
        self._temporaries.link(link)
        return self.proposer.start(self._finish_link(vhost, binding.source, exists))

    async def _on_link(self, peer: Peer, link: Link) -> None:
        source = self._temporaries.link(link).source
        await self._finish_link(self.vhost(link.record.vhost), source, link.exists)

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
        """Every node has applied what this one has, and what that has made unused is gone."""
        for _ in range(_CASCADE_DEPTH_AWAITED):
            for deletion in list(self._unused.values()):
                await self.wait(deletion)
        await self.proposer.caught_up()
        await self.members.barrier(self.members.mirror.revision)
        await self.members.flush()

    async def _call(self, node: str, topic: str, message: object) -> None:
        await self.members.call(node, topic, message, type(None))
