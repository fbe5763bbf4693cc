"""Small values that plugins keep across restarts, by virtual host, namespace and key.

A change joins the turn's journal batch, so it is atomic with that turn's enqueues and settlements.
All values are held in memory, and each plugin must bound its own.
"""

from collections.abc import Mapping

from leveret.broker.record_store import RecordStore
from leveret.broker.records import StateRecord
from leveret.runtime.future import Future, next_turn

_REMOVALS_PER_TURN = 1024


class PluginState:
    """A durable key-value table for each virtual host and namespace."""

    def __init__(self, record_store: RecordStore) -> None:
        self._record_store = record_store
        self._tables: dict[str, dict[str, dict[bytes, StateRecord]]] = {}  # By vhost and namespace.

    def add_vhost(self, vhost: str) -> None:
        self._tables.setdefault(vhost, {})

    def restore(self, record: StateRecord) -> None:
        tables = self._tables.setdefault(record.vhost, {})
        tables.setdefault(record.namespace, {})[record.key] = record

    def records_of(self, vhost: str, namespace: str) -> Mapping[bytes, StateRecord]:
        """Return a namespace's records by key. The result may not reflect later changes."""
        return self._tables.get(vhost, {}).get(namespace, {})

    def is_empty(self) -> bool:
        return not any(any(tables.values()) for tables in self._tables.values())

    def put(self, vhost: str, namespace: str, key: bytes, value: bytes) -> None:
        """Set a value, unless its virtual host has been deleted."""
        if vhost not in self._tables:
            return
        current = self.records_of(vhost, namespace).get(key)
        record_id = self._record_store.new_id() if current is None else current.id
        record = StateRecord(record_id, vhost, namespace, key, value)
        self.restore(record)
        self._record_store.write(record.id, record, is_new=current is None)

    def delete(self, vhost: str, namespace: str, key: bytes) -> None:
        """Delete a value if it exists."""
        record = self._tables.get(vhost, {}).get(namespace, {}).pop(key, None)
        if record is not None:
            self._record_store.write(record.id, None)

    def committed(self) -> Future:
        """Ask for a sync of all changes so far. Without this call, one follows within 100 ms."""
        return self._record_store.committed()

    async def remove_vhost(self, vhost: str) -> None:
        while tables := self._tables.get(vhost):
            for count, record in enumerate(tables.popitem()[1].values(), 1):
                self._record_store.write(record.id, None)
                if count % _REMOVALS_PER_TURN == 0:
                    await next_turn()
        self._tables.pop(vhost, None)
