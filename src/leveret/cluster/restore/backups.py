"""Tells whether a node has been started on an earlier copy of its data directory.

`leveret backup` marks its copies. For those made in another way, a node counts its starts both in
its directory and in etcd.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.membership.records import put_json, read_json
from leveret.storage.layout import RESTORED_MARK

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry


class StartCount(Struct, frozen=True):
    disk_id: str
    count: int


class BackupDetector:
    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._key = keys.starts_key(registry.members.local_name)

    def is_backup(self) -> bool:
        """Whether this is the first start on a backup. Ask before `count_start`."""
        return self._is_marked() or self._starts_in_etcd() > self._broker.node_record.starts

    async def count_start(self) -> None:
        """Count this start on the disk and in etcd, and remove a backup's mark.

        Call it once the copies of replicated queues know whether they are from a backup.
        """
        broker, proposer = self._broker, self._registry.proposer
        count = max(broker.node_record.starts, self._starts_in_etcd()) + 1
        broker.node_record = replace(broker.node_record, starts=count)
        await self._registry.wait(broker.record_store.add(broker.node_record))
        if self._is_marked():
            broker.store.disk.remove(RESTORED_MARK)

        def plan() -> Proposal | None:
            write = put_json(self._key, StartCount(f"{broker.id:x}", count))
            is_due = self._starts_in_etcd() < count
            return Proposal([proposer.unchanged(self._key)], [write]) if is_due else None

        self._registry.members.spawn(proposer.propose_until_done(plan))

    def _is_marked(self) -> bool:
        try:
            self._broker.store.disk.open(RESTORED_MARK).close()
        except FileNotFoundError:
            return False
        return True

    def _starts_in_etcd(self) -> int:
        entry = self._registry.members.mirror.entries.get(self._key)
        starts = None if entry is None else read_json(entry, StartCount)
        return starts.count if starts and starts.disk_id == f"{self._broker.id:x}" else 0
