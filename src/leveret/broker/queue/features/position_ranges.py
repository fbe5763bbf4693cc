"""A set of positions in bounded memory, which may come to hold more than was added to it."""

from bisect import bisect_left, bisect_right
from typing import Final, final

RANGES_MAX: Final = 64


@final
class PositionRanges:
    """Ranges of positions, each from its first up to its end. Too many are joined across gaps."""

    def __init__(self) -> None:
        self.bounds: list[int] = []  # Ascending: a first position, its end, the next first...

    def add(self, first: int, end: int) -> None:
        self._set(first, end, 0)

    def remove(self, first: int, end: int) -> None:
        bounds = self.bounds
        if len(bounds) and first <= bounds[0] < end < bounds[1]:  # The usual case, of a scan.
            bounds[0] = end
        elif first < end:
            self._set(first, end, 1)

    def add_all(self, other: "PositionRanges") -> None:
        for index in range(0, len(other.bounds), 2):
            self.add(other.bounds[index], other.bounds[index + 1])

    def _set(self, first: int, end: int, parity: int) -> None:
        """Replace the bounds within a range. An index is even outside the set, and odd inside."""
        bounds = self.bounds
        low, high = bisect_left(bounds, first), bisect_right(bounds, end)
        kept = [bound for bound, index in ((first, low), (end, high)) if index % 2 == parity]
        bounds[low:high] = kept
        if len(bounds) > 2 * RANGES_MAX:
            self._close_narrow_gaps()

    def _close_narrow_gaps(self) -> None:
        bounds = self.bounds
        gaps = sorted([(bounds[at + 1] - bounds[at], at) for at in range(1, len(bounds) - 1, 2)])
        for at in sorted([at for _, at in gaps[: RANGES_MAX // 2]], reverse=True):
            del bounds[at : at + 2]
