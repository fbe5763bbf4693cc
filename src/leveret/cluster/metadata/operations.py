"""The entries of the metadata store, and the compares and operations of its transactions."""

from dataclasses import dataclass
from typing import Final, NamedTuple

# Both limits are etcd's defaults.
OPERATIONS_MAX: Final = 128  # It applies to the compares, and to each branch.
TXN_BYTES_MAX: Final = 1_500_000


class MetadataEntry(NamedTuple):
    """A key and its value, with the revisions that created and last wrote it."""

    key: str
    value: bytes
    create_revision: int
    mod_revision: int
    lease: int  # The key is deleted when this lease ends. 0 means that it has none.


Writes = dict[str, MetadataEntry | None]  # The new entry for each key, or None for a deletion.


def revision_of(entry: MetadataEntry | None) -> int:
    """Return the revision that last wrote an entry, or 0 for a key that is absent."""
    return 0 if entry is None else entry.mod_revision


class Change(NamedTuple):
    """A key before and after a write. None means that the key was absent."""

    key: str
    old: MetadataEntry | None
    new: MetadataEntry | None


class TxnResult(NamedTuple):
    """The outcome of a transaction."""

    succeeded: bool  # Whether every compare held.
    revision: int  # The store's revision after the transaction.
    entries: list[MetadataEntry | None]  # One for each `Get` of the branch that ran.


@dataclass(frozen=True, slots=True)
class Put:
    """Writes a key, optionally under a lease."""

    key: str
    value: bytes
    lease: int = 0


@dataclass(frozen=True, slots=True)
class Delete:
    """Deletes a key, or with `prefix` every key that starts with it."""

    key: str
    prefix: bool = False


@dataclass(frozen=True, slots=True)
class Get:
    """Reads a key. It sees the earlier writes of its transaction."""

    key: str


@dataclass(frozen=True, slots=True)
class Unchanged:
    """Holds if the key was last written at `mod_revision`. 0 requires the key to be absent."""

    key: str
    mod_revision: int


@dataclass(frozen=True, slots=True)
class CreatedAt:
    """Holds if the key was created at `create_revision`, and has not been deleted since."""

    key: str
    create_revision: int


@dataclass(frozen=True, slots=True)
class NoneNewer:
    """Holds if no key with the prefix was written after `revision`. Deletions go unnoticed."""

    prefix: str
    revision: int


@dataclass(frozen=True, slots=True)
class NotOlder:
    """Holds if the key was last written at `mod_revision` or later. An absent key counts as 0."""

    key: str
    mod_revision: int


Operation = Put | Delete | Get
Compare = Unchanged | CreatedAt | NoneNewer | NotOlder
