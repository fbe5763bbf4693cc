"""Cuts a chunk into smaller ones, for a client that must not or cannot get all of it at once."""

from struct import pack
from typing import final

from librt.strings import read_i32_be, read_i64_be, read_u16_be, read_u32_be
from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

from leveret.protocols.stream.codec.published import BATCH_HEADER_BYTES
from leveret.storage.stream.chunk import WIRE_HEADER_BYTES


@final
class ChunkPieces:
    """The entries of one chunk that have yet to be sent. `offset` is that of the first of them."""

    def __init__(self, data: bytes, at: i64, end: i64, wanted: i64) -> None:
        """Take the chunk that is in `data`, from the entry that holds the offset `wanted`."""
        self.data = data
        self.offset = read_i64_be(data, at + 24)
        self._kind = data[at : at + 2]
        self._time_and_epoch = data[at + 8 : at + 24]
        self._at = at + WIRE_HEADER_BYTES
        self._end = end
        self._index: i64 = 0  # Of the entry at `_at`.
        while self._at < end and self.offset + self._entry_messages() <= wanted:
            self._skip_entry()

    def keep_entries(self, first: i64, end: i64) -> None:
        """Leave out the chunk's entries before the index `first`, and those from `end` on."""
        while self._index < first:
            self._skip_entry()
        at, offset, index = self._at, self.offset, self._index
        while self._index < end:
            self._skip_entry()
        self._end, self._at, self.offset, self._index = self._at, at, offset, index

    def is_empty(self) -> bool:
        return self._at >= self._end

    def take(self, bytes_max: i64, count_max: i64) -> bytes:
        """Return a chunk of the next entries. It exceeds `bytes_max` only if one entry does.

        It ends with the entry that brings it to `count_max` messages.
        """
        start, first_offset = self._at, self.offset
        stop = min(self._end, start + bytes_max - WIRE_HEADER_BYTES)
        count: i64 = 0
        while count == 0 or (self._at < stop and self._at + self._entry_bytes() <= stop):
            self._skip_entry()
            count += 1
            if self.offset - first_offset >= count_max:
                break
        entries = self.data[start : self._at]
        sizes = pack(">HI", count, self.offset - first_offset)
        place = pack(">QIIQ", first_offset, crc32(entries), len(entries), 0)
        return b"".join([self._kind, sizes, self._time_and_epoch, place, entries])

    def _entry_messages(self) -> i64:
        return i64(read_u16_be(self.data, self._at + 1)) if self.data[self._at] & 0x80 else i64(1)

    def _entry_bytes(self) -> i64:
        size = i64(read_i32_be(self.data, self._at))
        if size >= 0:
            return 4 + size
        return BATCH_HEADER_BYTES + i64(read_u32_be(self.data, self._at + 7))

    def _skip_entry(self) -> None:
        self.offset += self._entry_messages()
        self._at += self._entry_bytes()
        self._index += 1
