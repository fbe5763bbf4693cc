"""Searches of a whole subqueue, which read its segments in the background."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER, Procedure
from leveret.storage.disk import opened
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.message_codec import read_body_size, read_message
from leveret.storage.queue.seek import find_ready, preview_entry, preview_of
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.blocks import MESSAGE_AT, RecordCursor
from leveret.storage.segments.segment import LIVE, PAGED_OUT, Segment

_ENTRIES_PER_TURN: Final = 4096
_BYTES_PER_TURN: Final = 64 << 10


def find_soonest(subqueue: Subqueue, count: i64, soonest: list[QueueEntry]) -> Procedure:
    """Keep `soonest` filled with stand-ins for the first `count` ready entries by deadline."""
    if not count:
        return
    seen: set[int] = set()
    entries = _in_memory(subqueue)
    for start in range(0, len(entries), _ENTRIES_PER_TURN):
        some = [old for old in entries[start : start + _ENTRIES_PER_TURN] if old.state == READY]
        _merge(soonest, [preview_of(old) for old in heapq.nsmallest(count, some)], count, seen)
        yield None
    shelf = subqueue.segment_list
    if shelf is not None:
        for segment in sorted(shelf.segments, key=_deadline_of):
            if segment.paged_out and segment.deadline_ms < _cut_off_ms(soonest, count):
                ended = Future()
                use = partial(_gather_soonest, subqueue, segment, soonest, count, seen)
                shelf.read_whole(segment, use, ended.resolve)
                yield ended


def take_matching(
    subqueue: Subqueue,
    clue: bytes,
    matches: Callable[[Message], bool],
    taken: Callable[[QueueEntry], None],
) -> Procedure:
    """Take each ready message that `matches`. Only those whose properties hold `clue` are tried."""
    for count, entry in enumerate(_in_memory(subqueue), 1):
        message = entry.message
        is_likely = entry.state == READY and message is not None and clue in message.properties
        if is_likely and message is not None and matches(message):
            subqueue.take_out_of_order(entry)
            taken(entry)
        if count % _ENTRIES_PER_TURN == 0:
            yield None
    shelf = subqueue.segment_list
    if shelf is not None:
        for segment in list(shelf.segments):
            file_id: i64 = -1
            while segment.live and segment.file_id != file_id:  # It may be rewritten meanwhile.
                file_id, ended = segment.file_id, Future()
                use = partial(_take_stored, subqueue, segment, clue, matches, taken)
                shelf.read_whole(segment, use, ended.resolve)
                yield ended


def read_all_blocking(subqueue: Subqueue, use: Callable[[Message], None]) -> None:
    """Show every ready message, in no order. Blocks, so it is for start-up."""
    backlog = subqueue.backlog
    for entry in _in_memory(subqueue):
        if entry.state == READY and entry.message is not None:
            use(entry.message)
    for segment in [] if subqueue.segment_list is None else subqueue.segment_list.segments:
        offset = segment.extent_offset(0)
        length = segment.length - offset
        try:
            with opened(backlog.store.disk, segment.name()) as file:
                records = RecordCursor(segment.file_id, offset, length, file.read(offset, length))
            while records.advance():
                if segment.flags(records.position - segment.first) & PAGED_OUT:
                    use(read_message(records.block, records.at + MESSAGE_AT, backlog.store.bodies))
        except FileNotFoundError:
            continue  # Recovery has reported it.
        except DamageError as damage:
            backlog.report_damage(damage)


def read_all(subqueue: Subqueue, use: Callable[[Message], None]) -> Procedure:
    """Like `read_now`, for a subqueue that gains no message meanwhile. It may show one twice."""
    size: i64 = 0
    for message in [entry.message for entry in subqueue.tail if entry.state == READY]:
        assert message is not None
        use(message)
        size += message.memory_bytes()
        if size >= _BYTES_PER_TURN:
            size = 0
            yield None
    shelf = subqueue.open_segment_list()
    for segment in list(shelf.segments):
        slots = [segment.find(LIVE, 0, segment.span)]  # The next to be shown.
        while segment.live and slots[0] < segment.span and not shelf.is_damaged():
            ended, show = Future(), partial(_show_stored, subqueue, segment, slots, use)
            shelf.read_from(segment, slots[0], _BYTES_PER_TURN, show, ended.resolve)
            yield ended
            slots[0] = segment.find(LIVE, slots[0], segment.span)


def _show_stored(
    subqueue: Subqueue,
    segment: Segment,
    slots: list[i64],
    use: Callable[[Message], None],
    records: RecordCursor,
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if slot >= slots[0] and segment.flags(slot):
            use(read_message(records.block, records.at + MESSAGE_AT, subqueue.backlog.store.bodies))
            slots[0] = slot + 1


def _in_memory(subqueue: Subqueue) -> list[QueueEntry]:
    return subqueue.head.to_list() + subqueue.tail[subqueue.tail_next :]


def _deadline_of(segment: Segment) -> int:
    return segment.deadline_ms


def _cut_off_ms(soonest: list[QueueEntry], count: i64) -> i64:
    if len(soonest) < count:
        return NEVER
    return soonest[-1].deadline_ms + 1


def _merge(soonest: list[QueueEntry], found: list[QueueEntry], count: i64, seen: set[int]) -> None:
    """An entry may have gone to rest since it was `seen` in memory."""
    soonest.extend([entry for entry in found if entry.position not in seen])
    soonest.sort()
    del soonest[count:]
    seen.update([entry.position for entry in found if entry.message is not None])


def _gather_soonest(
    subqueue: Subqueue,
    segment: Segment,
    soonest: list[QueueEntry],
    count: i64,
    seen: set[int],
    records: RecordCursor,
) -> None:
    found: list[QueueEntry] = []
    cut_off_ms = _cut_off_ms(soonest, count)
    while records.advance():
        deadline_ms = records.deadline_ms()
        if deadline_ms < cut_off_ms and segment.flags(records.position - segment.first) & PAGED_OUT:
            size = read_body_size(records.block, records.at + MESSAGE_AT)
            found.append(preview_entry(subqueue, records.position, size, deadline_ms))
    _merge(soonest, heapq.nsmallest(count, found), count, seen)


def _take_stored(
    subqueue: Subqueue,
    segment: Segment,
    clue: bytes,
    matches: Callable[[Message], bool],
    taken: Callable[[QueueEntry], None],
    records: RecordCursor,
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if records.block.find(clue, records.at, records.stop) < 0 or not segment.flags(slot):
            continue
        message = read_message(
            records.block, records.at + MESSAGE_AT, subqueue.backlog.store.bodies
        )
        if matches(message):
            entry = find_ready(subqueue, records.position)
            if segment.flags(slot) & PAGED_OUT:
                entry = subqueue.open_segment_list().page_in(
                    segment, slot, message.size(), records.deadline_ms()
                )
            if entry is not None:
                subqueue.take_out_of_order(entry)
                taken(entry)
