"""The entries of a definitions file: each is the body of a PUT, plus the names from its path.

Files are written by hand, by templates and by many versions of RabbitMQ, so more forms are accepted
here than in a request.
"""

import re
from typing import Any, Literal

from msgspec import Raw, Struct

from leveret.broker.access import passwords
from leveret.broker.errors import RefusalError
from leveret.management.definitions import schemas
from leveret.management.json_codec import Table, from_json, to_json

_Flag = bool | Literal[0, 1, "true", "false", "True", "False"] | None

_FLAG_ARGUMENTS = ("x-single-active-consumer", "x-message-deduplication")
_INTEGER_ARGUMENTS = (
    "x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes", "x-max-priority",
    "x-delivery-limit", "x-consumer-timeout", "x-cache-ttl", "x-delayed-retry-min",
    "x-delayed-retry-max",
)  # fmt: skip


def flag(value: object, *, default: bool = False) -> bool:
    return default if value is None else value in (True, "true", "True")


SECTIONS = (
    "vhosts", "users", "permissions", "topic_permissions", "global_parameters", "parameters",
    "policies", "queues", "exchanges", "bindings",
)  # fmt: skip
BROKER_SECTIONS = SECTIONS[:5]  # One virtual host's file has none of these.


class File(Struct):
    """A file's sections, in the order in which they are checked. Entries are decoded one by one."""

    vhosts: list[Raw] | None = None
    users: list[Raw] | None = None
    permissions: list[Raw] | None = None
    topic_permissions: list[Raw] | None = None
    global_parameters: list[Raw] | None = None
    parameters: list[Raw] | None = None
    policies: list[Raw] | None = None
    queues: list[Raw] | None = None
    exchanges: list[Raw] | None = None
    bindings: list[Raw] | None = None
    rabbit_version: Any = None
    original_vhost_name: Any = None

    def implied_hashing(self, configured: str) -> str:
        """Return the algorithm of users that name none. Before 3.6, RabbitMQ had only MD5."""
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(self.rabbit_version))
        # A build from source without a version calls itself 0.0.0.
        is_old = version is not None and (0, 0) < (int(version[1]), int(version[2])) < (3, 6)
        if is_old:
            return passwords.MD5
        return passwords.SHA512 if configured == passwords.SHA512 else passwords.SHA256


class _Limited(Struct):
    limits: schemas.Limits


class VhostEntry(Struct):
    name: str
    description: Any = None
    tags: Any = None
    default_queue_type: Any = None
    protected_from_deletion: Any = None
    metadata: Table | tuple[()] | None = None
    limits: Raw = Raw(b"null")

    def given_limits(self) -> schemas.Limits:
        return from_json(b'{"limits":%s}' % bytes(self.limits), _Limited).limits

    def all_metadata(self) -> schemas.VhostMetadata:
        """Return the metadata, taking each field from the entry itself or else from `metadata`."""
        fields = dict.fromkeys(schemas.VhostMetadata.__struct_fields__) | dict(self.metadata or {})
        for name in schemas.VhostMetadata.__struct_fields__:
            if getattr(self, name) not in (None, "undefined"):
                fields[name] = getattr(self, name)
        if fields["description"] is not None and not isinstance(fields["description"], str):
            fields["description"] = str(fields["description"] or "")  # Erlang writes "" as [].
        if fields["protected_from_deletion"] is not None:
            fields["protected_from_deletion"] = flag(fields["protected_from_deletion"])
        return from_json(to_json(fields), schemas.VhostMetadata)


class UserEntry(schemas.UserBody, kw_only=True):
    name: str
    tags: schemas.Tags = ""
    administrator: _Flag = None  # RabbitMQ wrote this before it had tags.


class PermissionEntry(schemas.PermissionBody, kw_only=True):
    user: str
    vhost: str


class TopicPermissionEntry(schemas.TopicPermissionBody, kw_only=True):
    user: str
    vhost: str


class GlobalParameterEntry(schemas.ParameterBody, kw_only=True):
    name: str


class ParameterEntry(GlobalParameterEntry, kw_only=True):
    component: str
    vhost: str | None = None


class PolicyEntry(schemas.PolicyBody, kw_only=True):
    name: str
    vhost: str | None = None


class _Declaration(Struct, kw_only=True):
    name: str
    vhost: str | None = None
    type: str | None = None
    durable: _Flag = None
    auto_delete: _Flag = None
    arguments: schemas.Arguments | Literal[""] = None

    def given_arguments(self) -> Table:
        """Return the arguments, without those that a template has left null."""
        fields = dict(self.arguments or {})
        return {name: value for name, value in fields.items() if value is not None}


class QueueEntry(_Declaration, kw_only=True):
    def typed_arguments(self, default_type: str) -> Table:
        """Return the arguments with `x-queue-type`, and with quoted numbers and booleans parsed."""
        fields = self.given_arguments()
        for name, value in fields.items():
            if name in _FLAG_ARGUMENTS and value in ("true", "false"):
                fields[name] = flag(value)
            elif name in _INTEGER_ARGUMENTS and re.fullmatch(r"-?\d{1,19}(\.0)?", str(value)):
                fields[name] = int(str(value).removesuffix(".0"))
        if isinstance(named := fields.get("x-queue-type"), str):
            fields["x-queue-type"] = schemas.plain_queue_type(named) or "classic"
        kind = schemas.plain_queue_type(self.type)
        if kind in ("quorum", "stream") or kind == "classic" != default_type:
            fields.setdefault("x-queue-type", kind)
        return fields


class ExchangeEntry(_Declaration, kw_only=True):
    internal: _Flag = None


class BindingEntry(schemas.BindingBody, kw_only=True):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    vhost: str | None = None


class _InVhost(Struct):
    vhost: Any = None


def vhost_of(raw: Raw) -> str | None:
    """Return the virtual host that an entry names, if any."""
    named = from_json(raw, _InVhost).vhost if is_entry(raw) else None
    return named if isinstance(named, str) else None


def is_entry(raw: Raw) -> bool:
    """Whether a list item is a JSON object. An import skips others, such as comment strings."""
    return memoryview(raw)[0] == ord("{")


class _Label(Struct):
    name: Any = None
    user: Any = None
    source: Any = None


def label_of(raw: Raw) -> str:
    """Return an entry's name in parentheses, for an error message, or "" if it has none."""
    try:
        label = from_json(raw, _Label)
    except RefusalError:
        return ""
    names = [name for name in (label.name, label.user, label.source) if isinstance(name, str)]
    return f" ({names[0][:255]!r})" if names else ""
