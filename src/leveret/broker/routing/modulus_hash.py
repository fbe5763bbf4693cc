"""The exchange type `x-modulus-hash`.

The hash and the order of the bindings are RabbitMQ's, so every key keeps its queue when an
application moves here. Users rely on the outcome: neither may change.
"""

from bisect import bisect_left, bisect_right
from typing import Final, final

from librt.strings import read_u32_le
from mypy_extensions import i64

from leveret.broker.binding import Binding, BindingSource, Matcher
from leveret.message.headers import cc_routing_keys
from leveret.message.message import HAS_CC, Message
from leveret.message.table import to_bytes

_WORD: Final = 0xFFFFFFFF
_GOLDEN_RATIO: Final = 0x9E3779B9
_BINARY_SALT: Final = 13 * _GOLDEN_RATIO & _WORD
_NIL_SALT: Final = 2 * _GOLDEN_RATIO & _WORD
_NIL_TAG: Final = 2
_HASH_RANGE: Final = 1 << 27
_BLOCK_BYTES: Final = 12


@final
class ModulusHashMatcher(Matcher):
    """Matches the binding whose place is the hash of the routing key, modulo their number."""

    def __init__(self) -> None:
        self._bindings: list[Binding] = []
        self._sort_keys: list[bytes] = []  # In ascending order, one for each binding.

    def reads_keys(self) -> bool:
        return False  # `match` hashes CC and BCC with the key, and wants no call for each.

    def add(self, binding: Binding) -> None:
        sort_key = _sort_key(binding)
        index = bisect_right(self._sort_keys, sort_key)
        self._sort_keys.insert(index, sort_key)
        self._bindings.insert(index, binding)

    def remove(self, binding: Binding) -> None:
        index = self._bindings.index(binding, bisect_left(self._sort_keys, _sort_key(binding)))
        del self._sort_keys[index]
        del self._bindings[index]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        if not self._bindings:
            return 1
        keys = [key, *cc_routing_keys(message)] if message.scan_flags & HAS_CC else [key]
        found.append(self._bindings[_phash2(keys) % len(self._bindings)])
        return 4 * len(keys)


def _sort_key(binding: Binding) -> bytes:
    kind = b"exchange " if isinstance(binding.destination, BindingSource) else b"queue "
    return kind + to_bytes(binding.destination.name)


def _phash2(keys: list[str]) -> i64:
    """Return what Erlang's `phash2` gives for a list of binaries."""
    state: i64 = 0
    for key in keys:
        state = (state + _BINARY_SALT) & _WORD
        if key:
            state = _lookup2(to_bytes(key), state)
    return _mix(_NIL_SALT + _NIL_TAG, _NIL_SALT, state)[2] % _HASH_RANGE


def _lookup2(data: bytes, seed: i64) -> i64:
    """Return Bob Jenkins's `lookup2` hash."""
    a: i64 = _GOLDEN_RATIO
    b: i64 = _GOLDEN_RATIO
    c = seed
    size: i64 = len(data)
    padded = data + bytes(_BLOCK_BYTES)
    for at in range(i64(0), size + 1, _BLOCK_BYTES):
        third = i64(read_u32_le(padded, at + 8))
        if at + _BLOCK_BYTES > size:  # In the last block, the lowest byte is for the length.
            third = (third << 8) + size
        a, b, c = _mix(
            a + i64(read_u32_le(padded, at)), b + i64(read_u32_le(padded, at + 4)), c + third
        )
    return c


def _mix(a: i64, b: i64, c: i64) -> tuple[i64, i64, i64]:
    a, b, c = _mix_round(a & _WORD, b & _WORD, c & _WORD, 13, 8, 13)
    a, b, c = _mix_round(a, b, c, 12, 16, 5)
    return _mix_round(a, b, c, 3, 10, 15)


def _mix_round(
    a: i64, b: i64, c: i64, a_shift: i64, b_shift: i64, c_shift: i64
) -> tuple[i64, i64, i64]:
    a = ((a - b - c) ^ (c >> a_shift)) & _WORD
    b = ((b - c - a) ^ (a << b_shift)) & _WORD
    c = ((c - a - b) ^ (b >> c_shift)) & _WORD
    return a, b, c
