"""Reads the records at scattered positions of a subqueue, with one read for many of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import Segment

if TYPE_CHECKING:
    from leveret.storage.segments.segment_list import SegmentList


def add_extent(ranges: list[tuple[i64, i64]], segment: Segment, extent: i64) -> i64:
    """Append an extent to ascending ranges, joining neighbours. Returns its length in bytes."""
    if ranges and ranges[-1][1] == extent:
        ranges[-1] = (ranges[-1][0], extent + 1)
    else:
        ranges.append((extent, extent + 1))
    return segment.extent_offset(extent + 1) - segment.extent_offset(extent)


@final
class PositionReader:
    """Calls `use` with the record of each position that is not settled, and then `ended`.

    Positions that ascend share their reads. One read of bounded size is in flight at a time, so
    other queues do not wait long. It stops early once the records add up to `bytes_max`.
    """

    def __init__(
        self,
        shelf: SegmentList,
        positions: list[int],
        bytes_max: i64,
        use: Callable[[Segment, RecordCursor], None],
        ended: Callable[[], None],
    ) -> None:
        self._shelf = shelf
        self._positions = positions
        self._bytes_left = bytes_max
        self._use = use
        self._ended = ended
        self._at: i64 = 0
        self._stop: i64 = 0  # The read in flight is for the positions from `_at` up to this index.

    def read_next(self) -> None:
        shelf, positions = self._shelf, self._positions
        self._at = self._stop
        while self._at < len(positions) and not shelf.flags(positions[self._at]):
            self._at += 1
        if self._at == len(positions) or self._bytes_left <= 0:
            self._ended()
            return
        segment = shelf.segment_of(positions[self._at])
        use = partial(self._pick, segment)
        shelf.read_extents(segment, self._plan(segment), use, self._read_ended)

    def _plan(self, segment: Segment) -> list[tuple[i64, i64]]:
        """The extents of the next read. Sets `_stop`."""
        ranges: list[tuple[i64, i64]] = []
        bytes_left: i64 = self._shelf.subqueue.backlog.store.limits.read_ahead_bytes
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

    def _pick(self, segment: Segment, records: RecordCursor) -> None:
        while self._at < self._stop:
            wanted: i64 = self._positions[self._at]
            while records.position < wanted:
                if not records.advance():
                    return
            if records.position == wanted:
                self._bytes_left -= records.stop - records.at
                self._use(segment, records)
            self._at += 1

    def _read_ended(self) -> None:
        self._shelf.subqueue.backlog.notify_progress()
        self.read_next()
