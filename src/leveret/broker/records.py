"""Definitions as they are stored. Arguments stay the field table that arrived."""

from typing import Any, Final

import msgspec

UNLIMITED: Final = -1


class NodeRecord(msgspec.Struct, frozen=True, tag="node"):
    """Written when a new data directory is seeded, and again as it follows a cluster."""

    id: int
    cluster: str = ""  # The uuid of the one that it has joined.
    name: str = ""  # Its name there.
    joined_at: int = 0  # The revision of etcd when it came with an empty disk.
    revision: int = 0  # It has seen etcd at this revision.
    last_gap: int = 0  # The number of the last gap in etcd's history that it knows of.
    changed_at: int = 0  # The revision of the last change in etcd that it has applied.
    writers: dict[str, int] = {}  # By node: the revision of the last such change that it made.
    members: dict[str, bytes] = {}  # The `node/` keys as they were then.
    starts: int = 0  # How often it has joined that cluster.
    requires_encryption: bool = False  # It no longer takes users and the like from etcd if plain.


class ClockRecord(msgspec.Struct, frozen=True, tag="clock"):
    """Ties the broker's clock, on which deadlines are stored, to the clocks of the machine."""

    id: int
    now_ms: int  # When this was written.
    wall_ahead_ms: int  # The time of day less the broker's clock.
    boot_id: str  # Of the machine. Empty if unknown.
    booted_at_ms: int  # When the machine's monotonic clock read 0.


class VhostRecord(msgspec.Struct, frozen=True, tag="vhost"):
    id: int
    name: str
    description: str = ""
    tags: tuple[str, ...] = ()
    default_queue_type: str = "classic"
    connections_max: int = UNLIMITED
    queues_max: int = UNLIMITED
    protected_from_deletion: bool = False


class UserRecord(msgspec.Struct, frozen=True, tag="user"):
    id: int
    name: str
    password_hash: str  # Empty for a user who has no password.
    hashing_algorithm: str
    tags: tuple[str, ...] = ()
    connections_max: int = UNLIMITED
    channels_max: int = UNLIMITED


class PermissionRecord(msgspec.Struct, frozen=True, tag="permission"):
    id: int
    user: str
    vhost: str
    configure: str
    write: str
    read: str


class TopicPermissionRecord(msgspec.Struct, frozen=True, tag="topic permission"):
    id: int
    user: str
    vhost: str
    exchange: str
    write: str
    read: str


class PolicyRecord(msgspec.Struct, frozen=True, tag="policy"):
    id: int
    vhost: str
    name: str
    operator: bool
    pattern: str
    apply_to: str
    priority: int
    definition: dict[str, Any]


class ParameterRecord(msgspec.Struct, frozen=True, tag="parameter"):
    """A global parameter has an empty `vhost` and `component`."""

    id: int
    vhost: str
    component: str
    name: str
    value_json: bytes
    set_by: str | None = None  # Empty for an administrator. None in format 1.


class StateRecord(msgspec.Struct, frozen=True, gc=False, tag="state"):
    """Something that a plugin keeps."""

    id: int
    vhost: str
    owner: str
    key: bytes
    value: bytes


class ReplicaRecord(msgspec.Struct, frozen=True, tag="copy"):
    """This node's copy of a replicated queue, or of a delayed exchange's messages."""

    id: int
    queue_id: int
    vhost_id: int
    backlog_id: int  # What its journal entries and its segments call it.
    generation: int = 0  # A copy that is built beside another has a higher one.
    fence: int = 0
    is_retired: bool = False
    is_restored: bool = False  # From a backup, and not brought in step since.


class QueueRecord(msgspec.Struct, frozen=True, tag="queue"):
    id: int
    vhost: str
    name: str
    auto_delete: bool
    arguments: bytes
    home: str = ""  # The node that holds its messages. Empty for this one.


class ExchangeRecord(msgspec.Struct, frozen=True, tag="exchange"):
    id: int
    vhost: str
    name: str
    exchange_type: str
    auto_delete: bool
    internal: bool
    arguments: bytes
    durable: bool = True  # A cluster has records of transient exchanges too.
    home: str = ""  # The node that holds a delayed exchange's messages. Empty for this one.


class BindingRecord(msgspec.Struct, frozen=True, tag="binding"):
    id: int
    vhost: str
    source: str
    destination: str
    to_queue: bool
    key: str
    arguments: bytes


Record = (
    ClockRecord
    | NodeRecord
    | VhostRecord
    | UserRecord
    | PermissionRecord
    | TopicPermissionRecord
    | PolicyRecord
    | ParameterRecord
    | StateRecord
    | ReplicaRecord
    | QueueRecord
    | ExchangeRecord
    | BindingRecord
)

AdminRecord = (
    VhostRecord
    | UserRecord
    | PermissionRecord
    | TopicPermissionRecord
    | PolicyRecord
    | ParameterRecord
)

# The fields that tell one definition from another. Each kind needs only kinds that come before it.
_IDENTITY: Final[dict[type, tuple[str, ...]]] = {
    ClockRecord: (),
    NodeRecord: (),
    VhostRecord: ("name",),
    UserRecord: ("name",),
    PermissionRecord: ("user", "vhost"),
    TopicPermissionRecord: ("user", "vhost", "exchange"),
    PolicyRecord: ("vhost", "name", "operator"),
    ParameterRecord: ("vhost", "component", "name"),
    StateRecord: ("vhost", "owner", "key"),
    ReplicaRecord: ("id",),
    QueueRecord: ("vhost", "name"),
    ExchangeRecord: ("vhost", "name"),
    BindingRecord: ("vhost", "source", "destination", "to_queue", "key", "arguments"),
}
_RANKS: Final = {kind: rank for rank, kind in enumerate(_IDENTITY)}
_DECODER: Final = msgspec.msgpack.Decoder(Record)


def identity(record: Record) -> tuple[object, ...]:
    return type(record), *[getattr(record, field) for field in _IDENTITY[type(record)]]


def restore_order(record: Record) -> int:
    return _RANKS[type(record)]


def encode_record(record: Record) -> bytes:
    return msgspec.msgpack.encode(record)


def decode_record(data: bytes) -> Record:
    record: Record = _DECODER.decode(data)
    return record
