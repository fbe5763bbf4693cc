"""Keeps recent readings of counters, and computes rates and samples from them.

Each object has a series of rows, packed in bytes: a time, then the counters. A row is added only
when a counter has changed, and an object whose counters are all zero has no series. The more series
there are, the shorter each is, down to the two rows that a rate needs.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType

SAMPLE_MS = 5000
OBJECT_HISTORY_SECONDS = 600
TOTAL_HISTORY_SECONDS = 3600

_SHARED_BYTES = 4 << 20  # The budget for all rows beyond the two that each series has.
_TIME = struct.Struct("q")

Reading = Sequence[int]


class Sample(Struct, frozen=True, gc=False):
    sample: int
    timestamp: int


class Details(Struct, frozen=True, gc=False):
    """How a figure changes. The last three appear when a request names an age and an increment."""

    rate: float
    avg: float | UnsetType = UNSET
    avg_rate: float | UnsetType = UNSET
    samples: list[Sample] | UnsetType = UNSET


ZERO_RATE = Details(0.0)


@dataclass(frozen=True)
class SampleRange:
    """How far back a request wants samples, and how far apart."""

    age_ms: int
    step_ms: int


class History:
    """The history of one group of counters. `derive` turns a reading into the statistics shown."""

    def __init__(
        self,
        width: int,
        started_at_ms: int,
        derive: Callable[[Reading], Reading] = tuple,
        *,
        only_rises: bool = True,
    ) -> None:
        self._row = struct.Struct(f"{1 + width}q")
        self._values = struct.Struct(f"{width}q")
        self._zeros = (0,) * width
        self._derive = derive
        self._only_rises = only_rises
        self._series: dict[object, bytes] = {}
        self._seen: dict[object, bytes] = {}
        self._rows_max = 2
        self._started_at_ms = self._previous_ms = self._latest_ms = started_at_ms
        self._is_first_round = True
        self.wall_ahead_ms = 0  # Added to the broker's clock to give a sample's wall-clock time.

    def advance(self, now_ms: int) -> None:
        """Begin a round. If anything has changed, `record` every object and then `finish`."""
        self._previous_ms, self._latest_ms = self._latest_ms, now_ms
        share = _SHARED_BYTES // self._row.size // max(len(self._series), 1)
        self._rows_max = 2 + min(share, OBJECT_HISTORY_SECONDS * 1000 // SAMPLE_MS)

    def record(self, key: object, now_ms: int, reading: Reading, *, is_total: bool = False) -> None:
        series = self._series.get(key)
        if series is None:
            if not any(reading):
                return
            # Counts that were recovered at startup are not an increase.
            series = self._row.pack(0, *(reading if self._is_first_round else self._zeros))
        values = self._values.pack(*reading)
        if not series.endswith(values):
            series += _TIME.pack(now_ms) + values
        rows_max = 2 + TOTAL_HISTORY_SECONDS * 1000 // SAMPLE_MS if is_total else self._rows_max
        self._series[key] = self._seen[key] = series[-rows_max * self._row.size :]

    def finish(self) -> None:
        """End a round, and forget the objects that it did not record."""
        self._series, self._seen = self._seen, {}
        self._is_first_round = False

    def forget_until(self, now_ms: int) -> None:
        """Show no sample from before this time. Rates are not affected."""
        self._started_at_ms = now_ms

    def with_details(
        self,
        keys: Sequence[object],
        reading: Reading,
        now_ms: int,
        sample_range: SampleRange | None,
    ) -> list[int | Details]:
        """Return each value followed by its `Details`. `reading` is the present sum over `keys`.

        A rate is measured from the round before the latest until now, which is five to ten seconds.
        """
        values = self._derive(reading)
        since_ms, earlier = self._sum_at(keys, self._latest_ms - 1) or (0, reading)
        details = [ZERO_RATE] * len(values)
        if tuple(earlier) != tuple(reading):
            seconds = max(now_ms - max(since_ms, self._previous_ms), 1000) / 1000
            changes = [now - then for now, then in zip(values, self._derive(earlier), strict=True)]
            details = [Details(self._rate(change, seconds)) for change in changes]
        if sample_range is not None:
            details = self._with_samples(details, keys, values, now_ms, sample_range)
        paired: list[int | Details] = [0] * (2 * len(values))
        paired[::2], paired[1::2] = values, details
        return paired

    def earlier(self, key: object) -> Reading:
        """Return the reading from which an object's rates are measured."""
        return (self._sum_at([key], self._latest_ms - 1) or (0, self._zeros))[1]

    def _rate(self, change: int, seconds: float) -> float:
        # A sum over connections falls when one closes.
        return round((max(change, 0) if self._only_rises else change) / seconds, 2)

    def _with_samples(
        self,
        details: list[Details],
        keys: Sequence[object],
        latest: Reading,
        now_ms: int,
        sample_range: SampleRange,
    ) -> list[Details]:
        points = [(now_ms, latest)]
        # Counted back from the latest round, so that each sample falls close to a reading.
        oldest_ms = max(self._latest_ms - sample_range.age_ms, self._started_at_ms)
        step_ms = sample_range.step_ms
        for when_ms in range(self._latest_ms - step_ms, oldest_ms - 1, -step_ms):
            known = self._sum_at(keys, when_ms + SAMPLE_MS // 2)
            if known is None:
                break
            points.append((when_ms, self._derive(known[1])))
        seconds = max(now_ms - points[-1][0], 1) / 1000
        ahead_ms = self.wall_ahead_ms
        return [
            Details(
                plain.rate,
                sum(values[column] for _, values in points) / len(points),
                self._rate(latest[column] - points[-1][1][column], seconds),
                [Sample(values[column], when_ms + ahead_ms) for when_ms, values in points],
            )
            for column, plain in enumerate(details)
        ]

    def _sum_at(self, keys: Sequence[object], when_ms: int) -> tuple[int, Reading] | None:
        """Return the time and sum of the readings at `when_ms`. None if a series is too short."""
        rows = []
        for series in filter(None, map(self._series.get, keys)):
            times = memoryview(series).cast("q")[:: self._row.size // _TIME.size]
            later = bisect_right(times, when_ms)
            if not later:
                return None
            rows.append(self._row.unpack_from(series, (later - 1) * self._row.size))
        if len(rows) <= 1:
            return (rows[0][0], rows[0][1:]) if rows else (0, self._zeros)
        return 0, [sum(column) for column in zip(*rows, strict=True)][1:]
