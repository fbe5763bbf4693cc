"""The users and their permissions. Every change reaches the connections that are open.

A call that changes something returns what its answer must wait for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from leveret.broker.access.passwords import require_valid_hash
from leveret.broker.access.permissions import Permission, TopicPermission
from leveret.broker.errors import require_name
from leveret.broker.records import PermissionRecord, TopicPermissionRecord, UserRecord
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.broker.broker import Broker
    from leveret.broker.session.client import Client

GUEST = "guest"

ADMINISTRATOR = "administrator"
MONITORING = "monitoring"
POLICYMAKER = "policymaker"
MANAGEMENT = "management"
IMPERSONATOR = "impersonator"


class User:
    """The same object for as long as the user exists."""

    def __init__(self, record: UserRecord, is_local_operator: bool = False) -> None:
        self.record = record
        self.name = record.name
        # Whoever can open the socket in the data directory owns the data already.
        self.is_local_operator = is_local_operator
        self.permissions: dict[str, Permission] = {}  # By virtual host.
        self.topic_permissions: dict[tuple[str, str], TopicPermission] = {}  # And by exchange.
        self.clients: dict[Client, None] = {}
        self.channel_count = 0
        self.password_digest: bytes | None = None  # A keyed digest, once one has been verified.

    def has_tag(self, *tags: str) -> bool:
        return any(tag in self.record.tags for tag in tags)

    def can_access_vhost(self, vhost: str) -> bool:
        return self.is_local_operator or vhost in self.permissions

    def has_permission(self, right: str, vhost: str, name: str) -> bool:
        permission = self.permissions.get(vhost)
        return self.is_local_operator if permission is None else permission.allows(right, name)


def require_valid_user(record: UserRecord) -> None:
    require_name("user", record.name)
    require_valid_hash(record.hashing_algorithm, record.password_hash)


class Users:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.by_name: dict[str, User] = {}
        # By virtual host: who has a permission there, or with an exchange a topic permission.
        self._granted: dict[str, dict[tuple[User, str | None], None]] = {}
        self.local_operator = User(UserRecord(0, "", "", "", (ADMINISTRATOR, IMPERSONATOR)), True)

    def restore(self, record: UserRecord | PermissionRecord | TopicPermissionRecord) -> None:
        if isinstance(record, UserRecord):
            self.by_name[record.name] = User(record)
        elif isinstance(record, PermissionRecord):
            user = self.by_name[record.user]
            user.permissions[record.vhost] = Permission(record)
            self._granted.setdefault(record.vhost, {})[user, None] = None
        else:
            user = self.by_name[record.user]
            user.topic_permissions[record.vhost, record.exchange] = TopicPermission(record)
            self._granted.setdefault(record.vhost, {})[user, record.exchange] = None

    def put(self, record: UserRecord) -> Future:
        """Create or change a user. The record's id is ignored."""
        require_valid_user(record)
        registry = self._broker.registry
        return self.apply(record) if registry is None else registry.put(record)

    def delete(self, user: User) -> Future:
        registry = self._broker.registry
        return self.remove(user) if registry is None else registry.delete(user.record)

    def set_permission(self, record: PermissionRecord) -> Future:
        """Its user and virtual host must exist. The record's id is ignored."""
        Permission(record)  # Refuses a bad pattern.
        registry = self._broker.registry
        return self.apply_permission(record) if registry is None else registry.put(record)

    def clear_permission(self, user: User, vhost: str) -> Future:
        registry = self._broker.registry
        if registry is None:
            return self.remove_permission(user, vhost)
        return registry.delete(user.permissions[vhost].record)

    def set_topic_permission(self, record: TopicPermissionRecord) -> Future:
        """Its user and virtual host must exist. The record's id is ignored."""
        TopicPermission(record)
        registry = self._broker.registry
        return self.apply_topic_permission(record) if registry is None else registry.put(record)

    def clear_topic_permission(self, user: User, vhost: str, exchange: str) -> Future:
        registry = self._broker.registry
        if registry is None:
            return self.remove_topic_permission(user, vhost, exchange)
        return registry.delete(user.topic_permissions[vhost, exchange].record)

    # The same changes, made on this node

    def apply(self, record: UserRecord) -> Future:
        user = self.by_name.get(record.name)
        if user is None:
            user = self.by_name[record.name] = User(replace(record, id=self._new_id()))
        elif user.record.password_hash != record.password_hash or (
            user.record.hashing_algorithm != record.hashing_algorithm
        ):
            user.password_digest = None
        user.record = replace(record, id=user.record.id)
        return self._broker.record_store.add(user.record)

    def remove(self, user: User) -> Future:
        for client in list(user.clients):
            client.shut_down(f"user '{user.name}' is deleted")
        for vhost in list(user.permissions):
            self.remove_permission(user, vhost)
        for vhost, exchange in list(user.topic_permissions):
            self.remove_topic_permission(user, vhost, exchange)
        del self.by_name[user.name]
        user.record = replace(user.record, tags=())  # A request of theirs may still be under way.
        return self._broker.record_store.remove(user.record.id)

    def apply_permission(self, record: PermissionRecord) -> Future:
        user = self.by_name[record.user]
        current = user.permissions.get(record.vhost)
        record = replace(record, id=self._new_id() if current is None else current.record.id)
        self.restore(record)
        self._recheck(user, record.vhost)
        return self._broker.record_store.add(record)

    def remove_permission(self, user: User, vhost: str) -> Future:
        record = user.permissions.pop(vhost).record
        del self._granted[vhost][user, None]
        self._recheck(user, vhost)
        return self._broker.record_store.remove(record.id)

    def apply_topic_permission(self, record: TopicPermissionRecord) -> Future:
        user, key = self.by_name[record.user], (record.vhost, record.exchange)
        current = user.topic_permissions.get(key)
        record = replace(record, id=self._new_id() if current is None else current.record.id)
        self.restore(record)
        self._recheck(user, record.vhost)
        return self._broker.record_store.add(record)

    def remove_topic_permission(self, user: User, vhost: str, exchange: str) -> Future:
        record = user.topic_permissions.pop((vhost, exchange)).record
        del self._granted[vhost][user, exchange]
        self._recheck(user, vhost)
        return self._broker.record_store.remove(record.id)

    def remove_vhost(self, vhost: str) -> None:
        for user, exchange in list(self._granted.get(vhost, ())):
            if exchange is None:
                self.remove_permission(user, vhost)
            else:
                self.remove_topic_permission(user, vhost, exchange)
        self._granted.pop(vhost, None)

    def _new_id(self) -> int:
        return self._broker.store.new_id()

    def _recheck(self, user: User, vhost: str) -> None:
        self._broker.vhosts[vhost].router.version += 1  # A remembered route implies the right.
        for client in list(user.clients):
            if client.vhost.name == vhost:
                client.recheck_consumers()
