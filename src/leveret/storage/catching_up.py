"""Bringing another copy of a queue to this one's state, from the live messages alone.

Cursors say, by lane, from which position that copy lacks messages. Only durable ones are copied.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.backlog import Backlog
from leveret.storage.blocks import MESSAGE_AT, Records
from leveret.storage.entry import SETTLED, Entry, index_of
from leveret.storage.lane import Lane
from leveret.storage.operations import OperationWriter, settle_range
from leveret.storage.record import read_message
from leveret.storage.segment import DURABLE, Segment

_PART_BYTES: Final = 512 << 10
_REMAINDER_BYTES_MAX: Final = 8 << 20

_Runs = list[tuple[i64, i64]]  # Each a first position, and the one after the last.


def remainder(backlog: Backlog, cursors: dict[int, int]) -> OperationWriter | None:
    """The missing messages, and delivery counts. None unless they are few, and in memory."""
    size: i64 = 0
    for lane in backlog.lanes.values():
        cursor: i64 = cursors.get(lane.key, 0)
        if _first_stored(lane, cursor) != NEVER:
            return None
        for index in range(index_of(lane.fresh, cursor, 0), i64(len(lane.fresh))):
            size += i64(lane.fresh[index].weight)
    if size > _REMAINDER_BYTES_MAX:
        return None
    writer = OperationWriter()
    for lane in backlog.lanes.values():
        _write_unstored(lane, cursors.get(lane.key, 0), writer, NEVER)
        _write_deliveries(lane, writer)
    return writer


def read_part(
    backlog: Backlog, cursors: dict[int, int], use: Callable[[OperationWriter], None]
) -> None:
    """`use` may be called at once, and with nothing."""
    for lane in backlog.lanes.values():
        position = _first_stored(lane, cursors.get(lane.key, 0))
        if position != NEVER:
            shelf, writer = lane.open_shelf(), OperationWriter()
            segment = shelf.segment_of(position)
            cursors[lane.key] = position
            copy = partial(_write_stored, lane, segment, cursors, writer)
            shelf.read_from(
                segment, position - segment.first, _PART_BYTES, copy, partial(use, writer)
            )
            return
    writer = OperationWriter()
    for lane in backlog.lanes.values():
        cursors[lane.key] = _write_unstored(lane, cursors.get(lane.key, 0), writer, 4 * _PART_BYTES)
    use(writer)


def describe_live(backlog: Backlog) -> bytes:
    """For each lane: its key, its bytes of bodies, how many runs of live positions, and those."""
    out = BytesWriter()
    for lane in backlog.lanes.values():
        runs = _live_runs(lane)
        for number in (lane.key, lane.durable_bytes, i64(len(runs))):
            write_i64_be(out, number)
        for first, end in runs:
            write_i64_be(out, first)
            write_i64_be(out, end)
    return out.getvalue()


@final
class LiveSet:
    """What `describe_live` has said of the leader's copy."""

    def __init__(self, data: bytes) -> None:
        self._runs: dict[int, _Runs] = {}
        self._bytes: dict[int, int] = {}
        at: i64 = 0
        while at < len(data):
            key, end = read_i64_be(data, at), at + 24 + 16 * read_i64_be(data, at + 16)
            self._bytes[key] = read_i64_be(data, at + 8)
            self._runs[key] = [
                (read_i64_be(data, run), read_i64_be(data, run + 8))
                for run in range(at + 24, end, 16)
            ]
            at = end

    def is_within_reach(self, backlog: Backlog) -> bool:
        """False if that copy lacks a message that no append can give it."""
        for key, runs in self._runs.items():
            lane = backlog.lanes.get(key)
            if lane is not None:
                lacking = _without(runs, _live_runs(lane))
                if lacking and lacking[0][0] < lane.next_position:
                    return False
        return True

    def settle_the_rest(self, backlog: Backlog) -> None:
        for lane in backlog.lanes.values():
            durable_bytes: i64 = self._bytes.get(lane.key, 0)
            for first, end in _without(_live_runs(lane), self._runs.get(lane.key, [])):
                settle_range(lane, first, end, durable_bytes)


def _without(runs: _Runs, removed: _Runs) -> _Runs:
    left: _Runs = []
    index: i64 = 0
    for first, end in runs:
        while first < end:
            while index < len(removed) and removed[index][1] <= first:
                index += 1
            if index == len(removed) or removed[index][0] >= end:
                left.append((first, end))
                break
            if removed[index][0] > first:
                left.append((first, removed[index][0]))
            first = removed[index][1]
    return left


def _live_runs(lane: Lane) -> _Runs:
    runs: _Runs = []
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        slot = segment.find(DURABLE, 0, segment.span)
        while slot < segment.span:
            start = slot
            slot = segment.span if segment.is_all(DURABLE) else slot
            while slot < segment.span and segment.mark(slot) & DURABLE:
                slot += 1
            _add_run(runs, segment.first + start, segment.first + slot)
            slot = segment.find(DURABLE, slot, segment.span)
    for entry in lane.fresh:
        if _is_copied(entry):
            _add_run(runs, entry.position, entry.position + 1)
    return runs


def _add_run(runs: _Runs, first: i64, end: i64) -> None:
    if runs and runs[-1][1] == first:
        runs[-1] = (runs[-1][0], end)
    else:
        runs.append((first, end))


def _is_copied(entry: Entry) -> bool:
    return entry.durable and entry.state != SETTLED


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
    while records.advance():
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
        if len(writer.out) >= size_max:
            break
        if _is_copied(entry):
            assert entry.message is not None
            writer.enqueue(
                lane.key, entry.position, entry.deadline_ms, entry.deliveries, entry.message
            )
            cursor = entry.position + 1
    return cursor


def _write_deliveries(lane: Lane, writer: OperationWriter) -> None:
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        for slot in range(segment.counted_slots()):
            if segment.deliveries(slot, 0) and segment.mark(slot) & DURABLE:
                writer.deliver(lane.key, segment.first + slot, segment.deliveries(slot, 0))
    for entry in lane.fresh:
        if entry.deliveries and _is_copied(entry):
            writer.deliver(lane.key, entry.position, entry.deliveries)
