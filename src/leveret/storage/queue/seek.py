"""Finding a subqueue's messages by position, wherever they stand."""

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, SETTLED, TAKEN, QueueEntry, index_of, position_of
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import PAGED_OUT


def find_ready(subqueue: Subqueue, position: i64) -> QueueEntry | None:
    """The ready entry at that position, if it is in memory."""
    entry = _in_memory(subqueue, position)
    return entry if entry is not None and entry.state == READY else None


def is_paged_out(subqueue: Subqueue, position: i64) -> bool:
    return _mark(subqueue, position) & PAGED_OUT != 0


def is_stored(entry: QueueEntry) -> bool:
    """Whether its message can be read from a segment."""
    return _mark(entry.subqueue, entry.position) != 0


def is_live(subqueue: Subqueue, position: i64) -> bool:
    """Whether the message is ready or taken."""
    if position < subqueue.stored_until:
        return _mark(subqueue, position) != 0
    entry = _in_memory(subqueue, position)
    return entry is not None and entry.state != SETTLED


def first_ready(subqueue: Subqueue, position: i64) -> i64:
    """The first position from this one at which a message is ready, or NEVER."""
    entries = _ready_in_memory(subqueue, position, 1)
    first: i64 = NEVER
    if entries:
        first = entries[0].position
    if (
        position < subqueue.stored_until
        and subqueue.segment_list is not None
        and subqueue.segment_list.paged_out
    ):
        return subqueue.segment_list.first_paged_out(position, first)
    return first


def preview_first(subqueue: Subqueue, count: i64) -> list[QueueEntry]:
    """Stand-ins for the first ready entries."""
    seen = [preview_of(entry) for entry in _ready_in_memory(subqueue, 0, count)]
    stop = len(seen) + count
    for segment in [] if subqueue.segment_list is None else subqueue.segment_list.segments:
        slot = segment.find(PAGED_OUT, 0, segment.span) if segment.paged_out else segment.span
        while slot < segment.span and len(seen) < stop:
            seen.append(preview_entry(subqueue, segment.first + slot, segment.mean_size(), NEVER))
            slot = segment.find(PAGED_OUT, slot + 1, segment.span)
    return sorted(seen, key=position_of)[:count]


def preview_entry(subqueue: Subqueue, position: i64, size: i64, deadline_ms: i64) -> QueueEntry:
    """For a look at a message that stays ready. `Backlog.fetch` gives it the message."""
    entry = QueueEntry(subqueue, position, size, deadline_ms)
    entry.state = TAKEN
    return entry


def preview_of(entry: QueueEntry) -> QueueEntry:
    copy = preview_entry(entry.subqueue, entry.position, i64(entry.size), entry.deadline_ms)
    copy.message, copy.deliveries = entry.message, entry.deliveries
    return copy


def _in_memory(subqueue: Subqueue, position: i64) -> QueueEntry | None:
    if position < subqueue.stored_until:
        return subqueue.head.find(position)
    entries = subqueue.tail
    index = i64(len(entries)) - (subqueue.next_position - position)  # Unless there are gaps.
    if not 0 <= index < len(entries) or entries[index].position != position:
        index = index_of(entries, position, 0)
    if index < len(entries) and entries[index].position == position:
        return entries[index]
    return None


def _mark(subqueue: Subqueue, position: i64) -> i64:
    shelf = subqueue.segment_list
    return i64(0) if shelf is None else shelf.flags(position)


def _ready_in_memory(subqueue: Subqueue, position: i64, count: i64) -> list[QueueEntry]:
    """The first `count` ready entries in memory from a position."""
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
