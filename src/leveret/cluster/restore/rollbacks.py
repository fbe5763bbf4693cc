"""The record in etcd of the times that it may have lost changes."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from leveret.cluster.definitions import keys
from leveret.cluster.membership.records import read_json
from leveret.cluster.metadata.operations import Entry

_GAPS_MAX = 32


class Position(Struct, frozen=True):
    """How recent a view of the keys is."""

    gap: int = 0  # The number of the last gap that it knows of.
    changed_at: int = 0  # The revision of its last change.
    # A vector clock: by node, the revision of the last definition or group that the node wrote.
    writers: dict[str, int] = {}
    is_whole: bool = True  # One that was read from a data directory is not.

    def rank(self) -> tuple[int, int, bool]:
        return self.gap, self.changed_at, self.is_whole

    def has_more_than(self, other: Position) -> bool:
        """Whether this has a change that the other lacks, even if the other has later ones."""
        is_later = (self.gap, self.changed_at) > (other.gap, other.changed_at)
        return is_later or bool(self.writers_unknown_to(other))

    def writers_unknown_to(self, other: Position) -> set[str]:
        """The nodes that have made a change which this has and the other lacks."""
        if self.gap != other.gap:
            return set()  # Revisions on either side of a gap cannot be compared.
        return {node for node, at in self.writers.items() if at > other.writers.get(node, 0)}


class Rollback(Struct, frozen=True):
    number: int  # A later gap has a higher one, even if the snapshot lacks the earlier gap.
    revision: int  # etcd's, when it was found.
    found: Position  # Of etcd's keys at that time.
    written: Position | None = None  # Of the newest node that has written its definitions back.
    repaired_at: int = 0  # The revision at which its first repair ended. 0 until then.

    def lacks(self, own: Position) -> bool:
        """Whether a node at that position has definitions to write back."""
        is_newest = self.written is None or own.rank() > self.written.rank()
        return is_newest and own.has_more_than(self.found)

    def forked_by(self, own: Position) -> set[str]:
        """The nodes that used the restored etcd unawares, without changes that `own` has."""
        is_lacking = own.writers_unknown_to(self.found)
        return self.found.writers_unknown_to(own) & own.writers.keys() if is_lacking else set()

    def restored_at(self, own: Position) -> int:
        """Return the revision after which clients' changes are newer than a node's view, or 0."""
        if not self.forked_by(own):
            return self.repaired_at
        shared = [min(at, self.found.writers.get(node, 0)) for node, at in own.writers.items()]
        return max(1, *shared)


class RollbackLog(Struct, frozen=True):
    """Earlier gaps are kept for the nodes that have been down since before them."""

    gaps: list[Rollback] = []  # The oldest first.
    repair_revisions: list[int] = []  # At these, a repair wrote and not a client.

    @staticmethod
    def from_entry(entry: Entry | None) -> RollbackLog:
        if entry is None:
            return RollbackLog()
        stored = read_json(entry, RollbackLog)
        return stored.with_repair_at(entry.mod_revision)

    @property
    def number(self) -> int:
        return self.gaps[-1].number if self.gaps else 0

    @property
    def is_open(self) -> bool:
        return bool(self.gaps) and not self.gaps[-1].repaired_at

    def first_after(self, own: Position) -> Rollback:
        """Return the first gap that a node has missed, or else the last one."""
        return next((gap for gap in self.gaps if gap.number > own.gap), self.gaps[-1])

    def with_new(self, number: int, revision: int, found: Position) -> RollbackLog:
        gaps = [*self.gaps, Rollback(number, revision, found)][-_GAPS_MAX:]
        return RollbackLog(gaps, [at for at in self.repair_revisions if at > gaps[0].revision])

    def with_repair_at(self, revision: int) -> RollbackLog:
        return replace(self, repair_revisions=[*self.repair_revisions, revision])

    def repaired(self, revision: int, writer: Position | None) -> RollbackLog:
        """`writer` is the position of the node, if it has written its definitions back."""
        gaps = [replace(gap, repaired_at=gap.repaired_at or revision) for gap in self.gaps]
        if writer is not None:
            at = self.gaps.index(self.first_after(writer))
            gaps[at] = replace(gaps[at], written=writer)
        return replace(self, gaps=gaps)


def position_of(entries: Mapping[str, Entry], nodes: list[str]) -> Position:
    """Return the position of these keys, with the changes of those nodes."""
    return Position(
        RollbackLog.from_entry(entries.get(keys.GAP)).number,
        revision_of(entries.get(keys.CHANGED)),
        {node: revision_of(entries.get(keys.changed_by_key(node))) for node in nodes},
    )


def writers_in(entries: Mapping[str, Entry]) -> list[str]:
    prefix = keys.CHANGED_BY
    return [unquote(key.removeprefix(prefix)) for key in entries if key.startswith(prefix)]


def revision_of(entry: Entry | None) -> int:
    return 0 if entry is None else entry.mod_revision
