"""Writes AMQP 1.0 values straight into a buffer, each in its shortest encoding."""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_i64_le,
    write_i64_be,
    write_i64_le,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64, u8, u16, u32

from leveret.message.amqp10 import codes

_LOOP_BYTES_MAX: Final = 96  # Up to here, a loop copies faster than a slice is allocated.


def write_byte(out: BytesWriter, byte: i64) -> None:
    """Write a format code, or any other single byte."""
    out.append(u8(byte & 0xFF))


def write_slice(out: BytesWriter, data: bytes, at: i64, end: i64) -> None:
    """Write `data[at:end]` as it is."""
    if end - at > _LOOP_BYTES_MAX:
        out.write(data[at:end])
        return
    while at + 8 <= end:
        write_i64_le(out, read_i64_le(data, at))
        at += 8
    while at < end:
        write_byte(out, data[at])
        at += 1


def write_null(out: BytesWriter) -> None:
    write_byte(out, codes.NULL)


def write_boolean(out: BytesWriter, value: bool) -> None:
    if value:
        write_byte(out, codes.TRUE)
    else:
        write_byte(out, codes.FALSE)


def write_ubyte(out: BytesWriter, number: i64) -> None:
    write_u16_be(out, u16(codes.UBYTE << 8 | number))


def write_uint(out: BytesWriter, number: i64) -> None:
    if number > 0xFF:
        write_byte(out, codes.UINT)
        write_u32_be(out, u32(number))
    elif number:
        write_u16_be(out, u16(codes.SMALL_UINT << 8 | number))
    else:
        write_byte(out, codes.UINT0)


def write_ulong(out: BytesWriter, number: i64) -> None:
    if number > 0xFF:
        write_byte(out, codes.ULONG)
        write_i64_be(out, number)
    elif number:
        write_u16_be(out, u16(codes.SMALL_ULONG << 8 | number))
    else:
        write_byte(out, codes.ULONG0)


def write_timestamp(out: BytesWriter, ms: i64) -> None:
    write_byte(out, codes.TIMESTAMP)
    write_i64_be(out, ms)


def write_size(out: BytesWriter, code: i64, size: i64) -> None:
    """Begin a value of `size` bytes. `code` is `BINARY8`, `STRING8` or `SYMBOL8`."""
    if size <= 0xFF:
        write_u16_be(out, u16(code << 8 | size))
    else:
        write_byte(out, code | codes.WIDE)
        write_u32_be(out, u32(size))


def write_binary(out: BytesWriter, value: bytes) -> None:
    write_size(out, codes.BINARY8, len(value))
    out.write(value)


def write_string(out: BytesWriter, utf8: bytes) -> None:
    write_size(out, codes.STRING8, len(utf8))
    out.write(utf8)


def write_descriptor(out: BytesWriter, descriptor: i64) -> None:
    """Begin a described value. Its value must follow."""
    write_byte(out, codes.DESCRIBED)
    write_ulong(out, descriptor)


def begin_compound(out: BytesWriter, code: i64) -> i64:
    """Begin a list or a map, and return its offset for `end_compound`.

    With `LIST8` or `MAP8`, the caller must know that the items take less than 255 bytes.
    """
    start = i64(len(out))
    write_byte(out, code)
    if code & codes.WIDE:
        write_i64_be(out, 0)
    else:
        write_u16_be(out, 0)
    return start


def end_compound(out: BytesWriter, start: i64, count: i64) -> None:
    """Fill in the size and the number of items. A map's keys count too."""
    if i64(out[start]) & codes.WIDE:
        patch_u32(out, start + 1, i64(len(out)) - start - 5)
        patch_u32(out, start + 5, count)
    else:
        out[start + 1] = u8(i64(len(out)) - start - 2)
        out[start + 2] = u8(count)


def patch_u32(out: BytesWriter, at: i64, number: i64) -> None:
    """Overwrite four bytes that were written before."""
    out[at] = u8(number >> 24 & 0xFF)
    out[at + 1] = u8(number >> 16 & 0xFF)
    out[at + 2] = u8(number >> 8 & 0xFF)
    out[at + 3] = u8(number & 0xFF)
