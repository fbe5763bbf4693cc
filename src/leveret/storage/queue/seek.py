"""Finds a subqueue's messages by position, without reading from disk."""

from operator import attrgetter

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import DETACHED, READY, TAKEN, QueueEntry, SubqueueBase, index_of
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import PAGED_OUT


def find_ready(subqueue: Subqueue, position: i64) -> QueueEntry | None:
    """Return the ready entry at a position, if it is in memory."""
    entry = _in_memory(subqueue, position)
    return entry if entry is not None and entry.state == READY else None


def message_in_memory(subqueue: Subqueue, position: i64) -> Message | None:
    """Return the message at a position, ready or taken, unless it must be read from a segment."""
    entry = _in_memory(subqueue, position)
    return None if entry is None else entry.message


def is_paged_out(subqueue: Subqueue, position: i64) -> bool:
    return _flags(subqueue, position) & PAGED_OUT != 0


def is_ready(subqueue: Subqueue, position: i64) -> bool:
    return is_paged_out(subqueue, position) or find_ready(subqueue, position) is not None


def take_previewed(preview: QueueEntry) -> QueueEntry | None:
    """Take the message that a preview has, from anywhere in its subqueue, if it is still ready."""
    subqueue, position = preview.subqueue, preview.position
    assert isinstance(subqueue, Subqueue)
    entry = find_ready(subqueue, position)
    if entry is None and is_paged_out(subqueue, position):
        segment_list = subqueue.open_segment_list()
        segment = segment_list.segment_of(position)
        slot = position - segment.first
        entry = segment_list.page_in(segment, slot, i64(preview.size), preview.deadline_ms)
        entry.message = preview.message
        entry.deliveries = segment.deliveries(slot, preview.deliveries)
        subqueue.add_loaded([entry])
    if entry is not None:
        subqueue.take_out_of_order(entry)
    return entry


def is_in_segment(entry: QueueEntry) -> bool:
    """Return whether an entry's message can be read from a segment."""
    assert isinstance(entry.subqueue, Subqueue)
    return _flags(entry.subqueue, entry.position) != 0


def is_live(subqueue: Subqueue, position: i64) -> bool:
    """Return whether the message at a position is ready or taken."""
    if position < subqueue.in_segments_until:
        return _flags(subqueue, position) != 0
    entry = _in_memory(subqueue, position)
    return entry is not None and entry.state != DETACHED


def first_ready(subqueue: Subqueue, position: i64) -> i64:
    """Return the first position from this one on at which a message is ready, or NEVER."""
    entries = _ready_in_memory(subqueue, position, 1)
    first: i64 = NEVER
    if entries:
        first = entries[0].position
    segment_list = subqueue.segment_list
    if (
        position < subqueue.in_segments_until
        and segment_list is not None
        and segment_list.paged_out
    ):
        return segment_list.first_paged_out(position, first)
    return first


def has_ready(subqueue: Subqueue, first: i64, end: i64) -> bool:
    """Return whether a message is ready at any position from `first` up to `end`."""
    segment_list = subqueue.segment_list
    if segment_list is not None and segment_list.first_paged_out(first, end) < end:
        return True
    entries = subqueue.in_memory_from(first)
    while entries:
        for entry in entries:
            if entry.position >= end:
                return False
            if entry.state == READY:
                return True
        entries = subqueue.in_memory_from(entries[-1].position + 1)
    return False


def skip_ready(subqueue: Subqueue, first: i64, end: i64, count: i64) -> tuple[i64, i64]:
    """Pass up to `count` ready messages between two positions, without reading any.

    Return the position after them, and how many more there were to pass.
    """
    if not count:
        return first, count
    loaded = [entry for entry in subqueue.head.to_list() if entry.state == READY]
    for segment in subqueue.segments():
        low, high = max(segment.first, first), min(segment.first + segment.span, end)
        ready = segment.paged_out + index_of(loaded, high, 0) - index_of(loaded, low, 0)
        if high - low == segment.span and ready < count:
            count -= ready
            continue
        for position in range(low, high):
            if is_ready(subqueue, position):
                count -= 1
                if not count:
                    return position + 1, count
    for entry in subqueue.tail:
        if entry.state == READY and first <= entry.position and entry.position < end:
            count -= 1
            if not count:
                return entry.position + 1, count
    return end, count


def preview_first(subqueue: Subqueue, count: i64, first: i64 = 0) -> list[QueueEntry]:
    """Return previews of the first `count` ready messages from a position."""
    previews = [preview_of(entry) for entry in _ready_in_memory(subqueue, first, count)]
    stop = len(previews) + count
    for segment in subqueue.segments():
        slot = segment.span
        if segment.paged_out:
            slot = segment.find(PAGED_OUT, max(first - segment.first, i64(0)), segment.span)
        while slot < segment.span and len(previews) < stop:
            previews.append(
                preview_entry(subqueue, segment.first + slot, segment.mean_size(), NEVER)
            )
            slot = segment.find(PAGED_OUT, slot + 1, segment.span)
    return sorted(previews, key=attrgetter("position"))[:count]


def preview_ranges(
    ranges: list[tuple[Subqueue, int, int]], offset: i64, count: i64
) -> list[QueueEntry]:
    """Preview `count` ready messages after `offset` others, in ranges of subqueues' positions."""
    previews: list[QueueEntry] = []
    for subqueue, first, end in ranges:
        if subqueue.ready and first < end and len(previews) < count:
            position, offset = skip_ready(subqueue, first, end, offset)
            found = preview_first(subqueue, count - len(previews), position)
            previews.extend([entry for entry in found if entry.position < end])
    return previews


def preview_entry(subqueue: SubqueueBase, position: i64, size: i64, deadline_ms: i64) -> QueueEntry:
    """Return a preview: an entry for looking at a message that stays ready.

    The subqueue does not know of the preview. It is marked as taken so that `Backlog.fetch` reads
    the message into it.
    """
    entry = QueueEntry(subqueue, position, size, deadline_ms)
    entry.state = TAKEN
    return entry


def preview_of(entry: QueueEntry) -> QueueEntry:
    preview = preview_entry(entry.subqueue, entry.position, i64(entry.size), entry.deadline_ms)
    preview.message, preview.deliveries = entry.message, entry.deliveries
    return preview


def _in_memory(subqueue: Subqueue, position: i64) -> QueueEntry | None:
    if position < subqueue.in_segments_until:
        return subqueue.head.find(position)
    entries = subqueue.tail
    index = i64(len(entries)) - (subqueue.next_position - position)  # Right, if there are no gaps.
    if not 0 <= index < len(entries) or entries[index].position != position:
        index = index_of(entries, position, 0)
    if index < len(entries) and entries[index].position == position:
        return entries[index]
    return None


def _flags(subqueue: Subqueue, position: i64) -> i64:
    segment_list = subqueue.segment_list
    return i64(0) if segment_list is None else segment_list.flags(position)


def _ready_in_memory(subqueue: Subqueue, position: i64, count: i64) -> list[QueueEntry]:
    """Return the first `count` ready entries in memory from a position."""
    ready: list[QueueEntry] = []
    while len(ready) < count:
        entries = subqueue.in_memory_from(position)
        if not entries:
            break
        for entry in entries:
            if entry.state == READY and len(ready) < count:
                ready.append(entry)
        position = entries[-1].position + 1
    return ready
