"""Finds the messages of a subqueue that a search matches, ready or taken, and changes nothing.

Segments are searched for the matcher's needle as they are read, so only the records that have it
become objects. Nothing is paged in.
"""

from functools import partial
from typing import Final, final

from mypy_extensions import i32, i64

from leveret.broker.filters.matcher import MessageMatcher
from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.storage.entry import DETACHED, QueueEntry, index_of
from leveret.storage.queue.seek import preview_entry, preview_of
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import LIVE, Segment

_WORK_PER_STEP: Final = 4096
_FIELDS_BYTES: Final = 256  # What a record is taken to have for a filter to go through.
_MATCHES_PER_STEP: Final = 512


@final
class SubqueueScanner:
    """Goes through the positions from `position` up to `end`, one step at a time."""

    def __init__(self, subqueue: Subqueue, matcher: MessageMatcher, first: i64, end: i64) -> None:
        self._subqueue = subqueue
        self._matcher = matcher
        self.position = first
        self.end = end
        self.scanned: i64 = 0  # About how many messages the steps have passed.
        self.found: list[QueueEntry] = []  # Previews of the last step's matches.

    def is_finished(self) -> bool:
        return self.position >= self.end or self._subqueue.dropped

    def step(self) -> Future | None:
        """Look at the next messages. If that takes a read, return what to wait for."""
        self.found = []
        subqueue, segment_list = self._subqueue, self._subqueue.segment_list
        if segment_list is not None and self.position < subqueue.in_segments_until:
            for segment in segment_list.segments_from(self.position):
                slot = segment.find(LIVE, max(self.position - segment.first, i64(0)), segment.span)
                if slot < segment.span:
                    self.position = segment.first + slot
                    return None if self.is_finished() else self._read(segment, slot)
        self._scan_tail()
        return None

    def _scan_tail(self) -> None:
        tail, matcher = self._subqueue.tail, self._matcher
        wall_ms = self._subqueue.resources.scheduler.wall_ms()
        work: i64 = 0
        for index in range(index_of(tail, self.position, 0), i64(len(tail))):
            entry = tail[index]
            if entry.position >= self.end:
                break
            if work >= _WORK_PER_STEP or len(self.found) >= _MATCHES_PER_STEP:
                self.position = entry.position
                return
            work += 1
            message = entry.message
            if message is not None and entry.state != DETACHED:
                self.scanned += 1
                work += matcher.cost(message.property_bytes()) + (i64(len(message.body)) >> 10)
                if matcher.matches(message, wall_ms):
                    self.found.append(preview_of(entry))
        self.position = self.end

    def _read(self, segment: Segment, slot: i64) -> Future:
        segment_list = self._subqueue.open_segment_list()
        count = 1 + _WORK_PER_STEP // self._matcher.cost(_FIELDS_BYTES)
        first = segment.extent_of(slot)
        end = first + 1
        slot_max = min(slot + count, self.end - segment.first, segment.span)
        offset_max = segment.extent_offset(first) + segment_list.files.limits.read_ahead_bytes
        while segment.extent_slot(end) < slot_max and segment.extent_offset(end) < offset_max:
            end += 1
        until = min(segment.first + segment.extent_slot(end), self.end)
        use = partial(self._scan_records, segment, until)
        return segment_list.reader.read_extents(segment, [(first, end)], use)

    def _scan_records(self, segment: Segment, until: i64, records: RecordCursor) -> None:
        matcher, resources = self._matcher, self._subqueue.resources
        wall_ms, needle = resources.scheduler.wall_ms(), matcher.needle
        if len(matcher.body) and segment.bodies:  # Those bodies are not in the records.
            needle = b""
        while records.advance_to(needle) and records.position < until:
            slot = records.position - segment.first
            if records.position >= self.position and segment.flags(slot):
                if len(self.found) >= _MATCHES_PER_STEP:
                    until = records.position
                    break
                message = records.message(resources.bodies)
                if matcher.matches(message, wall_ms):
                    deliveries = segment.deliveries(slot, records.deliveries())
                    self._add(records.position, message, records.deadline_ms(), deliveries)
        self.scanned += (until - self.position) * segment.live // segment.span
        self.position = until

    def _add(self, position: i64, message: Message, deadline_ms: i64, deliveries: i32) -> None:
        preview = preview_entry(self._subqueue, position, message.size(), deadline_ms)
        preview.message, preview.deliveries = message, deliveries
        self.found.append(preview)
