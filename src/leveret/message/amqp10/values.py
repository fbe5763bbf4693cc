"""Decodes any AMQP 1.0 value to the Python types of `types`, and encodes it again."""

import struct
from collections.abc import Callable
from typing import Any, Final, final
from uuid import UUID

from mypy_extensions import i64

from leveret.message.amqp10 import codes, types
from leveret.message.amqp10.reading import (
    DecodeError,
    check,
    read_size,
    size_width,
    skip_content,
)
from leveret.message.amqp10.types import Array, Described, Pairs, Symbol

SPARE_ELEMENTS: Final = 1024

# For each numeric format code: its type, and its format for `struct`.
_NUMBERS: Final[dict[int, tuple[Callable[[Any], object], str]]] = {
    codes.UBYTE: (types.UByte, ">B"),
    codes.BYTE: (types.Byte, ">b"),
    codes.USHORT: (types.UShort, ">H"),
    codes.SHORT: (types.Short, ">h"),
    codes.SMALL_UINT: (types.UInt, ">B"),
    codes.UINT: (types.UInt, ">I"),
    codes.SMALL_INT: (types.Int, ">b"),
    codes.INT: (types.Int, ">i"),
    codes.SMALL_ULONG: (types.ULong, ">B"),
    codes.ULONG: (types.ULong, ">Q"),
    codes.SMALL_LONG: (int, ">b"),
    codes.LONG: (int, ">q"),
    codes.FLOAT: (types.Float, ">f"),
    codes.DOUBLE: (float, ">d"),
    codes.TIMESTAMP: (types.Timestamp, ">q"),
    codes.BOOLEAN: (bool, ">?"),
}
_CONSTANTS: Final[dict[int, object]] = {
    codes.NULL: None,
    codes.TRUE: True,
    codes.FALSE: False,
    codes.UINT0: types.UInt(0),
    codes.ULONG0: types.ULong(0),
}
_DECIMALS: Final = {4: codes.DECIMAL32, 8: codes.DECIMAL64, 16: codes.DECIMAL128}
# The widest format code of each type. Of two codes in `_NUMBERS`, that is the later.
_CODE_OF: Final[dict[object, int]] = {kind: code for code, (kind, _) in _NUMBERS.items()} | {
    type(None): codes.NULL,
    types.Char: codes.CHAR,
    UUID: codes.UUID,
    bytes: codes.BINARY32,
    str: codes.STRING32,
    Symbol: codes.SYMBOL32,
    list: codes.LIST32,
    tuple: codes.LIST32,
    dict: codes.MAP32,
    Pairs: codes.MAP32,
    Array: codes.ARRAY32,
}
_WIDEST: Final = {
    codes.TRUE: codes.BOOLEAN,
    codes.FALSE: codes.BOOLEAN,
    codes.UINT0: codes.UINT,
    codes.SMALL_UINT: codes.UINT,
    codes.ULONG0: codes.ULONG,
    codes.SMALL_ULONG: codes.ULONG,
    codes.SMALL_INT: codes.INT,
    codes.SMALL_LONG: codes.LONG,
    codes.LIST0: codes.LIST32,
}


def decode(data: bytes) -> object:
    """Decode bytes that hold exactly one value."""
    value, stop = decode_at(data, 0, len(data))
    if stop != len(data):
        raise DecodeError("bytes follow the value")
    return value


def decode_at(data: bytes, at: i64, end: i64, spare: i64 = SPARE_ELEMENTS) -> tuple[object, i64]:
    """Decode the value at `at`, and return it with the offset after it.

    Array elements that take no bytes may number `spare` more than the value has bytes.
    """
    stop = check(data, at, end, 0)
    return _Decoder(data, at, stop - at + spare).value(), stop


def value_at(data: bytes, at: i64) -> object:
    """Decode the value at an offset that a look-up has returned. `ABSENT` gives None."""
    return None if at < 0 else decode_at(data, at, len(data))[0]


@final
class _Decoder:
    """Builds the objects for bytes that `check` has passed."""

    def __init__(self, data: bytes, at: i64, elements_max: i64) -> None:
        self._data, self._at = data, at
        self._elements_left = elements_max

    def value(self) -> object:
        code: i64 = self._data[self._at]
        self._at += 1
        if code == codes.DESCRIBED:
            descriptor = self.value()
            return Described(descriptor, self.value())
        return self._content(code)

    def _content(self, code: i64) -> object:
        data, at = self._data, self._at
        stop = skip_content(data, code, at, len(data))
        if code >= codes.LIST8:
            return self._compound(code, stop)
        self._at = stop
        if code >= codes.BINARY8:
            raw = data[at + size_width(code) : stop]
            if code | codes.WIDE == codes.SYMBOL32:
                return Symbol(raw.decode())
            return raw.decode() if code & 1 else raw
        if code in _NUMBERS:
            kind, layout = _NUMBERS[code]
            return kind(struct.unpack_from(layout, data, at)[0])
        if code == codes.CHAR:
            return types.Char(data[at:stop].decode("utf-32-be"))
        if code == codes.UUID:
            return UUID(bytes=data[at:stop])
        if code == codes.LIST0:
            return []
        return _CONSTANTS[code] if at == stop else types.Decimal(data[at:stop])

    def _compound(self, code: i64, stop: i64) -> object:
        width = size_width(code)
        count = read_size(self._data, self._at + width, width)
        self._at += 2 * width
        if code >= codes.ARRAY8:
            return self._array(count) if self._at < stop else Array(codes.NULL, [])
        items = [self.value() for _ in range(count)]
        return _map_of(list(zip(items[::2], items[1::2], strict=True))) if code & 1 else items

    def _array(self, count: i64) -> Array:
        self._elements_left -= count
        if self._elements_left < 0:
            raise DecodeError("arrays have too many elements that take no bytes")
        descriptors: list[object] = []
        while self._data[self._at] == codes.DESCRIBED:
            self._at += 1
            descriptors.append(self.value())
        code: i64 = self._data[self._at]
        self._at += 1
        items = [self._content(code) for _ in range(count)]
        widest = int(code | codes.WIDE) if code >= codes.BINARY8 else _WIDEST.get(code, int(code))
        return Array(widest, items, tuple(descriptors))


def _map_of(pairs: list[tuple[object, object]]) -> object:
    # A peer can choose uuids or described numbers whose hashes all collide.
    if len(pairs) > 64 and any(isinstance(key, UUID | Described) for key, _ in pairs):
        return Pairs(list(pairs))
    try:
        mapping = dict(pairs)
    except TypeError:
        return Pairs(list(pairs))
    return mapping if len(mapping) == len(pairs) else Pairs(list(pairs))


def symbols(*names: str) -> Array:
    """Return an array of symbols, as a field of capabilities has."""
    return Array(codes.SYMBOL32, [Symbol(name) for name in names])


def composite(descriptor: int, *fields: object) -> Described:
    """Return a described list, without the null fields at its end."""
    items = list(fields)
    while items and items[-1] is None:
        items.pop()
    return Described(descriptor, items)


def encode(value: object) -> bytes:
    """Encode a value, in the shortest form that its type has."""
    if isinstance(value, Described):
        return _encode_descriptor(value.descriptor) + encode(value.value)
    is_decimal = isinstance(value, types.Decimal)
    code = _CODE_OF.get(type(value))
    if code is None and not is_decimal:
        raise TypeError(f"AMQP 1.0 has no type for a {type(value).__name__}")
    raw = _encode_content(codes.DECIMAL32 if code is None else code, value)
    return _shortest(_DECIMALS[len(raw)] if code is None else code, raw)


def _encode_descriptor(descriptor: Any) -> bytes:
    if type(descriptor) is int and descriptor >= 0:
        return b"\x00" + encode(types.ULong(descriptor))
    return b"\x00" + encode(Symbol(descriptor) if type(descriptor) is str else descriptor)


def _encode_content(code: int, value: Any) -> bytes:
    """Return what follows the constructor, for the widest format code of a type."""
    if code in _NUMBERS:
        return struct.pack(_NUMBERS[code][1], value)
    raw: bytes
    if code == codes.NULL:
        raw = b""
    elif code == codes.CHAR:
        raw = value.encode("utf-32-be")
    elif code == codes.UUID:
        raw = value.bytes
    elif code < codes.BINARY8:
        raw = value.encoded
    elif code == codes.BINARY32:
        raw = value
    elif code < codes.LIST8:
        raw = value.encode()
    else:
        raw = _encode_items(code, value)
    return raw if code < codes.BINARY8 else len(raw).to_bytes(4, "big") + raw


def _encode_items(code: int, value: Any) -> bytes:
    if code == codes.ARRAY32:
        parts = [_encode_descriptor(descriptor) for descriptor in value.descriptors]
        parts.append(bytes([value.code]))
        parts.extend([_encode_content(value.code, item) for item in value.items])
        return len(value.items).to_bytes(4, "big") + b"".join(parts)
    if code == codes.MAP32:
        pairs = value.items if type(value) is Pairs else value.items()
        parts = [encode(item) for pair in pairs for item in pair]
    else:
        parts = [encode(item) for item in value]
    return len(parts).to_bytes(4, "big") + b"".join(parts)


def _shortest(code: int, raw: bytes) -> bytes:
    """Return a whole value, given its widest format code and what follows that."""
    if code == codes.BOOLEAN:
        return b"\x41" if raw[0] else b"\x42"
    if code in (codes.UINT, codes.ULONG) and not any(raw[:-1]):
        is_long = int(code == codes.ULONG)
        small = bytes([codes.SMALL_UINT + is_long, raw[-1]])
        return small if raw[-1] else bytes([codes.UINT0 + is_long])
    if code in (codes.INT, codes.LONG) and -128 <= int.from_bytes(raw, "big", signed=True) <= 127:
        return bytes([codes.SMALL_INT if code == codes.INT else codes.SMALL_LONG, raw[-1]])
    if code == codes.LIST32 and len(raw) == 8:
        return b"\x45"
    if code >= codes.LIST8 and len(raw) <= 8 + 254 and not any(raw[4:7]):
        return bytes([code - codes.WIDE, len(raw) - 7]) + raw[7:]
    if codes.BINARY8 <= code < codes.LIST8 and len(raw) <= 4 + 255:
        return bytes([code - codes.WIDE]) + raw[3:]
    return bytes([code]) + raw
