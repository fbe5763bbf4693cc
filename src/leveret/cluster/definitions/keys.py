"""The keys in etcd of definitions. A key's value is the record, encoded as in the journal."""

from functools import lru_cache
from hashlib import blake2b
from urllib.parse import quote, unquote

from leveret.broker.binding import Binding, Destination
from leveret.broker.records import (
    AdminRecord,
    ExchangeRecord,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    QueueRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
)
from leveret.cluster.membership.records import SNAPSHOT_PREFIX
from leveret.cluster.metadata.operations import Put
from leveret.message.table import comparable, split_table

_NAME_STEM_BYTES_MAX = 200

# Each of these prefixes is followed by the name of a virtual host.
IN_VHOST = ("perm/", "topicperm/", "policy/", "param/", "q/", "ex/", "bind/")
DEFINITIONS = ("vhost/", "user/", *IN_VHOST)
NAME_CLAIMS = "name/"  # A leased claim on the name of a queue that is not stored.
REPLICA_GROUPS = "state/"  # The leader and the in-sync replicas of a replicated queue.
DROP_ORDERS = "drop/"  # An order to a node to delete the messages of a queue or a virtual host.
CHANGED = "changed"  # Written by every change, so that a node can tell if etcd has lost some.
CHANGED_BY = "changed/"  # Likewise, one key per writing node. It outlives `forget_node`.
FENCE = "fence"  # Rewritten after an outage, so that the declares that timed out cannot land.
ROLLBACKS = "gap"  # Records that etcd was restored from a backup, and how far it is repaired.
MARK_CHANGED = Put(CHANGED, b"")


@lru_cache(maxsize=1024)
def escaped(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape")


def _path(kind: str, *names: str) -> str:
    return kind + "/".join(map(escaped, names))


def vhost_key(name: str) -> str:
    return _path("vhost/", name)


def user_key(name: str) -> str:
    return _path("user/", name)


def queue_key(vhost: str, name: str) -> str:
    return _path("q/", vhost, name)


def recovered_name(name: str, record_id: int) -> str:
    """Return the name for a queue that is kept although another has taken its name."""
    stem = name.encode(errors="ignore")[:_NAME_STEM_BYTES_MAX].decode(errors="ignore")
    return f"{stem}.recovered-{record_id:x}"


def exchange_key(vhost: str, name: str) -> str:
    return _path("ex/", vhost, name)


def names_in(key: str) -> tuple[str, str]:
    """Return the virtual host and the name in the key of a queue or an exchange."""
    _, vhost, name = key.split("/")
    return unquote(vhost, errors="surrogateescape"), unquote(name, errors="surrogateescape")


def name_claim_key(vhost: str, name: str) -> str:
    return _path(NAME_CLAIMS, vhost, name)


def transient_snapshot_key(node: str) -> str:
    return _path(SNAPSHOT_PREFIX, node)


def group_key(vhost: str, queue_id: int) -> str:
    return _path(REPLICA_GROUPS, vhost, f"{queue_id:x}")


def record_id_in(key: str) -> int:
    """Return the id with which the key of a replica group or of a drop order ends."""
    return int(key.rpartition("/")[2], 16)


def starts_key(node: str) -> str:
    return _path("starts/", node)


def changed_by_key(node: str) -> str:
    return _path(CHANGED_BY, node)


def drops_prefix(node: str) -> str:
    return _path(DROP_ORDERS, node, "")


def drop_key(node: str, record_id: int) -> str:
    return f"{drops_prefix(node)}{record_id:x}"


def vhost_prefix(kind: str, vhost: str) -> str:
    return _path(kind, vhost, "")


def key_of(record: AdminRecord | QueueRecord | ExchangeRecord) -> str:
    match record:
        case VhostRecord():
            return vhost_key(record.name)
        case UserRecord():
            return user_key(record.name)
        case PermissionRecord():
            return _path("perm/", record.vhost, record.user)
        case TopicPermissionRecord():
            return _path("topicperm/", record.vhost, record.user, record.exchange)
        case PolicyRecord():
            kind = "operator" if record.operator else "user"
            return _path("policy/", record.vhost, kind, record.name)
        case ParameterRecord():
            return _path("param/", record.vhost, record.component, record.name)
        case QueueRecord():
            return queue_key(record.vhost, record.name)
        case ExchangeRecord():
            return exchange_key(record.vhost, record.name)


def bindings_prefix(vhost: str, destination: Destination) -> str:
    """Return the prefix of the keys of all bindings that lead to a queue or an exchange."""
    return _path("bind/", vhost, _destination_id(destination), "")


def bindings_prefix_by_id(vhost: str, record_id: int) -> str:
    return _path("bind/", vhost, f"{record_id:x}", "")


def binding_key(vhost: str, binding: Binding) -> str:
    """Return a binding's key. It names both ends by id, so no later namesake inherits it."""
    fields = split_table(binding.arguments)
    arguments = [(name, _normalized(comparable(fields[name]))) for name in sorted(fields)]
    digest = blake2b(ascii((binding.key, arguments)).encode(), digest_size=16).hexdigest()
    return (
        f"{bindings_prefix(vhost, binding.destination)}{_destination_id(binding.source)}/{digest}"
    )


def _destination_id(destination: Destination) -> str:
    return f"{destination.id:x}" if destination.id else destination.name  # A built-in has no id.


def _normalized(value: object) -> object:
    """Return 1 for 1.0, since equal arguments must give the same key."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
