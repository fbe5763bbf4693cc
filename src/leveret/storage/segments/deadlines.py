"""Finds the deadlines of paged-out messages, through their segments' deadline indexes."""

from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.deadline_index import DeadlineIndex
from leveret.storage.segments.segment import PAGED_OUT, Segment
from leveret.storage.segments.segment_list import SegmentList

_LEAD_MS: Final = 2000  # An index is built this long before it is needed.
_ROWS_MIN: Final = 16


def next_check_ms(deadline_ms: i64, now_ms: i64) -> i64:
    """Return when to check a deadline again: in time to build an index, or once it has passed."""
    if deadline_ms == NEVER:
        return NEVER
    early_ms = deadline_ms - _LEAD_MS
    return early_ms if early_ms > now_ms else deadline_ms + 1


def next_deadline(segment_list: SegmentList, segment: Segment, now_ms: i64) -> i64:
    """Return a time before which none of the segment's paged-out messages is due.

    If that time is near, start to build the segment's deadline index.
    """
    index = segment.deadline_index
    if index is not None:
        if index.building:
            return segment.deadline_ms
        if not index.is_empty():
            return index.next_deadline_ms()
        segment.deadline_index, segment.deadline_ms = None, index.next_deadline_ms()
    if not segment.paged_out:
        return NEVER
    if segment.deadline_ms <= now_ms + _LEAD_MS:
        files = segment_list.files
        rows = max(files.limits.deadline_index_rows // files.count, _ROWS_MIN)
        segment.deadline_index = index = DeadlineIndex(rows)
        read = segment_list.reader.read_whole(
            segment, partial(_fill_index, segment_list, segment, index)
        )
        read.then(partial(_on_index_read, segment_list, segment, index))
    return segment.deadline_ms


def is_index_building(segment: Segment) -> bool:
    """Return whether the segment is being read for its index. The backlog reports the end."""
    return segment.deadline_index is not None and segment.deadline_index.building


def has_overdue(segment_list: SegmentList, now_ms: i64) -> bool:
    """Return whether a paged-out message may be past its deadline."""
    return any(
        segment.paged_out > 0 and next_deadline(segment_list, segment, now_ms) < now_ms
        for segment in segment_list.segments
    )


def pop_soonest(segment_list: SegmentList, segment: Segment, due: list[QueueEntry]) -> None:
    """Remove the index's first row, and page its message in to `due` unless the row is stale."""
    index = segment.deadline_index
    assert index is not None
    deadline_ms = index.next_deadline_ms()
    slot, size = index.pop()
    if _can_expire(segment_list, segment, slot):
        due.append(segment_list.page_in(segment, slot, size, deadline_ms))


def page_in_overdue(
    segment_list: SegmentList, now_ms: i64, due: list[QueueEntry], count_max: i64
) -> i64:
    """Page overdue messages in to `due`, in no order. Return the next deadline."""
    soonest: i64 = NEVER
    for segment in segment_list.segments:
        while segment.paged_out:
            deadline_ms = next_deadline(segment_list, segment, now_ms)
            if is_index_building(segment):
                break
            if deadline_ms >= now_ms or len(due) >= count_max:
                soonest = min(soonest, deadline_ms)
                break
            pop_soonest(segment_list, segment, due)
    return soonest


def _fill_index(
    segment_list: SegmentList, segment: Segment, index: DeadlineIndex, records: RecordCursor
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if _can_expire(segment_list, segment, slot):
            index.add(records.deadline_ms(), slot, records.body_size())
    index.finish()


def _can_expire(segment_list: SegmentList, segment: Segment, slot: i64) -> bool:
    is_paged_out = segment.flags(slot) & PAGED_OUT != 0
    return is_paged_out and segment.first + slot >= segment_list.subqueue.expires_from


def _on_index_read(segment_list: SegmentList, segment: Segment, index: DeadlineIndex) -> None:
    if index.building and segment.deadline_index is index:  # The read failed.
        segment.deadline_index = None
    segment_list.reader.status.notify_progress()
