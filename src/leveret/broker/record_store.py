"""Writes the records of durable definitions to the journal."""

from typing import final

from leveret.broker.records import Record, encode_record
from leveret.runtime.future import Future
from leveret.storage.store import Store


@final
class RecordStore:
    """This node's stored records, by id. A returned future is done when the change is synced."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.last_removal: Future = Future(done=True)

    def new_id(self) -> int:
        return self._store.new_id()

    def add(self, record: Record) -> Future:
        """Store a record, in place of any that has the same id."""
        self.write(record.id, record)
        return self.committed()

    def remove(self, record_id: int) -> Future:
        self.write(record_id, None)
        self.last_removal = self.committed()
        return self.last_removal

    def write(self, record_id: int, record: Record | None, *, is_new: bool = False) -> None:
        """Store a record, or remove it if given None, without asking for a sync."""
        self._store.define(
            f"{record_id:x}", None if record is None else encode_record(record), is_new=is_new
        )

    def committed(self) -> Future:
        """Ask for a sync of all changes so far."""
        return self._store.journal.committed()
