"""What a definitions file holds: the bodies of PUTs, each with the names from its path."""

import re
from typing import Any, Literal

from msgspec import Raw, Struct

from leveret.broker.access import passwords
from leveret.broker.errors import RefusalError
from leveret.management.definitions import schemas
from leveret.management.json_codec import from_json


class File(Struct):
    """In the order in which entries are checked. Each stays undecoded until its turn."""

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
    rabbit_version: str | float | None = None

    def implied_hashing(self) -> str:
        """Before 3.6, RabbitMQ had only MD5, and did not name it."""
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(self.rabbit_version))
        # A build from source without a version calls itself 0.0.0.
        is_old = version is not None and (0, 0) < (int(version[1]), int(version[2])) < (3, 6)
        return passwords.MD5 if is_old else passwords.SHA256


class VhostEntry(schemas.VhostMetadata, kw_only=True):
    name: str
    metadata: schemas.VhostMetadata | None = None
    limits: schemas.Limits = None


class UserEntry(schemas.UserBody, kw_only=True):
    name: str
    tags: schemas.Tags = ""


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


class QueueEntry(schemas.QueueBody, kw_only=True):
    name: str
    vhost: str | None = None
    type: str | None = None
    durable: schemas.Flag = True


class ExchangeEntry(schemas.ExchangeBody, kw_only=True):
    name: str
    type: str
    vhost: str | None = None
    durable: schemas.Flag = True


class BindingEntry(schemas.BindingBody, kw_only=True):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    vhost: str | None = None


class _Label(Struct):
    name: Any = None
    user: Any = None
    source: Any = None


def label_of(raw: Raw) -> str:
    try:
        label = from_json(raw, _Label)
    except RefusalError:
        return ""
    names = [name for name in (label.name, label.user, label.source) if isinstance(name, str)]
    return f" ({names[0][:255]!r})" if names else ""
