"""The registry of a single node."""

from typing import final

from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.definitions.admin_records import AdminRecords
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.definitions.registry import DefinitionRegistry, QueuePlacement
from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.errors import not_found
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.queue import Queue
from leveret.broker.record_store import RecordStore
from leveret.broker.records import AdminRecord, QueueRecord
from leveret.broker.routing.exchange import Exchange, binding_record
from leveret.runtime.future import Future


@final
class LocalRegistry(DefinitionRegistry):
    """Applies every change before the call returns, and keeps every queue on this node."""

    def __init__(
        self, vhosts: dict[str, VirtualHost], admin_records: AdminRecords, record_store: RecordStore
    ) -> None:
        super().__init__(QueuePlacement())
        self._vhosts = vhosts
        self._admin_records = admin_records
        self._record_store = record_store

    def in_effect(self, change: Future | None) -> Future:
        return Future(done=True)

    def last_removal(self) -> Future:
        return self._record_store.last_removal

    def put(self, record: AdminRecord) -> Future:
        missing = self._admin_records.missing_parent(record)
        if missing is not None:
            raise not_found(f"no {missing}")
        return self._admin_records.apply(replace(record, id=0))

    def delete(self, record: AdminRecord) -> Future:
        if self._admin_records.current(record) is None:
            return self.last_removal()
        return self._admin_records.remove(record)

    def create_queue(
        self, record: QueueRecord, declaration: QueueDeclaration, options: QueueOptions
    ) -> Future:
        committed = self._record_store.add(record) if declaration.is_stored() else None
        vhost = self._vhosts[record.vhost]
        queue = vhost.add_queue(
            record,
            options,
            durable=declaration.durable,
            exclusive_owner=declaration.exclusive_owner,
        )
        queue.set_declare_commit(committed)
        vhost.context.churn.queue_created += 1
        return Future(done=True)

    def announce_reply_queue(self, queue: Queue) -> Future | None:
        return None

    def delete_queue(self, queue: Queue, *, seal: bool) -> Future:
        return vhost_of(queue).removals.remove(queue)

    def delete_unused_queue(self, queue: Queue) -> Future | None:
        return self.delete_queue(queue, seal=False)

    def expire_queue(self, queue: Queue) -> None:
        self.delete_queue(queue, seal=False)

    def create_exchange(self, exchange: Exchange) -> Future:
        record = exchange.to_record()  # Made first, so that it names no owner node.
        self._vhosts[exchange.vhost_name].add_exchange(exchange)
        if exchange.stored:
            exchange.declare_commit = self._record_store.add(record)
        return exchange.declare_commit or Future(done=True)

    def delete_exchange(self, exchange: Exchange, *, if_unused: bool) -> Future:
        return self._vhosts[exchange.vhost_name].removals.remove(exchange)

    def on_exchange_unused(self, exchange: Exchange) -> bool:
        local = None if exchange.delay_queue is None else local_queue(exchange.delay_queue)
        if local is None or not exchange.holds_messages():
            return True
        local.delete_when_empty()
        return False

    def bind(self, binding: Binding) -> Future:
        existing = binding.existing()
        if existing is not None:
            return existing.declare_commit or Future(done=True)
        self._vhosts[binding.source.vhost_name].add_binding(binding)
        if binding.is_stored():
            binding.declare_commit = self._record_store.add(binding_record(binding))
        return binding.declare_commit or Future(done=True)

    def unbind(self, binding: Binding) -> Future:
        return self._vhosts[binding.source.vhost_name].removals.unbind(binding)
