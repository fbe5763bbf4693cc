"""Detects that a node has been started on a backup of its data directory.

`leveret backup` marks the backups that it makes. To detect the others, a node counts its starts
both in its data directory and in the metadata store.
"""

from msgspec import Struct
from msgspec.structs import replace

from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.membership.records import put_json, read_json
from leveret.storage.layout import ETCD_SNAPSHOT, RESTORED_MARK


class StartCount(Struct, frozen=True):
    """How often a node has started on one data directory, as the metadata store records it."""

    disk_id: str
    count: int


class BackupDetector:
    """Compares the two counts of this node's starts."""

    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._disk = registry.broker.store.disk
        self._mirror = registry.members.mirror
        self._key = keys.starts_key(registry.members.local_name)

    def is_backup(self) -> bool:
        """Return whether this is the first start on a backup. Call it before `count_start`."""
        return self.is_marked() or self._starts_in_store() > self._broker.node_record.starts

    async def count_start(self) -> None:
        """Count this start on the disk and in the store, and remove a backup's mark.

        Call it once the replicas on this node have recorded whether they are from a backup.
        """
        broker, proposer = self._broker, self._registry.proposer
        count = max(broker.node_record.starts, self._starts_in_store()) + 1
        broker.node_record = replace(broker.node_record, starts=count)
        await self._registry.wait(broker.record_store.add(broker.node_record))
        self._disk.remove(ETCD_SNAPSHOT)
        if self.is_marked():
            self._disk.remove(RESTORED_MARK)
            self._disk.sync_folder(".")  # If the mark came back, etcd's data would be discarded.

        def plan() -> Proposal | None:
            write = put_json(self._key, StartCount(f"{broker.id:x}", count))
            is_due = self._starts_in_store() < count
            return Proposal([self._mirror.unchanged(self._key)], [write]) if is_due else None

        self._registry.members.spawn(proposer.propose_until_done(plan))

    def is_marked(self) -> bool:
        try:
            self._disk.open(RESTORED_MARK).close()
        except FileNotFoundError:
            return False
        return True

    def _starts_in_store(self) -> int:
        entry = self._mirror.entries.get(self._key)
        starts = None if entry is None else read_json(entry, StartCount)
        return starts.count if starts and starts.disk_id == f"{self._broker.id:x}" else 0
