"""Checks and applies what an administrator defines, whichever kind of record describes it.

The kinds are virtual hosts, users, permissions, topic permissions, policies and parameters.
"""

from collections.abc import Callable

from msgspec.structs import replace

from leveret.broker.access.permissions import Permission, TopicPermission
from leveret.broker.access.users import AnyPermissionRecord, Users, require_valid_user
from leveret.broker.context import BrokerContext
from leveret.broker.definitions.earlier_release import require_record_known_to_all
from leveret.broker.definitions.parameters import Parameters, require_valid_parameter
from leveret.broker.definitions.policy import Policy
from leveret.broker.definitions.quotas import require_valid_rates
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.records import (
    AdminRecord,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
)
from leveret.runtime.future import Future


def require_valid_vhost(record: VhostRecord) -> None:
    require_name("vhost", record.name)
    if record.default_queue_type not in ("classic", "quorum", "stream"):
        raise precondition_failed("default_queue_type must be 'classic', 'quorum' or 'stream'")


class AdminRecords:
    """This node's administrative definitions. A returned future is done when a change is durable.

    Only a registry calls `apply` and `remove`. Others use `Broker.put_definition` and
    `Broker.delete_definition`, which reach every node.
    """

    def __init__(
        self,
        context: BrokerContext,
        vhosts: dict[str, VirtualHost],
        users: Users,
        parameters: Parameters,
        *,
        make_vhost: Callable[[VhostRecord], VirtualHost],
        close_clients: Callable[[VirtualHost], Future],
    ) -> None:
        self._context = context
        self._vhosts = vhosts
        self._users = users
        self._parameters = parameters
        self._make_vhost = make_vhost
        self._close_clients = close_clients
        self.on_vhost_changed: list[Callable[[VirtualHost], None]] = []  # Or created.
        self.on_vhost_deleted: list[Callable[[VirtualHost], None]] = []

    def require_valid(self, record: AdminRecord) -> None:
        match record:
            case VhostRecord():
                require_valid_vhost(record)
                require_valid_rates(record)
                if record.name in self._vhosts:
                    self._vhosts[record.name].require_open()
            case UserRecord():
                require_valid_user(record)
                require_valid_rates(record)
            case ParameterRecord():
                require_valid_parameter(record)
            # The constructors of the other kinds refuse an invalid record.
            case PermissionRecord():
                Permission(record)
            case TopicPermissionRecord():
                TopicPermission(record)
            case PolicyRecord():
                Policy(record)
        require_record_known_to_all(self._context, record)

    def current(self, like: AdminRecord) -> AdminRecord | None:
        """Return the record in force that has the same kind and name as `like`."""
        match like:
            case VhostRecord():
                vhost = self._vhosts.get(like.name)
                return None if vhost is None else vhost.record
            case PolicyRecord():
                vhost = self._vhosts.get(like.vhost)
                policy = vhost.policies.by_name.get((like.operator, like.name)) if vhost else None
                return None if policy is None else policy.record
            case ParameterRecord():
                return self._parameters.get(like.vhost, like.component, like.name)
            case _:
                return self._users.current(like)

    def missing_parent(self, record: AdminRecord) -> str | None:
        """Describe the virtual host or the user that a record names, if that does not exist."""
        if isinstance(record, VhostRecord | UserRecord):
            return None
        if record.vhost and record.vhost not in self._vhosts:
            return f"vhost '{record.vhost}'"
        if isinstance(record, AnyPermissionRecord) and record.user not in self._users.by_name:
            return f"user '{record.user}'"
        return None

    def dependents(self, record: AdminRecord) -> list[AdminRecord]:
        """Return the permissions, policies and parameters that are deleted with a record."""
        if isinstance(record, UserRecord):
            return [*self._users.by_name[record.name].permission_records()]
        if not isinstance(record, VhostRecord):
            return []
        policies = self._vhosts[record.name].policies.by_name.values()
        return [
            *[policy.record for policy in policies],
            *self._users.permissions_in(record.name),
            *self._parameters.records_in(record.name),
        ]

    def restore(self, record: AdminRecord) -> None:
        """Load a stored record at start-up."""
        match record:
            case VhostRecord():
                self._put_vhost(record)
            case PolicyRecord():
                self._vhosts[record.vhost].policies.restore(record)
            case ParameterRecord():
                self._parameters.restore(record)
            case _:
                self._users.put(record)

    def apply(self, record: AdminRecord) -> Future:
        """Create or change a definition, whose user and virtual host must exist.

        A definition that exists keeps its id. A new one gets an id of this node's choosing, except
        for a virtual host whose record has one: the nodes of a cluster must agree on that.
        """
        record_store, current = self._context.record_store, self.current(record)
        if current is not None:
            record = replace(record, id=current.id)
        elif not (isinstance(record, VhostRecord) and record.id):
            record = replace(record, id=record_store.new_id())
        committed = record_store.add(record)
        match record:
            case VhostRecord():
                self._put_vhost(record)
            case PolicyRecord():
                return self._vhosts[record.vhost].policies.put(record).join(committed)
            case ParameterRecord():
                self._parameters.put(record)
            case _:
                self._users.put(record)
        return committed

    def remove(self, like: AdminRecord) -> Future:
        """Remove an existing definition, and all that depends on it."""
        record = self.current(like)
        assert record is not None
        if isinstance(record, VhostRecord):
            return self._remove_vhost(self._vhosts[record.name])
        if isinstance(record, UserRecord):
            user = self._users.by_name[record.name]
            self._users.on_removing(user)
            for permission in user.permission_records():
                self.remove(permission)
        committed = self._context.record_store.remove(record.id)
        match record:
            case PolicyRecord():
                return self._vhosts[record.vhost].policies.remove(record).join(committed)
            case ParameterRecord():
                self._parameters.remove(record)
            case _:
                self._users.remove(record)
        return committed

    def _put_vhost(self, record: VhostRecord) -> None:
        if record.name in self._vhosts:
            self._vhosts[record.name].record = record
        else:
            self._vhosts[record.name] = self._make_vhost(record)
            self._context.plugin_state.add_vhost(record.name)
        for listener in self.on_vhost_changed:
            listener(self._vhosts[record.name])

    def _remove_vhost(self, vhost: VirtualHost) -> Future:
        """Begin to delete a virtual host. It stays listed until the end, and refuses every use."""
        if vhost.deletion is None:
            vhost.deletion = Future()
            vhost.deletion.complete_with(
                self._context.scheduler.spawn(self._empty_and_unlist(vhost))
            )
        return vhost.deletion

    async def _empty_and_unlist(self, vhost: VirtualHost) -> None:
        await self._close_clients(vhost).wait()
        await vhost.removals.remove_all()
        for policy in list(vhost.policies.by_name.values()):
            self.remove(policy.record)
        await self._context.plugin_state.remove_vhost(vhost.name)
        for permission in self._users.permissions_in(vhost.name):
            self.remove(permission)
        for parameter in self._parameters.records_in(vhost.name):
            self.remove(parameter)
        del self._vhosts[vhost.name]
        for listener in self.on_vhost_deleted:
            listener(vhost)
        await self._context.record_store.remove(vhost.record.id).wait()
