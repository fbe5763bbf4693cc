"""A segment's sparse index, which says where some of its chunks begin.

An index only saves reading. If it is damaged, a seek reads the segment from its start.
"""

import struct
from typing import Final

from librt.strings import read_i64_be
from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

ENTRY_BYTES: Final = 28
# Where each key is in an entry.
BY_OFFSET: Final = 0
BY_TIME: Final = 8

_FIELDS: Final = struct.Struct(">qqq")


def encode_entry(file_id: int, offset: int, timestamp_ms: int, position: int) -> bytes:
    fields = _FIELDS.pack(offset, timestamp_ms, position)
    return fields + crc32(fields, file_id & 0xFFFFFFFF).to_bytes(4, "big")


def is_valid_entry(index: bytes, at: i64, file_id: int) -> bool:
    checksum = crc32(index[at : at + _FIELDS.size], file_id & 0xFFFFFFFF)
    return index[at + _FIELDS.size : at + ENTRY_BYTES] == checksum.to_bytes(4, "big")


def find_entry(index: bytes, file_id: int, key: i64, bound: i64) -> tuple[int, int] | None:
    """Return the offset and position in the last entry whose key is below `bound`, if any."""
    found: tuple[int, int] | None = None
    low: i64 = 0
    high: i64 = len(index) // ENTRY_BYTES
    while low < high:
        middle = (low + high) >> 1
        at = middle * ENTRY_BYTES
        if is_valid_entry(index, at, file_id) and read_i64_be(index, at + key) < bound:
            offset, _, position = _FIELDS.unpack_from(index, at)
            found, low = (offset, position), middle + 1
        else:
            high = middle
    return found
