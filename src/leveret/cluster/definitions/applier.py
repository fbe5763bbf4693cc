"""Applies changes from etcd to this node's definitions. Applying one twice does no harm.

Changes are applied one at a time. So nothing here may wait for anything that needs a later change,
or that needs the dispatcher, which stands still while the node joins or is paused.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.conversion import apply_conversion, is_converted
from leveret.broker.definitions.restore import restore_binding, restore_exchange, restore_queue
from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    AdminRecord,
    BindingRecord,
    ExchangeRecord,
    PolicyRecord,
    QueueRecord,
    VhostRecord,
    restore_order,
)
from leveret.broker.routing.exchange import Exchange
from leveret.cluster.definitions.keys import recovered_name
from leveret.cluster.definitions.local_records import Definition, KeyedDefinition, binding_at
from leveret.cluster.definitions.proposer import Wait
from leveret.runtime.future import Future

_CHANGES_PER_TURN = 128
_DEAD_LETTER_WAIT_SECONDS = 0.5


class Applier:
    """Creates and removes definitions on this node, and tracks the removals that take time."""

    def __init__(
        self, broker: Broker, wait: Wait, *, on_queue_replaced: Callable[[Queue], None]
    ) -> None:
        self._broker = broker
        self._admin_records = broker.admin_records
        self._wait = wait
        self._on_queue_replaced = on_queue_replaced
        # The keys of the queues and exchanges that were deleted without etcd, by their ids.
        self.tombstones: dict[int, str] = {}
        self._removals: dict[Future, None] = {}
        self._awaited_deletions: dict[Future, VirtualHost] = {}  # See `until_vhost_deleted`.
        self._policy_changes: list[Future] = []  # Awaited last, so that they share one pass.

    async def apply(
        self,
        deleted: Iterable[KeyedDefinition],
        present: Iterable[KeyedDefinition],
        applied_everywhere: Future,
    ) -> None:
        """Apply one revision. `applied_everywhere` is the `declare_commit` of what it creates."""
        steps = [(False, *keyed) for keyed in sorted(deleted, key=_dependency_order)]
        steps += [(True, *keyed) for keyed in sorted(present, key=_dependency_order)]
        for count, (is_present, key, record) in enumerate(steps, 1):
            if is_present:
                await self._put(key, record, applied_everywhere)
            else:
                self._delete(key, record)
            if count % _CHANGES_PER_TURN == 0:
                await asyncio.sleep(0)
                self._broker.scheduler.read_clock()
        while self._policy_changes:
            await self._wait(self._policy_changes.pop())

    def add_if_free(
        self, key: str, record: QueueRecord | ExchangeRecord | BindingRecord, committed: Future
    ) -> bool:
        """Create a definition at once, unless it has a namesake. Return whether it was created."""
        vhost = self._open_vhost(record.vhost)
        if vhost is None:
            return False
        if isinstance(record, BindingRecord):
            return self._add_binding(vhost, key, record)
        if record.name in (vhost.queues if isinstance(record, QueueRecord) else vhost.exchanges):
            return False
        if isinstance(record, QueueRecord):
            if recovered_name(record.name, record.id) in vhost.queues:
                return False  # It gets its name back once etcd has it.
            self._add_queue(vhost, record, committed)
        else:
            self._add_exchange(vhost, record, committed)
        return True

    def remove(self, vhost: VirtualHost, destination: Queue | Exchange) -> None:
        self._track_removal(vhost.removals.remove(destination))

    def has_tombstone(self, key: str, record: Definition) -> bool:
        return self.tombstones.get(record.id) == key

    async def wait_for_removals(self) -> None:
        """Wait until all that has been deleted so far is durably gone from this node."""
        for removal in list(self._removals):
            await self._wait(removal)

    async def wait_for_removal(self, queue: Queue) -> None:
        """Wait until a deleted queue, or the delayed exchange that it belongs to, is gone."""
        vhost, exchange = vhost_of(queue), queue.delayed_exchange
        kind, name = ("queue", queue.name) if exchange is None else ("exchange", exchange.name)
        removal = vhost.removals.in_progress_for(kind, name)
        if removal is not None:
            await self._await_removal(vhost, removal, name)

    def until_vhost_deleted(self, vhost: VirtualHost, deletion: Future) -> Future:
        """Return a future that ends as a queue's `deletion` does, or when its vhost is deleted.

        Deleting a virtual host waits for its clients to close, and a closing client may wait for a
        queue's deletion, which in turn waits for this applier.
        """
        if vhost.deletion is not None:
            return Future(done=True)
        waiter: Future = Future()
        self._awaited_deletions[waiter] = vhost

        def finish() -> None:
            if self._awaited_deletions.pop(waiter, None) is not None:
                waiter.complete_with(deletion)

        deletion.then(finish)
        return waiter

    async def _put(self, key: str, record: Definition, committed: Future) -> None:
        if not isinstance(record, QueueRecord | ExchangeRecord | BindingRecord):
            await self._put_admin_record(record)
        elif (vhost := self._open_vhost(record.vhost)) is None or self.has_tombstone(key, record):
            return
        elif isinstance(record, QueueRecord):
            await self._put_queue(vhost, record, committed)
        elif isinstance(record, ExchangeRecord):
            await self._put_exchange(vhost, record, committed)
        else:
            self._add_binding(vhost, key, record)

    def _add_binding(self, vhost: VirtualHost, key: str, record: BindingRecord) -> bool:
        binding = binding_at(vhost, key, record)
        if binding is None or binding.existing() is not None:
            return False
        restore_binding(vhost, binding)
        if binding.is_stored():
            self._broker.record_store.write(record.id, record)
        return True

    async def _put_admin_record(self, record: AdminRecord) -> None:
        if isinstance(record, VhostRecord):
            vhost = self._broker.vhosts.get(record.name)
            if vhost is not None and (vhost.deletion is not None or vhost.record.id != record.id):
                await self._await_removal(vhost, self._remove_admin_record(vhost.record))
        elif not self._has_open_parents(record):
            return
        current = self._admin_records.current(record)
        if current is None or replace(current, id=record.id) != record:
            change = self._admin_records.apply(record)
            if isinstance(record, PolicyRecord):
                self._policy_changes.append(change)

    async def _put_queue(self, vhost: VirtualHost, record: QueueRecord, committed: Future) -> None:
        current = vhost.queues.get(record.name)
        if current is not None and current.id == record.id:
            if not current.options.quorum and is_converted(record):
                apply_conversion(current, replace(record, owner_node=current.owner_node))
            return
        if await self._free_name(vhost, "queue", record.name):
            self._add_queue(vhost, record, committed)

    def _add_queue(self, vhost: VirtualHost, record: QueueRecord, committed: Future) -> None:
        self._broker.record_store.write(record.id, record)
        queue = restore_queue(vhost, record)
        queue.set_declare_commit(committed)
        self._broker.churn.queue_created += queue.is_local()

    async def _put_exchange(
        self, vhost: VirtualHost, record: ExchangeRecord, committed: Future
    ) -> None:
        current = vhost.exchanges.get(record.name)
        if current is not None and current.id == record.id:
            if _move_delay_queue(vhost, current, record.owner_node) and record.durable:
                self._broker.record_store.write(record.id, record)
        elif await self._free_name(vhost, "exchange", record.name):
            self._add_exchange(vhost, record, committed)

    def _add_exchange(self, vhost: VirtualHost, record: ExchangeRecord, committed: Future) -> None:
        restore_exchange(vhost, record).declare_commit = committed
        if record.durable:
            self._broker.record_store.write(record.id, record)

    async def _free_name(self, vhost: VirtualHost, kind: str, name: str) -> bool:
        """Remove the queue or exchange that has a name. Return False if the vhost is deleted."""
        while vhost.deletion is None:
            current = (vhost.queues if kind == "queue" else vhost.exchanges).get(name)
            if current is not None:
                self.remove(vhost, current)
            if isinstance(current, Queue):
                self._on_queue_replaced(current)
            removal = vhost.removals.in_progress_for(kind, name)
            if removal is None:
                return True
            await self._await_removal(vhost, removal, name)
        return False

    def _delete(self, key: str, record: Definition) -> None:
        if not isinstance(record, QueueRecord | ExchangeRecord | BindingRecord):
            if self._admin_records.current(record) is not None and self._has_open_parents(record):
                self._track_removal(self._remove_admin_record(record))
        elif (vhost := self._open_vhost(record.vhost)) is None:
            return
        elif isinstance(record, BindingRecord):
            binding = binding_at(vhost, key, record)
            if binding is not None and (existing := binding.existing()):
                vhost.removals.unbind(existing)
        else:
            is_queue = isinstance(record, QueueRecord)
            current = (vhost.queues if is_queue else vhost.exchanges).get(record.name)
            if current is not None and current.id == record.id:
                self.remove(vhost, current)

    def _remove_admin_record(self, record: AdminRecord) -> Future:
        vhost = self._broker.vhosts[record.name] if isinstance(record, VhostRecord) else None
        removal = self._admin_records.remove(record)
        if vhost is not None:
            for waiter, its_vhost in list(self._awaited_deletions.items()):
                if its_vhost is vhost and self._awaited_deletions.pop(waiter, None) is not None:
                    waiter.resolve()
        return removal

    def _track_removal(self, removal: Future) -> None:
        self._removals[removal] = None
        removal.then(lambda: self._removals.pop(removal, None))

    async def _await_removal(
        self, vhost: VirtualHost, removal: Future, name: str | None = None
    ) -> None:
        """Wait for a removal, and give up on its dead letters if they do not leave soon."""
        while not removal.done:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DEAD_LETTER_WAIT_SECONDS):
                    return await self._wait(removal)
            self._broker.scheduler.read_clock()
            vhost.removals.abandon_dead_letters(name)

    def _open_vhost(self, name: str) -> VirtualHost | None:
        vhost = self._broker.vhosts.get(name)
        return vhost if vhost is not None and vhost.deletion is None else None

    def _has_open_parents(self, record: AdminRecord) -> bool:
        """Return whether the record's user exists, and its vhost is not being deleted."""
        vhost = getattr(record, "vhost", "")
        is_open = not vhost or self._open_vhost(vhost) is not None
        return is_open and self._admin_records.missing_parent(record) is None


def _dependency_order(keyed: KeyedDefinition) -> int:
    return restore_order(keyed[1])


def _move_delay_queue(vhost: VirtualHost, exchange: Exchange, owner_node: str) -> bool:
    """Give a delayed exchange whose node was forgotten an empty queue on `owner_node`.

    Return False if its queue stays where it is.
    """
    queue = exchange.delay_queue
    if queue is None or queue.owner_node == owner_node or queue.is_replicated:
        return False
    queue.mark_deleted()
    queue.drop()
    vhost.add_delay_queue(exchange, owner_node)
    return True
