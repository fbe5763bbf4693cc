"""The part of a subqueue that is on disk: its segments, in order of position."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.disk import opened
from leveret.storage.entry import TAKEN, QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.layout import SEGMENTS, file_name
from leveret.storage.message_codec import read_message
from leveret.storage.reader import ReadRequest
from leveret.storage.segments.blocks import MESSAGE_AT, BlockWriter, RecordCursor
from leveret.storage.segments.position_reader import PositionReader, add_extent
from leveret.storage.segments.segment import LIVE, PAGED_OUT, Segment

if TYPE_CHECKING:
    from leveret.storage.queue.subqueue import Subqueue


@final
class SegmentList:
    def __init__(self, subqueue: Subqueue) -> None:
        self.subqueue = subqueue
        self._store = subqueue.backlog.store
        self.segments: list[Segment] = []
        self.changed: dict[Segment, None] = {}  # Those whose rows the next checkpoint must write.
        self.paged_out: i64 = 0
        self._paged_out_from: i64 = NEVER  # No position before this one is resting.
        self._recent: Segment | None = None
        self.is_loading = False
        self._read_ahead_bytes: i64 = 0

    def adopt(self, segment: Segment) -> None:
        self.segments.append(segment)
        self._store.segment_count += 1
        self._store.segment_lists[self] = None
        self._store.compaction.add(self, segment)
        segment.report_change_to = self.changed
        if segment.changed:
            self.changed[segment] = None
        self.paged_out += segment.paged_out
        self._paged_out_from = min(self._paged_out_from, segment.first)

    def append(self, entries: list[QueueEntry], start: i64) -> i64:
        """Write entries from `start` into one segment. Returns where it stopped."""
        limits = self._store.limits
        segment = self._open_segment(entries[start].position)
        writer = self._writer(segment.file_id, segment.length)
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
        if not self._write(writer):
            return start
        if not segment.span:
            self.adopt(segment)
        segment.extend_file(writer, limits.block_bytes)
        for entry in entries[start:stop]:
            slot = entry.position - segment.first
            segment.add(slot, entry.durable, entry.deadline_ms)
            if self.subqueue.has_newer_delivery_count(entry):  # For a copy that catches up.
                segment.set_deliveries(slot, entry.deliveries)
            assert entry.message is not None
            if entry.message.file is not None:
                segment.bodies[slot] = entry.message.file
        return stop

    def page_out(self, entry: QueueEntry) -> None:
        """From now on a mark stands for this ready entry."""
        segment = self.segment_of(entry.position)
        segment.page_out(entry.position - segment.first, entry.deadline_ms, i64(entry.size))
        self.paged_out += 1
        if entry.position < self._paged_out_from:
            self._paged_out_from = entry.position

    def page_out_all(self) -> None:
        """No stored message has an entry any more."""
        for segment in self.segments:
            self.paged_out += segment.page_out_all()
        self._paged_out_from = 0

    def settle(self, entry: QueueEntry) -> None:
        segment = self.segment_of(entry.position)
        segment.settle(entry.position - segment.first, i64(entry.size), self._store.bodies)
        if not segment.live:
            self.segments.remove(segment)
            self._discard(segment)
            self._unlist_if_empty()

    def settle_paged_out(self, first: i64, end: i64) -> i64:
        """Settle the resting positions from `first` up to `end`. Returns how many."""
        erased: i64 = 0
        low = high = self._index_of(first)
        while high < len(self.segments) and self.segments[high].first < end:
            segment = self.segments[high]
            from_slot = max(first - segment.first, i64(0))
            to_slot = min(end - segment.first, segment.span)
            if from_slot < to_slot:
                erased += segment.settle_paged_out(from_slot, to_slot, self._store.bodies)
            if not segment.live:
                self._discard(segment)
            high += 1
        self.segments[low:high] = [kept for kept in self.segments[low:high] if kept.live]
        self._unlist_if_empty()
        self.paged_out -= erased
        return erased

    def drop(self) -> None:
        for segment in self.segments:
            for file in segment.bodies.values():
                self._store.bodies.release(file)
            segment.live = 0
            self._discard(segment)
        self.segments, self.paged_out = [], 0
        self._unlist_if_empty()

    def live_runs(self) -> list[tuple[i64, i64]]:
        """Each run of positions that are not settled: its first, and the one after its last."""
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

    def segment_of(self, position: i64) -> Segment:
        segment = self._recent
        if segment is None or not segment.first <= position < segment.first + segment.span:
            segment = self._recent = self.segments[self._index_of(position)]
        return segment

    def flags(self, position: i64) -> i64:
        """The mark of a position, which is 0 if it is settled or in no segment."""
        if not self.segments:
            return 0
        segment = self.segment_of(position)
        slot = position - segment.first
        return segment.flags(slot) if 0 <= slot < segment.span else i64(0)

    def is_damaged(self) -> bool:
        return self.subqueue.backlog.damage is not None

    def has_paged_out_before(self, position: i64) -> bool:
        return self._paged_out_from < position and self._lowest_paged_out() < position

    def first_paged_out(self, low: i64, high: i64) -> i64:
        """The first resting position from `low`, or `high`."""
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

    def load(self) -> None:
        """Start to read the next resting messages. The subqueue is given their entries."""
        if not self.is_loading:
            self.load_from(self._lowest_paged_out())

    def load_from(self, position: i64) -> None:
        """Like `load`, from a resting position. It does nothing while another load is running."""
        if self.is_loading or self.is_damaged():
            return
        self.is_loading = True
        segment = self.segment_of(position)
        ranges: list[tuple[i64, i64]] = []
        slot, bytes_left = position - segment.first, self._read_ahead_bytes
        while slot < segment.span and (bytes_left > 0 or not ranges):
            extent = segment.extent_of(slot)
            bytes_left -= add_extent(ranges, segment, extent)
            slot = segment.find(PAGED_OUT, segment.extent_slot(extent + 1), segment.span)
        self.read_extents(segment, ranges, partial(self._loaded, segment), self._load_ended)

    def load_only(self, positions: list[int], bytes_max: i64) -> None:
        """Like `load_from`, for just these positions. Those that ascend share their reads."""
        if not self.is_loading and not self.is_damaged():
            self.is_loading = True
            PositionReader(self, positions, bytes_max, self._load_one, self._load_ended).read_next()

    def shrink_read_ahead(self) -> None:
        self._read_ahead_bytes >>= 2

    def fetch(self, entries: list[QueueEntry], ended: Callable[[], None]) -> None:
        """Start to give these taken entries their messages back."""
        wanted: dict[int, QueueEntry] = {entry.position: entry for entry in entries}
        use = partial(self._fetched, wanted)
        PositionReader(self, sorted(wanted), NEVER, use, ended).read_next()

    def read_extents(
        self,
        segment: Segment,
        ranges: list[tuple[i64, i64]],
        use: Callable[[RecordCursor], None],
        ended: Callable[[], None],
    ) -> None:
        """Start to read ranges of extents. `use` is given the records of each range."""
        self._store.reader.submit(self._read(segment, ranges, use, ended))

    def read_from(
        self,
        segment: Segment,
        slot: i64,
        size: i64,
        use: Callable[[RecordCursor], None],
        ended: Callable[[], None],
    ) -> None:
        """Start to read about `size` bytes of records, which may begin before `slot`."""
        first = segment.extent_of(slot)
        end, offset_max = first + 1, segment.extent_offset(first) + size
        while end < segment.extent_count() and segment.extent_offset(end) < offset_max:
            end += 1
        self.read_extents(segment, [(first, end)], use, ended)

    def read_whole(
        self, segment: Segment, use: Callable[[RecordCursor], None], ended: Callable[[], None]
    ) -> None:
        """Start to read the whole segment, at leisure."""
        whole = [(i64(0), segment.extent_count())]
        self._store.reader.submit_background(self._read(segment, whole, use, ended))

    def rewrite(self, segment: Segment, ended: Callable[[], None]) -> None:
        """Start to copy the segment's live records to a new file."""
        segment.seal()
        self.read_whole(segment, partial(self._copy_live, segment), ended)

    def page_in(self, segment: Segment, slot: i64, size: i64, deadline_ms: i64) -> QueueEntry:
        """A ready entry for a resting slot, as yet without its message."""
        file = segment.bodies.get(slot) if segment.bodies else None
        entry = QueueEntry(
            self.subqueue, segment.first + slot, size if file is None else file.size, deadline_ms
        )
        entry.durable = segment.page_in(slot)
        self.paged_out -= 1
        return entry

    def _index_of(self, position: i64) -> i64:
        """Of the last segment that starts at or before `position`, or 0."""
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

    def _open_segment(self, position: i64) -> Segment:
        limits = self._store.limits
        if self.segments:
            last = self.segments[-1]
            fits = position - last.first < limits.segment_span
            if fits and not last.sealed and last.length < limits.segment_bytes:
                return last
            last.seal()
        return Segment(position, self._store.new_id())

    def _writer(self, file_id: i64, offset: i64) -> BlockWriter:
        subqueue = self.subqueue
        return BlockWriter(
            file_id, offset, self._store.limits.block_bytes, subqueue.backlog.id, subqueue.key
        )

    def _write(self, writer: BlockWriter) -> bool:
        name = file_name(SEGMENTS, writer.file_id)
        try:
            with opened(self._store.disk, name, True) as file:
                file.write(writer.offset, writer.finish())
        except OSError as error:
            self._store.space.handle_write_error(error)
            if not writer.offset:
                self._store.file_remover.remove(name, False)
            return False
        return True

    def _discard(self, segment: Segment) -> None:
        self._recent = segment.deadline_index = None
        self._store.segment_count -= 1
        self._store.compaction.remove(segment)
        self.changed.pop(segment, None)
        segment.report_change_to = None
        self._store.file_remover.remove(segment.name(), segment.in_catalog)
        if segment.in_catalog:
            self.subqueue.removed_segments.append(segment.first)
            self.subqueue.mark_dirty()

    def _unlist_if_empty(self) -> None:
        if not self.segments:
            self._store.segment_lists.pop(self, None)

    def _read(
        self,
        segment: Segment,
        extents: list[tuple[i64, i64]],
        use: Callable[[RecordCursor], None],
        ended: Callable[[], None],
    ) -> ReadRequest:
        """`ended` is called whatever happens, and should look again at what is needed."""
        file_id = segment.file_id
        backlog = self.subqueue.backlog
        ranges: list[tuple[int, int]] = []
        for first, end in extents:
            offset = segment.extent_offset(first)
            ranges.append((offset, segment.extent_offset(end) - offset))

        def succeed(pieces: list[bytes]) -> None:
            for (offset, length), data in zip(ranges, pieces, strict=True):
                if segment.live:
                    use(RecordCursor(file_id, offset, length, data))
            ended()

        def fail(damage: DamageError) -> None:
            if segment.live and segment.file_id == file_id:  # Else it was rightly removed.
                backlog.report_damage(damage)
            ended()

        return ReadRequest(segment.name(), ranges, succeed, fail)

    def _loaded(self, segment: Segment, records: RecordCursor) -> None:
        entries: list[QueueEntry] = []
        try:
            while records.advance():
                if segment.flags(records.position - segment.first) & PAGED_OUT:
                    entries.append(self._page_in_record(segment, records))
        finally:
            self.subqueue.add_loaded(entries)

    def _load_one(self, segment: Segment, records: RecordCursor) -> None:
        if segment.flags(records.position - segment.first) & PAGED_OUT:
            self.subqueue.add_loaded([self._page_in_record(segment, records)])

    def _page_in_record(self, segment: Segment, records: RecordCursor) -> QueueEntry:
        slot = records.position - segment.first
        message = read_message(records.block, records.at + MESSAGE_AT, self._store.bodies)
        entry = self.page_in(segment, slot, message.size(), records.deadline_ms())
        entry.message = message
        entry.deliveries = segment.deliveries(slot, records.deliveries())
        return entry

    def _load_ended(self) -> None:
        limits = self._store.limits
        self.is_loading = False
        self._read_ahead_bytes = min(
            2 * self._read_ahead_bytes + limits.block_bytes, limits.read_ahead_bytes
        )
        self.subqueue.backlog.notify_progress()

    def _fetched(
        self, wanted: dict[int, QueueEntry], segment: Segment, records: RecordCursor
    ) -> None:
        entry = wanted[records.position]
        if entry.state == TAKEN and entry.message is None:
            entry.message = read_message(records.block, records.at + MESSAGE_AT, self._store.bodies)
            entry.deadline_ms = records.deadline_ms()
            slot = records.position - segment.first
            entry.deliveries = segment.deliveries(slot, records.deliveries())

    def _copy_live(self, segment: Segment, records: RecordCursor) -> None:
        store = self._store
        writer = self._writer(store.new_id(), 0)
        while records.advance():
            if segment.flags(records.position - segment.first):
                writer.copy(records)
        if self._write(writer):
            if segment.in_catalog:
                store.checkpointer.retire(segment.name())
            else:
                store.file_remover.remove(segment.name(), False)
            segment.replace_file(writer, store.limits.block_bytes)
            self.subqueue.mark_dirty()
