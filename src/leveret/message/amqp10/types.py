"""The Python types of decoded AMQP 1.0 values, for those that Python has none of its own.

Null, boolean, long, double, binary, string, uuid, list and map are `None`, `bool`, `int`, `float`,
`bytes`, `str`, `UUID`, `list` and `dict`. A subclass here equals its plain value, so
`{Symbol("a"): UInt(1)} == {"a": 1}`.
"""

from dataclasses import dataclass

from leveret.message.amqp10.codes import DESCRIPTOR_CODES, UNKNOWN_DESCRIPTOR


class UByte(int):
    pass


class UShort(int):
    pass


class UInt(int):
    pass


class ULong(int):
    pass


class Byte(int):
    pass


class Short(int):
    pass


class Int(int):
    pass


class Timestamp(int):
    """Milliseconds since the epoch."""


class Float(float):
    """A number of 32 bits."""


class Symbol(str):
    __slots__ = ()


class Char(str):
    __slots__ = ()


@dataclass(frozen=True)
class Decimal:
    """An IEEE 754 decimal, as its 4, 8 or 16 bytes."""

    encoded: bytes


@dataclass(frozen=True)
class Described:
    """A value with a descriptor. A plain `int` is encoded as a ulong, and a `str` as a symbol."""

    descriptor: object
    value: object

    @property
    def code(self) -> int:
        """The descriptor as a number, also if it is a symbol of the specification, or else -1."""
        if isinstance(self.descriptor, str):
            return DESCRIPTOR_CODES.get(self.descriptor.encode(), UNKNOWN_DESCRIPTOR)
        return int(self.descriptor) if isinstance(self.descriptor, int) else UNKNOWN_DESCRIPTOR


@dataclass
class Array:
    """Values of one type. `code` is its widest format code, and `descriptors` describe each."""

    code: int
    items: list[object]
    descriptors: tuple[object, ...] = ()


@dataclass
class Pairs:
    """A map that no `dict` can hold, since a key is unhashable or equals another in Python."""

    items: list[tuple[object, object]]
