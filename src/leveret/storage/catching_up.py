"""Bringing another copy of a queue to this one's state, from the live messages alone.

Cursors say, by lane, from which position that copy lacks messages.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.backlog import Backlog
from leveret.storage.blocks import MESSAGE_AT, Records
from leveret.storage.entry import SETTLED, index_of
from leveret.storage.lane import Lane
from leveret.storage.operations import OperationWriter
from leveret.storage.record import read_message
from leveret.storage.segment import DURABLE, Segment

_PARTS_PER_REMAINDER: Final = 16
_PARTS_FROM_MEMORY: Final = 4


def remainder(backlog: Backlog, cursors: dict[int, int]) -> OperationWriter | None:
    """The missing messages, and delivery counts. None unless they are few, and in memory."""
    lanes = backlog.lanes.values()
    if any(_first_stored(lane, cursors.get(lane.key, 0)) != NEVER for lane in lanes):
        return None
    room: i64 = _PARTS_PER_REMAINDER * backlog.store.limits.catch_up_part_bytes
    for lane in lanes:
        for index in range(index_of(lane.fresh, cursors.get(lane.key, 0), 0), i64(len(lane.fresh))):
            entry = lane.fresh[index]
            if entry.state != SETTLED:
                room -= max(i64(entry.weight), i64(entry.size))  # A body file weighs nothing.
            if room < 0:
                return None
    writer = OperationWriter()
    for lane in lanes:
        _write_unstored(lane, cursors.get(lane.key, 0), writer, NEVER)
        _write_deliveries(lane, writer)
    return writer


def read_part(
    backlog: Backlog, cursors: dict[int, int], use: Callable[[OperationWriter], None]
) -> None:
    """`use` may be called at once, and with nothing."""
    size: i64 = backlog.store.limits.catch_up_part_bytes
    for lane in backlog.lanes.values():
        position = _first_stored(lane, cursors.get(lane.key, 0))
        if position != NEVER:
            shelf, writer = lane.open_shelf(), OperationWriter()
            segment = shelf.segment_of(position)
            cursors[lane.key] = position
            copy = partial(_write_stored, lane, segment, cursors, writer)
            shelf.read_from(segment, position - segment.first, size, copy, partial(use, writer))
            return
    writer = OperationWriter()
    size *= _PARTS_FROM_MEMORY
    for lane in backlog.lanes.values():
        cursors[lane.key] = _write_unstored(lane, cursors.get(lane.key, 0), writer, size)
    use(writer)


def _first_stored(lane: Lane, cursor: i64) -> i64:
    """The first position from there whose message is in a segment, or NEVER."""
    if lane.shelf is not None and cursor < lane.stored_until:
        for segment in lane.shelf.segments:
            if segment.first + segment.span > cursor:
                slot = segment.find(DURABLE, max(cursor - segment.first, i64(0)), segment.span)
                if slot < segment.span:
                    return segment.first + slot
    return NEVER


def _write_stored(
    lane: Lane, segment: Segment, cursors: dict[int, int], writer: OperationWriter, records: Records
) -> None:
    cursor: i64 = cursors[lane.key]
    size_max: i64 = _PARTS_FROM_MEMORY * lane.backlog.store.limits.catch_up_part_bytes
    while writer.size() < size_max and records.advance():
        slot = records.position - segment.first
        if records.position >= cursor and segment.mark(slot) & DURABLE:
            message = read_message(
                records.block, records.at + MESSAGE_AT, lane.backlog.store.bodies
            )
            deliveries = segment.deliveries(slot, records.deliveries())
            writer.enqueue(lane.key, records.position, records.deadline_ms(), deliveries, message)
            cursor = records.position + 1
    cursors[lane.key] = cursor


def _write_unstored(lane: Lane, cursor: i64, writer: OperationWriter, size_max: i64) -> i64:
    """Returns the new cursor."""
    for index in range(index_of(lane.fresh, cursor, 0), i64(len(lane.fresh))):
        entry = lane.fresh[index]
        if writer.size() >= size_max:
            break
        if entry.state != SETTLED:
            assert entry.message is not None
            writer.enqueue(
                lane.key, entry.position, entry.deadline_ms, entry.deliveries, entry.message
            )
            cursor = entry.position + 1
    return cursor


def _write_deliveries(lane: Lane, writer: OperationWriter) -> None:
    """Those that may have changed since their messages were enqueued."""
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        for slot in range(segment.counted_slots()):
            if segment.deliveries(slot, 0) and segment.mark(slot) & DURABLE:
                writer.deliver(lane.key, segment.first + slot, segment.deliveries(slot, 0))
    for entry in lane.fresh:
        if entry.state != SETTLED and lane.is_recounted(entry):
            writer.deliver(lane.key, entry.position, entry.deliveries)
