"""The keys in the metadata store that describe the cluster and its nodes. Their values are JSON."""

from typing import Final, Literal, TypeVar

import msgspec
from msgspec import Struct

from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.operations import MetadataEntry, Put

FORMAT: Final = 2
PLAIN_FORMAT: Final = 1  # Release 0.1 encrypts no value.

CLUSTER_KEY: Final = "cluster"
SECRET_KEY: Final = "secret"
NODE_PREFIX: Final = "node/"
LIVE_PREFIX: Final = "live/"
LINKED_PREFIX: Final = "linked/"  # See `linked_key`.
SNAPSHOT_PREFIX: Final = "transient/"  # A node's transient queues, for peers that it does not hear.

_Record = TypeVar("_Record", bound=Struct)


class ClusterRecord(Struct, frozen=True, omit_defaults=True):
    """The value of `cluster`.

    It is "importing" while the founder uploads its definitions, and "rebuilding" until some node
    has written its own into a rebuilt store. It is "moved" in a store that the cluster has left.
    """

    uuid: str
    format: int
    state: Literal["importing", "rebuilding", "ready", "moved"]
    founder: str
    generation: int = 0  # See `generations.py`.


class SecretRecord(Struct, frozen=True):
    """The value of `secret`, against which a starting node checks its own secret."""

    verifier: bytes


class MemberRecord(Struct, frozen=True, omit_defaults=True):
    """The value of `node/NAME`, which exists until the node is forgotten."""

    host: str
    port: int
    disk_id: str
    lease_seconds: int
    tls: bool
    zone: str = ""
    etcd_members: int = 0  # How many the built-in etcd should have. It is 0 with the user's etcd.


class LiveRecord(Struct, frozen=True):
    """The value of `live/NAME`, which exists for as long as the node's lease."""

    boot_id: str


def put_json(key: str, record: Struct, lease: int = 0) -> Put:
    return Put(key, msgspec.json.encode(record), lease)


def read_json(entry: MetadataEntry, record_type: type[_Record]) -> _Record:
    """Decode an entry's value. Raise `ClusterError` if it is malformed."""
    try:
        return msgspec.json.decode(entry.value, type=record_type)
    except (ValueError, msgspec.DecodeError) as error:
        raise ClusterError(f"the key {entry.key!r} in etcd cannot be read: {error}") from None
