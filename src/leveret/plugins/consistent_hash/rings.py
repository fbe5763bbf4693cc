"""Weighted consistent hashing: assigns each key to one of a set of weighted names.

Every name has one point on each of many rings. A key has a position on a few of the rings, and
belongs to the name with the least `-log(1 - distance) / weight`, measured clockwise from any of
those positions. Those scores are exponentially distributed, so a name's share of the keys is its
share of the weight. A name's score does not depend on the others, so keys move only to a name that
is added, and only from one that is removed. The cost does not depend on the weights.

Users rely on the outcome from release to release: the hashes and their constants must not change.
"""

import struct
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from hashlib import blake2b, shake_128
from math import inf, log1p
from operator import itemgetter

_RINGS = 256
_PROBES = 4
_POINT = struct.Struct(">I")
_PROBES_OF_KEY = struct.Struct(f">{_PROBES}IB")
_PROBE_STRIDE = _RINGS // _PROBES
_CIRCLE = 1 << 32
_BITS_PER_TIER = 5
_SIGNIFICANT_BITS = 5
_REMOVED_PER_NAME_MAX = 2
_INSERTS_PER_SORT = 8  # Inserting a point costs about as much as sorting this many.


class _Ring:
    """The points of one ring, and the name at each."""

    def __init__(self) -> None:
        self.points = array("I")  # Sorted.
        self.names: list[bytes] = []
        self.serial = 0  # Of the newest name that has been inserted.

    def insert(self, new: list[tuple[int, bytes]]) -> None:
        if len(new) * _INSERTS_PER_SORT > len(self.points):
            ordered = sorted([*zip(self.points, self.names, strict=True), *new], key=itemgetter(0))
            self.points = array("I", [point for point, _ in ordered])
            self.names = [name for _, name in ordered]
            return
        for point, name in new:
            at = bisect_left(self.points, point)
            self.points.insert(at, point)
            self.names.insert(at, name)


class _Tier:
    """The rings of names with similar weights, so that a search can stop after the nearest few.

    New names are inserted into a ring when a key next lands on it. So a start with many bindings
    sorts each ring once, and not all in one turn. A removed name's points stay, and searches skip
    them.
    """

    def __init__(self) -> None:
        self.rings: defaultdict[int, _Ring] = defaultdict(_Ring)
        self.weights: dict[bytes, int] = {}
        self.removed: set[bytes] = set()
        self.heaviest = 0  # No weight is above this.
        self.serial = 0
        self._rounded_weights: Counter[int] = Counter()  # Rounded, so that there are few.
        # The serial and the points of each name that some ring still lacks.
        self._new: dict[bytes, tuple[int, bytes]] = {}
        self._rings_behind = 0

    def add(self, name: bytes, weight: int) -> None:
        self.weights[name] = weight
        self._rounded_weights[_rounded_up(weight)] += 1
        self.heaviest = max(self.heaviest, _rounded_up(weight))
        if name in self.removed:
            self.removed.remove(name)
        else:
            self.serial, self._rings_behind = self.serial + 1, _RINGS
            self._new[name] = self.serial, _points_of(name)

    def remove(self, name: bytes) -> None:
        rounded = _rounded_up(self.weights.pop(name))
        self.removed.add(name)
        self._rounded_weights[rounded] -= 1
        if not self._rounded_weights[rounded]:
            del self._rounded_weights[rounded]
            self.heaviest = max(self._rounded_weights, default=0)

    def without_removed(self) -> "_Tier":
        tier = _Tier()
        for name, weight in self.weights.items():
            tier.add(name, weight)
        return tier

    def update_ring(self, number: int) -> int:
        """Insert the names that a ring lacks, and return how many there were."""
        ring, new = self.rings[number], []
        for name, (serial, points) in reversed(self._new.items()):
            if serial <= ring.serial:
                break
            new.append((_POINT.unpack_from(points, number * _POINT.size)[0], name))
        ring.insert(new)
        ring.serial = self.serial
        self._rings_behind -= 1
        if not self._rings_behind:
            self._new = {}
        return len(new)


class HashRings:
    """A set of weighted names, and the look-up of a key's owner."""

    def __init__(self) -> None:
        self.weights: dict[bytes, int] = {}
        # The cost of the last search.
        self.steps = 0
        self.points_inserted = 0
        self._tiers: dict[int, _Tier] = {}

    def add(self, name: bytes, weight: int) -> None:
        self.weights[name] = weight
        level = weight.bit_length() // _BITS_PER_TIER
        tier = self._tiers.get(level) or self._tiers.setdefault(level, _Tier())
        tier.add(name, weight)

    def remove(self, name: bytes) -> None:
        level = self.weights.pop(name).bit_length() // _BITS_PER_TIER
        tier = self._tiers[level]
        tier.remove(name)
        if not tier.weights:
            del self._tiers[level]
        elif len(tier.removed) > _REMOVED_PER_NAME_MAX * len(tier.weights):
            self._tiers[level] = tier.without_removed()

    def owner(self, key: bytes) -> bytes:
        """Return the name that owns `key`; the set must not be empty.

        A tie goes to the lesser name.
        """
        owner, least, steps = b"", inf, 0
        *positions, number = _PROBES_OF_KEY.unpack(
            blake2b(key, digest_size=_PROBES_OF_KEY.size).digest()
        )
        self.points_inserted = 0
        for position in positions:
            number = (number + _PROBE_STRIDE) % _RINGS
            for tier in self._tiers.values():
                ring = tier.rings[number]
                if ring.serial != tier.serial:
                    self.points_inserted += tier.update_ring(number)
                points, names, weights = ring.points, ring.names, tier.weights
                first = bisect_left(points, position)
                for at in range(first - len(points), first):  # Go once around the ring.
                    steps += 1
                    reach = -log1p((points[at] - position) % _CIRCLE / -_CIRCLE)
                    if reach / tier.heaviest > least:
                        break
                    name = names[at]
                    if name not in weights:
                        continue
                    score = reach / weights[name]
                    if score < least or (score == least and name < owner):
                        owner, least = name, score
        self.steps = steps
        return owner


def _rounded_up(weight: int) -> int:
    shift = max(weight.bit_length() - _SIGNIFICANT_BITS, 0)
    return -(-weight >> shift) << shift


def _points_of(name: bytes) -> bytes:
    return shake_128(name).digest(_RINGS * _POINT.size)
