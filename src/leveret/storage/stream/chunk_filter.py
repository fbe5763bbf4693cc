"""The Bloom filter of a chunk, by which a reader skips the chunks that it has no use for."""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

from leveret.storage.stream.chunk import HAS_UNFILTERED, Chunk

_MULTIPLIER: Final = 0x9E3779B97F4A7C15  # Spreads the CRCs of similar values over all the bits.


def _bits_of(value: bytes, size: int) -> tuple[int, int]:
    """Return the two bits that stand for a value in a filter of `size` bytes."""
    mixed = crc32(value) * _MULTIPLIER
    return (mixed >> 48 & 0xFFFF) % (8 * size), (mixed >> 32 & 0xFFFF) % (8 * size)


def encode_filter(values: Iterable[bytes], size: int) -> bytes:
    bloom = bytearray(size)
    for value in values:
        for bit in _bits_of(value, size):
            bloom[bit >> 3] |= 1 << (bit & 7)
    return bytes(bloom)


@final
class ChunkFilter:
    """Passes each chunk with a message of one of the `values`, and a few other chunks."""

    def __init__(self, values: list[bytes], match_unfiltered: bool) -> None:
        self._values = values
        self._match_unfiltered = match_unfiltered
        self._size: i64 = 0  # Of the filters that `_bits` is for.
        self._bits: list[tuple[int, int]] = []

    def matches(self, chunk: Chunk) -> bool:
        if self._match_unfiltered and chunk.flags & HAS_UNFILTERED:
            return True
        size = chunk.filter_size()
        if not size:
            return False
        if size != self._size:
            self._size, self._bits = size, list({_bits_of(each, size) for each in self._values})
        for first, second in self._bits:
            if _has_bit(chunk, first) and _has_bit(chunk, second):
                return True
        return False


def _has_bit(chunk: Chunk, bit: i64) -> bool:
    return i64(chunk.data[chunk.entries_end + (bit >> 3)]) >> (bit & 7) & 1 != 0
