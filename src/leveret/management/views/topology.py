"""The JSON views of queues, exchanges and bindings."""

import hashlib
from base64 import urlsafe_b64encode
from typing import Any, TypeVar
from urllib.parse import quote

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from leveret.broker.binding import Binding as BrokerBinding
from leveret.broker.binding import Destination
from leveret.broker.counts import Counts
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.inspection.findings import Finding
from leveret.broker.inspection.oldest import oldest_age_seconds
from leveret.broker.queue.queue import Queue as BrokerQueue
from leveret.broker.routing.exchange import Exchange as BrokerExchange
from leveret.management.handling.call import Call
from leveret.management.json_codec import Table, from_table
from leveret.management.statistics.history import Details
from leveret.management.statistics.readings import (
    behind_groups,
    consumer_count,
    consumer_utilisation,
    delayed_in,
    groups_held,
    lengths_of,
    ready_by_priority,
    remembered_keys,
)
from leveret.management.views import stats
from leveret.management.views.clients import (
    ConnectionSummary,
    Consumer,
    connection_summary,
    is_listed_here,
)
from leveret.management.views.diagnosis import diagnosis_of
from leveret.management.views.replicas import (
    is_countable,
    is_served_here,
    messages_to_copy,
    moving_to,
    node_of,
    queue_state,
    replica_status,
)
from leveret.management.views.streams import stream_fields
from leveret.management.views.tenants import Tenants
from leveret.message.table import join_table, split_table


class BindingRef(Struct, gc=False):
    """A binding to list, which may be a queue's implicit binding from the default exchange."""

    vhost: VirtualHost
    target: BrokerBinding | BrokerQueue  # A queue stands for its implicit binding.

    def source(self) -> str:
        return "" if isinstance(self.target, BrokerQueue) else self.target.source.name

    def destination(self) -> Destination:
        return self.target if isinstance(self.target, BrokerQueue) else self.target.destination

    def key(self) -> str:
        return self.target.name if isinstance(self.target, BrokerQueue) else self.target.key

    def arguments(self) -> bytes:
        return b"" if isinstance(self.target, BrokerQueue) else self.target.arguments


class Queue(stats.Lengths, kw_only=True):
    name: str
    vhost: str
    node: str
    leader: str
    members: list[str]
    online: list[str]
    in_sync: list[str]
    moving_to: str = ""
    messages_to_copy: int = 0
    slave_nodes: list[str]
    synchronised_slave_nodes: list[str]
    mirror_nodes: list[str]
    synchronised_mirror_nodes: list[str]
    type: str
    state: str
    paused: bool = False
    delivery_rate: float | UnsetType = UNSET
    durable: bool
    auto_delete: bool
    exclusive: bool
    owner_pid_details: ConnectionSummary
    arguments: Table
    policy: str
    operator_policy: str
    effective_policy_definition: Table
    consumers: int
    exclusive_consumer_tag: str
    single_active_consumer_tag: str
    memory: int
    message_bytes: int
    message_bytes_ready: int
    message_bytes_unacknowledged: int
    message_bytes_persistent: int
    messages_dlx: int
    messages_delayed: int
    message_bytes_delayed: int
    messages_behind_groups: int
    groups_held: int
    deduplication_keys: int
    delivery_limit: int | str | UnsetType = UNSET
    delayed_retry: str | UnsetType = UNSET
    messages_by_priority: dict[str, int] = field(default_factory=dict)
    messages_active_priorities: int | UnsetType = UNSET
    message_stats: stats.MessageStats
    discards: dict[str, int]
    diagnosis: list[Finding]
    consumer_utilisation: float = 0.0
    consumer_capacity: float = 0.0
    oldest_message_age_seconds: float | None = None
    head_message_timestamp: int | None = None
    internal: bool = False
    internal_owner: bool = False
    messages_persistent: int = 0
    messages_ram: int = 0
    messages_ready_ram: int = 0
    messages_unacknowledged_ram: int = 0
    messages_paged_out: int = 0
    message_bytes_ram: int = 0
    message_bytes_paged_out: int = 0
    # Only a stream that has a leader has the rest. Its times are in milliseconds since 1970.
    readers: dict[str, int] | UnsetType = UNSET
    segments: int | UnsetType = UNSET
    first_offset: int | UnsetType = UNSET
    committed_offset: int | UnsetType = UNSET
    first_timestamp: int | UnsetType = UNSET
    last_timestamp: int | UnsetType = UNSET


_Q = TypeVar("_Q", bound=Queue)
_NULL_STATISTICS = dict.fromkeys(
    name
    for name in Queue.__struct_fields__
    if name.startswith(("messages", "message_bytes")) or name in ("memory", "consumers")
    if not name.endswith("_details")
)


class QueueInFull(Queue, kw_only=True):
    consumer_details: list[Consumer]
    incoming: list[Table]
    deliveries: list[Table]
    tenants: Tenants | UnsetType = UNSET  # With `x-fair-by`, for a user who may read the queue.


class ExchangeStats(Struct):
    publish_in: int
    publish_in_details: Details
    publish_out: int
    publish_out_details: Details


class Exchange(Struct, kw_only=True):
    name: str
    vhost: str
    type: str
    durable: bool
    auto_delete: bool
    internal: bool
    arguments: Table
    policy: str
    user_who_performed_action: str = ""
    messages_delayed: int | None
    message_stats: ExchangeStats


class ExchangeInFull(Exchange, kw_only=True):
    incoming: list[Table]
    outgoing: list[Table]


class Binding(Struct):
    source: str
    vhost: str
    destination: str
    destination_type: str
    routing_key: str
    arguments: Table
    properties_key: str
    may_unbind: bool | UnsetType = UNSET  # With `rights=true`.


def queue_type(queue: BrokerQueue) -> str:
    return queue.options.queue_type


def queue_memory(queue: BrokerQueue) -> int:
    return sum([subqueue.memory_bytes for subqueue in queue.backlog.subqueues.values()])


def persistent_bytes(queue: BrokerQueue) -> int:
    if queue.stream is not None:
        return queue.ready_bytes()
    return sum([subqueue.durable_bytes for subqueue in queue.backlog.subqueues.values()])


def kind_and_name(queue: BrokerQueue) -> tuple[str, str]:
    """Return how users know a queue: the hidden queue of a delayed exchange is that exchange."""
    exchange = queue.delayed_exchange
    return ("queue", queue.name) if exchange is None else ("exchange", exchange.name)


def _delivery_limit(queue: BrokerQueue) -> int | str:
    limit = queue.options.delivery_limit
    return (queue.options.failure_limit or "unlimited") if limit is None else limit


def queue_view(call: Call, queue: BrokerQueue) -> Queue:
    policy, backoff, by_priority = queue.policy, queue.options.backoff, ready_by_priority(queue)
    # An exclusive consumer is the only one.
    first = queue.consumers.single_active or next(iter(queue.consumers.all), None)
    first_tag = first.tag or "" if is_listed_here(first) else ""
    is_single_active = (
        queue.options.single_active_consumer and first and first.active_ring is not None
    )
    is_local = queue.is_local()
    unacked_bytes = queue.unacked_bytes if is_local and queue.stream is None else 0
    counts = (queue.counts if is_local else Counts()).values()
    replicas, utilisation = replica_status(call, queue), consumer_utilisation(queue)
    mirrors = (
        []
        if queue.options.queue_type != "classic"
        else [node for node in replicas.online if node != replicas.leader]
    )
    synchronised = [node for node in mirrors if node in replicas.in_sync]
    return Queue(
        *stats.length_statistics(call, [queue], lengths_of(queue)),
        name=queue.name,
        vhost=queue.vhost.name,
        node=node_of(call, queue),
        leader=replicas.leader,
        members=replicas.members,
        online=replicas.online,
        in_sync=replicas.in_sync,
        moving_to=moving_to(call, queue),
        messages_to_copy=messages_to_copy(call, queue),
        slave_nodes=mirrors,
        synchronised_slave_nodes=synchronised,
        mirror_nodes=mirrors,
        synchronised_mirror_nodes=synchronised,
        type=queue_type(queue),
        state=queue_state(call, queue),
        paused=queue.is_paused(),
        delivery_rate=queue.options.delivery_rate or UNSET,
        durable=queue.durable,
        auto_delete=queue.auto_delete,
        exclusive=queue.exclusive_owner is not None,
        owner_pid_details=connection_summary(queue.exclusive_owner),
        arguments=from_table(queue.arguments),
        policy=policy_name(queue),
        operator_policy=operator_policy_name(queue),
        effective_policy_definition=policy.definition if policy else {},
        consumers=consumer_count(queue),
        exclusive_consumer_tag=first_tag if first and first.exclusive else "",
        single_active_consumer_tag=first_tag if is_single_active else "",
        memory=queue_memory(queue),
        message_bytes=queue.ready_bytes() + unacked_bytes,
        message_bytes_ready=queue.ready_bytes(),
        message_bytes_unacknowledged=unacked_bytes,
        message_bytes_persistent=persistent_bytes(queue),
        messages_dlx=queue.outgoing_count(),
        messages_delayed=queue.delayed(),
        message_bytes_delayed=queue.delayed_bytes(),
        messages_behind_groups=behind_groups(queue),
        groups_held=groups_held(queue),
        deduplication_keys=remembered_keys(queue),
        delivery_limit=_delivery_limit(queue),
        delayed_retry="disabled" if backoff is None else backoff.description(),
        messages_by_priority=by_priority,
        messages_active_priorities=len(by_priority),
        message_stats=stats.MessageStats(*stats.message_statistics(call, [queue], counts)),
        discards=stats.by_cause(queue.discarded_by_cause()),
        diagnosis=diagnosis_of(call, queue),
        consumer_utilisation=utilisation,
        consumer_capacity=utilisation,
        oldest_message_age_seconds=oldest_age_seconds(queue) if is_served_here(queue) else None,
        head_message_timestamp=call.sampler.head_timestamps.of(queue) if is_local else None,
        **stream_fields(call, queue),
    )


def with_nulls(call: Call, view: _Q) -> _Q:
    """Show null for the statistics of a queue that no node serves, if the request asks for that."""
    is_known = view.leader and view.state != "down"
    return replace(view, **_NULL_STATISTICS) if call.wants_nulls() and not is_known else view


def exchange_view(call: Call, item: tuple[VirtualHost, BrokerExchange]) -> Exchange:
    vhost, exchange = item
    statistics: list[Any] = call.sampler.exchanges.with_details(
        [exchange], (exchange.publish_in, exchange.publish_out), call.now_ms(), call.message_range
    )
    delay_queue = exchange.delay_queue
    is_unknown = (
        call.wants_nulls() and delay_queue is not None and not is_countable(call, delay_queue)
    )
    return Exchange(
        name=exchange.name,
        vhost=vhost.name,
        type=exchange.type,
        durable=exchange.stored,
        auto_delete=exchange.auto_delete,
        internal=exchange.internal,
        arguments=from_table(exchange.arguments),
        policy=policy_name(exchange),
        messages_delayed=None if is_unknown else delayed_in(exchange),
        message_stats=ExchangeStats(*statistics),
    )


def binding_view(call: Call, binding: BindingRef) -> Binding:
    return Binding(
        source=binding.source(),
        vhost=binding.vhost.name,
        destination=binding.destination().name,
        destination_type=destination_type(binding.destination()),
        routing_key=binding.key(),
        arguments=from_table(binding.arguments()),
        properties_key=properties_key(binding.key(), binding.arguments()),
    )


def destination_type(destination: Destination) -> str:
    return "queue" if isinstance(destination, BrokerQueue) else "exchange"


def properties_key(key: str, arguments: bytes) -> str:
    """Return RabbitMQ's id for a binding: its escaped key, then `~` and a hash of any arguments."""
    escaped = quote(key, safe="", errors="surrogateescape").replace("~", "%7E")
    if not arguments:
        return escaped or "~"
    ordered = join_table(dict(sorted(split_table(arguments).items())))
    return f"{escaped}~{urlsafe_b64encode(hashlib.sha256(ordered).digest()[:9]).decode()}"


def operator_policy_name(queue: BrokerQueue) -> str:
    policy = queue.policy
    return policy.operator_policy.name if policy and policy.operator_policy else ""


def policy_name(destination: Destination) -> str:
    return (
        destination.policy.policy.name if destination.policy and destination.policy.policy else ""
    )
