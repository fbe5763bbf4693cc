"""The deadlines of resting messages, which are known through their segments' timetables."""

from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.message_codec import read_body_size
from leveret.storage.segments.blocks import MESSAGE_AT, RecordCursor
from leveret.storage.segments.deadline_index import DeadlineIndex
from leveret.storage.segments.segment import PAGED_OUT, Segment
from leveret.storage.segments.segment_list import SegmentList

_LEAD_MS: Final = 2000  # A timetable is built this long before it is needed.
_ROWS_MIN: Final = 16


def next_check_ms(deadline_ms: i64, now_ms: i64) -> i64:
    """When to ask again about a deadline: ahead of it if it is far, else once it has passed."""
    if deadline_ms == NEVER:
        return NEVER
    early_ms = deadline_ms - _LEAD_MS
    return early_ms if early_ms > now_ms else deadline_ms + 1


def next_deadline(shelf: SegmentList, segment: Segment, now_ms: i64) -> i64:
    """No message that rests in the segment is due before this. Builds its timetable in time."""
    timetable = segment.deadline_index
    if timetable is not None:
        if timetable.building:
            return segment.deadline_ms
        if not timetable.is_empty():
            return timetable.next_deadline_ms()
        segment.deadline_index, segment.deadline_ms = None, timetable.next_deadline_ms()
    if not segment.paged_out:
        return NEVER
    if segment.deadline_ms <= now_ms + _LEAD_MS:
        store = shelf.subqueue.backlog.store
        rows = max(store.limits.timetable_rows // store.segment_count, _ROWS_MIN)
        segment.deadline_index = timetable = DeadlineIndex(rows)
        gather = partial(gather_deadlines, shelf, segment, timetable)
        shelf.read_whole(segment, gather, partial(_building_ended, shelf, segment, timetable))
    return segment.deadline_ms


def is_index_building(segment: Segment) -> bool:
    """If so, the backlog reports progress when its timetable is there."""
    return segment.deadline_index is not None and segment.deadline_index.building


def has_overdue(shelf: SegmentList, now_ms: i64) -> bool:
    """Whether a resting message may be past its deadline."""
    return any(
        segment.paged_out > 0 and next_deadline(shelf, segment, now_ms) < now_ms
        for segment in shelf.segments
    )


def pop_soonest(shelf: SegmentList, segment: Segment, due: list[QueueEntry]) -> None:
    """Use up the timetable's first row. Its message is added to `due`, if that can expire."""
    timetable = segment.deadline_index
    assert timetable is not None
    deadline_ms = timetable.next_deadline_ms()
    slot, size = timetable.pop()
    if _can_expire(shelf, segment, slot):
        due.append(shelf.page_in(segment, slot, size, deadline_ms))


def page_in_overdue(shelf: SegmentList, now_ms: i64, due: list[QueueEntry], count_max: i64) -> i64:
    """Add entries for resting messages that are overdue, unordered. Returns the next deadline."""
    soonest: i64 = NEVER
    for segment in shelf.segments:
        while segment.paged_out:
            deadline_ms = next_deadline(shelf, segment, now_ms)
            if is_index_building(segment):
                break
            if deadline_ms >= now_ms or len(due) >= count_max:
                soonest = min(soonest, deadline_ms)
                break
            pop_soonest(shelf, segment, due)
    return soonest


def gather_deadlines(
    shelf: SegmentList, segment: Segment, timetable: DeadlineIndex, records: RecordCursor
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if _can_expire(shelf, segment, slot):
            size = read_body_size(records.block, records.at + MESSAGE_AT)
            timetable.add(records.deadline_ms(), slot, size)
    timetable.finish()


def _can_expire(shelf: SegmentList, segment: Segment, slot: i64) -> bool:
    return (
        segment.flags(slot) & PAGED_OUT != 0 and segment.first + slot >= shelf.subqueue.expires_from
    )


def _building_ended(shelf: SegmentList, segment: Segment, timetable: DeadlineIndex) -> None:
    if timetable.building and segment.deadline_index is timetable:
        segment.deadline_index = None
    shelf.subqueue.backlog.notify_progress()
