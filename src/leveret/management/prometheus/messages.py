"""The node's totals of messages: by protocol, by size, and by why they left their queues."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from leveret.broker.counts import BUCKET_BYTES, Counts, ProtocolCounts
from leveret.management.handling.call import Call
from leveret.management.prometheus.text import family, header, labels, lines
from leveret.management.statistics.readings import sessions_of
from leveret.management.views.stats import by_cause
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED, MAXLEN, REJECTED

_AMQP = "amqp091"
# As in RabbitMQ, a client that is not a connection, such as an HTTP request, counts as AMQP.
_PROTOCOL_LABELS = {
    "": _AMQP,
    "AMQP 0-9-1": _AMQP,
    "AMQP 1-0": "amqp10",
    "MQTT 3.1": "mqtt310",
    "MQTT 3.1.1": "mqtt311",
    "MQTT 5.0": "mqtt50",
}
# Each counter's name, its help text, and the fields of `Counts` that it sums.
_COUNTERS = (
    ("received", "Messages published", "publish"),
    ("received_confirm", "Messages published in confirm mode", "publish_confirm"),
    ("routed", "Copies routed to queues", "routed"),
    ("confirmed", "Publishes confirmed", "confirm"),
    ("unroutable_dropped", "Unroutable messages dropped", "drop_unroutable"),
    ("unroutable_returned", "Unroutable messages returned", "return_unroutable"),
    ("delivered", "Deliveries of every kind", "deliver deliver_no_ack get get_no_ack"),
    ("delivered_consume_manual_ack", "Pushed, manual ack", "deliver"),
    ("delivered_consume_auto_ack", "Pushed, auto-ack", "deliver_no_ack"),
    ("delivered_get_manual_ack", "Fetched, manual ack", "get"),
    ("delivered_get_auto_ack", "Fetched, auto-ack", "get_no_ack"),
    ("get_empty", "Gets that found nothing", "get_empty"),
    ("redelivered", "Redeliveries", "redeliver"),
    ("acknowledged", "Acknowledgements", "ack"),
)
# Prometheus 3 rewrites a bound to this form, and RabbitMQ's dashboard asks for it. Prometheus 2
# keeps a bound as it is written.
_BOUNDS = [*(f"{size:.1f}" if size < 10**6 else f"{size:g}" for size in BUCKET_BYTES), "+Inf"]


@dataclass
class Traffic:
    """The totals of all sessions under one value of the label `protocol`."""

    counts: Counts = field(default_factory=Counts)
    publishers: int = 0
    consumers: int = 0
    buckets: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS))
    body_bytes: int = 0


async def traffic_by_protocol(call: Call) -> dict[str, Traffic]:
    """Sum the open and the closed sessions.

    The sum is taken at one instant, since a session that closed meanwhile would be counted twice or
    never, and a counter that falls looks like a restart.
    """
    by_label: defaultdict[str, Traffic] = defaultdict(Traffic, {_AMQP: Traffic()})
    by_protocol: dict[ProtocolCounts, Traffic] = {}
    for name, counts in call.broker.protocol_counts.items():
        label = _PROTOCOL_LABELS.get(name) or name.partition(" ")[0].lower()
        traffic = by_protocol[counts] = by_label[label]
        traffic.counts.add(counts.closed_sessions)
        traffic.body_bytes += counts.body_sizes.total_bytes
        for bucket, count in enumerate(counts.body_sizes.buckets()):
            traffic.buckets[bucket] += count
    sessions = list(sessions_of(call.broker.clients))
    for session in sessions:
        by_protocol[session.publisher.protocol_counts].counts.add(session.counts)
    async for batch in call.slicer.batches(sessions):
        for session in batch:
            traffic = by_protocol[session.publisher.protocol_counts]
            traffic.publishers += session.counts.publish > 0
            traffic.consumers += len(session.subscriptions)
    return dict(sorted(by_label.items(), reverse=True))


def traffic_families(by_protocol: dict[str, Traffic]) -> bytes:
    labelled = {labels(protocol=protocol): each for protocol, each in by_protocol.items()}
    publishers = {key: traffic.publishers for key, traffic in labelled.items()}
    consumers = {key: traffic.consumers for key, traffic in labelled.items()}
    families = [
        family("rabbitmq_global_publishers", "Open channels that have published", publishers),
        family("rabbitmq_global_consumers", "Consumers", consumers),
    ]
    for name, text, fields in _COUNTERS:
        totals = {
            key: sum(getattr(traffic.counts, each) for each in fields.split())
            for key, traffic in labelled.items()
        }
        families.append(family(f"rabbitmq_global_messages_{name}_total", text, totals))
    return b"".join(families) + _size_histogram(by_protocol)


def removal_families(call: Call) -> bytes:
    """Count the messages that were discarded or dead-lettered."""
    discarded = by_cause(call.broker.discards.by_cause)
    by_labels = {labels(cause=cause): count for cause, count in discarded.items()}
    families = [
        family("leveret_messages_discarded_total", "Messages discarded, by cause", by_labels)
    ]
    for reason in (DELIVERY_LIMIT, EXPIRED, MAXLEN, REJECTED):
        by_strategy = {
            labels(dead_letter_strategy="at_least_once"): call.broker.dead_lettered.get(reason, 0),
            labels(dead_letter_strategy="disabled"): discarded[reason],
        }
        name = f"rabbitmq_global_messages_dead_lettered_{reason}_total"
        families.append(family(name, f"Dead letters with the reason {reason}", by_strategy))
    return b"".join(families)


def _size_histogram(by_protocol: dict[str, Traffic]) -> bytes:
    name = "rabbitmq_message_size_bytes"
    text = header(name, "Sizes of published bodies", "histogram")
    for protocol, traffic in by_protocol.items():
        bounds = [labels(protocol=protocol, le=bound) for bound in _BOUNDS]
        text += lines(f"{name}_bucket", dict(zip(bounds, accumulate(traffic.buckets), strict=True)))
        text += lines(f"{name}_count", {labels(protocol=protocol): sum(traffic.buckets)})
        text += lines(f"{name}_sum", {labels(protocol=protocol): traffic.body_bytes})
    return text
