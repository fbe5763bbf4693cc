"""Reads the records at scattered positions of a subqueue, with one read for many of them."""

from collections.abc import Callable
from functools import partial
from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.reader import ExtentRanges, SegmentReader, add_extent
from leveret.storage.segments.segment import Segment


@final
class PositionReader:
    """Calls `use` with the record of each position that is not removed.

    Ascending positions share their reads. One read of about `read_bytes` is in flight at a time, so
    other queues do not wait long. Reading stops early once the records add up to `bytes_max`.
    """

    def __init__(
        self,
        reader: SegmentReader,
        live_segment_at: Callable[[int], Segment | None],
        positions: list[int],
        use: Callable[[Segment, RecordCursor], None],
        *,
        read_bytes: i64,
        bytes_max: i64,
    ) -> None:
        self._reader = reader
        self._live_segment_at = live_segment_at
        self._positions = positions
        self._use = use
        self._read_bytes = read_bytes
        self._bytes_left = bytes_max
        self._ended = Future()
        # The read in flight is for `positions[_at:_stop]`.
        self._at: i64 = 0
        self._stop: i64 = 0

    def start(self) -> Future:
        self._read_next()
        return self._ended

    def _read_next(self) -> None:
        self._at = self._stop
        while self._at < len(self._positions) and self._bytes_left > 0:
            segment = self._live_segment_at(self._positions[self._at])
            if segment is not None:
                use = partial(self._pick_records, segment)
                self._reader.read_extents(segment, self._plan(segment), use).then(self._on_read)
                return
            self._at += 1
        self._ended.resolve()

    def _plan(self, segment: Segment) -> ExtentRanges:
        """Choose the extents of the next read, and set `_stop`."""
        ranges: ExtentRanges = []
        bytes_left = self._read_bytes
        previous_slot: i64 = -1
        covered_until: i64 = 0
        self._stop = self._at
        while self._stop < len(self._positions):
            slot = i64(self._positions[self._stop]) - segment.first
            if not previous_slot < slot < segment.span:
                break
            if slot >= covered_until and segment.flags(slot):
                if ranges and bytes_left <= 0:
                    break
                extent = segment.extent_of(slot)
                bytes_left -= add_extent(ranges, segment, extent)
                covered_until = segment.extent_slot(extent + 1)
            previous_slot = slot
            self._stop += 1
        return ranges

    def _pick_records(self, segment: Segment, records: RecordCursor) -> None:
        while self._at < self._stop:
            wanted: i64 = self._positions[self._at]
            while records.position < wanted:
                if not records.advance():
                    return
            if records.position == wanted:
                self._bytes_left -= records.stop - records.at
                self._use(segment, records)
            self._at += 1

    def _on_read(self) -> None:
        self._reader.status.notify_progress()
        self._read_next()
