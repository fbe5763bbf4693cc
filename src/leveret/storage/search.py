"""Searches of a whole lane, which read its segments in the background."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import NEVER, Procedure
from leveret.storage.blocks import MESSAGE_AT, Records
from leveret.storage.disk import opened
from leveret.storage.entry import READY, Entry
from leveret.storage.errors import DamageError
from leveret.storage.lane import Lane
from leveret.storage.record import read_body_size, read_message
from leveret.storage.seek import find, stand_in, stand_in_for
from leveret.storage.segment import LIVE, RESTING, Segment

_ENTRIES_PER_TURN: Final = 4096
_BYTES_PER_TURN: Final = 64 << 10


def find_soonest(lane: Lane, count: i64, soonest: list[Entry]) -> Procedure:
    """Keep `soonest` filled with stand-ins for the first `count` ready entries by deadline."""
    if not count:
        return
    seen: set[int] = set()
    entries = _in_memory(lane)
    for start in range(0, len(entries), _ENTRIES_PER_TURN):
        some = [old for old in entries[start : start + _ENTRIES_PER_TURN] if old.state == READY]
        _merge(soonest, [stand_in_for(old) for old in heapq.nsmallest(count, some)], count, seen)
        yield None
    shelf = lane.shelf
    if shelf is not None:
        for segment in sorted(shelf.segments, key=_deadline_of):
            if segment.resting and segment.deadline_ms < _cut_off_ms(soonest, count):
                ended = Pending()
                use = partial(_gather_soonest, lane, segment, soonest, count, seen)
                shelf.survey(segment, use, ended.resolve)
                yield ended


def take_matching(
    lane: Lane, clue: bytes, matches: Callable[[Message], bool], taken: Callable[[Entry], None]
) -> Procedure:
    """Take each ready message that `matches`. Only those whose properties hold `clue` are tried."""
    for count, entry in enumerate(_in_memory(lane), 1):
        message = entry.message
        is_likely = entry.state == READY and message is not None and clue in message.properties
        if is_likely and message is not None and matches(message):
            lane.withdraw(entry)
            taken(entry)
        if count % _ENTRIES_PER_TURN == 0:
            yield None
    shelf = lane.shelf
    if shelf is not None:
        for segment in list(shelf.segments):
            file_id: i64 = -1
            while segment.live and segment.file_id != file_id:  # It may be rewritten meanwhile.
                file_id, ended = segment.file_id, Pending()
                use = partial(_take_stored, lane, segment, clue, matches, taken)
                shelf.survey(segment, use, ended.resolve)
                yield ended


def read_now(lane: Lane, use: Callable[[Message], None]) -> None:
    """Show every ready message, in no order. Blocks, so it is for start-up."""
    backlog = lane.backlog
    for entry in _in_memory(lane):
        if entry.state == READY and entry.message is not None:
            use(entry.message)
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        offset = segment.extent_offset(0)
        length = segment.length - offset
        try:
            with opened(backlog.store.disk, segment.name()) as file:
                records = Records(segment.file_id, offset, length, file.read(offset, length))
            while records.advance():
                if segment.mark(records.position - segment.first) & RESTING:
                    use(read_message(records.block, records.at + MESSAGE_AT, backlog.store.bodies))
        except FileNotFoundError:
            continue  # Recovery has reported it.
        except DamageError as damage:
            backlog.report(damage)


def read_in_steps(lane: Lane, use: Callable[[Message], None]) -> Procedure:
    """Like `read_now`, for a lane that gains no message meanwhile. It may show one twice."""
    size: i64 = 0
    for message in [entry.message for entry in lane.fresh if entry.state == READY]:
        assert message is not None
        use(message)
        size += message.weight()
        if size >= _BYTES_PER_TURN:
            size = 0
            yield None
    shelf = lane.open_shelf()
    for segment in list(shelf.segments):
        slots = [segment.find(LIVE, 0, segment.span)]  # The next to be shown.
        while segment.live and slots[0] < segment.span and not shelf.is_damaged():
            ended, show = Pending(), partial(_show_stored, lane, segment, slots, use)
            shelf.read_from(segment, slots[0], _BYTES_PER_TURN, show, ended.resolve)
            yield ended
            slots[0] = segment.find(LIVE, slots[0], segment.span)


def _show_stored(
    lane: Lane, segment: Segment, slots: list[i64], use: Callable[[Message], None], records: Records
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if slot >= slots[0] and segment.mark(slot):
            use(read_message(records.block, records.at + MESSAGE_AT, lane.backlog.store.bodies))
            slots[0] = slot + 1


def _in_memory(lane: Lane) -> list[Entry]:
    return lane.front.to_list() + lane.fresh[lane.fresh_at :]


def _deadline_of(segment: Segment) -> int:
    return segment.deadline_ms


def _cut_off_ms(soonest: list[Entry], count: i64) -> i64:
    if len(soonest) < count:
        return NEVER
    return soonest[-1].deadline_ms + 1


def _merge(soonest: list[Entry], found: list[Entry], count: i64, seen: set[int]) -> None:
    """An entry may have gone to rest since it was `seen` in memory."""
    soonest.extend([entry for entry in found if entry.position not in seen])
    soonest.sort()
    del soonest[count:]
    seen.update([entry.position for entry in found if entry.message is not None])


def _gather_soonest(
    lane: Lane, segment: Segment, soonest: list[Entry], count: i64, seen: set[int], records: Records
) -> None:
    found: list[Entry] = []
    cut_off_ms = _cut_off_ms(soonest, count)
    while records.advance():
        deadline_ms = records.deadline_ms()
        if deadline_ms < cut_off_ms and segment.mark(records.position - segment.first) & RESTING:
            size = read_body_size(records.block, records.at + MESSAGE_AT)
            found.append(stand_in(lane, records.position, size, deadline_ms))
    _merge(soonest, heapq.nsmallest(count, found), count, seen)


def _take_stored(
    lane: Lane,
    segment: Segment,
    clue: bytes,
    matches: Callable[[Message], bool],
    taken: Callable[[Entry], None],
    records: Records,
) -> None:
    while records.advance():
        slot = records.position - segment.first
        if records.block.find(clue, records.at, records.stop) < 0 or not segment.mark(slot):
            continue
        message = read_message(records.block, records.at + MESSAGE_AT, lane.backlog.store.bodies)
        if matches(message):
            entry = find(lane, records.position)
            if segment.mark(slot) & RESTING:
                entry = lane.open_shelf().wake(segment, slot, message.size(), records.deadline_ms())
            if entry is not None:
                lane.withdraw(entry)
                taken(entry)
