"""Bringing another copy of a queue to this one's state, from the live messages alone.

Cursors say, by subqueue, from which position that copy lacks messages.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import SETTLED, index_of
from leveret.storage.message_codec import read_message
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.operations import OperationWriter
from leveret.storage.segments.blocks import MESSAGE_AT, RecordCursor
from leveret.storage.segments.segment import DURABLE, Segment

_PARTS_PER_REMAINDER: Final = 16
_PARTS_FROM_MEMORY: Final = 4


def final_chunk(backlog: Backlog, cursors: dict[int, int]) -> OperationWriter | None:
    """The missing messages, and delivery counts. None unless they are few, and in memory."""
    subqueues = backlog.subqueues.values()
    if any(
        _first_stored(subqueue, cursors.get(subqueue.key, 0)) != NEVER for subqueue in subqueues
    ):
        return None
    room: i64 = _PARTS_PER_REMAINDER * backlog.store.limits.catch_up_part_bytes
    for subqueue in subqueues:
        for index in range(
            index_of(subqueue.tail, cursors.get(subqueue.key, 0), 0), i64(len(subqueue.tail))
        ):
            entry = subqueue.tail[index]
            if entry.state != SETTLED:
                room -= max(i64(entry.memory_bytes), i64(entry.size))  # A body file weighs nothing.
            if room < 0:
                return None
    writer = OperationWriter()
    for subqueue in subqueues:
        _write_unstored(subqueue, cursors.get(subqueue.key, 0), writer, NEVER)
        _write_deliveries(subqueue, writer)
    return writer


def read_chunk(
    backlog: Backlog, cursors: dict[int, int], use: Callable[[OperationWriter], None]
) -> None:
    """`use` may be called at once, and with nothing."""
    size: i64 = backlog.store.limits.catch_up_part_bytes
    for subqueue in backlog.subqueues.values():
        position = _first_stored(subqueue, cursors.get(subqueue.key, 0))
        if position != NEVER:
            shelf, writer = subqueue.open_segment_list(), OperationWriter()
            segment = shelf.segment_of(position)
            cursors[subqueue.key] = position
            copy = partial(_write_stored, subqueue, segment, cursors, writer)
            shelf.read_from(segment, position - segment.first, size, copy, partial(use, writer))
            return
    writer = OperationWriter()
    size *= _PARTS_FROM_MEMORY
    for subqueue in backlog.subqueues.values():
        cursors[subqueue.key] = _write_unstored(
            subqueue, cursors.get(subqueue.key, 0), writer, size
        )
    use(writer)


def _first_stored(subqueue: Subqueue, cursor: i64) -> i64:
    """The first position from there whose message is in a segment, or NEVER."""
    if subqueue.segment_list is not None and cursor < subqueue.stored_until:
        for segment in subqueue.segment_list.segments:
            if segment.first + segment.span > cursor:
                slot = segment.find(DURABLE, max(cursor - segment.first, i64(0)), segment.span)
                if slot < segment.span:
                    return segment.first + slot
    return NEVER


def _write_stored(
    subqueue: Subqueue,
    segment: Segment,
    cursors: dict[int, int],
    writer: OperationWriter,
    records: RecordCursor,
) -> None:
    cursor: i64 = cursors[subqueue.key]
    size_max: i64 = _PARTS_FROM_MEMORY * subqueue.backlog.store.limits.catch_up_part_bytes
    while writer.size() < size_max and records.advance():
        slot = records.position - segment.first
        if records.position >= cursor and segment.flags(slot) & DURABLE:
            message = read_message(
                records.block, records.at + MESSAGE_AT, subqueue.backlog.store.bodies
            )
            deliveries = segment.deliveries(slot, records.deliveries())
            writer.enqueue(
                subqueue.key, records.position, records.deadline_ms(), deliveries, message
            )
            cursor = records.position + 1
    cursors[subqueue.key] = cursor


def _write_unstored(subqueue: Subqueue, cursor: i64, writer: OperationWriter, size_max: i64) -> i64:
    """Returns the new cursor."""
    for index in range(index_of(subqueue.tail, cursor, 0), i64(len(subqueue.tail))):
        entry = subqueue.tail[index]
        if writer.size() >= size_max:
            break
        if entry.state != SETTLED:
            assert entry.message is not None
            writer.enqueue(
                subqueue.key, entry.position, entry.deadline_ms, entry.deliveries, entry.message
            )
            cursor = entry.position + 1
    return cursor


def _write_deliveries(subqueue: Subqueue, writer: OperationWriter) -> None:
    """Those that may have changed since their messages were enqueued."""
    for segment in [] if subqueue.segment_list is None else subqueue.segment_list.segments:
        for slot in range(segment.counted_slots()):
            if segment.deliveries(slot, 0) and segment.flags(slot) & DURABLE:
                writer.deliver(subqueue.key, segment.first + slot, segment.deliveries(slot, 0))
    for entry in subqueue.tail:
        if entry.state != SETTLED and subqueue.has_newer_delivery_count(entry):
            writer.deliver(subqueue.key, entry.position, entry.deliveries)
