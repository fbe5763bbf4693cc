"""Works out how the data directory of a node becomes that of a single broker. It does no I/O.

Every queue keeps its id, since dead letters on their way and MQTT's sessions name queues by it. So
it is the messages of a replica that change their id, to that of their queue.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from leveret.broker.errors import describe
from leveret.broker.records import (
    ExchangeRecord,
    NodeRecord,
    ParameterRecord,
    QueueRecord,
    Record,
    ReplicaRecord,
    VhostRecord,
)
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE
from leveret.cluster.definitions.keys import recovered_name
from leveret.cluster.replication.stream.entries import ReplicaState
from leveret.cluster.restore.orphans import count_messages
from leveret.message.table import encode_table
from leveret.storage.queue.backlog import Backlog
from leveret.storage.stream.log import StreamLog

_STREAM_ARGUMENTS = encode_table({"x-queue-type": "stream"})


class QueueOutcome(NamedTuple):
    """What a queue, or a delayed exchange, holds afterwards."""

    description: str
    source: Literal["own", "replica", "none"]  # Where its messages come from.
    messages: int
    staleness: str = ""  # Why its replica may lack messages that were confirmed.


class LeavingPlan:
    """The changes to records and backlogs, and what they mean for each queue."""

    def __init__(
        self,
        node: NodeRecord,
        records: list[Record],
        backlogs: Mapping[int, Backlog],
        logs: Mapping[int, StreamLog],
        *,
        disk_id: int,
        is_backup: bool,
    ) -> None:
        self._backlogs = backlogs
        self._logs = logs
        self._is_backup = is_backup
        # With a new id, the cluster cannot take the directory for that of its node.
        self.records: dict[int, Record | None] = {node.id: None, disk_id: NodeRecord(disk_id)}
        self.new_backlog_ids: dict[int, int | None] = {}
        self.kept_replicas: list[Backlog] = []
        self.outcomes: list[QueueOutcome] = []
        replicas = defaultdict[int, list[ReplicaRecord]](list)
        for record in records:
            if isinstance(record, ReplicaRecord):
                replicas[record.queue_id].append(record)
                self.records[record.id] = self.new_backlog_ids[record.backlog_id] = None
        for record in records:
            if isinstance(record, QueueRecord | ExchangeRecord) and _holds_messages(record):
                is_own = record.owner_node in ("", node.name)
                self._adopt(record, replicas.pop(record.id, []), is_own=is_own)
            elif isinstance(record, ParameterRecord) and record.component:
                self.records[record.id] = replace(record, former_owner=node.cluster)
        vhosts = {record.id: record.name for record in records if isinstance(record, VhostRecord)}
        for queue_id, unattached in replicas.items():
            vhost = vhosts.get(unattached[0].vhost_id, min(vhosts.values(), default=None))
            if vhost and any(self._count(replica.backlog_id) for replica in unattached):
                name = recovered_name("lost", queue_id)
                arguments = _STREAM_ARGUMENTS if unattached[0].is_stream else b""
                record = QueueRecord(queue_id, vhost, name, False, arguments)
                self._adopt(record, unattached, is_own=False)

    def _adopt(
        self, record: QueueRecord | ExchangeRecord, replicas: list[ReplicaRecord], *, is_own: bool
    ) -> None:
        self.records[record.id] = replace(record, owner_node="")
        kind = "queue" if isinstance(record, QueueRecord) else "exchange"
        description = describe(kind, record.name, record.vhost)
        best = max(replicas, key=self._rank, default=None)
        if best is None:
            count = self._count(record.id)
            self.outcomes.append(QueueOutcome(description, "own" if is_own else "none", count))
            return
        self.new_backlog_ids[record.id] = None
        self.new_backlog_ids[best.backlog_id] = record.id
        if best.backlog_id in self._backlogs:
            self.kept_replicas.append(self._backlogs[best.backlog_id])
        count = self._count(best.backlog_id)
        self.outcomes.append(QueueOutcome(description, "replica", count, self._staleness(best)))

    def _rank(self, replica: ReplicaRecord) -> tuple[int, bool, int]:
        """Return a sort key that puts the longest replica last. A half-built one has index 0."""
        backlog, log = self._backlogs.get(replica.backlog_id), self._logs.get(replica.backlog_id)
        index = 0 if backlog is None else backlog.index
        return (
            index if log is None else ReplicaState.of(log).index,
            not replica.is_damaged,
            replica.generation,
        )

    def _staleness(self, replica: ReplicaRecord) -> str:
        if replica.is_damaged:
            return "it is damaged"
        if replica.is_behind:
            return "it was not in sync"
        return "it is from a backup" if replica.is_restored or self._is_backup else ""

    def _count(self, backlog_id: int) -> int:
        return count_messages(self._backlogs.get(backlog_id), self._logs.get(backlog_id))


def _holds_messages(record: QueueRecord | ExchangeRecord) -> bool:
    return isinstance(record, QueueRecord) or record.exchange_type == DELAYED_EXCHANGE_TYPE
