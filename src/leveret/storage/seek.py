"""Finding a lane's messages by position, wherever they stand."""

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, SETTLED, TAKEN, Entry, index_of, position_of
from leveret.storage.lane import Lane
from leveret.storage.segment import RESTING


def find(lane: Lane, position: i64) -> Entry | None:
    """The ready entry at that position, if it is in memory."""
    entry = _in_memory(lane, position)
    return entry if entry is not None and entry.state == READY else None


def is_resting(lane: Lane, position: i64) -> bool:
    return _mark(lane, position) & RESTING != 0


def is_stored(entry: Entry) -> bool:
    """Whether its message can be read from a segment."""
    return _mark(entry.lane, entry.position) != 0


def is_live(lane: Lane, position: i64) -> bool:
    """Whether the message is ready or taken."""
    if position < lane.stored_until:
        return _mark(lane, position) != 0
    entry = _in_memory(lane, position)
    return entry is not None and entry.state != SETTLED


def first_ready(lane: Lane, position: i64) -> i64:
    """The first position from this one at which a message is ready, or NEVER."""
    entries = _ready_in_memory(lane, position, 1)
    first: i64 = NEVER
    if entries:
        first = entries[0].position
    if position < lane.stored_until and lane.shelf is not None and lane.shelf.resting:
        return lane.shelf.first_resting(position, first)
    return first


def glance(lane: Lane, count: i64) -> list[Entry]:
    """Stand-ins for the first ready entries."""
    seen = [stand_in_for(entry) for entry in _ready_in_memory(lane, 0, count)]
    stop = len(seen) + count
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        slot = segment.find(RESTING, 0, segment.span) if segment.resting else segment.span
        while slot < segment.span and len(seen) < stop:
            seen.append(stand_in(lane, segment.first + slot, segment.mean_size(), NEVER))
            slot = segment.find(RESTING, slot + 1, segment.span)
    return sorted(seen, key=position_of)[:count]


def stand_in(lane: Lane, position: i64, size: i64, deadline_ms: i64) -> Entry:
    """For a look at a message that stays ready. `Backlog.fetch` gives it the message."""
    entry = Entry(lane, position, size, deadline_ms)
    entry.state = TAKEN
    return entry


def stand_in_for(entry: Entry) -> Entry:
    copy = stand_in(entry.lane, entry.position, i64(entry.size), entry.deadline_ms)
    copy.message, copy.deliveries = entry.message, entry.deliveries
    return copy


def _in_memory(lane: Lane, position: i64) -> Entry | None:
    if position < lane.stored_until:
        return lane.front.find(position)
    entries = lane.fresh
    index = i64(len(entries)) - (lane.next_position - position)  # Unless there are gaps.
    if not 0 <= index < len(entries) or entries[index].position != position:
        index = index_of(entries, position, 0)
    if index < len(entries) and entries[index].position == position:
        return entries[index]
    return None


def _mark(lane: Lane, position: i64) -> i64:
    shelf = lane.shelf
    return i64(0) if shelf is None else shelf.mark(position)


def _ready_in_memory(lane: Lane, position: i64, count: i64) -> list[Entry]:
    """The first `count` ready entries in memory from a position."""
    ready: list[Entry] = []
    while len(ready) < count:
        entries = lane.in_memory_from(position)
        if not entries:
            break
        for entry in entries:
            if entry.state == READY and len(ready) < count:
                ready.append(entry)
        position = entries[-1].position + 1
    return ready
