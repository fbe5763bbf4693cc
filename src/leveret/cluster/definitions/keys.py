"""Where each definition is kept in etcd. A value is the record as the journal holds it."""

from functools import lru_cache
from hashlib import blake2b
from urllib.parse import quote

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
from leveret.cluster.metadata.operations import Put
from leveret.message.table import comparable, split_table

# These go on with the name of a virtual host.
IN_VHOST = ("perm/", "topicperm/", "policy/", "param/", "q/", "ex/", "bind/")
DEFINITIONS = ("vhost/", "user/", *IN_VHOST)
NAMES = "name/"  # A leased claim on the name of a queue that is not stored.
STATES = "state/"  # Who leads a replicated queue, and which copies are in sync.
DROPS = "drop/"  # An order to a node to delete the messages of a queue or a virtual host.
CHANGED = "changed"  # Written by every change, so that a node can tell if etcd has lost some.
CHANGED_BY = "changed/"  # The same for each node. It stays when the node is forgotten.
GAP = "gap"  # When etcd was restored, and how far that has been repaired.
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


def exchange_key(vhost: str, name: str) -> str:
    return _path("ex/", vhost, name)


def name_key(vhost: str, name: str) -> str:
    return _path(NAMES, vhost, name)


def state_key(vhost: str, queue_id: int) -> str:
    return _path(STATES, vhost, f"{queue_id:x}")


def queue_id_of_state_key(state: str) -> int:
    return int(state.rpartition("/")[2], 16)


def starts_key(node: str) -> str:
    return _path("starts/", node)


def changed_by_key(node: str) -> str:
    return _path(CHANGED_BY, node)


def drops_prefix(node: str) -> str:
    return _path(DROPS, node, "")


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
    return _path("bind/", vhost, _destination_id(destination), "")


def binding_key(vhost: str, binding: Binding) -> str:
    """Ends are named by id, so a binding never passes to a later queue of the same name."""
    fields = split_table(binding.arguments)
    arguments = [(name, _plain(comparable(fields[name]))) for name in sorted(fields)]
    digest = blake2b(ascii((binding.key, arguments)).encode(), digest_size=16).hexdigest()
    return (
        f"{bindings_prefix(vhost, binding.destination)}{_destination_id(binding.source)}/{digest}"
    )


def _destination_id(end: Destination) -> str:
    return f"{end.id:x}" if end.id else end.name  # A built-in exchange has no id.


def _plain(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value
