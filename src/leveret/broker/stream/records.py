"""Walks through the records of a chunk, into its sub-entries too."""

from typing import Final, final

from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.broker.stream.compression import unpack
from leveret.message.table import MalformedError
from leveret.storage.stream.chunk import SUB_ENTRY_HEADER_BYTES, Chunk

SUB_ENTRY: Final = 0x80  # In an entry's first byte.


@final
class Records:
    """A cursor over the messages of one chunk, which the stream protocol calls records.

    After `advance`, the record is `data[at:end]`, and has the offset `offset`.
    A sub-entry that cannot be unpacked is one record with a `problem`: all its bytes as they came.
    """

    def __init__(self, chunk: Chunk, from_offset: i64, wanted: set[bytes] | None) -> None:
        """Skip the records before an offset, and those whose filter value is not `wanted`."""
        self.chunk = chunk
        self.data = b""
        self.at: i64 = 0
        self.end: i64 = 0
        self.offset: i64 = 0
        self.next_offset: i64 = chunk.first_offset  # Every record before it has been passed.
        self.problem = ""
        self.unpacked_bytes: i64 = 0  # Rises with each sub-entry. The owner may reset it.
        self._from_offset = from_offset
        self._wanted = wanted
        self._filter_values = [] if wanted is None else chunk.filter_values()
        self._entry_at: i64 = chunk.entries_at
        self._entry_number: i64 = 0
        self._records_left: i64 = 0  # In the current sub-entry.

    def advance(self) -> bool:
        """Move to the next record. Return False at the end of the chunk."""
        while self._records_left:
            self._records_left -= 1
            self.at = self.end + 4
            self.end = self.at + i64(read_u32_be(self.data, self.end))
            if self._take_offsets(1):
                return True
        data = self.chunk.data
        if self.problem:
            self.problem = ""
        while self._entry_number < self.chunk.entry_count:
            at, is_wanted = self._entry_at, self._wanted is None or self._is_wanted()
            self._entry_number += 1
            if self.chunk.file is not None:
                return self._take_offsets(1) and is_wanted
            if data[at] & SUB_ENTRY:
                if self._enter_sub_entry(data, at, is_wanted):
                    return not self._records_left or self.advance()
                continue
            self._entry_at = at + 4 + i64(read_u32_be(data, at))
            if self._take_offsets(1) and is_wanted:
                self.data, self.at, self.end = data, at + 4, self._entry_at
                return True
        return False

    def _take_offsets(self, count: i64) -> bool:
        """Pass so many offsets, and return whether the last of them is to be read."""
        self.next_offset += count
        self.offset = self.next_offset - 1
        return self.offset >= self._from_offset

    def _is_wanted(self) -> bool:
        value = self._filter_values[self._entry_number] if self._filter_values else b""
        return self._wanted is not None and value in self._wanted

    def _enter_sub_entry(self, data: bytes, at: i64, is_wanted: bool) -> bool:
        """Unpack the sub-entry at `at`. Return False if it is skipped."""
        count, start = i64(read_u16_be(data, at + 1)), at + SUB_ENTRY_HEADER_BYTES
        self._entry_at = start + i64(read_u32_be(data, at + 7))
        if not is_wanted or not count or self.next_offset + count <= self._from_offset:
            self.next_offset += count
            return False
        codec, size = (data[at] >> 4) & 7, i64(read_u32_be(data, at + 3))
        self.data = data[start : self._entry_at]
        try:
            if codec:
                self.unpacked_bytes += size
                records = unpack(codec, self.data, size)
            else:
                records = self.data
            _require_whole(records, count)
        except MalformedError as error:
            self.problem = f"a batch of {count} messages cannot be read: {error}"
            self.at, self.end = 0, len(self.data)
            return self._take_offsets(count)
        self.data, self.end, self._records_left = records, 0, count
        return True


def _require_whole(records: bytes, count: i64) -> None:
    at: i64 = 0
    while count and at + 4 <= len(records):
        at += 4 + i64(read_u32_be(records, at))
        count -= 1
    if count or at > len(records):
        raise MalformedError("it has fewer whole messages than it claims")
