"""The deadlines of resting messages, which are known through their segments' timetables."""

from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.blocks import MESSAGE_AT, Records
from leveret.storage.entry import Entry
from leveret.storage.record import read_body_size
from leveret.storage.segment import RESTING, Segment
from leveret.storage.shelf import Shelf
from leveret.storage.timetable import Timetable

_LEAD_MS: Final = 2000  # A timetable is built this long before it is needed.
_ROWS_MIN: Final = 16


def time_to_look(deadline_ms: i64, now_ms: i64) -> i64:
    """When to ask again about a deadline: ahead of it if it is far, else once it has passed."""
    if deadline_ms == NEVER:
        return NEVER
    early_ms = deadline_ms - _LEAD_MS
    return early_ms if early_ms > now_ms else deadline_ms + 1


def next_deadline(shelf: Shelf, segment: Segment, now_ms: i64) -> i64:
    """No message that rests in the segment is due before this. Builds its timetable in time."""
    timetable = segment.timetable
    if timetable is not None:
        if timetable.building:
            return segment.deadline_ms
        if not timetable.is_empty():
            return timetable.next_deadline_ms()
        segment.timetable, segment.deadline_ms = None, timetable.next_deadline_ms()
    if not segment.resting:
        return NEVER
    if segment.deadline_ms <= now_ms + _LEAD_MS:
        store = shelf.lane.backlog.store
        rows = max(store.limits.timetable_rows // store.segment_count, _ROWS_MIN)
        segment.timetable = timetable = Timetable(rows)
        gather = partial(gather_deadlines, shelf, segment, timetable)
        shelf.survey(segment, gather, partial(_building_ended, shelf, segment, timetable))
    return segment.deadline_ms


def is_being_read(segment: Segment) -> bool:
    """If so, the backlog reports progress when its timetable is there."""
    return segment.timetable is not None and segment.timetable.building


def has_overdue(shelf: Shelf, now_ms: i64) -> bool:
    """Whether a resting message may be past its deadline."""
    return any(
        segment.resting > 0 and next_deadline(shelf, segment, now_ms) < now_ms
        for segment in shelf.segments
    )


def pop_soonest(shelf: Shelf, segment: Segment, due: list[Entry]) -> None:
    """Use up the timetable's first row. Its message is added to `due`, if that can expire."""
    timetable = segment.timetable
    assert timetable is not None
    deadline_ms = timetable.next_deadline_ms()
    slot, size = timetable.pop()
    if _can_expire(shelf, segment, slot):
        due.append(shelf.wake(segment, slot, size, deadline_ms))


def wake_overdue(shelf: Shelf, now_ms: i64, due: list[Entry], count_max: i64) -> i64:
    """Add entries for resting messages that are overdue, unordered. Returns the next deadline."""
    soonest: i64 = NEVER
    for segment in shelf.segments:
        while segment.resting:
            deadline_ms = next_deadline(shelf, segment, now_ms)
            if is_being_read(segment):
                break
            if deadline_ms >= now_ms or len(due) >= count_max:
                soonest = min(soonest, deadline_ms)
                break
            pop_soonest(shelf, segment, due)
    return soonest


def gather_deadlines(
    shelf: Shelf, segment: Segment, timetable: Timetable, records: Records
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if _can_expire(shelf, segment, slot):
            size = read_body_size(records.block, records.at + MESSAGE_AT)
            timetable.add(records.deadline_ms(), slot, size)
    timetable.finish()


def _can_expire(shelf: Shelf, segment: Segment, slot: i64) -> bool:
    return segment.mark(slot) & RESTING != 0 and segment.first + slot >= shelf.lane.expires_from


def _building_ended(shelf: Shelf, segment: Segment, timetable: Timetable) -> None:
    if timetable.building and segment.timetable is timetable:
        segment.timetable = None
    shelf.lane.backlog.progress()
