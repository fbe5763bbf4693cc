"""A latency histogram that is accurate to 1%, and needs only a few thousand counters."""

from typing import Final, final

from mypy_extensions import i64

_SIGNIFICANT_BITS: Final = 8


@final
class Histogram:
    """Counts values in buckets whose width grows with the value."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # Keyed by the highest value of each bucket.
        self._highest: i64 = 0
        # A batch of messages shares one latency, so a run of equal values is counted at once.
        self._recent: i64 = 0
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
        """Return a percentile, never below the true one, or None if nothing was recorded."""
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
        low_bits: i64 = 0
        while value >> _SIGNIFICANT_BITS > low_bits:
            low_bits = 2 * low_bits + 1
        bucket = int(value | low_bits)
        self._counts[bucket] = self._counts.get(bucket, 0) + int(self._repeats)
        self._repeats = 0
