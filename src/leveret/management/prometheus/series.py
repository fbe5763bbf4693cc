"""The metrics, and their text format.

The format is written here because a client library builds a whole family before it sends any of
it, which for 100,000 queues would stall the loop.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from leveret import RABBITMQ_LEVEL, __version__
from leveret.broker.client import Client
from leveret.broker.gate import LOW_ON_MEMORY
from leveret.broker.queue import Queue
from leveret.broker.vhost import WAITING_ROOM_PREFIX, VirtualHost
from leveret.management.handling.call import Call
from leveret.management.statistics.readings import (
    behind_groups,
    groups_held,
    own,
    queues_in,
    read_resources,
    remembered_keys,
    sessions_of,
    waiting_rooms_in,
)
from leveret.management.views.clients import channel_name, connection_name
from leveret.management.views.copies import copies_of, is_unprotected, node_of
from leveret.management.views.node import PRODUCT
from leveret.management.views.stats import by_cause
from leveret.management.views.topology import queue_memory


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    measure: Callable[[Any], int]
    families: tuple[str, ...]


@dataclass(frozen=True)
class Group:
    members: Callable[[list[VirtualHost]], Iterable[Any]]
    labels: Callable[[Any], str]
    metrics: list[Metric]


def labels(**values: str) -> str:
    return "{" + ",".join([f'{name}="{_escaped(text)}"' for name, text in values.items()]) + "}"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def lines(name: str, samples: Mapping[str, float]) -> bytes:
    text = "".join([f"{name}{labelled} {value}\n" for labelled, value in samples.items()])
    return text.encode(errors="replace")


def family(name: str, description: str, samples: Mapping[str, float]) -> bytes:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n".encode() + lines(name, samples)


def _queues_here(vhosts: Iterable[VirtualHost]) -> Iterable[Queue]:
    return own(queues_in(vhosts))


def _clients_in(vhosts: list[VirtualHost]) -> list[Client]:
    return [client for vhost in vhosts for client in vhost.clients]


def _metrics(families: str, *rows: tuple[str, str, Callable[[Any], int]]) -> list[Metric]:
    return [Metric(*row, tuple(families.split())) for row in rows]


_QUEUE_METRICS = [
    *_metrics(
        "queue_coarse_metrics",
        ("queue_messages_ready", "Messages ready for delivery", lambda q: q.ready()),
        ("queue_messages_unacked", "Messages delivered and not settled", lambda q: q.unacked),
        ("queue_messages", "Messages ready or unacknowledged", lambda q: q.ready() + q.unacked),
        ("queue_messages_delayed", "Messages awaiting a due time or retry", lambda q: q.delayed()),
    ),
    *_metrics(
        "queue_consumer_count queue_metrics",
        ("queue_consumers", "Consumers on queues", lambda q: len(q.consumers.all)),
    ),
    *_metrics(
        "queue_metrics",
        ("queue_messages_ready_bytes", "Bodies of ready messages", lambda q: q.ready_bytes()),
        ("queue_messages_unacked_bytes", "Bodies of unsettled ones", lambda q: q.unacked_bytes),
        ("queue_messages_bytes", "Bodies of both", lambda q: q.ready_bytes() + q.unacked_bytes),
        ("queue_process_memory_bytes", "Memory that messages take", queue_memory),
        ("queue_groups_held", "Groups with a message out or awaiting a retry", groups_held),
        ("queue_messages_behind_groups", "Messages behind others of their group", behind_groups),
        ("queue_deduplication_keys", "De-duplication keys remembered", remembered_keys),
    ),
    *_metrics(
        "queue_exchange_metrics channel_queue_exchange_metrics",
        ("queue_messages_published_total", "Messages enqueued", lambda q: q.counts.publish),
    ),
    *_metrics(
        "queue_delivery_metrics",
        ("queue_messages_delivered_ack_total", "Pushed, manual ack", lambda q: q.counts.deliver),
        ("queue_messages_delivered_total", "Pushed, auto-ack", lambda q: q.counts.deliver_no_ack),
        ("queue_get_ack_total", "Fetched, manual ack", lambda q: q.counts.get),
        ("queue_get_total", "Fetched, auto-ack", lambda q: q.counts.get_no_ack),
        ("queue_messages_redelivered_total", "Redeliveries", lambda q: q.counts.redeliver),
        ("queue_messages_acked_total", "Acknowledgements", lambda q: q.counts.ack),
    ),
]
_WAITING_ROOM_METRICS = _metrics(
    "exchange_metrics",
    ("exchange_messages_delayed", "Messages that delayed exchanges hold", lambda q: q.delayed()),
)
_CHANNEL_METRICS = _metrics(
    "channel_metrics",
    ("channel_consumers", "Consumers on channels", lambda s: len(s.subscriptions)),
    ("channel_messages_unacked", "Deliveries not settled", lambda s: s.ledger.count),
    ("channel_messages_unconfirmed", "Publishes not yet confirmed", lambda s: s.unconfirmed),
    ("channel_prefetch", "Prefetch limit shared by a channel", lambda s: s.shared_prefetch),
    ("consumer_prefetch", "Prefetch limit for each consumer", lambda s: s.prefetch),
)
_CONNECTION_METRICS = [
    *_metrics(
        "connection_coarse_metrics",
        ("connection_incoming_bytes_total", "Bytes received", lambda c: c.endpoint.received_bytes),
        ("connection_outgoing_bytes_total", "Bytes sent", lambda c: c.endpoint.sent_bytes),
    ),
    *_metrics(
        "connection_metrics",
        ("connection_channels", "Channels on connections", lambda c: len(c.sessions)),
    ),
]

GROUPS = (
    Group(_queues_here, lambda q: labels(vhost=q.vhost.name, queue=q.name), _QUEUE_METRICS),
    Group(
        lambda vhosts: own(waiting_rooms_in(vhosts)),
        lambda room: labels(
            vhost=room.vhost.name, exchange=room.name.removeprefix(WAITING_ROOM_PREFIX)
        ),
        _WAITING_ROOM_METRICS,
    ),
    Group(
        lambda vhosts: sessions_of(_clients_in(vhosts)),
        lambda session: labels(channel=channel_name(session)),
        _CHANNEL_METRICS,
    ),
    Group(_clients_in, lambda c: labels(channel=connection_name(c)), _CONNECTION_METRICS),
)


def identity(call: Call, endpoint: str) -> bytes:
    cluster = call.context.cluster
    who = labels(
        rabbitmq_node=call.node,
        rabbitmq_cluster=call.broker.parameters.cluster_name(),
        rabbitmq_cluster_permanent_id=f"{call.broker.id:x}"
        if cluster is None
        else cluster.members.uuid,
        rabbitmq_endpoint=endpoint,
    )
    build = labels(
        rabbitmq_version=RABBITMQ_LEVEL, product_name=PRODUCT, product_version=__version__
    )
    return family("rabbitmq_identity_info", "Node and cluster", {who: 1}) + family(
        "rabbitmq_build_info", "Versions", {build: 1}
    )


async def node_totals(call: Call) -> bytes:
    rows = [
        *[(name, text, {"": value}) for name, text, value in await _node_rows(call)],
        *[(f"global_{name}", text, {_AMQP: n}) for name, text, n in await _message_rows(call)],
        *_login_rows(call),
    ]
    discarded = by_cause(call.broker.discards.by_cause)
    return b"".join([family(f"rabbitmq_{row[0]}", row[1], row[2]) for row in rows]) + family(
        "leveret_messages_discarded_total",
        "Messages discarded, by cause",
        {labels(cause=cause): count for cause, count in discarded.items()},
    )


async def replication_totals(call: Call) -> bytes:
    """Of the queues that this node leads. Each node also counts those that it finds unavailable."""
    cluster = call.context.cluster
    if cluster is None:
        return b""
    led = unprotected = unavailable = 0
    async for queue in call.pacer.each(_replicated(call)):
        copies, leader = copies_of(call, queue), node_of(call, queue)
        has_leader = queue.remote is None if leader == call.node else leader in copies.in_sync
        led += queue.remote is None
        unprotected += is_unprotected(call, queue)
        unavailable += not has_leader or len(copies.in_sync) < copies.needed
    rows = (
        ("led", "Replicated queues that this node leads", led),
        ("unprotected", "Those of them that would stop if one more copy failed", unprotected),
        ("unavailable", "Replicated queues that serve no client of this node", unavailable),
    )
    return b"".join([family(f"leveret_queues_{name}", text, {"": n}) for name, text, n in rows])


async def copy_series(call: Call) -> AsyncIterator[bytes]:
    if call.context.cluster is None:
        return
    for name, field, text in (
        ("leveret_queue_copies", "members", "Nodes that should have a copy"),
        ("leveret_queue_copies_in_sync", "in_sync", "Copies that are in sync and can be reached"),
    ):
        yield family(name, text, {})
        async for queue in call.pacer.each(own(_replicated(call))):
            labelled = labels(vhost=queue.vhost.name, queue=queue.name)
            yield lines(name, {labelled: len(getattr(copies_of(call, queue), field))})


def _replicated(call: Call) -> list[Queue]:
    """With the waiting rooms of delayed exchanges."""
    assert call.context.cluster is not None
    traffic = call.context.cluster.traffic
    return [traffic.everything[queue_id] for queue_id in traffic.replicated]


_AMQP = labels(protocol="amqp091")


async def _node_rows(call: Call) -> list[tuple[str, str, float]]:
    broker, context, churn = call.broker, call.context, call.broker.churn
    used = await read_resources(context)
    consumers = await call.pacer.total(sessions_of(broker.clients), lambda s: len(s.subscriptions))
    disk_free_min, alarm = broker.store.limits.disk_free_bytes_min, broker.gate.local_alarm
    queues = await call.pacer.total(queues_in(broker.vhosts.values()), lambda q: q.remote is None)
    return [
        ("connections", "Open connections", len(broker.clients)),
        ("channels", "Open channels", churn.channel_created - churn.channel_closed),
        ("consumers", "Consumers", consumers),
        ("queues", "Queues", queues),
        ("connections_opened_total", "Connections opened", churn.connection_created),
        ("connections_closed_total", "Connections closed", churn.connection_closed),
        ("channels_opened_total", "Channels opened", churn.channel_created),
        ("channels_closed_total", "Channels closed", churn.channel_closed),
        ("queues_declared_total", "Queue declarations", churn.queue_declared),
        ("queues_created_total", "Queues created", churn.queue_created),
        ("queues_deleted_total", "Queues deleted", churn.queue_deleted),
        ("process_resident_memory_bytes", "Memory in use", used.memory_bytes),
        ("resident_memory_limit_bytes", "Where the memory alarm begins", context.memory_bytes_max),
        ("disk_space_available_bytes", "Free space on the data's disk", used.disk_free_bytes),
        ("disk_space_available_limit_bytes", "Where the disk alarm begins", disk_free_min),
        ("process_open_fds", "Open file descriptors", used.descriptors),
        ("process_max_fds", "Limit on file descriptors", context.descriptors_max),
        ("process_open_tcp_sockets", "Sockets of messaging clients", used.sockets),
        ("process_max_tcp_sockets", "Limit on sockets", context.connections_max),
        ("alarms_memory_used_watermark", "1 in a memory alarm", int(alarm == LOW_ON_MEMORY)),
        ("alarms_free_disk_space_watermark", "1 in a disk alarm", int(broker.store.space.low)),
        ("erlang_uptime_seconds", "Uptime", (call.now_ms() - context.started_at_ms) / 1000),
    ]


async def _message_rows(call: Call) -> list[tuple[str, str, float]]:
    clients, total = call.broker.clients, call.pacer.total
    publishers = await total(sessions_of(clients), lambda s: s.counts.publish > 0)
    consumers = await total(sessions_of(clients), lambda s: len(s.subscriptions))
    counts = call.broker.counts()
    delivered = counts.deliver + counts.deliver_no_ack + counts.get + counts.get_no_ack
    counters: list[tuple[str, str, int]] = [
        ("received", "Messages published", counts.publish),
        ("received_confirm", "Messages published in confirm mode", counts.publish_confirm),
        ("routed", "Copies routed to queues", counts.routed),
        ("confirmed", "Publishes confirmed", counts.confirm),
        ("unroutable_dropped", "Unroutable messages dropped", counts.drop_unroutable),
        ("unroutable_returned", "Unroutable messages returned", counts.return_unroutable),
        ("delivered", "Deliveries of every kind", delivered),
        ("delivered_consume_manual_ack", "Pushed, manual ack", counts.deliver),
        ("delivered_consume_auto_ack", "Pushed, auto-ack", counts.deliver_no_ack),
        ("delivered_get_manual_ack", "Fetched, manual ack", counts.get),
        ("delivered_get_auto_ack", "Fetched, auto-ack", counts.get_no_ack),
        ("get_empty", "Gets that found nothing", counts.get_empty),
        ("redelivered", "Redeliveries", counts.redeliver),
        ("acknowledged", "Acknowledgements", counts.ack),
    ]
    return [
        ("publishers", "Open channels that have published", publishers),
        ("consumers", "Consumers", consumers),
        *[(f"messages_{name}_total", text, count) for name, text, count in counters],
    ]


def _login_rows(call: Call) -> list[tuple[str, str, dict[str, float]]]:
    logins = call.shared.logins()

    def by_protocol(*outcomes: bool) -> dict[str, float]:
        return {
            labels(protocol=protocol): sum(logins[protocol, outcome] for outcome in outcomes)
            for protocol in call.shared.login_protocols()
        }

    return [
        ("auth_attempts_total", "Logins tried", by_protocol(True, False)),
        ("auth_attempts_succeeded_total", "Logins accepted", by_protocol(True)),
        ("auth_attempts_failed_total", "Logins refused", by_protocol(False)),
    ]
