"""Extreme AMQP 1.0 values, and the trees of values in which they take each place in turn."""

from dataclasses import dataclass
from math import inf, nan
from struct import pack
from uuid import UUID

from leveret.message.amqp10 import codes, types, values
from leveret.message.amqp10.types import Array, Described, Pairs, Symbol


@dataclass(frozen=True)
class Encoded:
    """A value as its bytes, which need not be valid."""

    data: bytes


def _nested(depth):
    return [_nested(depth - 1)] if depth else []


_VALID = [
    None, True, False,
    types.UByte(255), types.UShort(65535), types.UInt(0), types.UInt(1), types.UInt(2**32 - 1),
    types.ULong(2**63 - 1), types.ULong(2**63), types.ULong(2**64 - 1),
    types.Byte(-128), types.Short(-(2**15)), types.Int(-(2**31)), types.Int(2**31 - 1),
    -1, 2**62, 2**63 - 1, -(2**63),
    types.Timestamp(-(2**63)), types.Timestamp(2**63 - 1), types.Timestamp(1),
    types.Float(nan), inf, nan, -1.7e308,
    *[types.Decimal(b"\xff" * size) for size in (4, 8, 16)],
    types.Char("\0"), types.Char("\U0010ffff"), UUID(int=2**128 - 1),
    b"", b"\xff\0", b"\xff" * 256,
    "", "\0\r\n:%ff", "é" * 128, "9" * 30, "9" * 5000, "²", "/queues/%ff", "x" * 70_000,
    Symbol(""), Symbol("s"), Symbol("s" * 256),
    [], [None], [Symbol("s"), types.ULong(2**64 - 1), b"\xff"], _nested(14), _nested(200),
    {}, {Symbol("k" * 256): nan}, {1: 2, None: None, b"\xff": []}, Pairs([([], 1), ([], 1)]),
    Array(codes.NULL, [None] * 1000), Array(codes.SYMBOL32, [Symbol("s")]),
    Array(codes.ULONG, [2**64 - 1], (-1,)), Array(codes.MAP32, [{"count": nan, "time": -1}]),
    Described(-1, None), Described(None, []), Described([], {}), Described(2**64 - 1, "s"),
    Described(Symbol("s"), Described(0x24, [])),
]  # fmt: skip
_INVALID = [
    b"\xa1\x01\xff",  # A string that is not UTF-8.
    b"\xa1\x03\xed\xa0\x80",  # A surrogate.
    b"\xa3\x01\xff",  # A symbol that is not ASCII.
    b"\x73\x00\x00\xd8\x00",  # A char that is a surrogate.
    b"\x73\xff\xff\xff\xff",
    b"\x56\x02",  # A boolean that is neither.
    b"\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40",  # 2^32 - 1 nulls.
]
EXTREMES = [Encoded(data) for data in [*map(values.encode, _VALID), *_INVALID]]


def encode(tree):
    if isinstance(tree, Encoded):
        return tree.data
    if isinstance(tree, Described):
        descriptor = tree.descriptor
        descriptor = types.ULong(descriptor) if type(descriptor) is int else descriptor
        return b"\0" + encode(descriptor) + encode(tree.value)
    if not isinstance(tree, list | dict):
        return values.encode(tree)
    items = b"".join(map(encode, _children(tree)))
    code = codes.LIST32 if isinstance(tree, list) else codes.MAP32
    return pack(">BII", code, 4 + len(items), len(_children(tree))) + items


def paths(tree):
    """Yield the path of every value below a tree, keys and descriptors included."""
    for index, child in enumerate(_children(tree)):
        yield (index,)
        yield from ((index, *path) for path in paths(child))


def replaced(tree, path, value):
    if not path:
        return value
    children = _children(tree)
    children[path[0]] = replaced(children[path[0]], path[1:], value)
    if isinstance(tree, dict):
        return dict(zip(children[::2], children[1::2], strict=True))
    return Described(*children) if isinstance(tree, Described) else children


def _children(tree):
    if isinstance(tree, dict):
        return [item for pair in tree.items() for item in pair]
    if isinstance(tree, Described):
        return [tree.descriptor, tree.value]
    return list(tree) if isinstance(tree, list) else []
