"""What a transaction is made of. Keys are relative to the cluster's prefix.

The gateway ignores a field that it does not know, so a misspelt compare lets the write through.
Hence these types, and no dictionary outside this module.
"""

from dataclasses import dataclass
from typing import Any, Final, NamedTuple, assert_never

OPERATIONS_MAX: Final = 128  # Of compares, and of each branch. These two are etcd's defaults.
TXN_BYTES_MAX: Final = 1_500_000


class Entry(NamedTuple):
    key: str
    value: bytes
    create_revision: int
    mod_revision: int
    lease: int


Writes = dict[str, Entry | None]  # None stands for a deletion.


class Change(NamedTuple):
    key: str
    old: Entry | None
    new: Entry | None


class TxnResult(NamedTuple):
    succeeded: bool
    revision: int
    entries: list[Entry | None]  # One for each Get of the branch that was taken.


@dataclass(frozen=True, slots=True)
class Put:
    key: str
    value: bytes
    lease: int = 0


@dataclass(frozen=True, slots=True)
class Delete:
    key: str
    prefix: bool = False


@dataclass(frozen=True, slots=True)
class Get:
    key: str


@dataclass(frozen=True, slots=True)
class Unchanged:
    key: str
    mod_revision: int  # 0 says that the key is absent.


@dataclass(frozen=True, slots=True)
class CreatedAt:
    """The key may have changed, but has not been deleted since."""

    key: str
    create_revision: int


@dataclass(frozen=True, slots=True)
class NoneNewer:
    """No key under the prefix was written after that revision. It does not notice deletions."""

    prefix: str
    revision: int


@dataclass(frozen=True, slots=True)
class NotOlder:
    """The key was last written at that revision or later. An absent key counts as revision 0."""

    key: str
    mod_revision: int


Operation = Put | Delete | Get
Compare = Unchanged | CreatedAt | NoneNewer | NotOlder


class Keyspace:
    """Words keys, compares and operations for the gateway."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix.encode()

    def absolute(self, key: str) -> bytes:
        return self._prefix + key.encode(errors="surrogateescape")

    def relative(self, key: bytes) -> str:
        return key[len(self._prefix) :].decode(errors="surrogateescape")

    def span(self, key: str, is_prefix: bool = False) -> dict[str, Any]:
        start = self.absolute(key)
        if not is_prefix:
            return {"key": start}
        stem = start.rstrip(b"\xff")
        return {"key": start, "range_end": stem[:-1] + bytes([stem[-1] + 1])}

    def compare(self, compare: Compare) -> dict[str, Any]:
        match compare:
            case Unchanged(key, revision):
                return self.span(key) | _test("MOD", "EQUAL", revision)
            case CreatedAt(key, revision):
                return self.span(key) | _test("CREATE", "EQUAL", revision)
            case NoneNewer(prefix, revision):
                return self.span(prefix, True) | _test("MOD", "LESS", revision + 1)
            case NotOlder(key, revision):
                return self.span(key) | _test("MOD", "GREATER", revision - 1)
        assert_never(compare)

    def operation(self, operation: Operation) -> dict[str, Any]:
        match operation:
            case Put(key, value, lease):
                return {"request_put": self.span(key) | {"value": value, "lease": str(lease)}}
            case Delete(key, is_prefix):
                return {"request_delete_range": self.span(key, is_prefix)}
            case Get(key):
                return {"request_range": self.span(key)}
        assert_never(operation)


def _test(target: str, result: str, revision: int) -> dict[str, str]:
    return {"target": target, "result": result, f"{target.lower()}_revision": str(revision)}
