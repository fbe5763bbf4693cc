"""Converts single values between AMQP 1.0's types and those of a 0-9-1 field table."""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_i8,
    read_i64_be,
    read_u32_be,
    write_f64_be,
    write_i32_be,
    write_i64_be,
    write_u32_be,
)
from mypy_extensions import i32, i64, u32

from leveret.message.amqp10 import codes
from leveret.message.amqp10.reading import (
    check,
    content_end,
    content_start,
    first_item,
    has_content,
    is_ascii,
    is_binary,
    is_map,
    is_utf8,
    read_size,
    size_width,
    skip,
    skip_content,
    skip_descriptors,
)
from leveret.message.amqp10.writing import (
    begin_compound,
    end_compound,
    patch_u32,
    write_boolean,
    write_byte,
    write_null,
    write_size,
    write_slice,
    write_timestamp,
)
from leveret.message.properties import SHORT_BYTES_MAX
from leveret.message.table import Fields, skip_value, split_table

UUID_PREFIX: Final = b"urn:uuid:"
UUID_TEXT_BYTES: Final = 45
SECONDS_MAX: Final = ((1 << 63) - 1) // 1000
TTL_MS_MAX: Final = 0xFFFFFFFF  # A `ttl` is a uint.

_HEX: Final = b"0123456789abcdef"
_EMPTY_ELEMENTS_MAX: Final = 16  # An array with more elements that take no bytes is left out.
_DEPTH_MAX: Final = 24  # Leaves room below `reading.DEPTH_MAX` for the section around a value.
# The types whose bytes are the same in both protocols.
_LETTERS: Final = b"BbusiIlfd"
_CODES: Final = b"\x50\x51\x60\x61\x70\x71\x81\x72\x82"
_LETTER_OF: Final = bytes(_LETTERS[_CODES.find(c)] if c in _CODES else 0 for c in range(256))
_CODE_OF: Final = bytes(_CODES[_LETTERS.find(c)] if c in _LETTERS else 0 for c in range(256))


def write_field(out: BytesWriter, data: bytes, at: i64, end: i64) -> bool:
    """Write a checked 1.0 value as a table's value, or else write void and return False."""
    if data[at] == codes.DESCRIBED:
        at = skip_descriptors(data, at, end)
    return _write_field(out, data, data[at], at + 1, end)


def _write_field(out: BytesWriter, data: bytes, code: i64, at: i64, end: i64) -> bool:
    letter: i64 = _LETTER_OF[code]
    if letter:
        write_byte(out, letter)
        write_slice(out, data, at, end)
    elif has_content(code):
        at += size_width(code)
        write_byte(out, ord("x") if is_binary(code) else ord("S"))
        write_u32_be(out, u32(end - at))
        write_slice(out, data, at, end)
    elif code >= codes.LIST8:
        return _write_compound_field(out, data, code, at, end)
    elif code <= codes.BOOLEAN:
        _write_small_field(out, data, code, at)
    else:
        return _write_other_field(out, data, code, at, end)
    return True


def _write_small_field(out: BytesWriter, data: bytes, code: i64, at: i64) -> None:
    if code == codes.SMALL_LONG:
        write_long_field(out, i64(read_i8(data, at)))
    elif code == codes.SMALL_INT:
        write_byte(out, ord("I"))
        write_i32_be(out, i32(i64(read_i8(data, at))))
    elif code == codes.SMALL_ULONG:
        write_long_field(out, data[at])
    elif code == codes.SMALL_UINT:
        write_byte(out, ord("i"))
        write_u32_be(out, u32(data[at]))
    elif code == codes.TRUE or (code == codes.BOOLEAN and data[at] != 0):
        out.write(b"t\x01")
    elif code == codes.FALSE or code == codes.BOOLEAN:
        out.write(b"t\x00")
    elif code == codes.UINT0:
        out.write(b"i\x00\x00\x00\x00")
    elif code == codes.ULONG0:
        write_long_field(out, 0)
    elif code == codes.LIST0:
        out.write(b"A\x00\x00\x00\x00")
    else:
        write_byte(out, ord("V"))


def _write_other_field(out: BytesWriter, data: bytes, code: i64, at: i64, end: i64) -> bool:
    if code == codes.ULONG and data[at] < 0x80:
        write_long_field(out, read_i64_be(data, at))
    elif code == codes.ULONG:
        write_text_field(out, b"%d" % int.from_bytes(data[at:end], "big"))
    elif code == codes.TIMESTAMP and data[at] < 0x80:
        write_byte(out, ord("T"))
        write_i64_be(out, read_i64_be(data, at) // 1000)
    elif code == codes.UUID:
        write_byte(out, ord("S"))
        write_u32_be(out, u32(UUID_TEXT_BYTES))
        write_uuid_text(out, data, at)
    elif code == codes.CHAR:
        write_text_field(out, data[at:end].decode("utf-32-be").encode())
    else:
        write_byte(out, ord("V"))
        return False
    return True


def _write_compound_field(out: BytesWriter, data: bytes, code: i64, at: i64, end: i64) -> bool:
    count = read_size(data, at + size_width(code), size_width(code))
    at += 2 * size_width(code)
    if count > end - at + _EMPTY_ELEMENTS_MAX:
        write_byte(out, ord("V"))
        return False
    write_byte(out, ord("F") if is_map(code) else ord("A"))
    start = i64(len(out))
    write_u32_be(out, 0)
    if code >= codes.ARRAY8:
        _write_elements(out, data, at, end, count)
    elif is_map(code):
        _write_pairs(out, data, at, end)
    else:
        while at < end:
            stop = skip(data, at, end)
            write_field(out, data, at, stop)
            at = stop
    patch_u32(out, start, i64(len(out)) - start - 4)
    return True


def _write_elements(out: BytesWriter, data: bytes, at: i64, end: i64, count: i64) -> None:
    if count:
        at = skip_descriptors(data, at, end) + 1
        code: i64 = data[at - 1]
        for _ in range(count):
            stop = skip_content(data, code, at, end)
            _write_field(out, data, code, at, stop)
            at = stop


def _write_pairs(out: BytesWriter, data: bytes, at: i64, end: i64) -> None:
    while at < end:
        value_at = skip(data, at, end)
        stop = skip(data, value_at, end)
        if write_short_string(out, data, at):
            write_field(out, data, value_at, stop)
        at = stop


def write_short_string(out: BytesWriter, data: bytes, at: i64) -> bool:
    """Write a binary, a string or a symbol as a short string, if it is one and it fits."""
    if at < 0 or not has_content(data[at]):
        return False
    start, end = content_start(data, at), content_end(data, at)
    if end - start > SHORT_BYTES_MAX:
        return False
    write_slice(out, data, start - 1, end)  # The last byte of its size is its whole size.
    return True


def write_long_field(out: BytesWriter, number: i64) -> None:
    write_byte(out, ord("l"))
    write_i64_be(out, number)


def write_text_field(out: BytesWriter, text: bytes) -> None:
    write_byte(out, ord("S"))
    write_u32_be(out, u32(i64(len(text))))
    out.write(text)


def write_uuid_text(out: BytesWriter, data: bytes, at: i64) -> None:
    """Write the 16 bytes at `at` as a URN."""
    out.write(UUID_PREFIX)
    for index in range(i64(16)):
        if 4 <= index <= 10 and not index & 1:
            write_byte(out, ord("-"))
        byte: i64 = data[at + index]
        write_byte(out, _HEX[byte >> 4])
        write_byte(out, _HEX[byte & 15])


def headers_of_annotations(encoded_map: bytes) -> Fields:
    """Return the `x-` annotations of an encoded map as headers."""
    end = check(encoded_map, 0, len(encoded_map), 0)
    table = BytesWriter()
    if is_map(encoded_map[0]):
        _write_pairs(table, encoded_map, first_item(encoded_map, 0), end)
    return {
        name: value for name, value in split_table(table.getvalue()).items() if name[:2] == "x-"
    }


def write_value(out: BytesWriter, table: bytes, at: i64, end: i64, depth: i64) -> bool:
    """Write a table's value in 1.0's encoding. Return whether `write_field` would restore it."""
    letter: i64 = table[at]
    code: i64 = _CODE_OF[letter]
    if code or letter == ord("L"):
        write_byte(out, code or codes.LONG)
        write_slice(out, table, at + 1, end)
        return code != 0
    if letter == ord("S"):
        return write_text(out, table, at + 5, end)
    if letter == ord("x"):
        write_size(out, codes.BINARY8, end - at - 5)
        write_slice(out, table, at + 5, end)
        return True
    if letter == ord("t"):
        write_boolean(out, table[at + 1] != 0)
        return table[at + 1] <= 1
    if letter == ord("T") and 0 <= read_i64_be(table, at + 1) <= SECONDS_MAX:
        write_timestamp(out, 1000 * read_i64_be(table, at + 1))
        return True
    if (letter == ord("A") or letter == ord("F")) and depth < _DEPTH_MAX:
        return _write_compound(out, table, at, end, depth + 1)
    if letter == ord("D"):
        write_byte(out, codes.DOUBLE)
        write_f64_be(out, float(f"{int(read_u32_be(table, at + 2))}e-{table[at + 1]}"))
        return False
    write_null(out)
    return letter == ord("V")


def write_text(out: BytesWriter, data: bytes, at: i64, end: i64) -> bool:
    """Write bytes as a string, or as a binary if they are not UTF-8. Return whether they are."""
    is_text = is_utf8(data, at, end)
    write_size(out, codes.STRING8 if is_text else codes.BINARY8, end - at)
    write_slice(out, data, at, end)
    return is_text


def write_short_text(out: BytesWriter, code: i64, data: bytes, at: i64) -> bool:
    """Write the short string at `at` as a `STRING8` or a `SYMBOL8`, but only if it is UTF-8."""
    end = at + 1 + data[at]
    if not is_utf8(data, at + 1, end):
        return False
    write_byte(out, code)
    write_slice(out, data, at, end)
    return True


def _write_key(out: BytesWriter, table: bytes, at: i64) -> bool:
    """Write a name as a symbol, or as a string if it is not ASCII."""
    if is_ascii(table, at + 1, at + 1 + table[at]):
        return write_short_text(out, codes.SYMBOL8, table, at)
    return write_short_text(out, codes.STRING8, table, at)


def _write_compound(out: BytesWriter, table: bytes, at: i64, end: i64, depth: i64) -> bool:
    has_names = table[at] == ord("F")
    start = begin_compound(out, codes.MAP32 if has_names else codes.LIST32)
    count: i64 = 0
    is_exact = True
    at += 5
    while at < end:
        value_at = at
        if has_names:
            value_at += 1 + table[at]
        stop = skip_value(table, value_at, end, 1)
        if has_names and not _write_key(out, table, at):
            is_exact = False
        else:
            count += 2 if has_names else 1
            is_exact = write_value(out, table, value_at, stop, depth) and is_exact
        at = stop
    end_compound(out, start, count)
    return is_exact
