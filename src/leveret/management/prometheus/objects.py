"""The metrics of each queue, delayed exchange, channel and connection."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.local.parking_queue import parked_bytes, parked_bytes_max
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.destinations import DELAY_QUEUE_PREFIX
from leveret.broker.session.client import Client
from leveret.management.prometheus.text import labels
from leveret.management.statistics import readings
from leveret.management.views.clients import channel_name, connection_name
from leveret.management.views.topology import queue_memory


@dataclass(frozen=True)
class Metric:
    """A statistic of one object. `families` are the names that select it in `/metrics/detailed`."""

    name: str
    help: str
    measure: Callable[[Any], int]
    families: tuple[str, ...]


@dataclass(frozen=True)
class Group:
    """A kind of object: how to find its members, how to label one, and its metrics."""

    members: Callable[[Broker, list[VirtualHost]], Iterable[Any]]
    labels: Callable[[Any], str]
    metrics: list[Metric]


def _queues_here(broker: Broker, vhosts: Iterable[VirtualHost]) -> Iterable[Queue]:
    return readings.local_queues(readings.queues_in(vhosts))


def _parking_queues_here(broker: Broker, vhosts: list[VirtualHost]) -> Iterable[Queue]:
    return readings.local_queues(
        vhost.queues[PARKED_QUEUE] for vhost in vhosts if PARKED_QUEUE in vhost.queues
    )


def _clients_in(broker: Broker, vhosts: list[VirtualHost]) -> list[Client]:
    return [client for vhost in vhosts for client in broker.connections.of_vhost(vhost)]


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
        ("queue_dead_letters_held", "Dead letters awaiting a target", lambda q: q.outgoing_count()),
        (
            "queue_groups_held",
            "Groups with a message out or awaiting a retry",
            readings.groups_held,
        ),
        (
            "queue_messages_behind_groups",
            "Messages behind others of their group",
            readings.behind_groups,
        ),
        ("queue_deduplication_keys", "De-duplication keys remembered", readings.remembered_keys),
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
_DELAY_QUEUE_METRICS = _metrics(
    "exchange_metrics",
    (
        "exchange_messages_delayed",
        "Messages that delayed exchanges hold",
        lambda q: q.delayed_or_outgoing(),
    ),
)
_PARKING_METRICS = _metrics(
    "queue_metrics",
    ("parked_bytes", "Bodies and headers of parked messages", parked_bytes),
    ("parked_bytes_limit", "Where parking queues begin to drop messages", parked_bytes_max),
)
_CHANNEL_METRICS = _metrics(
    "channel_metrics",
    ("channel_consumers", "Consumers on channels", lambda s: len(s.subscriptions)),
    ("channel_messages_unacked", "Deliveries not settled", lambda s: s.unacked.count),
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
    Group(_parking_queues_here, lambda q: labels(vhost=q.vhost.name), _PARKING_METRICS),
    Group(
        lambda broker, vhosts: readings.local_queues(readings.delay_queues_in(vhosts)),
        lambda delay_queue: labels(
            vhost=delay_queue.vhost.name, exchange=delay_queue.name.removeprefix(DELAY_QUEUE_PREFIX)
        ),
        _DELAY_QUEUE_METRICS,
    ),
    Group(
        lambda broker, vhosts: readings.sessions_of(_clients_in(broker, vhosts)),
        lambda session: labels(channel=channel_name(session)),
        _CHANNEL_METRICS,
    ),
    Group(_clients_in, lambda c: labels(channel=connection_name(c)), _CONNECTION_METRICS),
)
