"""The part of a subqueue that is on disk: its segments, in order of position.

Invariant: every listed segment has a live message, and `paged_out` counts the slots that are
flagged PAGED_OUT. Any other live slot has a `QueueEntry` in memory, ready or taken.
"""

from collections.abc import Callable
from functools import partial
from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.entry import TAKEN, QueueEntry, SubqueueBase
from leveret.storage.reader import READS_IN_FLIGHT
from leveret.storage.segments.blocks import BlockWriter, RecordCursor
from leveret.storage.segments.files import SegmentFiles
from leveret.storage.segments.position_reader import PositionReader
from leveret.storage.segments.reader import ExtentRanges, SegmentReader, add_extent
from leveret.storage.segments.segment import LIVE, PAGED_OUT, Segment


@final
class SegmentList:
    """Appends one subqueue's messages to segments, and pages them back in."""

    def __init__(
        self,
        queue_id: i64,
        subqueue: SubqueueBase,
        files: SegmentFiles,
        bodies: BodyFiles,
        reader: SegmentReader,
    ) -> None:
        self._queue_id = queue_id
        self.subqueue = subqueue
        self.files = files
        self._bodies = bodies
        self.reader = reader
        self.segments: list[Segment] = []
        self.changed: dict[Segment, None] = {}  # The next checkpoint writes their rows.
        self.paged_out: i64 = 0
        self._paged_out_from: i64 = NEVER  # No position before this one is paged out.
        self._last_used: Segment | None = None
        self.is_loading = False
        self._read_ahead_bytes: i64 = 0

    # Looking up positions

    def segment_of(self, position: i64) -> Segment:
        """Return the segment that spans a position, or else a neighbour of the position."""
        segment = self._last_used
        if segment is None or not segment.first <= position < segment.first + segment.span:
            segment = self._last_used = self.segments[self._index_of(position)]
        return segment

    def segments_from(self, position: i64) -> list[Segment]:
        """Return the segments, at most two, among which is the next live position from this one."""
        index = self._index_of(position)
        return self.segments[index : index + 2]

    def flags(self, position: i64) -> i64:
        """Return a position's flags, which are 0 if it is removed or in no segment."""
        if not self.segments:
            return 0
        segment = self.segment_of(position)
        slot = position - segment.first
        return segment.flags(slot) if 0 <= slot < segment.span else i64(0)

    def has_paged_out_before(self, position: i64) -> bool:
        return self._paged_out_from < position and self._lowest_paged_out() < position

    def first_paged_out(self, low: i64, high: i64) -> i64:
        """Return the first paged-out position from `low` up to `high`, or else `high`."""
        for index in range(self._index_of(low), i64(len(self.segments))):
            segment = self.segments[index]
            if segment.first >= high:
                break
            if segment.paged_out:
                stop = min(high - segment.first, segment.span)
                slot = segment.find(PAGED_OUT, max(low - segment.first, i64(0)), stop)
                if slot < stop:
                    return segment.first + slot
        return high

    def live_runs(self) -> list[tuple[i64, i64]]:
        """Return each run of live positions, as its first and the one after its last."""
        runs: list[tuple[i64, i64]] = []
        for segment in self.segments:
            slot = segment.find(LIVE, 0, segment.span)
            while slot < segment.span:
                start = slot
                while slot < segment.span and segment.flags(slot):
                    slot += 1
                runs.append((segment.first + start, segment.first + slot))
                slot = segment.find(LIVE, slot, segment.span)
        return runs

    def is_damaged(self) -> bool:
        return self.reader.status.damage is not None

    # Adding and removing messages

    def add_segment(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.files.count += 1
        self.files.compaction.add(segment, self._rewrite)
        segment.changed_segments = self.changed
        if segment.changed:
            self.changed[segment] = None
        self.paged_out += segment.paged_out
        self._paged_out_from = min(self._paged_out_from, segment.first)

    def append(self, entries: list[QueueEntry], start: i64) -> i64:
        """Write entries from index `start` into one segment. Return the first index not written."""
        limits = self.files.limits
        segment = self._segment_with_room(entries[start].position)
        writer = self._block_writer(segment.file_id, segment.length)
        position_max: i64 = segment.first + limits.segment_span - 1
        length_max: i64 = limits.segment_bytes
        stop = start
        while stop < len(entries) and writer.end() < length_max:
            entry = entries[stop]
            if entry.position > position_max:
                break
            assert entry.message is not None
            writer.add(entry, entry.message)
            stop += 1
        if not self.files.write(writer):
            return start
        if not segment.span:
            self.add_segment(segment)
        segment.extend_file(writer, limits.block_bytes)
        for entry in entries[start:stop]:
            slot = entry.position - segment.first
            segment.add(slot, entry.deadline_ms, durable=entry.durable)
            # A replica that catches up may have the message already, with its older count.
            if entry.deliveries and self.subqueue.has_newer_delivery_count(entry):
                segment.set_deliveries(slot, entry.deliveries)
            assert entry.message is not None
            if entry.message.file is not None:
                segment.bodies[slot] = entry.message.file
        return stop

    def remove(self, entry: QueueEntry) -> None:
        segment = self.segment_of(entry.position)
        segment.remove(entry.position - segment.first, i64(entry.size), self._bodies)
        if not segment.live:
            self.segments.remove(segment)
            self._remove_segment(segment)

    def remove_paged_out(self, first: i64, end: i64) -> None:
        """Remove the paged-out positions from `first` up to `end`, without reading them."""
        low = high = self._index_of(first)
        while high < len(self.segments) and self.segments[high].first < end:
            segment = self.segments[high]
            from_slot = max(first - segment.first, i64(0))
            to_slot = min(end - segment.first, segment.span)
            if from_slot < to_slot:
                self.paged_out -= segment.remove_paged_out(from_slot, to_slot, self._bodies)
            if not segment.live:
                self._remove_segment(segment)
            high += 1
        self.segments[low:high] = [kept for kept in self.segments[low:high] if kept.live]

    def drop(self) -> None:
        """Remove every segment."""
        for segment in self.segments:
            for file in segment.bodies.values():
                self._bodies.release(file)
            segment.live = 0
            self._remove_segment(segment)
        self.segments, self.paged_out = [], 0

    # Paging out and in

    def page_out(self, entry: QueueEntry) -> None:
        """Flag a ready entry's slot as paged out. The caller discards the entry."""
        segment = self.segment_of(entry.position)
        segment.page_out(entry.position - segment.first, entry.deadline_ms, i64(entry.size))
        self.paged_out += 1
        if entry.position < self._paged_out_from:
            self._paged_out_from = entry.position

    def page_out_all(self) -> None:
        """Flag every live slot as paged out. The caller discards their entries."""
        for segment in self.segments:
            self.paged_out += segment.page_out_all()
        self._paged_out_from = 0

    def page_in(self, segment: Segment, slot: i64, size: i64, deadline_ms: i64) -> QueueEntry:
        """Return a new ready entry for a paged-out slot, without reading its message."""
        file = segment.bodies.get(slot) if segment.bodies else None
        entry = QueueEntry(
            self.subqueue, segment.first + slot, size if file is None else file.size, deadline_ms
        )
        entry.durable = segment.page_in(slot)
        self.paged_out -= 1
        return entry

    def load(self) -> None:
        """Start to read the first paged-out messages. The subqueue is given their entries."""
        if not self.is_loading:
            self.load_from(self._lowest_paged_out())

    def load_from(self, position: i64) -> None:
        """Start to read ahead from a paged-out position, unless another load is running."""
        if self.is_loading or self.is_damaged():
            return
        self.is_loading = True
        segment = self.segment_of(position)
        ranges: ExtentRanges = []
        slot, bytes_left = position - segment.first, self._read_ahead_bytes
        while slot < segment.span and (bytes_left > 0 or not ranges):
            extent = segment.extent_of(slot)
            bytes_left -= add_extent(ranges, segment, extent)
            slot = segment.find(PAGED_OUT, segment.extent_slot(extent + 1), segment.span)
        use = partial(self._load_records, segment)
        self.reader.read_extents(segment, ranges, use).then(self._on_load_ended)

    def load_only(self, positions: list[int], bytes_max: i64) -> None:
        """Start to read just these positions, unless another load is running."""
        if not self.is_loading and not self.is_damaged():
            self.is_loading = True
            self._read_positions(positions, bytes_max, self.load_record).then(self._on_load_ended)

    def load_record(self, segment: Segment, records: RecordCursor) -> None:
        """Give the subqueue the message at a cursor, if that is paged out."""
        if segment.flags(records.position - segment.first) & PAGED_OUT:
            self.subqueue.add_loaded([self._page_in_record(segment, records)])

    def shrink_read_ahead(self) -> None:
        self._read_ahead_bytes >>= 2

    def fetch(self, entries: list[QueueEntry]) -> Future:
        """Read the messages of taken entries back into them, from a few segments at a time."""
        wanted: dict[int, QueueEntry] = {entry.position: entry for entry in entries}
        shares: list[list[int]] = [[] for _ in range(READS_IN_FLIGHT)]
        for position in sorted(wanted):
            shares[self._index_of(position) % READS_IN_FLIGHT].append(position)
        ended, use = Future(done=True), partial(self._fetch_record, wanted)
        for positions in shares:
            if positions:
                ended = ended.join(self._read_positions(positions, NEVER, use))
        return ended

    def _index_of(self, position: i64) -> i64:
        """Return the index of the last segment that starts at or before `position`, or 0."""
        low: i64 = 0
        high: i64 = len(self.segments)
        while high - low > 1:
            middle = (low + high) >> 1
            if self.segments[middle].first <= position:
                low = middle
            else:
                high = middle
        return low

    def _lowest_paged_out(self) -> i64:
        self._paged_out_from = self.first_paged_out(self._paged_out_from, NEVER)
        return self._paged_out_from

    def _live_segment_at(self, position: int) -> Segment | None:
        return self.segment_of(position) if self.flags(position) else None

    def _segment_with_room(self, position: i64) -> Segment:
        limits = self.files.limits
        if self.segments:
            last = self.segments[-1]
            fits = position - last.first < limits.segment_span
            if fits and not last.sealed and last.length < limits.segment_bytes:
                return last
            last.seal()
        return Segment(position, self.files.new_file_id())

    def _block_writer(self, file_id: i64, offset: i64) -> BlockWriter:
        block_bytes = self.files.limits.block_bytes
        return BlockWriter(file_id, offset, block_bytes, self._queue_id, self.subqueue.key)

    def _remove_segment(self, segment: Segment) -> None:
        self._last_used = segment.deadline_index = None
        self.changed.pop(segment, None)
        segment.changed_segments = None
        self.files.remove(segment)
        if segment.in_catalog:
            self.subqueue.removed_segments.append(segment.first)
            self.subqueue.mark_dirty()

    def _read_positions(
        self, positions: list[int], bytes_max: i64, use: Callable[[Segment, RecordCursor], None]
    ) -> Future:
        return PositionReader(
            self.reader,
            self._live_segment_at,
            positions,
            use,
            read_bytes=self.files.limits.read_ahead_bytes,
            bytes_max=bytes_max,
        ).start()

    def _load_records(self, segment: Segment, records: RecordCursor) -> None:
        entries: list[QueueEntry] = []
        try:
            while records.advance():
                if segment.flags(records.position - segment.first) & PAGED_OUT:
                    entries.append(self._page_in_record(segment, records))
        finally:  # The entries before a damaged block are already paged in.
            self.subqueue.add_loaded(entries)

    def _page_in_record(self, segment: Segment, records: RecordCursor) -> QueueEntry:
        slot = records.position - segment.first
        message = records.message(self._bodies)
        entry = self.page_in(segment, slot, message.size(), records.deadline_ms())
        entry.message = message
        entry.deliveries = segment.deliveries(slot, records.deliveries())
        return entry

    def _on_load_ended(self) -> None:
        limits = self.files.limits
        self.is_loading = False
        self._read_ahead_bytes = min(
            2 * self._read_ahead_bytes + limits.block_bytes, limits.read_ahead_bytes
        )
        self.reader.status.notify_progress()

    def _fetch_record(
        self, wanted: dict[int, QueueEntry], segment: Segment, records: RecordCursor
    ) -> None:
        entry = wanted[records.position]
        if entry.state == TAKEN and entry.message is None:
            entry.message = records.message(self._bodies)
            entry.deadline_ms = records.deadline_ms()
            slot = records.position - segment.first
            entry.deliveries = segment.deliveries(slot, records.deliveries())

    def _rewrite(self, segment: Segment) -> Future:
        """Copy a segment's live records to a new file, for compaction."""
        if self.is_damaged():
            return Future(done=True)
        segment.seal()
        return self.reader.read_whole(segment, partial(self._copy_live_records, segment))

    def _copy_live_records(self, segment: Segment, records: RecordCursor) -> None:
        writer = self._block_writer(self.files.new_file_id(), 0)
        while records.advance():
            if segment.flags(records.position - segment.first):
                writer.copy(records)
        if self.files.write(writer):
            self.files.replace(segment, writer)
            self.subqueue.mark_dirty()
