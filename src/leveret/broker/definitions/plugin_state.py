"""What plugins keep across restarts: small values by virtual host, owner and key.

A change joins the turn's journal batch, so it is atomic with that turn's enqueues and settles.
All of it is held in memory, and each owner bounds its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from leveret.broker.records import StateRecord
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.broker import Broker

_REMOVALS_PER_TURN = 1024


class PluginState:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._tables: dict[str, dict[str, dict[bytes, StateRecord]]] = {}  # By vhost and owner.

    def restore(self, record: StateRecord) -> None:
        tables = self._tables.setdefault(record.vhost, {})
        tables.setdefault(record.owner, {})[record.key] = record

    def records_of(self, vhost: str, owner: str) -> Mapping[bytes, StateRecord]:
        """By key. Ask again after a change."""
        return self._tables.get(vhost, {}).get(owner, {})

    def is_empty(self) -> bool:
        return not any(any(tables.values()) for tables in self._tables.values())

    def put(self, vhost: str, owner: str, key: bytes, value: bytes) -> None:
        if vhost not in self._broker.vhosts:
            return  # It would have gone with its virtual host.
        current = self.records_of(vhost, owner).get(key)
        record_id = self._broker.store.new_id() if current is None else current.id
        record = StateRecord(record_id, vhost, owner, key, value)
        self.restore(record)
        self._broker.record_store.write(record.id, record, current is None)

    def delete(self, vhost: str, owner: str, key: bytes) -> None:
        """A key that is absent is no error."""
        record = self._tables.get(vhost, {}).get(owner, {}).pop(key, None)
        if record is not None:
            self._broker.record_store.write(record.id, None)

    def committed(self) -> Future:
        """Done when every change so far is durable. Unasked, that takes up to 100 ms."""
        return self._broker.store.journal.committed()

    def remove_vhost(self, vhost: str) -> Procedure:
        while tables := self._tables.get(vhost):
            for count, record in enumerate(tables.popitem()[1].values(), 1):
                self._broker.record_store.write(record.id, None)
                if count % _REMOVALS_PER_TURN == 0:
                    yield None
        self._tables.pop(vhost, None)
