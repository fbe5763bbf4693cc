"""Reads a queue's segments off the loop, and tells the queue when a read ends or finds damage."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.storage.errors import DamageError
from leveret.storage.reader import DiskReader, ReadRequest
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import Segment

ExtentRanges = list[tuple[i64, i64]]  # Ascending: each range's first extent, and the one after it.


class ReadStatus:
    """What the reads of one queue's segments have found, and who waits for them."""

    def __init__(self) -> None:
        self.damage: DamageError | None = None
        self.on_progress: Callable[[], None] = do_nothing  # Called when a read ends or fails.
        self.on_damage: Callable[[], None] = do_nothing
        self._next_progress: Future | None = None

    def next_progress(self) -> Future:
        """Return a future that is done when the next read ends."""
        if self._next_progress is None:
            self._next_progress = Future()
        return self._next_progress

    def notify_progress(self) -> None:
        self.on_progress()
        self.wake_readers()

    def wake_readers(self) -> None:
        """Resume whoever awaits `next_progress`."""
        awaited, self._next_progress = self._next_progress, None
        if awaited is not None:
            awaited.resolve()

    def report_damage(self, damage: DamageError) -> None:
        """Record the first damage found, which stops the queue's deliveries."""
        if self.damage is None:
            self.damage = damage
            self.on_damage()
            self.notify_progress()


@final
class SegmentReader:
    """Reads parts of one queue's segments, and passes their records to a `use` callback.

    A read's future succeeds even if the segment was removed or is damaged, and `use` was never
    called. So whoever awaits it must check again what is still missing.
    """

    def __init__(self, disk_reader: DiskReader, status: ReadStatus) -> None:
        self._disk_reader = disk_reader
        self.status = status

    def read_extents(
        self, segment: Segment, ranges: ExtentRanges, use: Callable[[RecordCursor], None]
    ) -> Future:
        """Read ranges of extents, and call `use` once for each range."""
        ended = Future()
        self._disk_reader.submit(self._request(segment, ranges, use, ended))
        return ended

    def read_from(
        self, segment: Segment, slot: i64, size: i64, use: Callable[[RecordCursor], None]
    ) -> Future:
        """Read about `size` bytes of records, which may begin before `slot`."""
        first = segment.extent_of(slot)
        end, offset_max = first + 1, segment.extent_offset(first) + size
        while end < segment.extent_count() and segment.extent_offset(end) < offset_max:
            end += 1
        return self.read_extents(segment, [(first, end)], use)

    def read_whole(self, segment: Segment, use: Callable[[RecordCursor], None]) -> Future:
        """Read the whole segment at low priority."""
        ended, whole = Future(), [(i64(0), segment.extent_count())]
        self._disk_reader.submit_background(self._request(segment, whole, use, ended))
        return ended

    def _request(
        self,
        segment: Segment,
        extents: ExtentRanges,
        use: Callable[[RecordCursor], None],
        ended: Future,
    ) -> ReadRequest:
        file_id, status = segment.file_id, self.status
        ranges: list[tuple[int, int]] = []
        for first, end in extents:
            offset = segment.extent_offset(first)
            ranges.append((offset, segment.extent_offset(end) - offset))

        def succeed(pieces: list[bytes]) -> None:
            for (offset, length), data in zip(ranges, pieces, strict=True):
                if segment.live:
                    use(RecordCursor(file_id, offset, length, data))
            ended.resolve()

        def fail(damage: DamageError) -> None:
            # The file of a drained or rewritten segment is removed, which is not damage.
            if segment.live and segment.file_id == file_id:
                status.report_damage(damage)
            ended.resolve()

        return ReadRequest(segment.name(), ranges, succeed, fail)


def add_extent(ranges: ExtentRanges, segment: Segment, extent: i64) -> i64:
    """Append an extent to `ranges`, joining neighbours. Return the extent's length in bytes."""
    if ranges and ranges[-1][1] == extent:
        ranges[-1] = (ranges[-1][0], extent + 1)
    else:
        ranges.append((extent, extent + 1))
    return segment.extent_offset(extent + 1) - segment.extent_offset(extent)
