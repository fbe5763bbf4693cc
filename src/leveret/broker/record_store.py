"""Keeps durable definitions. A client is answered when the change has been committed."""

from typing import final

from leveret.broker.records import Record, encode_record
from leveret.runtime.future import Future
from leveret.storage.store import Store


@final
class RecordStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.last_removal = Future(True)

    def add(self, record: Record) -> Future:
        self.write(record.id, record)
        return self._store.journal.committed()

    def remove(self, record_id: int) -> Future:
        self.write(record_id, None)
        self.last_removal = self._store.journal.committed()
        return self.last_removal

    def write(self, record_id: int, record: Record | None, is_new: bool = False) -> None:
        """Without asking for a sync. None removes it."""
        self._store.define(
            f"{record_id:x}", None if record is None else encode_record(record), is_new
        )
