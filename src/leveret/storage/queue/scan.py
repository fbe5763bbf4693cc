"""Scans of a whole subqueue, which read its segments in the background."""

import heapq
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Final, final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.runtime.future import next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.disk import opened
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.queue.seek import preview_entry, preview_of
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import LIVE, PAGED_OUT, Segment

_ENTRIES_PER_TURN: Final = 4096
_BYTES_PER_TURN: Final = 64 << 10


async def find_soonest(subqueue: Subqueue, count: int, soonest: list[QueueEntry]) -> None:
    """Fill `soonest` with previews of the first `count` ready entries, in order of deadline."""
    if not count:
        return
    search = _SoonestSearch(subqueue, count, soonest)
    entries = subqueue.all_in_memory()
    for start in range(0, len(entries), _ENTRIES_PER_TURN):
        search.add_entries(entries[start : start + _ENTRIES_PER_TURN])
        await next_turn()
    for segment in sorted(subqueue.segments(), key=attrgetter("deadline_ms")):
        if segment.paged_out and segment.deadline_ms < search.cut_off_ms():
            reader = subqueue.open_segment_list().reader
            await reader.read_whole(segment, partial(search.add_records, segment))


def read_all_blocking(subqueue: Subqueue, use: Callable[[Message], None]) -> None:
    """Pass every ready message to `use`, in no order. This blocks, so it is for start-up."""
    resources = subqueue.backlog.resources
    for entry in subqueue.all_in_memory():
        if entry.state == READY and entry.message is not None:
            use(entry.message)
    for segment in subqueue.segments():
        offset = segment.extent_offset(0)
        length = segment.length - offset
        try:
            with opened(resources.segment_files.disk, segment.name()) as file:
                records = RecordCursor(segment.file_id, offset, length, file.read(offset, length))
            while records.advance():
                if segment.flags(records.position - segment.first) & PAGED_OUT:
                    use(records.message(resources.bodies))
        except FileNotFoundError:
            continue  # Recovery has reported it.
        except DamageError as damage:
            subqueue.backlog.report_damage(damage)


async def read_all(subqueue: Subqueue, use: Callable[[Message], None]) -> None:
    """Pass every message to `use`, in no order and perhaps twice. None may be added meanwhile."""
    size = 0
    for message in [entry.message for entry in subqueue.tail if entry.state == READY]:
        assert message is not None
        use(message)
        size += message.memory_bytes()
        if size >= _BYTES_PER_TURN:
            size = 0
            await next_turn()
    segment_list = subqueue.open_segment_list()
    for segment in list(segment_list.segments):
        scan = _SegmentScan(segment, subqueue.backlog.resources.bodies, use)
        while scan.has_more() and not segment_list.is_damaged():
            await segment_list.reader.read_from(
                segment, scan.next_slot, _BYTES_PER_TURN, scan.add_records
            )


@final
class _SegmentScan:
    """Passes one segment's live messages to `use`, over several reads."""

    def __init__(self, segment: Segment, bodies: BodyFiles, use: Callable[[Message], None]) -> None:
        self._segment = segment
        self._bodies = bodies
        self._use = use
        self.next_slot: i64 = 0

    def has_more(self) -> bool:
        """Move to the next live slot, and return whether there is one."""
        segment = self._segment
        self.next_slot = segment.find(LIVE, self.next_slot, segment.span)
        return segment.live > 0 and self.next_slot < segment.span

    def add_records(self, records: RecordCursor) -> None:
        while records.advance():
            slot = records.position - self._segment.first
            if slot >= self.next_slot and self._segment.flags(slot):
                self._use(records.message(self._bodies))
                self.next_slot = slot + 1


@final
class _SoonestSearch:
    """Keeps previews of the `count` soonest entries found so far in `soonest`."""

    def __init__(self, subqueue: Subqueue, count: int, soonest: list[QueueEntry]) -> None:
        self._subqueue = subqueue
        self._count = count
        self._soonest = soonest
        self._seen_in_memory: set[int] = set()  # These may be paged out later, and found again.

    def cut_off_ms(self) -> i64:
        """Return the deadline from which an entry is too late to be kept."""
        if len(self._soonest) < self._count:
            return NEVER
        return self._soonest[-1].deadline_ms + 1

    def add_entries(self, entries: list[QueueEntry]) -> None:
        found = heapq.nsmallest(self._count, [entry for entry in entries if entry.state == READY])
        self._merge([preview_of(entry) for entry in found])
        self._seen_in_memory.update([entry.position for entry in found])

    def add_records(self, segment: Segment, records: RecordCursor) -> None:
        found: list[QueueEntry] = []
        cut_off_ms = self.cut_off_ms()
        while records.advance():
            position, deadline_ms = records.position, records.deadline_ms()
            if deadline_ms < cut_off_ms and segment.flags(position - segment.first) & PAGED_OUT:
                size = records.body_size()
                found.append(preview_entry(self._subqueue, position, size, deadline_ms))
        self._merge(heapq.nsmallest(self._count, found))

    def _merge(self, found: list[QueueEntry]) -> None:
        soonest = self._soonest
        soonest.extend([entry for entry in found if entry.position not in self._seen_in_memory])
        soonest.sort()
        del soonest[self._count :]
