"""Makes this node's definitions what etcd says. Applying a change twice does no harm.

Every later change waits for the one in hand. So this must never wait for anything that needs a
later change, or the dispatcher, which stands still while the node joins or is paused.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.broker import Broker
from leveret.broker.definitions.restore import restore_binding, restore_exchange, restore_queue
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.ending import drop
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    AdminRecord,
    BindingRecord,
    ExchangeRecord,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    QueueRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    restore_order,
)
from leveret.broker.routing.exchange import Exchange
from leveret.cluster.definitions.keys import binding_key
from leveret.cluster.definitions.local_records import (
    Definition,
    current_admin_record,
    resolve_binding,
)
from leveret.runtime.future import Future

Wait = Callable[[Future], Awaitable[None]]
KeyedDefinition = tuple[str, Definition]

_CHANGES_PER_TURN = 128
_DEAD_LETTER_WAIT_SECONDS = 0.5


class Applier:
    def __init__(self, broker: Broker, wait: Wait) -> None:
        self._broker = broker
        self._wait = wait
        self._removals: set[Future] = set()
        self._early_answers: dict[Future, VirtualHost] = {}
        self._policy_passes: list[Future] = []  # Awaited last, so that they share one pass.
        self.on_queue_replaced: list[Callable[[Queue], None]] = []

    async def apply(
        self, gone: Iterable[KeyedDefinition], present: Iterable[KeyedDefinition], agreed: Future
    ) -> None:
        """`agreed` is done when every node has applied these changes."""
        steps = [(False, *each) for each in sorted(gone, key=_rank)]
        steps += [(True, *each) for each in sorted(present, key=_rank)]
        for count, (is_present, key, record) in enumerate(steps, 1):
            if is_present:
                await self._put(key, record, agreed)
            else:
                self._delete(key, record)
            if count % _CHANGES_PER_TURN == 0:
                await asyncio.sleep(0)
                self._broker.scheduler.read_clock()
        while self._policy_passes:
            await self._wait(self._policy_passes.pop())

    async def wait_for_removals(self) -> None:
        """All that has been deleted so far is gone, and durably so."""
        for removal in list(self._removals):
            await self._wait(removal)

    async def wait_for_removal(self, queue: Queue) -> None:
        """Wait until a deleted queue, or the exchange of a deleted waiting room, is gone."""
        exchange = queue.delayed_exchange
        name = (exchange or queue).name
        ending = queue.vhost.removals.in_progress.get((exchange is None, name))
        if ending is not None:
            await self._await_removal(queue.vhost, ending, name)

    def until_vhost_deleted(self, vhost: VirtualHost, deletion: Future) -> Future:
        """Done early if the virtual host is deleted, since that waits for its clients to close."""
        if vhost.deletion is not None:
            return Future(True)
        stand_in = Future()
        self._early_answers[stand_in] = vhost

        def end() -> None:
            if self._early_answers.pop(stand_in, None) is not None:
                stand_in.fail(deletion.error)

        deletion.then(end)
        return stand_in

    def _remove_vhost(self, vhost: VirtualHost) -> Future:
        removal = self._broker.remove_vhost(vhost)
        for stand_in in [each for each, its in self._early_answers.items() if its is vhost]:
            del self._early_answers[stand_in]
            stand_in.resolve()
        return removal

    async def _await_removal(
        self, vhost: VirtualHost, removal: Future, name: str | None = None
    ) -> None:
        while not removal.done:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DEAD_LETTER_WAIT_SECONDS):
                    return await self._wait(removal)
            self._broker.scheduler.read_clock()
            vhost.removals.abandon_dead_letters(name)

    async def _free_name(self, vhost: VirtualHost, is_queue: bool, name: str) -> bool:
        """Remove whatever has that name. False if the virtual host has gone meanwhile."""
        while vhost.deletion is None:
            current = (vhost.queues if is_queue else vhost.exchanges).get(name)
            if current is not None:
                self._track_removal(vhost.removals.remove(current))
            if isinstance(current, Queue):
                for tell in self.on_queue_replaced:
                    tell(current)
            ending = vhost.removals.in_progress.get((is_queue, name))
            if ending is None:
                return True
            await self._await_removal(vhost, ending, name)
        return False

    def _track_removal(self, removal: Future) -> None:
        self._removals.add(removal)
        removal.then(lambda: self._removals.discard(removal))

    def _open_vhost(self, name: str) -> VirtualHost | None:
        vhost = self._broker.vhosts.get(name)
        return vhost if vhost is not None and vhost.deletion is None else None

    async def _put(self, key: str, record: Definition, agreed: Future) -> None:
        if not isinstance(record, QueueRecord | ExchangeRecord | BindingRecord):
            await self._put_admin_record(record)
        elif (vhost := self._open_vhost(record.vhost)) is None:
            return
        elif isinstance(record, QueueRecord):
            await self._put_queue(vhost, record, agreed)
        elif isinstance(record, ExchangeRecord):
            await self._put_exchange(vhost, record, agreed)
        elif (binding := _binding(vhost, key, record)) is not None and not _current(binding):
            restore_binding(vhost, binding)
            if binding.is_stored():
                self._broker.record_store.write(record.id, record)

    async def _put_admin_record(self, record: AdminRecord) -> None:
        broker, current = self._broker, current_admin_record(self._broker, record)
        if isinstance(record, VhostRecord):
            vhost = broker.vhosts.get(record.name)
            if vhost is not None and (vhost.deletion is not None or vhost.record.id != record.id):
                await self._await_removal(vhost, self._remove_vhost(vhost))
                current = None
        elif not self._has_parents(record):
            return
        if current is not None and replace(current, id=record.id) == record:
            return
        match record:
            case VhostRecord():
                broker.apply_vhost(record)
            case UserRecord():
                broker.users.apply(record)
            case PermissionRecord():
                broker.users.apply_permission(record)
            case TopicPermissionRecord():
                broker.users.apply_topic_permission(record)
            case PolicyRecord():
                self._policy_passes.append(broker.vhosts[record.vhost].policies.apply(record))
            case ParameterRecord():
                broker.parameters.apply(record)

    def _has_parents(self, record: AdminRecord) -> bool:
        vhost, user = getattr(record, "vhost", ""), getattr(record, "user", None)
        has_vhost = not vhost or self._open_vhost(vhost) is not None
        return has_vhost and (user is None or user in self._broker.users.by_name)

    async def _put_queue(self, vhost: VirtualHost, record: QueueRecord, agreed: Future) -> None:
        current = vhost.queues.get(record.name)
        if current is not None and current.id == record.id:
            return
        if await self._free_name(vhost, True, record.name):
            self._broker.record_store.write(record.id, record)
            queue = restore_queue(vhost, record, True, None)
            queue.committed = agreed
            self._broker.churn.queue_created += queue.remote is None

    async def _put_exchange(
        self, vhost: VirtualHost, record: ExchangeRecord, agreed: Future
    ) -> None:
        current = vhost.exchanges.get(record.name)
        if current is not None and current.id == record.id:
            if not _move_delay_queue(vhost, current, record.home):
                return
        elif await self._free_name(vhost, False, record.name):
            restore_exchange(vhost, record).committed = agreed
        else:
            return
        if record.durable:
            self._broker.record_store.write(record.id, record)

    def _delete(self, key: str, record: Definition) -> None:
        if not isinstance(record, QueueRecord | ExchangeRecord | BindingRecord):
            if current_admin_record(self._broker, record) is not None and self._has_parents(record):
                self._track_removal(self._delete_admin_record(record))
        elif (vhost := self._open_vhost(record.vhost)) is None:
            return
        elif isinstance(record, BindingRecord):
            binding = _binding(vhost, key, record)
            if binding is not None and (current := _current(binding)):
                vhost.removals.unbind(current)
        else:
            is_queue = isinstance(record, QueueRecord)
            found = (vhost.queues if is_queue else vhost.exchanges).get(record.name)
            if found is not None and found.id == record.id:
                self._track_removal(vhost.removals.remove(found))

    def _delete_admin_record(self, record: AdminRecord) -> Future:
        broker, users = self._broker, self._broker.users
        match record:
            case VhostRecord():
                return self._remove_vhost(broker.vhosts[record.name])
            case UserRecord():
                return users.remove(users.by_name[record.name])
            case PermissionRecord():
                return users.remove_permission(users.by_name[record.user], record.vhost)
            case TopicPermissionRecord():
                user = users.by_name[record.user]
                return users.remove_topic_permission(user, record.vhost, record.exchange)
            case PolicyRecord():
                return broker.vhosts[record.vhost].policies.remove(record.operator, record.name)
            case ParameterRecord():
                return broker.parameters.remove((record.vhost, record.component, record.name))


def _rank(keyed: KeyedDefinition) -> int:
    return restore_order(keyed[1])


def _binding(vhost: VirtualHost, key: str, record: BindingRecord) -> Binding | None:
    """None if either end is gone, even if another has taken its name."""
    binding = resolve_binding(vhost, record)
    return binding if binding is not None and binding_key(vhost.name, binding) == key else None


def _current(binding: Binding) -> Binding | None:
    return binding.source.bindings.get(binding.identity())


def _move_delay_queue(vhost: VirtualHost, exchange: Exchange, home: str) -> bool:
    """After its node was forgotten. False if it stays."""
    room = exchange.delay_queue
    if room is None or room.owner_node == home or room.is_replicated:
        return False
    room.deleted = True
    drop(room)
    vhost.add_delay_queue(exchange, home)
    return True
