"""Reads a leader's live messages in chunks, for a follower that catches up.

The log is not kept, so a follower is brought up to date from the live messages alone. `cursors`
has, for each subqueue key, the position from which the follower lacks messages.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import DETACHED, index_of
from leveret.storage.journal.operations import Operation
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.operations import OperationWriter
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import DURABLE, Segment

# The most that a chunk holds, in units of `catch_up_read_bytes`.
_CHUNK_READS: Final = 4
_FINAL_CHUNK_READS: Final = 16


def final_chunk(backlog: Backlog, cursors: dict[int, int]) -> OperationWriter | None:
    """Return all the missing messages and delivery counts, if they are few and in memory."""
    subqueues = backlog.subqueues.values()
    if any(_first_in_segment(subqueue, cursors) != NEVER for subqueue in subqueues):
        return None
    room: i64 = _FINAL_CHUNK_READS * backlog.resources.limits.catch_up_read_bytes
    for subqueue in subqueues:
        tail = subqueue.tail
        for index in range(index_of(tail, cursors.get(subqueue.key, 0), 0), i64(len(tail))):
            entry = tail[index]
            if entry.state != DETACHED:  # `memory_bytes` leaves out a body that is in a file.
                room -= max(i64(entry.memory_bytes), i64(entry.size))
            if room < 0:
                return None
    writer = OperationWriter()
    for subqueue in subqueues:
        _write_tail(subqueue, cursors.get(subqueue.key, 0), writer, NEVER)
        _write_deliveries(subqueue, writer)
    return writer


def read_chunk(
    backlog: Backlog, cursors: dict[int, int], use: Callable[[OperationWriter], None]
) -> None:
    """Pass the next chunk to `use`, and advance `cursors`.

    `use` may be called before this returns, and with an empty chunk.
    """
    read_bytes: i64 = backlog.resources.limits.catch_up_read_bytes
    size_max, writer = _CHUNK_READS * read_bytes, OperationWriter()
    for subqueue in backlog.subqueues.values():
        position = _first_in_segment(subqueue, cursors)
        if position != NEVER:
            segment_list = subqueue.open_segment_list()
            segment = segment_list.segment_of(position)
            cursors[subqueue.key] = position
            write = partial(_write_records, subqueue, segment, cursors, writer, size_max)
            read = segment_list.reader.read_from(
                segment, position - segment.first, read_bytes, write
            )
            read.then(partial(use, writer))
            return
    for key, subqueue in backlog.subqueues.items():
        cursors[key] = _write_tail(subqueue, cursors.get(key, 0), writer, size_max)
    use(writer)


def count_missing(backlog: Backlog, cursors: dict[int, int]) -> int:
    """Return at most how many messages a follower still lacks, without reading any."""
    count: i64 = 0
    for subqueue in backlog.subqueues.values():
        cursor: i64 = cursors.get(subqueue.key, 0)
        for segment in subqueue.segments():
            count += min(segment.live, max(segment.first + segment.span - cursor, i64(0)))
        count += i64(len(subqueue.tail)) - index_of(subqueue.tail, cursor, 0)
    return count


def _first_in_segment(subqueue: Subqueue, cursors: dict[int, int]) -> i64:
    """Return the first missing position whose message is in a segment, or NEVER."""
    cursor: i64 = cursors.get(subqueue.key, 0)
    if cursor < subqueue.in_segments_until:
        for segment in subqueue.segments():
            if segment.first + segment.span > cursor:
                slot = segment.find(DURABLE, max(cursor - segment.first, i64(0)), segment.span)
                if slot < segment.span:
                    return segment.first + slot
    return NEVER


def _write_records(
    subqueue: Subqueue,
    segment: Segment,
    cursors: dict[int, int],
    writer: OperationWriter,
    size_max: i64,
    records: RecordCursor,
) -> None:
    cursor: i64 = cursors[subqueue.key]
    bodies, operation = subqueue.backlog.resources.bodies, Operation()
    while writer.size() < size_max and records.advance():
        slot = records.position - segment.first
        if records.position >= cursor and segment.flags(slot) & DURABLE:
            deliveries = segment.deliveries(slot, records.deliveries())
            operation.set_enqueue(subqueue.key, records.position, records.deadline_ms(), deliveries)
            writer.add_enqueue(operation, records.message(bodies))
            cursor = records.position + 1
    cursors[subqueue.key] = cursor


def _write_tail(subqueue: Subqueue, cursor: i64, writer: OperationWriter, size_max: i64) -> i64:
    """Write the missing messages that are in no segment. Return the new cursor."""
    operation = Operation()
    for index in range(index_of(subqueue.tail, cursor, 0), i64(len(subqueue.tail))):
        entry = subqueue.tail[index]
        if writer.size() >= size_max:
            break
        if entry.state != DETACHED:
            assert entry.message is not None
            operation.set_enqueue(subqueue.key, entry.position, entry.deadline_ms, entry.deliveries)
            writer.add_enqueue(operation, entry.message)
            cursor = entry.position + 1
    return cursor


def _write_deliveries(subqueue: Subqueue, writer: OperationWriter) -> None:
    """Write the delivery counts that may have changed since their messages were enqueued."""
    operation = Operation()
    for segment in subqueue.segments():
        for slot in range(segment.counted_slots()):
            deliveries = segment.deliveries(slot, 0)
            if deliveries and segment.flags(slot) & DURABLE:
                operation.set_deliver(subqueue.key, segment.first + slot, deliveries)
                writer.add(operation)
    for entry in subqueue.tail:
        if entry.state != DETACHED and subqueue.has_newer_delivery_count(entry):
            operation.set_deliver(subqueue.key, entry.position, entry.deliveries)
            writer.add(operation)
