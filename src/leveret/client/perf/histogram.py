"""Latencies to within 1%, in a few thousand counters however many there are."""

from typing import Final, final

from mypy_extensions import i64

_SIGNIFICANT_BITS: Final = 8


@final
class Histogram:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # By the highest value of each bucket.
        self._highest: i64 = 0
        self._recent: i64 = 0  # What was sent together and came together is filed together.
        self._repeats: i64 = 0

    def record(self, value: i64, count: i64) -> None:
        if value != self._recent:
            self._flush_recent()
            self._recent = value
        self._repeats += count

    def merge(self, other: "Histogram") -> None:
        other._flush_recent()
        self._highest = max(self._highest, other._highest)
        for bucket, count in other._counts.items():
            self._counts[bucket] = self._counts.get(bucket, 0) + count

    def percentile(self, percent: float) -> int | None:
        """Never below the true one. None if nothing was recorded."""
        self._flush_recent()
        total, seen = sum(self._counts.values()), 0
        for bucket in sorted(self._counts):
            seen += self._counts[bucket]
            if 100 * seen >= percent * total:
                return min(bucket, int(self._highest))
        return None

    def _flush_recent(self) -> None:
        if not self._repeats:
            return
        value = self._recent
        self._highest = max(self._highest, value)
        blur: i64 = 0
        while value >> _SIGNIFICANT_BITS > blur:
            blur = 2 * blur + 1
        bucket = int(value | blur)
        self._counts[bucket] = self._counts.get(bucket, 0) + int(self._repeats)
        self._repeats = 0
