"""Reads a segment's file ahead of a reader, within one budget of memory for all readers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.storage.errors import DamageError
from leveret.storage.reader import DiskReader, ReadRequest
from leveret.storage.stream.chunk import HEADER_BYTES, Chunk, has_valid_header, stored_size
from leveret.storage.stream.segment import StreamSegment

_FIRST_READ_BYTES: Final = 96 << 10  # Enough for most seeks, given the steps of the index.
_READ_BYTES_MAX: Final = 2 << 20


@final
class ReadBudget:
    """Takes back what was read longest ago, so that readers that have paused hold no memory."""

    def __init__(self, reader: DiskReader, bytes_max: i64) -> None:
        self.reader = reader
        self._bytes_max = bytes_max
        self._used: i64 = 0
        self._held: dict[ReadAhead, int] = {}  # In order of their last read.
        self.reads_waiting: i64 = 0

    def share(self) -> i64:
        """Return the size of read at which all readers can hold two, with room to spare."""
        return self._bytes_max // (4 * (len(self._held) + self.reads_waiting + 1))

    def hold(self, holder: ReadAhead, size: i64) -> None:
        """Record how much a reader now holds."""
        self._used += size - self._held.pop(holder, 0)
        while self._used > self._bytes_max and self._held:
            next(iter(self._held)).clear()
        if size:
            self._held[holder] = size


@final
class ReadAhead:
    """The piece of a file that one reader is in, and the piece after it."""

    def __init__(
        self,
        budget: ReadBudget,
        on_read: Callable[[], None],
        on_failure: Callable[[StreamSegment, DamageError], None],
    ) -> None:
        self._budget = budget
        self._on_read = on_read
        self._on_failure = on_failure
        self._segment: StreamSegment | None = None
        self._data = self._next_data = b""
        self._position: i64 = 0
        self._next_position: i64 = 0
        self._read_bytes: i64 = _FIRST_READ_BYTES
        self._pieces_used: i64 = 0  # In a row, without being taken back.
        self._needed_bytes: i64 = 0  # The size of a chunk that did not fit in the last piece.
        self._is_reading = self._is_closed = False
        self.verified_position: i64 = -1  # Of the last chunk whose entries were checked.

    def clear(self) -> None:
        self._segment, self._data, self._next_data = None, b"", b""
        self._read_bytes, self._pieces_used = _FIRST_READ_BYTES, 0
        self._budget.hold(self, 0)

    def close(self) -> None:
        """Give the memory back, and ignore any read that is under way."""
        self.clear()
        self._is_closed = True

    def chunk_at(self, segment: StreamSegment, position: i64) -> Chunk | None:
        """Return the chunk there, with its entries unchecked, or else start to read it.

        Raises `DamageError` if its header or trailer is bad.
        """
        if segment is not self._segment:
            self._segment, self._data, self._next_data = segment, b"", b""
        elif position == self._next_position and len(self._next_data):
            self._take_next_piece(segment)
        data, at = self._data, position - self._position
        if at >= 0 and at + HEADER_BYTES <= len(data):
            size = stored_size(data, at)
            if not has_valid_header(data, at) or position + size > segment.length:
                raise DamageError(segment.name(), position, "a chunk's header fails its checksum")
            if at + size <= len(data):
                chunk = Chunk(data, at)
                if not chunk.has_valid_trailer():
                    raise DamageError(segment.name(), position, "a chunk fails its checksum")
                return chunk
            self._needed_bytes = size
        self._read(segment, position)
        return None

    def _take_next_piece(self, segment: StreamSegment) -> None:
        data = self._data = self._next_data
        self._position, self._next_data = self._next_position, b""
        self.verified_position = -1
        self._pieces_used += 1
        if self._pieces_used < 2:  # A seek alone needs no more.
            return
        self._read_bytes = min(2 * self._read_bytes, _READ_BYTES_MAX)
        # These sizes are not checked yet. A wrong one only wastes a read.
        at: i64 = 0
        while at + HEADER_BYTES <= len(data) and at + stored_size(data, at) <= len(data):
            at += stored_size(data, at)
        if at and self._position + at < segment.written:
            if has_valid_header(data, at):
                self._needed_bytes = stored_size(data, at)
            if self._needed_bytes <= self._budget.share():
                self._read(segment, self._position + at)

    def _read(self, segment: StreamSegment, position: i64) -> None:
        if self._is_reading:
            return
        self._is_reading = True
        size = max(min(self._read_bytes, self._budget.share()), self._needed_bytes + HEADER_BYTES)
        size = min(size, segment.written - position)
        self._needed_bytes = 0
        self._budget.reads_waiting += 1
        use = partial(self._on_data, segment, position, size)
        fail = partial(self._on_error, segment)
        self._budget.reader.submit(ReadRequest(segment.name(), [(position, size)], use, fail))

    def _on_data(
        self, segment: StreamSegment, position: int, size: int, pieces: list[bytes]
    ) -> None:
        data = pieces[0]
        if len(data) < size and not _has_whole_chunk(data):
            raise DamageError(segment.name(), position + len(data), "it is cut short")
        self._end_read()
        if self._is_closed:
            return
        if segment is self._segment or self._segment is None:
            self._segment, self._next_position, self._next_data = segment, position, data
            self._budget.hold(self, len(self._data) + len(data))
        self._on_read()

    def _on_error(self, segment: StreamSegment, damage: DamageError) -> None:
        self._end_read()
        if not self._is_closed:
            self._on_failure(segment, damage)

    def _end_read(self) -> None:
        self._is_reading = False
        self._budget.reads_waiting -= 1


def _has_whole_chunk(data: bytes) -> bool:
    return len(data) >= HEADER_BYTES and stored_size(data, 0) <= len(data)
