"""The metrics of streams, of their readers and of their stored offsets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from leveret.broker.queue.queue import Queue
from leveret.broker.session.stream_operations import require_stream
from leveret.management.handling.call import Call
from leveret.management.prometheus.objects import Group, Metric, Selection
from leveret.management.prometheus.text import family, labels
from leveret.management.views.clients import channel_name
from leveret.management.views.replicas import is_served_here
from leveret.management.views.stream_positions import ReaderPosition, positions_in

if TYPE_CHECKING:
    from leveret.storage.stream.log import StreamLog

_QUEUES, _CONSUMERS = ("queue_metrics",), ("stream_consumer_metrics",)
_ERRORS = (
    "access_refused", "authentication_failure", "frame_too_large", "internal_error",
    "precondition_failed", "publisher_does_not_exist", "sasl_authentication_failure_loopback",
    "sasl_challenge", "sasl_error", "sasl_mechanism_not_supported", "stream_already_exists",
    "stream_does_not_exist", "stream_not_available", "subscription_id_already_exists",
    "subscription_id_does_not_exist", "unknown_frame", "vhost_access_failure",
)  # fmt: skip


class _Log(NamedTuple):
    """A stream that this node leads, and perhaps one of its stored offsets."""

    queue: Queue
    log: "StreamLog"
    name: str = ""
    offset: int = 0


_LOG_METRICS = [
    Metric(
        "rabbitmq_stream_segments",
        "Segment files of streams",
        lambda led: len(led.log.segments),
        _QUEUES,
        sum,
    ),
    Metric(
        "leveret_stream_first_offset",
        "The lowest offset that a stream still has",
        lambda led: led.log.start_offset,
        _QUEUES,
    ),
    Metric(
        "leveret_stream_committed_offset",
        "The offset of a stream's last committed message",
        lambda led: led.log.committed_offset - 1,
        _QUEUES,
    ),
]
_OFFSET_METRICS = [
    Metric(
        "leveret_stream_stored_offset",
        "The last offset that a named consumer has processed",
        lambda stored: stored.offset,
        _CONSUMERS,
    ),
    Metric(
        "leveret_stream_stored_offset_lag",
        "Messages after a stored offset",
        lambda stored: stored.log.count_from(stored.offset + 1),
        _CONSUMERS,
        max,
    ),
]
_READER_LAG = Metric(
    "leveret_stream_reader_lag",
    "Messages that a consumer has yet to be sent",
    lambda reader: reader.lag,
    _CONSUMERS,
)
_HIGHEST_LAG = Metric(
    "rabbitmq_stream_consumer_max_offset_lag",
    "The highest lag of this node's consumers",
    lambda pair: pair[1],
    _CONSUMERS,
    max,
)


def error_families(call: Call) -> bytes:
    """Count the stream protocol's error codes that this node has sent, once it has had a client."""
    counts, families = call.broker.protocol_counts.get("stream"), []
    for name in _ERRORS:
        code = name.replace("vhost", "virtual_host").upper()
        samples = {} if counts is None else {labels(protocol="stream"): counts.errors.get(code, 0)}
        metric = f"rabbitmq_global_stream_error_{name}_total"
        families.append(family(metric, "Answers with that code", samples))
    return b"".join(families)


async def stream_groups(call: Call, selection: Selection) -> list[Group]:
    streams = [
        queue
        async for batch in call.slicer.batches(selection.queues)
        for queue in batch
        if queue.stream is not None
    ]
    readers = await positions_in(call, streams)
    highest: dict[Queue, int] = {}
    async for reader in call.slicer.iterate(readers):
        if reader.lag is not None:
            queue = reader.consumer.queue
            highest[queue] = max(highest.get(queue, 0), reader.lag)
    return [
        Group(lambda _: _led(streams), lambda led: _labels(led.queue), _LOG_METRICS),
        Group(
            lambda _: _stored_offsets(streams),
            lambda stored: _labels(stored.queue, name=stored.name),
            _OFFSET_METRICS,
        ),
        Group(lambda _: readers, _reader_labels, [_READER_LAG]),
        Group(lambda _: highest.items(), lambda pair: _labels(pair[0]), [_HIGHEST_LAG]),
    ]


def _led(streams: list[Queue]) -> Iterator[_Log]:
    for queue in streams:
        log = None if queue.deleted else require_stream(queue).log
        if log is not None and is_served_here(queue):
            yield _Log(queue, log)


def _stored_offsets(streams: list[Queue]) -> Iterator[_Log]:
    for led in _led(streams):
        for name, offset in list(led.log.tracking.offsets.items()):
            yield _Log(led.queue, led.log, name, offset)


def _labels(queue: Queue, **more: str) -> str:
    return labels(vhost=queue.vhost.name, queue=queue.name, **more)


def _reader_labels(reader: ReaderPosition) -> str:
    consumer = reader.consumer
    channel, tag = channel_name(consumer.session), consumer.tag or ""
    return _labels(consumer.queue, name=reader.name, channel=channel, consumer_tag=tag)
