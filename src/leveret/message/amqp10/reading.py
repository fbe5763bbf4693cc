"""Reads encoded AMQP 1.0 values in place, by their offsets, without building objects.

`skip` and `check` prove that a value lies within its bounds. The functions that take only `at`
must be given a value that one of them has passed.
"""

from typing import Final

from librt.strings import (
    read_i8,
    read_i16_be,
    read_i32_be,
    read_i64_be,
    read_i64_le,
    read_u16_be,
    read_u32_be,
)
from mypy_extensions import i64

from leveret.message.amqp10 import codes
from leveret.message.scan_cache import slice_equals
from leveret.message.table import MalformedError

DEPTH_MAX: Final = 32
ABSENT: Final = -1  # In place of an offset.
I64_MAX: Final = (1 << 63) - 1

# In `_WIDTHS`, besides the widths of fixed-width types.
_SIZED8: Final = 0xF1
_SIZED32: Final = 0xF4
_INVALID: Final = 0xFF
_CODES: Final = bytes.fromhex(
    "404142434445 50515253545556 6061 7071727374 8081828384 9498 a0a1a3 b0b1b3 c0c1 d0d1 e0 f0"
)
_BY_CATEGORY: Final = b"\xff\xff\xff\xff\x00\x01\x02\x04\x08\x10\xf1\xf4\xf1\xf4\xf1\xf4"
_WIDTHS: Final = bytes(_BY_CATEGORY[c >> 4] if c in _CODES else _INVALID for c in range(256))
_HIGH_BITS: Final = -0x7F7F7F7F7F7F7F80  # The top bit of each of eight bytes.


class DecodeError(MalformedError):
    """Bytes that are no valid AMQP 1.0 value or message: the condition `amqp:decode-error`."""

    pass


class TruncatedError(DecodeError):
    """A value that runs past the end of the bytes that should hold it."""

    pass


def truncated() -> TruncatedError:
    return TruncatedError("a value runs past the end of what holds it")


def wrong_type(expected: str, code: i64) -> DecodeError:
    return DecodeError(f"expected {expected}, got format code 0x{int(code):02x}")


def skip(data: bytes, at: i64, end: i64) -> i64:
    """Return the offset after the value at `at`. What is inside a compound value is not checked."""
    if at >= end:
        raise truncated()
    code: i64 = data[at]
    if code == codes.DESCRIBED:
        at = skip_descriptors(data, at, end)
        code = data[at]
    return skip_content(data, code, at + 1, end)


def skip_content(data: bytes, code: i64, at: i64, end: i64) -> i64:
    """Return the offset after a value of that format code, whose constructor ends at `at`."""
    width: i64 = _WIDTHS[code]
    if width < _SIZED8:
        at += width
    elif width == _SIZED8:
        at += 1
        if at <= end:
            at += i64(data[at - 1])
    elif width == _SIZED32:
        at += 4
        if at <= end:
            at += i64(read_u32_be(data, at - 4))
    else:
        raise DecodeError(f"unknown format code 0x{int(code):02x}")
    if at > end:
        raise truncated()
    return at


def skip_descriptors(data: bytes, at: i64, end: i64) -> i64:
    """Return the offset of a value's format code, after any descriptors."""
    waiting: i64 = 0  # Descriptors that have begun. One may itself be a described value.
    seen: i64 = 0
    while at < end:
        code: i64 = data[at]
        if code == codes.DESCRIBED:
            seen += 1
            check_depth(seen)
            waiting += 1
            at += 1
        elif waiting:
            waiting -= 1
            at = skip_content(data, code, at + 1, end)
        else:
            return at
    raise truncated()


def check(data: bytes, at: i64, end: i64, depth: i64) -> i64:
    """Validate the value at `at` and all inside it, and return the offset after it."""
    if at >= end:
        raise truncated()
    while data[at] == codes.DESCRIBED:
        depth += 1
        check_depth(depth)
        at = check(data, at + 1, end, depth)
        if at >= end:
            raise truncated()
    return _check_content(data, data[at], at + 1, end, depth)


def _check_content(data: bytes, code: i64, at: i64, end: i64, depth: i64) -> i64:
    stop = skip_content(data, code, at, end)
    if code < codes.BINARY8:
        if code == codes.BOOLEAN and data[at] > 1:
            raise DecodeError("a boolean is neither 0 nor 1")
        if code == codes.CHAR:
            point = i64(read_u32_be(data, at))
            if point > 0x10FFFF or 0xD800 <= point <= 0xDFFF:
                raise DecodeError("a char is no Unicode character")
    elif code >= codes.LIST8:
        _check_compound(data, code, at, stop, depth + 1)
    elif code & 1 and not is_utf8(data, at + size_width(code), stop):
        raise DecodeError("a string or a symbol is not UTF-8")
    return stop


def _check_compound(data: bytes, code: i64, at: i64, end: i64, depth: i64) -> None:
    check_depth(depth)
    width = size_width(code)
    if at + 2 * width > end:
        raise truncated()
    count = read_size(data, at + width, width)
    at += 2 * width
    if code >= codes.ARRAY8:
        at = _check_elements(data, at, end, count, depth)
    elif code & count & 1:
        raise DecodeError("a map has a key without a value")
    else:
        for _ in range(count):
            at = check(data, at, end, depth)
    if at != end:
        raise DecodeError("a list, map or array is longer than its items")


def _check_elements(data: bytes, at: i64, end: i64, count: i64, depth: i64) -> i64:
    if at == end and count == 0:
        return at  # Some clients write an empty array without a constructor.
    while at < end and data[at] == codes.DESCRIBED:
        depth += 1
        check_depth(depth)
        at = check(data, at + 1, end, depth)
    if at >= end:
        raise truncated()
    code: i64 = data[at]
    at += 1
    if _WIDTHS[code] == 0:
        return at  # Four billion such elements take no bytes, and so must take no time.
    if _WIDTHS[code] == _INVALID:
        raise wrong_type("the type of an array's elements", code)
    for _ in range(count):
        at = _check_content(data, code, at, end, depth)
    return at


def check_depth(depth: i64) -> None:
    if depth > DEPTH_MAX:
        raise DecodeError(f"values are nested more than {DEPTH_MAX} deep")


def is_ascii(data: bytes, at: i64, end: i64) -> bool:
    bits: i64 = 0
    while at + 8 <= end:
        bits |= read_i64_le(data, at)
        at += 8
    while at < end:
        bits |= i64(data[at])
        at += 1
    return bits & _HIGH_BITS == 0


def is_utf8(data: bytes, at: i64, end: i64) -> bool:
    if end - at <= 256 and is_ascii(data, at, end):
        return True
    try:
        data[at:end].decode()
    except UnicodeDecodeError:
        return False
    return True


def size_width(code: i64) -> i64:
    """Return how many bytes the size of a variable-width or compound value takes."""
    if code & codes.WIDE:
        return 4
    return 1


def read_size(data: bytes, at: i64, width: i64) -> i64:
    if width == 1:
        return i64(data[at])
    return i64(read_u32_be(data, at))


def is_string(code: i64) -> bool:
    return code | codes.WIDE == codes.STRING32


def is_symbol(code: i64) -> bool:
    return code | codes.WIDE == codes.SYMBOL32


def is_binary(code: i64) -> bool:
    return code | codes.WIDE == codes.BINARY32


def has_content(code: i64) -> bool:
    """Return whether a format code is that of a binary, a string or a symbol."""
    return codes.BINARY8 <= code <= codes.SYMBOL32


def is_list(code: i64) -> bool:
    return code | codes.WIDE == codes.LIST32 or code == codes.LIST0


def is_map(code: i64) -> bool:
    return code | codes.WIDE == codes.MAP32


def is_integer(code: i64) -> bool:
    if code <= codes.SMALL_LONG:
        return code >= codes.UINT0 and code != codes.LIST0
    return code >= codes.USHORT and code <= codes.LONG and code & 0xF <= 1


def content_start(data: bytes, at: i64) -> i64:
    """Return where the bytes of a binary, a string or a symbol begin."""
    return at + 1 + size_width(data[at])


def content_end(data: bytes, at: i64) -> i64:
    """Return where a binary, a string, a symbol, or a compound value with a size, ends."""
    width = size_width(data[at])
    return at + 1 + width + read_size(data, at + 1, width)


def content(data: bytes, at: i64) -> bytes:
    """Return the bytes of a binary, a string or a symbol."""
    return data[content_start(data, at) : content_end(data, at)]


def content_equals(data: bytes, at: i64, text: bytes) -> bool:
    """Return whether the value at `at` is a binary, a string or a symbol with those bytes."""
    if not has_content(data[at]):
        return False
    return slice_equals(data, content_start(data, at), content_end(data, at), text)


def read_integer(data: bytes, at: i64) -> i64:
    """Return an integer of any type, or a timestamp. A ulong is cut to `I64_MAX`."""
    code: i64 = data[at]
    if code == codes.SMALL_UINT or code == codes.SMALL_ULONG or code == codes.UBYTE:
        return i64(data[at + 1])
    if code == codes.UINT:
        return i64(read_u32_be(data, at + 1))
    if code == codes.UINT0 or code == codes.ULONG0:
        return 0
    if code == codes.SMALL_INT or code == codes.SMALL_LONG or code == codes.BYTE:
        return i64(read_i8(data, at + 1))
    if code == codes.LONG or code == codes.TIMESTAMP or code == codes.ULONG:
        number = read_i64_be(data, at + 1)
        if number < 0 and code == codes.ULONG:
            return I64_MAX
        return number
    if code == codes.INT:
        return i64(read_i32_be(data, at + 1))
    if code == codes.USHORT:
        return i64(read_u16_be(data, at + 1))
    if code == codes.SHORT:
        return i64(read_i16_be(data, at + 1))
    raise wrong_type("an integer", code)


def read_boolean(data: bytes, at: i64) -> bool:
    code: i64 = data[at]
    if code == codes.TRUE or code == codes.FALSE:
        return code == codes.TRUE
    if code == codes.BOOLEAN:
        return data[at + 1] != 0
    raise wrong_type("a boolean", code)


def read_descriptor(data: bytes, at: i64) -> i64:
    """Return the descriptor of a described value as its code, even if it is written as a symbol."""
    if data[at] != codes.DESCRIBED:
        raise wrong_type("a described value", data[at])
    code: i64 = data[at + 1]
    if code == codes.SMALL_ULONG:
        return i64(data[at + 2])
    if is_symbol(code):
        return i64(codes.DESCRIPTOR_CODES.get(content(data, at + 1), codes.UNKNOWN_DESCRIPTOR))
    if code == codes.ULONG or code == codes.ULONG0:
        return read_integer(data, at + 1)
    return codes.UNKNOWN_DESCRIPTOR


def item_count(data: bytes, at: i64) -> i64:
    """Return how many items a list or a map says that it has. A map's keys count too."""
    code: i64 = data[at]
    if code < codes.LIST8:
        return 0  # The empty list, or null.
    width = size_width(code)
    if read_size(data, at + 1, width) < width:
        raise truncated()
    return read_size(data, at + 1 + width, width)


def first_item(data: bytes, at: i64) -> i64:
    """Return where the items of a list or a map begin."""
    code: i64 = data[at]
    if code < codes.LIST8:
        return at + 1
    return at + 1 + 2 * size_width(code)


def list_item(data: bytes, at: i64, index: i64) -> i64:
    """Return the offset of an item of the list at `at`, or `ABSENT` if it is missing or null."""
    if at == ABSENT or index >= item_count(data, at):
        return ABSENT
    end = content_end(data, at)
    at = first_item(data, at)
    for _ in range(index):
        at = skip(data, at, end)
    skip(data, at, end)
    if data[at] == codes.NULL:
        return ABSENT
    return at


def map_value(data: bytes, at: i64, name: bytes) -> i64:
    """Return the offset of the value that the map at `at` has under a text key, or `ABSENT`."""
    if at == ABSENT or not is_map(data[at]):
        return ABSENT
    end = content_end(data, at)
    at = first_item(data, at)
    while at < end:
        value_at = skip(data, at, end)
        stop = skip(data, value_at, end)
        if content_equals(data, at, name):
            return value_at
        at = stop
    return ABSENT
