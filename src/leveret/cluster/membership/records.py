"""The keys that say what the cluster is and who is in it. Their values are JSON."""

from typing import Final, Literal, TypeVar

import msgspec
from msgspec import Struct

from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.operations import Entry, Put

FORMAT: Final = 2
PLAIN_FORMAT: Final = 1  # No value is encrypted.
CLUSTER_KEY: Final = "cluster"
SECRET_KEY: Final = "secret"
NODE_PREFIX: Final = "node/"
LIVE_PREFIX: Final = "live/"

_R = TypeVar("_R", bound=Struct)


class ClusterRecord(Struct, frozen=True):
    uuid: str
    format: int
    state: Literal["importing", "ready"]
    founder: str


class SecretRecord(Struct, frozen=True):
    verifier: bytes


class NodeRecord(Struct, frozen=True):
    host: str
    port: int
    disk_id: str
    lease_seconds: int
    tls: bool


class LiveRecord(Struct, frozen=True):
    """Under the node's lease."""

    boot_id: str


def put_json(key: str, record: Struct, lease: int = 0) -> Put:
    return Put(key, msgspec.json.encode(record), lease)


def read_json(entry: Entry, kind: type[_R]) -> _R:
    try:
        return msgspec.json.decode(entry.value, type=kind)
    except (ValueError, msgspec.DecodeError) as error:
        raise ClusterError(f"the key {entry.key!r} in etcd cannot be read: {error}") from None
