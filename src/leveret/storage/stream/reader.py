"""Reads a stream's chunks in order, from any offset or time."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.storage.errors import DamageError
from leveret.storage.reader import ReadRequest
from leveret.storage.stream.chunk import (
    ENTRIES_MAX,
    HAS_FILE,
    Chunk,
    merge,
    without_records_before,
)
from leveret.storage.stream.chunk_filter import ChunkFilter
from leveret.storage.stream.index import BY_OFFSET, BY_TIME, find_entry
from leveret.storage.stream.read_ahead import ReadAhead
from leveret.storage.stream.segment import LABEL_BYTES, StreamSegment
from leveret.storage.stream.state import LogState, UncommittedChunk

_SKIPS_PER_TURN: Final = 2048
_MERGED_BYTES_MAX: Final = 32 << 10  # A larger chunk gains too little to be worth the copy.
_MERGED_MS_MAX: Final = 1000  # Clients show a chunk's time as that of each of its messages.


@final
class LogReader:
    """Reads a log's chunks, from the one with `offset` or the first from `time_ms` on.

    When a call returns None, `on_ready` is called once there may be more, or `error` is set. That
    callback must only schedule work. What has left the log is skipped. A reader that `is_copy` is
    for replication: it gets the chunks as they are stored, and the uncommitted ones too.
    """

    def __init__(
        self,
        log: LogState,
        on_ready: Callable[[], None],
        *,
        offset: i64 = 0,
        time_ms: i64 = 0,
        chunk_filter: ChunkFilter | None = None,
        is_copy: bool = False,
    ) -> None:
        self._log = log
        self._on_ready = on_ready
        self._filter = chunk_filter
        self._is_copy = is_copy
        self.offset: i64 = max(offset, log.start_offset)  # The next one that is wanted.
        self._time_ms = time_ms
        if time_ms > log.committed_ms:
            self.offset, self._time_ms = max(self.offset, log.committed_offset), 0
        self.error: DamageError | None = None
        # The next chunk to look at. It may be before `offset`.
        self._segment: StreamSegment | None = None
        self._position: i64 = 0
        self._chunk_offset: i64 = 0
        self._chunk_size: i64 = 0  # These two are set by `peek`.
        self._chunk_end: i64 = 0
        self._read_ahead: ReadAhead | None = None
        self._is_seeking = False
        self._is_awaited = False
        self._is_closed = False

    def close(self) -> None:
        self._is_closed, self._on_ready, self._segment = True, do_nothing, None
        self._log.awaiting_commit.pop(self, None)
        self._log.awaiting_chunk.pop(self, None)
        self._stop_reading_ahead()

    def peek(self) -> Chunk | None:
        """Return the next chunk, and stay at it.

        The chunk may keep megabytes alive, so whoever pauses should drop it, and peek again.
        """
        if self.error is not None or self._is_seeking or self._is_closed:
            self._is_awaited = True
            return None
        try:
            chunk = self._find_next()
        except DamageError as damage:
            self._fail(damage)
            self._log.resources.scheduler.call_soon(self._wake)
            chunk = None
        self._is_awaited = chunk is None
        return chunk

    def advance(self) -> None:
        """Move past the chunk that `peek` has returned, unless the reader has already left it."""
        if self._chunk_size:
            self._position += self._chunk_size
            self._chunk_offset, self._chunk_size = self._chunk_end, 0
            self.offset = max(self.offset, self._chunk_end)

    def next(self) -> Chunk | None:
        """Return the next chunk, and move past it."""
        chunk = self.peek()
        if chunk is not None:
            self.advance()
        return chunk

    def next_wire(self, bytes_max: i64) -> Chunk | None:
        """Return the next chunk, joined with those after it if they are small and at hand."""
        first = self.next()
        if first is None or first.file is not None:
            return first
        chunks = [first]
        size, entry_count = first.entries_end - first.wire_at, first.entry_count
        bytes_max = min(bytes_max, _MERGED_BYTES_MAX)
        while size < bytes_max:
            chunk = self.peek()
            if chunk is None or chunk.file is not None:
                break
            size += chunk.entries_end - chunk.entries_at
            entry_count += chunk.entry_count
            is_adjacent = chunk.first_offset == chunks[-1].end_offset
            is_near = is_adjacent and chunk.timestamp_ms - first.timestamp_ms <= _MERGED_MS_MAX
            if size > bytes_max or entry_count > ENTRIES_MAX or not is_near:
                break
            chunks.append(chunk)
            self.advance()
        return first if len(chunks) == 1 else merge(chunks)

    def _find_next(self) -> Chunk | None:
        log = self._log
        if self.offset < log.start_offset:
            self.offset, self._segment, self._chunk_size = log.start_offset, None, 0
        oldest_ms = self._time_ms
        max_age_ms = log.options.max_age_ms
        if max_age_ms is not None and not self._is_copy:
            oldest_ms = max(oldest_ms, i64(max(log.resources.scheduler.wall_ms() - max_age_ms, 0)))
        for _ in range(_SKIPS_PER_TURN):
            if self.offset >= self._end_offset():
                self._wait_at_end()
                return None
            segment = self._segment
            if segment is None or segment.is_removed or self._position >= segment.length:
                if not self._seek(oldest_ms):
                    return None
                continue
            chunk = segment.recent.get(self._position)
            is_verified = chunk is not None
            if chunk is None:
                chunk = self._read(segment)
                if chunk is None:
                    return None
            self._chunk_size, self._chunk_end = chunk.size, chunk.end_offset
            if self._wants(chunk, oldest_ms):
                if not is_verified:
                    self._verify(segment, chunk)
                self.offset = max(self.offset, chunk.first_offset)
                if chunk.first_offset < log.start_offset and not self._is_copy:
                    return without_records_before(chunk, log.start_offset)
                return chunk
            self.advance()
        log.resources.scheduler.call_soon(self._wake)
        return None

    def _end_offset(self) -> i64:
        return self._log.sealed_offset if self._is_copy else self._log.committed_offset

    def _wait_at_end(self) -> None:
        log = self._log
        self._stop_reading_ahead()
        (log.awaiting_chunk if self._is_copy else log.awaiting_commit)[self] = self._wake
        if self._segment is None and log.segments:
            self._go_to_end(log.segments[-1])

    def _wants(self, chunk: Chunk, oldest_ms: i64) -> bool:
        return (
            chunk.end_offset > self.offset
            and chunk.timestamp_ms >= oldest_ms
            and (self._filter is None or self._filter.matches(chunk))
        )

    # Reading from disk

    def _read(self, segment: StreamSegment) -> Chunk | None:
        if self._read_ahead is None:
            budget = self._log.resources.read_budget
            self._read_ahead = ReadAhead(budget, self._wake, self._on_read_failed)
        chunk = self._read_ahead.chunk_at(segment, self._position)
        if chunk is not None and chunk.first_offset != self._chunk_offset:
            raise DamageError(segment.name(), self._position, "a chunk is out of place")
        return chunk

    def _verify(self, segment: StreamSegment, chunk: Chunk) -> None:
        read_ahead = self._read_ahead
        assert read_ahead is not None
        if read_ahead.verified_position != self._position and not chunk.has_valid_entries():
            raise DamageError(segment.name(), self._position, "a chunk fails its checksum")
        read_ahead.verified_position = self._position
        if chunk.flags & HAS_FILE:
            chunk.file = segment.bodies[chunk.first_offset]

    def _stop_reading_ahead(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()
            self._read_ahead = None

    def _on_read_failed(self, segment: StreamSegment, damage: DamageError) -> None:
        if not segment.is_removed:
            self._fail(damage)
        self._wake()

    def _fail(self, damage: DamageError) -> None:
        self.error = damage
        self._stop_reading_ahead()
        self._log.report_damage(damage)

    def _wake(self) -> None:
        if self._is_awaited:
            self._is_awaited = False
            self._on_ready()

    # Seeking

    def _seek(self, oldest_ms: i64) -> bool:
        """Go to a chunk shortly before the wanted one. Return False if that takes a read."""
        log = self._log
        number = max(
            bisect_left(log.segments, self.offset + 1, key=_end_offset),
            bisect_left(log.segments, oldest_ms, key=_last_ms),
        )
        if number == len(log.segments) or log.segments[number].first_offset >= self._end_offset():
            self.offset, self._segment = self._end_offset(), None
            return True
        segment = self._segment = log.segments[number]
        self._chunk_offset, self._position = segment.first_offset, LABEL_BYTES
        self.offset = max(self.offset, segment.first_offset)
        if segment is log.segments[-1] and self._go_to_recent(segment):
            return True
        is_at_first = self.offset <= segment.first_offset and oldest_ms <= segment.first_ms
        if is_at_first or self._use_index(segment, oldest_ms, segment.unwritten_index):
            return True
        if not segment.index_length:
            return True
        self._is_seeking = True
        use = partial(self._on_index_read, segment, oldest_ms)
        ranges = [(0, int(segment.index_length))]
        log.resources.reader.submit(ReadRequest(segment.index_name(), ranges, use, self._end_seek))
        return False

    def _go_to_end(self, segment: StreamSegment) -> None:
        """Go to where the next chunk will be, so that following a log takes no read."""
        if self.offset >= segment.end_offset and not self._log.uncommitted:
            self._segment = segment
            self._chunk_offset, self._position = segment.end_offset, segment.length
        else:
            self._go_to_recent(segment)

    def _go_to_recent(self, segment: StreamSegment) -> bool:
        """Go to the uncommitted chunk that begins at `offset`. Return whether there is one."""
        uncommitted = self._log.uncommitted
        number = bisect_left(uncommitted, self.offset, key=_first_offset)
        if number == len(uncommitted) or self.offset < segment.first_offset:
            return False
        if uncommitted[number].first_offset != self.offset or (number and not self._is_copy):
            return False
        self._segment = segment
        self._chunk_offset, self._position = self.offset, uncommitted[number].position
        return True

    def _use_index(self, segment: StreamSegment, oldest_ms: i64, index: bytes) -> bool:
        """Move on to the best of an index's entries, and return whether there was one."""
        before = self._position
        for key, bound in ((BY_OFFSET, int(self.offset) + 1), (BY_TIME, int(oldest_ms))):
            entry = find_entry(index, segment.file_id, key, bound)
            # An entry may be for a chunk that has been cut off, or may yet be.
            is_usable = entry is not None and entry[0] < self._log.committed_offset
            if entry is not None and is_usable and self._position < entry[1] < segment.length:
                self._chunk_offset, self._position = entry
        return self._position > before

    def _on_index_read(self, segment: StreamSegment, oldest_ms: int, pieces: list[bytes]) -> None:
        self._use_index(segment, oldest_ms, pieces[0])
        self._end_seek(None)

    def _end_seek(self, _damage: DamageError | None) -> None:
        self._is_seeking = False
        self._wake()


async def find_offset(log: LogState, time_ms: i64) -> int:
    """Return the first offset from a time on. A seek that meets damage ends where that begins."""
    wakes = [Future()]
    reader = LogReader(log, lambda: wakes[-1].resolve(), time_ms=time_ms)
    while reader.peek() is None and reader.error is None and reader.offset < log.committed_offset:
        await wakes[-1]
        wakes.append(Future())
    reader.close()
    return reader.offset


def _first_offset(chunk: UncommittedChunk) -> int:
    return chunk.first_offset


def _end_offset(segment: StreamSegment) -> int:
    return segment.end_offset


def _last_ms(segment: StreamSegment) -> int:
    return segment.last_ms
