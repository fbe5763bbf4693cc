"""Opens the data directory of a stopped node, without starting its broker."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from leveret.broker.broker import Broker
from leveret.broker.events.actor import LOCAL_OPERATOR, Actor
from leveret.broker.events.event import Event
from leveret.broker.records import NodeRecord, Record, decode_record
from leveret.cluster.errors import ClusterError
from leveret.management.audit.audit_log import AuditLog
from leveret.server.data_directory import broker_on_disk
from leveret.server.loop_host import LoopHost
from leveret.server.settings import Settings
from leveret.storage.errors import StorageError
from leveret.storage.layout import AUDIT, CATALOG
from leveret.storage.repair.commands import require_owner

# Shows the operator what would happen, asks the question, and raises unless the answer is yes.
Confirm = Callable[[list[str], str], None]


@dataclass
class StoppedNode:
    """A node's store and records. The broker only lends its events and its `record_store`."""

    host: LoopHost
    broker: Broker
    record: NodeRecord
    records: list[Record]
    is_stopped: bool = False

    def audit(self, action: str, details: dict[str, object]) -> None:
        address = f"uid {os.getuid()}, pid {os.getpid()}"
        actor = Actor(LOCAL_OPERATOR, "command line", address, is_operator=True)
        self.broker.events.emit(Event(action, actor, name=self.record.name, details=details))

    async def stop_store(self) -> None:
        """Move the journal's contents to the catalog. A second call does nothing."""
        if not self.is_stopped and not self.host.is_halted():
            self.is_stopped = True
            await self.host.wait(self.broker.store.stop())


@contextlib.asynccontextmanager
async def stopped_node(settings: Settings) -> AsyncIterator[StoppedNode]:
    """Lock and recover the directory. Raise `ClusterError` unless it belongs to a cluster."""
    path = settings.data_path()
    if not (path / CATALOG).exists():
        raise StorageError("it is not a Leveret data directory")
    require_owner(path)
    with contextlib.ExitStack() as resources:
        host = LoopHost()
        broker = broker_on_disk(settings, host, resources)
        records = [decode_record(value) for value in broker.store.recover().values()]
        record = next((each for each in records if isinstance(each, NodeRecord)), NodeRecord(0))
        audit = AuditLog(broker, path / AUDIT, settings.audit_retention())
        audit.open()
        resources.callback(audit.close, is_clean=False)
        node = StoppedNode(host, broker, record, records)
        try:
            if not record.cluster:
                raise ClusterError("it is that of a single broker, and belongs to no cluster")
            yield node
        finally:
            await node.stop_store()
