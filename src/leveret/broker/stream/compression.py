"""Unpacks the sub-entries in which stream clients batch and compress their messages."""

import zlib
from typing import Final

from leveret.message.table import MalformedError

UNPACKED_BYTES_MAX: Final = 16 << 20

_GZIP: Final = 1
_SNAPPY: Final = 2
_LZ4: Final = 3
_ZSTD: Final = 4
_FRAMED_SNAPPY: Final = b"\xff\x06\x00\x00sNaPpY"


def unpack(codec: int, packed: bytes, size: int) -> bytes:
    """Return the records of a compressed sub-entry, which claims that they take `size` bytes.

    No more than that is ever allocated. Raise `MalformedError` if they cannot be had.
    """
    if size > UNPACKED_BYTES_MAX:
        raise MalformedError(f"it unpacks to {size} bytes, and the limit is {UNPACKED_BYTES_MAX}")
    if codec == _GZIP:
        return _gunzip(packed, size)
    import cramjam  # Most brokers never need it.

    if codec == _SNAPPY and packed.startswith(_FRAMED_SNAPPY):
        decompress_into = cramjam.snappy.decompress_into
    elif codec == _SNAPPY:
        decompress_into = cramjam.snappy.decompress_raw_into
    elif codec == _LZ4:
        decompress_into = cramjam.lz4.decompress_into
    elif codec == _ZSTD:
        decompress_into = cramjam.zstd.decompress_into
    else:
        raise MalformedError(f"its compression has the unknown code {codec}")
    records = bytearray(size)
    try:
        length = decompress_into(packed, records)
    except (cramjam.DecompressionError, OSError, ValueError) as error:
        raise MalformedError(f"it cannot be unpacked: {error}") from None
    return bytes(memoryview(records)[:length])


def _gunzip(packed: bytes, size: int) -> bytes:
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        records = unpacker.decompress(packed, size + 1)
    except zlib.error as error:
        raise MalformedError(f"it cannot be unpacked: {error}") from None
    if len(records) > size:
        raise MalformedError(f"it unpacks to more than the {size} bytes that it claims")
    return records
