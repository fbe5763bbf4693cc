"""Encodes keys, compares and operations as the JSON that etcd's gateway expects.

The gateway ignores a field that it does not know, so a misspelt compare lets the write through.
That is why compares are typed everywhere else, and only this module spells their fields.
"""

from typing import Any, assert_never

from leveret.cluster.metadata.operations import (
    Compare,
    CreatedAt,
    Delete,
    Get,
    NoneNewer,
    NotOlder,
    Operation,
    Put,
    Unchanged,
)

Json = dict[str, Any]


class RequestEncoder:
    """Builds the parts of requests, and adds the cluster's prefix to their keys."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix.encode()

    def relative(self, key: bytes) -> str:
        """Return one of etcd's keys without the cluster's prefix."""
        return key[len(self._prefix) :].decode(errors="surrogateescape")

    def key(self, key: str) -> Json:
        return {"key": self._prefix + key.encode(errors="surrogateescape")}

    def prefix_range(self, prefix: str) -> Json:
        """Return the range of all keys that start with `prefix`."""
        start = self.key(prefix)
        stem = start["key"].rstrip(b"\xff")
        return start | {"range_end": stem[:-1] + bytes([stem[-1] + 1])}

    def compare(self, compare: Compare) -> Json:
        match compare:
            case Unchanged(key, revision):
                return self.key(key) | _condition("MOD", "EQUAL", revision)
            case CreatedAt(key, revision):
                return self.key(key) | _condition("CREATE", "EQUAL", revision)
            case NoneNewer(prefix, revision):
                return self.prefix_range(prefix) | _condition("MOD", "LESS", revision + 1)
            case NotOlder(key, revision):
                return self.key(key) | _condition("MOD", "GREATER", revision - 1)
        assert_never(compare)

    def operation(self, operation: Operation) -> Json:
        match operation:
            case Put(key, value, lease):
                return {"request_put": self.key(key) | {"value": value, "lease": str(lease)}}
            case Delete(key, is_prefix):
                keys = self.prefix_range(key) if is_prefix else self.key(key)
                return {"request_delete_range": keys}
            case Get(key):
                return {"request_range": self.key(key)}
        assert_never(operation)


def _condition(target: str, result: str, revision: int) -> Json:
    return {"target": target, "result": result, f"{target.lower()}_revision": str(revision)}
