"""Makes the definitions agree with each other and with the messages, after some were lost."""

from collections.abc import Collection

from leveret.broker.broker import DEFAULT_VHOST
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    QueueRecord,
    Record,
    decode_record,
    encode_record,
)
from leveret.broker.vhost import RESERVED_PREFIX
from leveret.message.table import encode_table
from leveret.repair.report import Report
from leveret.storage.catalog import Changes
from leveret.storage.rows import DEFINITION_PREFIX

RECOVERED_PREFIX = "leveret.recovered."

# A queue with priorities serves every lane that it finds, whatever made those lanes.
_EVERY_LANE = encode_table({"x-max-priority": 255})


def describe(record: Record) -> str:
    if isinstance(record, BindingRecord):
        kind = "queue" if record.to_queue else "exchange"
        return (
            f"the binding of {kind} {record.destination!r} to exchange {record.source!r}"
            f" with key {record.key!r}"
        )
    return f"{'queue' if isinstance(record, QueueRecord) else 'exchange'} {record.name!r}"


def _identity(record: Record) -> tuple[object, ...]:
    if isinstance(record, BindingRecord):
        ends = record.source, record.destination, record.to_queue
        return BindingRecord, record.vhost, *ends, record.key, record.arguments
    return type(record), record.vhost, record.name


class Definitions:
    def __init__(self, stored: Collection[bytes], report: Report) -> None:
        """`stored` has the oldest first."""
        self._report = report
        self._records: dict[tuple[object, ...], Record] = {}
        for record in map(decode_record, stored):
            if _identity(record) in self._records:
                report.add(
                    f"{describe(record)} was declared anew, and its deletion is lost",
                    "the later definition stands",
                )
            self._records[_identity(record)] = record
        self._drop_loose_bindings()
        self.queues = {
            record.id: record
            for record in self._records.values()
            if isinstance(record, QueueRecord)
        }

    def queue_name(self, queue_id: int) -> str:
        queue = self.queues.get(queue_id)
        return f"{RECOVERED_PREFIX}{queue_id:016x}" if queue is None else queue.name

    def add_recovered_queue(self, queue_id: int) -> None:
        record = QueueRecord(queue_id, DEFAULT_VHOST, self.queue_name(queue_id), False, _EVERY_LANE)
        self._records[_identity(record)] = self.queues[queue_id] = record

    def rows(self) -> Changes:
        return {
            f"{DEFINITION_PREFIX}{record.id:x}": encode_record(record)
            for record in self._records.values()
        }

    def _drop_loose_bindings(self) -> None:
        for identity, record in list(self._records.items()):
            if isinstance(record, BindingRecord) and not (
                self._exists(record.vhost, record.source, False)
                and self._exists(record.vhost, record.destination, record.to_queue)
            ):
                self._report.add(f"{describe(record)} has lost an end", "the binding is dropped")
                del self._records[identity]

    def _exists(self, vhost: str, name: str, is_queue: bool) -> bool:
        if is_queue:
            return (QueueRecord, vhost, name) in self._records
        return name.startswith(RESERVED_PREFIX) or (ExchangeRecord, vhost, name) in self._records
