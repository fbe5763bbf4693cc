"""Rewrites sparse segments, so that a few old messages do not pin much of the disk.

Dead bytes are those of removed messages.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.storage.disk_space import DiskSpace
from leveret.storage.limits import StorageLimits
from leveret.storage.segments.segment import Segment

_BUCKETS: Final = 32  # Candidates are sorted into buckets by their share of dead bytes.
_NO_CANDIDATE: Final = -1


@final
class _Usage:
    """What one segment adds to the totals."""

    def __init__(self, rewrite: Callable[[Segment], Future]) -> None:
        self.rewrite = rewrite
        self.length: i64 = 0
        self.dead: i64 = 0
        self.bucket: i64 = _NO_CANDIDATE


@final
class Compaction:
    """Rewrites the segments that have the largest share of dead bytes.

    The totals are kept up to date, so a pass looks only at the segments that have changed.
    """

    def __init__(self, limits: StorageLimits, space: DiskSpace) -> None:
        self._limits = limits
        self._space = space
        self._usage: dict[Segment, _Usage] = {}
        self._resized: dict[Segment, None] = {}
        self._candidates: list[dict[Segment, None]] = [{} for _ in range(_BUCKETS)]
        self._length: i64 = 0
        self._dead: i64 = 0

    def add(self, segment: Segment, rewrite: Callable[[Segment], Future]) -> None:
        self._usage[segment] = _Usage(rewrite)
        self._resized[segment] = None

    def remove(self, segment: Segment) -> None:
        self._subtract(segment, self._usage.pop(segment))
        self._resized.pop(segment, None)
        segment.report_size_to = None

    async def run(self) -> None:
        """Rewrite some segments, if dead bytes exceed two thirds of live ones plus an allowance.

        Until then it is cheaper to wait, since a drained segment needs no rewrite.
        """
        self._recount()
        allowed = self._limits.dead_bytes_allowed
        excess = self._dead - (self._length - self._dead) * 2 // 3 - allowed
        if excess <= 0:
            return
        for segment in self._sparsest(excess + allowed // 2):
            if self._space.is_store_stopping:
                return
            usage = self._usage.get(segment)
            if usage is not None:
                await usage.rewrite(segment)

    def _recount(self) -> None:
        for segment in self._resized:
            usage = self._usage[segment]
            self._subtract(segment, usage)
            usage.length, usage.dead = segment.length, segment.dead_bytes()
            self._length += usage.length
            self._dead += usage.dead
            if 3 * usage.dead > usage.length:
                usage.bucket = usage.dead * (_BUCKETS - 1) // usage.length
                self._candidates[usage.bucket][segment] = None
            segment.report_size_to = self._resized
        self._resized.clear()

    def _subtract(self, segment: Segment, usage: _Usage) -> None:
        self._length -= usage.length
        self._dead -= usage.dead
        if usage.bucket != _NO_CANDIDATE:
            del self._candidates[usage.bucket][segment]
            usage.bucket = _NO_CANDIDATE

    def _sparsest(self, dead_bytes: i64) -> list[Segment]:
        """Choose enough segments to free that many bytes, the sparsest first."""
        chosen: list[Segment] = []
        for candidates in reversed(self._candidates):
            for segment in candidates:
                if dead_bytes <= 0:
                    return chosen
                dead_bytes -= self._usage[segment].dead
                chosen.append(segment)
        return chosen
