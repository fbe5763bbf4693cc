"""The JSON views of a stream's extent and its readers, and the findings that only streams have."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from leveret.broker.inspection.findings import Finding, finding
from leveret.broker.inspection.hung_consumers import is_within_usual_wait
from leveret.broker.queue.queue import Queue
from leveret.broker.session.stream_operations import require_stream
from leveret.broker.session.subscription import BaseSession, Subscription
from leveret.management.handling.call import Call
from leveret.management.views.clients import ChannelSummary, QueueName, channel_summary
from leveret.management.views.replicas import is_served_here
from leveret.management.views.stream_positions import ReaderPosition, position_of

_READERS_CHECKED = 1000
_READERS_NAMED = 5


class StreamReader(Struct):
    """A consumer of a stream, over any protocol. `lag` counts the messages from `next_offset` on.

    One that waits in a group is shown where it would take over. What is not known is null.
    """

    queue: QueueName
    name: str  # That of its stored offset or its group, or else its tag.
    consumer_tag: str
    protocol: str
    channel_details: ChannelSummary
    activity_status: Literal["up", "single_active", "waiting"]
    partition_index: int
    next_offset: int | None
    lag: int | None
    messages_unacknowledged: int


def reader_view(call: Call, position: ReaderPosition) -> StreamReader:
    consumer, endpoint = position.consumer, position.consumer.session.client.endpoint
    sole: Literal["single_active", "waiting"]
    sole = "single_active" if position.is_active() else "waiting"
    return StreamReader(
        queue=QueueName(consumer.queue.name, consumer.queue.vhost.name),
        name=position.name,
        consumer_tag=consumer.tag or "",
        protocol="" if endpoint is None else endpoint.protocol,
        channel_details=channel_summary(call, consumer.session),
        activity_status=sole if position.is_in_group else "up",
        partition_index=position.partition,
        next_offset=position.next_offset,
        lag=position.lag,
        messages_unacknowledged=consumer.unacked,
    )


def stream_fields(call: Call, queue: Queue) -> dict[str, Any]:
    """Return the fields that only a stream's view has, if this node leads it."""
    if queue.stream is None or not is_served_here(queue):
        return {}
    stream, cluster = require_stream(queue), call.context.cluster
    log = stream.log
    if log is None:
        return {}
    readers = dict.fromkeys(stream.copy_nodes, 0)
    if cluster is not None:
        readers |= cluster.replication.streams.readers_by_node(queue)
    is_empty = not log.count_from(0)
    return {
        "readers": readers | {call.node: stream.listed_reader_count},
        "segments": len(log.segments),
        "first_offset": log.start_offset,
        "committed_offset": log.committed_offset - 1,
        "first_timestamp": 0 if is_empty else log.segments[0].first_ms,
        "last_timestamp": 0 if is_empty else log.committed_ms,
    }


def stream_findings(
    call: Call, queue: Queue, is_progressing: Callable[[BaseSession], bool]
) -> Iterator[Finding]:
    """Report this node's stalled readers and, on the leader, what retention does or fails to do."""
    yield from islice(_stalled_readers(call, queue, is_progressing), _READERS_NAMED)
    log, options = require_stream(queue).log, queue.options.stream
    if log is None or options is None or not is_served_here(queue):
        return
    offsets = log.tracking.offsets
    if log.start_offset and offsets:
        name = min(offsets, key=offsets.__getitem__)
        if (missed := log.start_offset - offsets[name] - 1) > 0:
            yield finding("offset_discarded", name=name, messages=missed)
    if len(log.segments) > 1 and options.bytes_max is None and options.age_ms_max is None:
        yield finding("no_retention", megabytes=round(int(log.size_bytes) / 1e6))


def _stalled_readers(
    call: Call, queue: Queue, is_progressing: Callable[[BaseSession], bool]
) -> Iterator[Finding]:
    for consumer in islice(queue.consumers.all, _READERS_CHECKED):
        if not isinstance(consumer, Subscription):
            continue
        position = position_of(require_stream(queue), consumer)
        if position is None or not (position.lag and position.is_full and position.is_active()):
            continue
        if not (is_progressing(consumer.session) or is_within_usual_wait(consumer)):
            yield finding(
                "reader_stalled",
                name=position.name or consumer.tag or "",
                connection=channel_summary(call, consumer.session).connection_name,
                node=call.node,
                messages=position.lag,
            )
