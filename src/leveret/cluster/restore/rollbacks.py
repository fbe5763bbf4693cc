"""The record, kept in the metadata store, of each time that the store was rolled back.

A rollback is a restore from a snapshot. It loses the changes since that snapshot, and their
revisions may be used again. So revisions from either side of a rollback cannot be compared.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from msgspec import Struct, field
from msgspec.structs import replace

from leveret.cluster.definitions import keys
from leveret.cluster.membership.records import read_json
from leveret.cluster.metadata.operations import MetadataEntry, revision_of

_ROLLBACKS_MAX = 32


class MetadataVersion(Struct, frozen=True):
    """How recent one copy of the metadata is: the store's, a mirror's or a data directory's."""

    rollback: int = field(default=0, name="gap")  # The last `Rollback.number` that it has seen.
    changed_at: int = 0  # The revision of its last change.
    # A vector clock. By node: the revision of the last definition or replica group that it wrote.
    writers: dict[str, int] = {}
    # A data directory's copy is incomplete: it lacks replica groups and transient exchanges.
    is_complete: bool = field(default=True, name="is_whole")

    def is_preferred_to(self, other: MetadataVersion) -> bool:
        """Return whether this copy is newer than the other, or as new and more complete."""
        if self._is_later_than(other) or other._is_later_than(self):
            return self._is_later_than(other)
        return self.is_complete and not other.is_complete

    def has_change_missing_from(self, other: MetadataVersion) -> bool:
        """Return whether this copy has a change that the other lacks, even if that is newer."""
        return self._is_later_than(other) or bool(self.writers_ahead_of(other))

    def writers_ahead_of(self, other: MetadataVersion) -> set[str]:
        """Return the nodes that have made a change which this copy has and the other lacks."""
        if self.rollback != other.rollback:
            return set()
        return {node for node, at in self.writers.items() if at > other.writers.get(node, 0)}

    def _is_later_than(self, other: MetadataVersion) -> bool:
        if self.rollback != other.rollback:
            return self.rollback > other.rollback
        return self.changed_at > other.changed_at


class Rollback(Struct, frozen=True):
    """One rollback of the store, and how far it has been repaired."""

    number: int  # A later rollback has a higher number, even if its snapshot lacks the earlier one.
    revision: int  # The store's revision when the rollback was noticed.
    found: MetadataVersion  # The store's version at that time.
    written: MetadataVersion | None = None  # The newest copy that a node has written back.
    repaired_at: int = 0  # The revision at which the first repair ended, or 0 until it has.

    def needs_definitions_of(self, node: MetadataVersion) -> bool:
        """Return whether a node at that version has definitions to write back."""
        is_newest = self.written is None or node.is_preferred_to(self.written)
        return is_newest and node.has_change_missing_from(self.found)

    def nodes_diverged_from(self, node: MetadataVersion) -> set[str]:
        """Return the nodes that wrote to the restored store while lacking changes of `node`."""
        if not node.writers_ahead_of(self.found):
            return set()
        return self.found.writers_ahead_of(node) & node.writers.keys()

    def client_changes_after(self, node: MetadataVersion) -> int:
        """Return the revision after which clients' changes are newer than a node's copy, or 0."""
        if not self.nodes_diverged_from(node):
            return self.repaired_at
        shared = [min(at, self.found.writers.get(name, 0)) for name, at in node.writers.items()]
        return max(1, *shared)


class RollbackLog(Struct, frozen=True):
    """The recent rollbacks. Earlier ones are kept for nodes that have been down since then."""

    rollbacks: list[Rollback] = field(default_factory=list, name="gaps")  # The oldest first.
    repair_revisions: list[int] = []  # At these revisions a repair wrote, and not a client.

    @staticmethod
    def read(entries: Mapping[str, MetadataEntry]) -> RollbackLog:
        entry = entries.get(keys.ROLLBACKS)
        if entry is None:
            return RollbackLog()
        return read_json(entry, RollbackLog).with_repair_at(entry.mod_revision)

    @property
    def last_number(self) -> int:
        return self.rollbacks[-1].number if self.rollbacks else 0

    @property
    def is_unrepaired(self) -> bool:
        """Whether no repair of the last rollback has finished yet."""
        return bool(self.rollbacks) and not self.rollbacks[-1].repaired_at

    def first_after(self, node: MetadataVersion) -> Rollback:
        """Return the first rollback that a node has missed, or else the last one."""
        missed = (rollback for rollback in self.rollbacks if rollback.number > node.rollback)
        return next(missed, self.rollbacks[-1])

    def with_rollback(self, rollback: Rollback) -> RollbackLog:
        kept = [*self.rollbacks, rollback][-_ROLLBACKS_MAX:]
        return RollbackLog(kept, [at for at in self.repair_revisions if at > kept[0].revision])

    def with_repair_at(self, revision: int) -> RollbackLog:
        return replace(self, repair_revisions=[*self.repair_revisions, revision])

    def with_repair_finished(self, revision: int, written: MetadataVersion | None) -> RollbackLog:
        """Mark all rollbacks repaired. `written` is the version of any copy written back."""
        repaired = [
            replace(rollback, repaired_at=rollback.repaired_at or revision)
            for rollback in self.rollbacks
        ]
        if written is not None:
            index = self.rollbacks.index(self.first_after(written))
            repaired[index] = replace(repaired[index], written=written)
        return replace(self, rollbacks=repaired)


def version_of(entries: Mapping[str, MetadataEntry], writers: Iterable[str]) -> MetadataVersion:
    """Return the version of these entries, with a vector clock for the nodes in `writers`."""
    return MetadataVersion(
        rollback=RollbackLog.read(entries).last_number,
        changed_at=revision_of(entries.get(keys.CHANGED)),
        writers={node: revision_of(entries.get(keys.changed_by_key(node))) for node in writers},
    )


def writers_in(entries: Mapping[str, MetadataEntry]) -> list[str]:
    """Return every node that has ever made a change, even one that has been forgotten."""
    prefix = keys.CHANGED_BY
    return [unquote(key.removeprefix(prefix)) for key in entries if key.startswith(prefix)]
