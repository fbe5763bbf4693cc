"""The records of what this node has now."""

from collections.abc import Iterator

from leveret.broker.access.users import User
from leveret.broker.binding import Binding, Destination
from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    AdminRecord,
    BindingRecord,
    ExchangeRecord,
    PermissionRecord,
    PolicyRecord,
    QueueRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    encode_record,
)
from leveret.broker.routing.exchange import Exchange
from leveret.cluster.definitions.keys import binding_key, key_of

Definition = AdminRecord | QueueRecord | ExchangeRecord | BindingRecord


def is_transient_queue(destination: Destination) -> bool:
    """Such a queue and its bindings are not in etcd. Its home announces them."""
    return isinstance(destination, Queue) and not destination.stored


def queue_record(queue: Queue) -> QueueRecord:
    vhost = queue.vhost.name
    return QueueRecord(
        queue.id, vhost, queue.name, queue.auto_delete, queue.arguments, queue.owner_node
    )


def exchange_record(vhost: str, of: Exchange) -> ExchangeRecord:
    home = "" if of.delay_queue is None else of.delay_queue.owner_node
    flags = of.auto_delete, of.internal
    return ExchangeRecord(of.id, vhost, of.name, of.type, *flags, of.arguments, of.stored, home)


def binding_record(vhost: str, of: Binding) -> BindingRecord:
    ends = of.source.name, of.destination.name, isinstance(of.destination, Queue)
    return BindingRecord(of.id, vhost, *ends, of.key, of.arguments)


def resolve_binding(vhost: VirtualHost, record: BindingRecord) -> Binding | None:
    """A new one between the ends that have these names now, if both exist."""
    source = vhost.exchanges.get(record.source)
    end = (vhost.queues if record.to_queue else vhost.exchanges).get(record.destination)
    if source is None or end is None:
        return None
    return Binding(record.id, source, end, record.key, record.arguments)


def current_admin_record(broker: Broker, like: AdminRecord) -> AdminRecord | None:
    found: object
    if isinstance(like, VhostRecord):
        found = broker.vhosts.get(like.name)
    elif isinstance(like, UserRecord):
        found = broker.users.by_name.get(like.name)
    elif isinstance(like, PermissionRecord):
        user = broker.users.by_name.get(like.user)
        found = user and user.permissions.get(like.vhost)
    elif isinstance(like, TopicPermissionRecord):
        user = broker.users.by_name.get(like.user)
        found = user and user.topic_permissions.get((like.vhost, like.exchange))
    elif isinstance(like, PolicyRecord):
        vhost = broker.vhosts.get(like.vhost)
        found = vhost and vhost.policies.by_name.get((like.operator, like.name))
    else:
        return broker.parameters.by_key.get((like.vhost, like.component, like.name))
    record: AdminRecord | None = getattr(found, "record", None)
    return record


def queues_and_delay_queues(vhost: VirtualHost) -> list[Queue]:
    """A virtual host's queues, and the waiting rooms of its delayed exchanges."""
    rooms = [each.delay_queue for each in vhost.exchanges.values() if each.delay_queue]
    return [*vhost.queues.values(), *rooms]


def admin_records_in(vhost: VirtualHost, users: list[User]) -> list[AdminRecord]:
    """A virtual host's record, its policies, and those users' permissions in it."""
    records: list[AdminRecord] = [policy.record for policy in vhost.policies.by_name.values()]
    for user in users:
        records += [each.record for name, each in user.permissions.items() if name == vhost.name]
        records += [
            each.record for at, each in user.topic_permissions.items() if at[0] == vhost.name
        ]
    return [vhost.record, *records]


def encoded_definitions(broker: Broker) -> dict[str, bytes]:
    """The plain value of each key that this node's definitions have in etcd."""
    return {key: encode_record(record) for key, record in all_definitions(broker)}


def all_definitions(broker: Broker) -> Iterator[tuple[str, Definition]]:
    """Those that belong in etcd, by key. Each comes after all that it needs."""
    records: list[AdminRecord | QueueRecord | ExchangeRecord] = [
        vhost.record for vhost in broker.vhosts.values()
    ]
    for user in broker.users.by_name.values():
        records.append(user.record)
        records += [each.record for each in user.permissions.values()]
        records += [each.record for each in user.topic_permissions.values()]
    records += broker.parameters.by_key.values()
    for vhost in broker.vhosts.values():
        records += [policy.record for policy in vhost.policies.by_name.values()]
        records += [queue_record(queue) for queue in vhost.queues.values() if queue.stored]
        records += [exchange_record(vhost.name, of) for of in vhost.exchanges.values() if of.id]
    yield from ((key_of(record), record) for record in records)
    for vhost in broker.vhosts.values():
        for exchange in vhost.exchanges.values():
            for binding in exchange.bindings.values():
                if not is_transient_queue(binding.destination):
                    yield binding_key(vhost.name, binding), binding_record(vhost.name, binding)
