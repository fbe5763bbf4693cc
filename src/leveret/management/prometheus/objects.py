"""The metrics of each queue, exchange, channel and connection."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.inspection.oldest import oldest_age_seconds
from leveret.broker.queue.local.parking_queue import parked_bytes, parked_bytes_max
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.destinations import DELAY_QUEUE_PREFIX
from leveret.broker.routing.exchange import Exchange
from leveret.broker.session.client import Client
from leveret.management.handling.call import Call
from leveret.management.prometheus.text import labels
from leveret.management.statistics import readings
from leveret.management.views.clients import channel_name, connection_name
from leveret.management.views.replicas import is_served_here
from leveret.management.views.topology import queue_memory
from leveret.runtime.throttle import Throttle


@dataclass(frozen=True)
class Metric:
    """A statistic of one object. `families` are the names that select it in `/metrics/detailed`."""

    name: str
    help: str
    measure: Callable[[Any], float | None]  # None if it is unknown.
    families: tuple[str, ...]
    total: Callable[[list[float]], float] | None = None  # Combines the values for `/metrics`.
    # The field of the node's `Counts` that is a counter's total. A sum would fall at a deletion.
    node_count: str = ""


@dataclass(frozen=True)
class Selection:
    """The objects that a scrape covers."""

    broker: Broker
    vhosts: list[VirtualHost]
    queues: list[Queue]


@dataclass(frozen=True)
class Group:
    """A kind of object: how to find its members, how to label one, and its metrics."""

    members: Callable[[Selection], Iterable[Any]]
    labels: Callable[[Any], str]
    metrics: list[Metric]


def _served_here(queues: Iterable[Queue]) -> Iterable[Queue]:
    return (queue for queue in queues if is_served_here(queue) and not queue.deleted)


def _parking_queues(selection: Selection) -> Iterable[Queue]:
    return _served_here(
        vhost.queues[PARKED_QUEUE] for vhost in selection.vhosts if PARKED_QUEUE in vhost.queues
    )


def _exchanges(selection: Selection) -> Iterable[tuple[VirtualHost, Exchange]]:
    for vhost in selection.vhosts:
        yield from [(vhost, each) for each in vhost.exchanges.values() if each.publish_in]


def _clients(selection: Selection) -> list[Client]:
    connections = selection.broker.connections
    return [client for vhost in selection.vhosts for client in connections.of_vhost(vhost)]


def _metrics(families: str, *rows: tuple[str, str, Callable[[Any], float]]) -> list[Metric]:
    """Describe metrics of RabbitMQ's. The total of a gauge is a sum, and a counter has none."""
    return [
        Metric(
            f"rabbitmq_{name}",
            text,
            measure,
            tuple(families.split()),
            None if name.endswith("_total") else sum,
        )
        for name, text, measure in rows
    ]


def _counters(families: str, *rows: tuple[str, str, str]) -> list[Metric]:
    """Describe counters, each by its field of `Counts`."""
    return [
        replace(metric, node_count=field)
        for name, text, field in rows
        for metric in _metrics(families, (name, text, attrgetter(f"counts.{field}")))
    ]


def _delivery_counters(kind: str, families: str) -> list[Metric]:
    return _counters(
        families,
        (f"{kind}_messages_delivered_ack_total", "Pushed, manual ack", "deliver"),
        (f"{kind}_messages_delivered_total", "Pushed, auto-ack", "deliver_no_ack"),
        (f"{kind}_get_ack_total", "Fetched, manual ack", "get"),
        (f"{kind}_get_total", "Fetched, auto-ack", "get_no_ack"),
        (f"{kind}_messages_redelivered_total", "Redeliveries", "redeliver"),
        (f"{kind}_messages_acked_total", "Acknowledgements", "ack"),
        (f"{kind}_get_empty_total", "Gets that found nothing", "get_empty"),
    )


def _all_bytes(queue: Queue) -> int:
    """Return the size of the ready and the unsettled. A stream's ready ones include the others."""
    return queue.ready_bytes() + (queue.unacked_bytes if queue.stream is None else 0)


_QUEUE_METRICS = [
    *_metrics(
        "queue_coarse_metrics",
        ("queue_messages_ready", "Messages ready for delivery", lambda q: q.ready()),
        ("queue_messages_unacked", "Messages delivered and not settled", lambda q: q.unacked),
        (
            "queue_messages",
            "Messages ready or unacknowledged",
            lambda q: sum(readings.lengths_of(q)),
        ),
        ("queue_messages_delayed", "Messages awaiting a due time or retry", lambda q: q.delayed()),
    ),
    *_metrics(
        "queue_consumer_count queue_metrics",
        ("queue_consumers", "Consumers on queues", lambda q: q.consumer_count()),
    ),
    *_metrics(
        "queue_metrics",
        ("queue_messages_ready_bytes", "Bodies of ready messages", lambda q: q.ready_bytes()),
        ("queue_messages_unacked_bytes", "Bodies of unsettled ones", lambda q: q.unacked_bytes),
        ("queue_messages_bytes", "Bodies of both", _all_bytes),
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
    Metric(
        "rabbitmq_queue_messages_published_total",
        "Messages enqueued",
        lambda q: q.counts.publish,
        ("queue_exchange_metrics", "channel_queue_exchange_metrics"),
        node_count="routed",
    ),
    *_delivery_counters("queue", "queue_delivery_metrics"),
    Metric(
        "rabbitmq_queue_consumer_utilisation",
        "The share of time in which consumers could take a message at once",
        readings.consumer_utilisation,
        ("queue_metrics",),
        sum,
    ),
    Metric(
        "rabbitmq_queue_consumer_capacity",
        "The same as rabbitmq_queue_consumer_utilisation",
        readings.consumer_utilisation,
        ("queue_metrics",),
    ),
    Metric(
        "leveret_queue_oldest_message_age_seconds",
        "How long the oldest message, ready or unacknowledged, has been in its queue",
        oldest_age_seconds,
        ("queue_metrics",),
        max,
    ),
]
_EXCHANGE_METRICS = [
    Metric(
        "rabbitmq_exchange_messages_published_total",
        "Messages published to exchanges",
        lambda item: item[1].publish_in,
        ("exchange_metrics",),
        node_count="publish",
    )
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
_CHANNEL_METRICS = [
    *_metrics(
        "channel_metrics",
        ("channel_consumers", "Consumers on channels", lambda s: len(s.subscriptions)),
        ("channel_messages_unacked", "Deliveries not settled", lambda s: s.unacked.count),
        ("channel_messages_unconfirmed", "Publishes not yet confirmed", lambda s: s.unconfirmed),
        ("channel_prefetch", "Prefetch limit shared by a channel", lambda s: s.shared_prefetch),
        ("consumer_prefetch", "Prefetch limit for each consumer", lambda s: s.prefetch),
    ),
    *_counters(
        "channel_exchange_metrics",
        ("channel_messages_published_total", "Messages published", "publish"),
        ("channel_messages_confirmed_total", "Publishes confirmed", "confirm"),
        ("channel_messages_unroutable_returned_total", "Unroutable, returned", "return_unroutable"),
        ("channel_messages_unroutable_dropped_total", "Unroutable, dropped", "drop_unroutable"),
    ),
    *_delivery_counters("channel", "channel_queue_metrics"),
]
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
    Metric(
        "leveret_connection_throttled",
        "Connections whose publishes a limit holds back",
        lambda client: int(client.is_throttled()),
        ("connection_metrics",),
        sum,
    ),
]


_LIMITS = ("limit_metrics",)
_THROTTLED_QUEUE_METRICS = [
    Metric(
        "leveret_queue_paused",
        "Queues that are paused",
        lambda queue: int(queue.is_paused()),
        ("queue_metrics",),
        sum,
    ),
    Metric(
        "leveret_queue_delivery_rate_limit",
        "The most deliveries a second",
        lambda queue: queue.options.delivery_rate or None,
        ("queue_metrics",),
    ),
]
_STORED_BYTES_METRICS = [
    Metric(f"leveret_vhost_stored_bytes{suffix}", text, attrgetter(f"stored_bytes.{name}"), _LIMITS)
    for suffix, text, name in (
        ("", "What this node's queues count toward max-stored-bytes", "local"),
        ("_limit", "The virtual host's max-stored-bytes", "limit"),
        ("_refusals_total", "Publishes refused at max-stored-bytes", "refusal_count"),
    )
]
_PUBLISH_WAITS = Metric(
    "leveret_publish_waits_total",
    "Times that a publisher has waited for a limit on publishes or bytes a second",
    lambda item: item[1].wait_count,
    _LIMITS,
)


def _publish_throttles(selection: Selection) -> Iterable[tuple[tuple[str, str], Throttle]]:
    names = {vhost.name for vhost in selection.vhosts}
    for (kind, name), throttle in list(selection.broker.publish_throttles.items()):
        if kind == "user" or name in names:
            yield (kind, name), throttle


def groups(call: Call) -> list[Group]:
    head_timestamp = Metric(
        "rabbitmq_queue_head_message_timestamp",
        "The property timestamp of the first message",
        call.sampler.head_timestamps.of,
        ("queue_metrics",),
    )
    return [
        Group(
            lambda selection: _served_here(selection.queues),
            lambda queue: labels(vhost=queue.vhost.name, queue=queue.name),
            [*_QUEUE_METRICS, head_timestamp],
        ),
        Group(
            lambda selection: _served_here(each for each in selection.queues if each.throttle),
            lambda queue: labels(vhost=queue.vhost.name, queue=queue.name),
            _THROTTLED_QUEUE_METRICS,
        ),
        Group(
            lambda selection: [each for each in selection.vhosts if each.stored_bytes.is_limited],
            lambda vhost: labels(vhost=vhost.name),
            _STORED_BYTES_METRICS,
        ),
        Group(_publish_throttles, lambda item: labels(**dict([item[0]])), [_PUBLISH_WAITS]),
        Group(_parking_queues, lambda queue: labels(vhost=queue.vhost.name), _PARKING_METRICS),
        Group(
            lambda selection: _served_here(readings.delay_queues_in(selection.vhosts)),
            lambda queue: labels(
                vhost=queue.vhost.name, exchange=queue.name.removeprefix(DELAY_QUEUE_PREFIX)
            ),
            _DELAY_QUEUE_METRICS,
        ),
        Group(
            _exchanges,
            lambda item: labels(vhost=item[0].name, exchange=item[1].name),
            _EXCHANGE_METRICS,
        ),
        Group(
            lambda selection: readings.sessions_of(_clients(selection)),
            lambda session: labels(channel=channel_name(session)),
            _CHANNEL_METRICS,
        ),
        Group(
            _clients, lambda client: labels(channel=connection_name(client)), _CONNECTION_METRICS
        ),
    ]
