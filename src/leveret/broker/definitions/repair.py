"""The broker's part of `leveret check`: makes the surviving definitions consistent."""

import secrets
from collections.abc import Callable, Collection

from msgspec.structs import replace

from leveret.broker.definitions.declarations import RESERVED_PREFIX
from leveret.broker.options import DEFAULT_VHOST
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    NodeRecord,
    PermissionRecord,
    QueueRecord,
    Record,
    ReplicaRecord,
    StateRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    decode_record,
    encode_record,
    identity,
)
from leveret.broker.routing.destinations import DELAY_QUEUE_PREFIX
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE
from leveret.message.table import encode_table, split_table, value_in
from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.rows import DEFINITION_PREFIX
from leveret.storage.repair.definitions import Definitions
from leveret.storage.repair.report import Report

RECOVERED_PREFIX = "leveret.recovered."

# A queue with priorities serves every subqueue that it finds, whatever made those subqueues.
_RECOVERED_ARGUMENTS = encode_table({"x-max-priority": 255})
_RECOVERED_STREAM_ARGUMENTS = encode_table({"x-queue-type": "stream"})


def _type_of(queue: QueueRecord) -> object:
    return value_in(split_table(queue.arguments), "x-queue-type")


def _describe(record: Record) -> str:
    if isinstance(record, BindingRecord):
        kind = "queue" if record.to_queue else "exchange"
        return (
            f"the binding of {kind} {record.destination!r} to exchange {record.source!r}"
            f" with key {record.key!r}"
        )
    if isinstance(record, PermissionRecord | TopicPermissionRecord):
        return f"the {record.__struct_config__.tag} of {record.user!r} in {record.vhost!r}"
    if isinstance(record, StateRecord):
        return f"a record of plugin {record.namespace!r} in {record.vhost!r}"
    if isinstance(record, ReplicaRecord):
        return f"a replica of the replicated queue {record.queue_id:016x}"
    return f"{record.__struct_config__.tag} {getattr(record, 'name', '')!r}"


class SurvivingDefinitions(Definitions):
    """The records of a damaged data directory. `stored` has the oldest first."""

    def __init__(self, stored: Collection[bytes], report: Report) -> None:
        self._report = report
        self._records: dict[tuple[object, ...], Record] = {}
        self._vhosts: dict[int, str] = {}  # By queue id, displaced queues included.
        for record in map(decode_record, stored):
            if isinstance(record, QueueRecord | ExchangeRecord):
                self._vhosts[record.id] = record.vhost
            if identity(record) in self._records:
                report.add(
                    f"{_describe(record)} was declared again, and its deletion is lost",
                    "the later definition is kept",
                )
            self._records[identity(record)] = record
        self._drop_dangling()
        self.queues = {
            record.id: record
            for record in self._records.values()
            if isinstance(record, QueueRecord)
        }
        self._delayed_exchanges = {
            record.id: record.name
            for record in self._records.values()
            if isinstance(record, ExchangeRecord) and record.exchange_type == DELAYED_EXCHANGE_TYPE
        }
        self._replicas = {
            record.backlog_id: record
            for record in self._records.values()
            if isinstance(record, ReplicaRecord)
        }

    def describe(self, stored: bytes) -> str:
        return _describe(decode_record(stored))

    def has_definition(self, queue_id: int) -> bool:
        return (
            queue_id in self.queues
            or queue_id in self._delayed_exchanges
            or queue_id in self._replicas
        )

    def mark_replicas_damaged(self, may_be_incomplete: Callable[[int], bool]) -> None:
        for backlog_id, replica in self._replicas.items():
            if may_be_incomplete(backlog_id) and not replica.is_damaged:
                self._records[identity(replica)] = replace(replica, is_damaged=True)
                name = self.queue_name(backlog_id)
                self._report.add(
                    f"this node's replica of queue {name!r} may be incomplete",
                    "it is retired, and will be replaced from the queue's leader",
                )

    def queue_count(self) -> int:
        return len(self.queues)

    def queue_name(self, queue_id: int) -> str:
        queue_id = self._queue_of(queue_id)
        if queue_id in self._delayed_exchanges:
            return DELAY_QUEUE_PREFIX + self._delayed_exchanges[queue_id]
        queue = self.queues.get(queue_id)
        return f"{RECOVERED_PREFIX}{queue_id:016x}" if queue is None else queue.name

    def vhost_of(self, queue_id: int) -> str:
        return self._vhosts.get(self._queue_of(queue_id), DEFAULT_VHOST)

    def inherit_vhost(self, queue_id: int, original_id: int) -> None:
        self._vhosts[queue_id] = self.vhost_of(original_id)

    def may_keep_transient(self, queue_id: int) -> bool:
        # Quorum queues and replicas store transient messages. A queue with no record may be one.
        queue = self.queues.get(queue_id)
        if queue is None or queue_id in self._replicas:
            return True
        return _type_of(queue) == "quorum"

    def stream_ids(self) -> list[int]:
        node = self._records.get((NodeRecord,))
        if isinstance(node, NodeRecord) and node.cluster:
            return []  # There, each copy of a stream is a replica.
        return [queue.id for queue in self.queues.values() if _type_of(queue) == "stream"]

    def add_recovered_queue(self, queue_id: int) -> None:
        self._add_recovered(queue_id, _RECOVERED_ARGUMENTS)

    def add_recovered_stream(self, log_id: int) -> None:
        self._add_recovered(log_id, _RECOVERED_STREAM_ARGUMENTS)

    def _add_recovered(self, queue_id: int, arguments: bytes) -> None:
        vhost, name = self.vhost_of(queue_id), self.queue_name(queue_id)
        record = QueueRecord(queue_id, vhost, name, False, arguments)
        self._records[identity(record)] = self.queues[queue_id] = record

    def rows(self) -> Changes:
        self._restore_vhosts()
        return {
            f"{DEFINITION_PREFIX}{record.id:x}": encode_record(record)
            for record in self._records.values()
        }

    def _queue_of(self, backlog_id: int) -> int:
        return self._replicas[backlog_id].queue_id if backlog_id in self._replicas else backlog_id

    def _restore_vhosts(self) -> None:
        names = {getattr(record, "vhost", "") for record in self._records.values()}
        for name in sorted(names - {""}):
            if (VhostRecord, name) not in self._records:
                self._records[VhostRecord, name] = VhostRecord(secrets.randbits(62), name)
        node = self._records.get((NodeRecord,))
        if isinstance(node, NodeRecord) and node.cluster:
            return  # The node record is its identity in the cluster, and etcd has the permissions.
        if not any(isinstance(record, PermissionRecord) for record in self._records.values()):
            self._records.pop((NodeRecord,), None)  # The next start then seeds the first user.
            if self._report.findings and not any(key[0] is UserRecord for key in self._records):
                self._report.add(
                    "no user is left",
                    "the next start makes the first user again: guest, unless default_user is set",
                )

    def _drop_dangling(self) -> None:
        for key, record in list(self._records.items()):
            if isinstance(record, BindingRecord) and not (
                self._exists(record.vhost, record.source, is_queue=False)
                and self._exists(record.vhost, record.destination, is_queue=record.to_queue)
            ):
                self._report.add(
                    f"{_describe(record)} has lost an endpoint", "the binding is dropped"
                )
                del self._records[key]
            elif (
                isinstance(record, PermissionRecord | TopicPermissionRecord)
                and (UserRecord, record.user) not in self._records
            ):
                self._report.add(f"{_describe(record)} has lost its user", "it is dropped")
                del self._records[key]

    def _exists(self, vhost: str, name: str, *, is_queue: bool) -> bool:
        if is_queue:
            return (QueueRecord, vhost, name) in self._records
        return name.startswith(RESERVED_PREFIX) or (ExchangeRecord, vhost, name) in self._records
