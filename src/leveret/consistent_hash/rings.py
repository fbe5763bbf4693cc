"""Which of some weighted names a key belongs to.

Every name has one point on each of many rings. A key has a position on a few of them, and belongs
to the name with the least `-log(1 - distance) / weight`, measured clockwise from any of those
positions. That is a race of exponential variables, so a name's share is its share of the weight. A
name's score does not depend on the others, so keys move only to a name that comes, and only from
one that goes. Cost does not depend on weights.

Users rely on the outcome from release to release: the hashes and their constants must not change.
"""

import struct
from array import array
from bisect import bisect_left
from collections import Counter
from hashlib import blake2b, shake_128
from math import inf, log1p

_RINGS = 256
_PROBES = 4
_POINTS = struct.Struct(f">{_RINGS}I")
_PROBES_OF_KEY = struct.Struct(f">{_PROBES}IB")
_PROBE_STRIDE = _RINGS // _PROBES
_CIRCLE = 1 << 32
_BITS_PER_TIER = 5


class _Tier:
    """Names of like weight, so that a search can stop after the nearest few."""

    def __init__(self) -> None:
        self.rings: list[tuple[array[int], list[bytes]]] = [(array("I"), []) for _ in range(_RINGS)]
        self.weights: Counter[int] = Counter()
        self.heaviest = 0


class Rings:
    def __init__(self) -> None:
        self.weights: dict[bytes, int] = {}
        self.steps = 0  # Of the last search.
        self._tiers: dict[int, _Tier] = {}

    def add(self, name: bytes, weight: int) -> None:
        self.weights[name] = weight
        level = weight.bit_length() // _BITS_PER_TIER
        tier = self._tiers.get(level) or self._tiers.setdefault(level, _Tier())
        tier.weights[weight] += 1
        tier.heaviest = max(tier.heaviest, weight)
        for point, (points, names) in zip(_points_of(name), tier.rings, strict=True):
            at = bisect_left(points, point)
            points.insert(at, point)
            names.insert(at, name)

    def remove(self, name: bytes) -> None:
        weight = self.weights.pop(name)
        level = weight.bit_length() // _BITS_PER_TIER
        tier = self._tiers[level]
        tier.weights[weight] -= 1
        if not tier.weights[weight]:
            del tier.weights[weight]
            tier.heaviest = max(tier.weights, default=0)
        if not tier.weights:
            del self._tiers[level]
            return
        for point, (points, names) in zip(_points_of(name), tier.rings, strict=True):
            at = names.index(name, bisect_left(points, point))
            del points[at], names[at]

    def owner(self, key: bytes) -> bytes:
        """There must be a name. Of equal scores, the lesser name wins."""
        weights, owner, least, steps = self.weights, b"", inf, 0
        *positions, ring = _PROBES_OF_KEY.unpack(
            blake2b(key, digest_size=_PROBES_OF_KEY.size).digest()
        )
        for position in positions:
            ring = (ring + _PROBE_STRIDE) % _RINGS
            for tier in self._tiers.values():
                points, names = tier.rings[ring]
                first = bisect_left(points, position)
                for at in range(first - len(points), first):  # Once around.
                    steps += 1
                    reach = -log1p((points[at] - position) % _CIRCLE / -_CIRCLE)
                    if reach / tier.heaviest > least:
                        break
                    name = names[at]
                    score = reach / weights[name]
                    if score < least or (score == least and name < owner):
                        owner, least = name, score
        self.steps = steps
        return owner


def _points_of(name: bytes) -> tuple[int, ...]:
    return _POINTS.unpack(shake_128(name).digest(_POINTS.size))
