"""AMQP field tables, with the type letters that RabbitMQ uses.

A table is passed around as its encoded fields, without the leading length. `split_table` leaves
each value encoded, letter included, so that a table can be edited and its other values stay
exactly as they arrived.
"""

import struct
from decimal import Decimal
from typing import Final, final

from librt.strings import read_u32_be
from mypy_extensions import i64

NESTING_MAX: Final = 64

Fields = dict[str, bytes]  # Encoded values, by name.

_NUMBERS: Final = {
    ord(letter): struct.Struct(">" + code)
    for letter, code in zip("bsIlLBuifdT", "bhiqqBHIfdQ", strict=True)
}
_TYPE_NAMES: Final = {
    "t": "bool", "V": "void", "b": "byte", "s": "short", "I": "signedint", "l": "long",
    "L": "long", "B": "unsignedbyte", "u": "unsignedshort", "i": "unsignedint", "f": "float",
    "d": "double", "D": "decimal", "T": "timestamp", "S": "longstr", "x": "binary",
    "A": "array", "F": "table",
}  # fmt: skip

_SIZED: Final = 0xFE  # In `_WIDTHS`: the value has a 32-bit length first.
_UNKNOWN: Final = 0xFF
_TABLE: Final = 0x46
_ARRAY: Final = 0x41


def _width(letter: int) -> int:
    if letter in _NUMBERS:
        return _NUMBERS[letter].size
    return _SIZED if letter in b"SxAF" else {"V": 0, "t": 1, "D": 5}.get(chr(letter), _UNKNOWN)


_WIDTHS: Final = bytes(_width(letter) for letter in range(256))


class MalformedError(Exception):
    """Bytes that do not follow the grammar."""


class UnknownTypeError(MalformedError):
    """A field has a type letter that is not known."""

    pass


@final
class Timestamp:
    """A field of the timestamp type, in seconds since the epoch."""

    def __init__(self, seconds: int) -> None:
        self.seconds = seconds

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timestamp) and other.seconds == self.seconds

    def __repr__(self) -> str:
        return f"Timestamp({self.seconds})"


def skip_value(data: bytes, at: i64, end: i64, depth: i64) -> i64:
    """Validate the value whose type letter is at `at`, and return the offset after it."""
    if at >= end:
        raise MalformedError("a table field has no value")
    letter: i64 = data[at]
    width: i64 = _WIDTHS[letter]
    if width == _UNKNOWN:
        raise UnknownTypeError(f"unknown field type {chr(letter)!r}")
    stop = at + 1 + width
    if width == _SIZED:
        stop = at + 5
        if stop <= end:
            stop += i64(read_u32_be(data, at + 1))
    if stop > end:
        raise MalformedError("a field runs past the end of its table")
    if letter == _TABLE:
        check_table(data, at + 5, stop, depth + 1)
    elif letter == _ARRAY:
        _check_array(data, at + 5, stop, depth + 1)
    return stop


def check_table(data: bytes, at: i64, end: i64, depth: i64) -> None:
    _check_depth(depth)
    while at < end:
        at = skip_value(data, at + 1 + data[at], end, depth)


def _check_array(data: bytes, at: i64, end: i64, depth: i64) -> None:
    _check_depth(depth)
    while at < end:
        at = skip_value(data, at, end, depth)


def _check_depth(depth: i64) -> None:
    if depth > NESTING_MAX:
        raise MalformedError(f"tables and arrays are nested more than {NESTING_MAX} deep")


def to_text(data: bytes) -> str:
    """Decode bytes so that `to_bytes` restores them, whether or not they are UTF-8."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def short_string(text: str) -> bytes:
    encoded = to_bytes(text)
    return bytes([len(encoded)]) + encoded


def long_string(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def split_table(table: bytes) -> Fields:
    fields: Fields = {}
    at: i64 = 0
    end: i64 = len(table)
    while at < end:
        value_at = at + 1 + table[at]
        stop = skip_value(table, value_at, end, 1)
        # Of two fields with one name, RabbitMQ reads the first.
        fields.setdefault(to_text(table[at + 1 : value_at]), table[value_at:stop])
        at = stop
    return fields


def join_table(fields: Fields) -> bytes:
    return b"".join([short_string(name) + value for name, value in fields.items()])


def split_array(value: bytes) -> list[bytes]:
    """Return the items of an encoded array, each still encoded."""
    items: list[bytes] = []
    at: i64 = 5
    end: i64 = len(value)
    while at < end:
        stop = skip_value(value, at, end, 1)
        items.append(value[at:stop])
        at = stop
    return items


def join_array(items: list[bytes]) -> bytes:
    return b"A" + long_string(b"".join(items))


def type_name(value: bytes) -> str:
    """Return RabbitMQ's name for the type of an encoded value, as its error texts give it."""
    return _TYPE_NAMES[chr(value[0])]


def is_integer(value: bytes) -> bool:
    return value[0] in b"bsIlLBui"


def comparable(value: bytes) -> object:
    """Return a hashable form of an encoded value, in which 1 is 1 at any width, but not "1"."""
    if value[0] == ord("S"):
        return value
    number = _NUMBERS.get(value[0])
    if number is not None:
        unpacked: object = number.unpack_from(value, 1)[0]
        return unpacked if unpacked == unpacked else value  # NaN must find itself in a dict.
    if value[0] == ord("t"):
        return b"t\x01" if value[1] else value
    return b"S" + value[1:] if value[0] == ord("x") else value


def decode_value(value: bytes) -> object:
    letter = chr(value[0])
    if letter == "S":
        return to_text(value[5:])
    if letter == "x":
        return value[5:]
    if letter == "t":
        return value[1] != 0
    if letter == "V":
        return None
    if letter == "F":
        return decode_table(value[5:])
    if letter == "A":
        return [decode_value(item) for item in split_array(value)]
    if letter == "D":
        return Decimal(int.from_bytes(value[2:], "big")).scaleb(-value[1])
    number = _NUMBERS[value[0]].unpack_from(value, 1)[0]
    return Timestamp(number) if letter == "T" else number


def value_in(fields: Fields, name: str) -> object:
    """Return the decoded value of a field, or None if there is no such field."""
    return decode_value(fields.get(name, b"V"))


def decode_table(table: bytes) -> dict[str, object]:
    return {name: decode_value(value) for name, value in split_table(table).items()}


def encode_value(value: object) -> bytes:
    """Encode a value with its type letter. Integers are `l`, as clients disagree on the rest."""
    if isinstance(value, str):
        return b"S" + long_string(to_bytes(value))
    if isinstance(value, bool):
        return b"t\x01" if value else b"t\x00"
    if isinstance(value, int):
        return b"l" + value.to_bytes(8, "big", signed=True)
    if isinstance(value, float):
        return b"d" + struct.pack(">d", value)
    if isinstance(value, Timestamp):
        return b"T" + struct.pack(">Q", value.seconds)
    if isinstance(value, bytes):
        return b"x" + long_string(value)
    if isinstance(value, dict):
        return b"F" + long_string(encode_table(value))
    if isinstance(value, list):
        return join_array([encode_value(item) for item in value])
    if value is None:
        return b"V"
    raise TypeError(f"a field table cannot hold a {type(value).__name__}")


def encode_table(table: dict[str, object]) -> bytes:
    return join_table({name: encode_value(value) for name, value in table.items()})
