"""Moves the start of a log past what is too old, or beyond its size."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.stream.reader import LogReader
from leveret.storage.stream.state import LogState

_CHECK_MS_MIN: Final = 1000  # Readers skip what has expired meanwhile.
_CHECK_MS_MAX: Final = 60_000  # The time of day may be set forward.


@final
class Retention:
    """Calls `truncate`: by whole segments for a limit of size, and by chunks for one of age."""

    def __init__(self, log: LogState, truncate: Callable[[int], None]) -> None:
        self._log = log
        self._truncate = truncate
        self._scheduler = log.resources.scheduler
        self._timer = Timer(self._scheduler, self._expire)
        self._reader: LogReader | None = None
        # No chunk from this offset on is older than this time.
        self._known_offset: i64 = 0
        self._known_ms: i64 = 0

    def close(self) -> None:
        self._timer.close()
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def check(self) -> None:
        """Apply the limit of size, and see that the oldest chunk will expire."""
        log = self._log
        max_bytes = log.options.max_bytes
        if max_bytes is not None and log.size_bytes > max_bytes:
            size, start = log.size_bytes, log.start_offset
            for segment in log.segments:
                is_last = segment is log.segments[-1]
                if size <= max_bytes or is_last or segment.end_offset > log.committed_offset:
                    break
                size, start = size - segment.size_bytes(), segment.end_offset
            self._truncate(start)
        if self._timer.when_ms == NEVER and self._reader is None:
            self._set_timer(0)

    def _set_timer(self, wait_ms_min: int) -> None:
        wait_ms = self._ms_until_expiry()
        if wait_ms is not None:
            self._timer.set(self._scheduler.now_ms + min(max(wait_ms, wait_ms_min), _CHECK_MS_MAX))

    def _ms_until_expiry(self) -> int | None:
        log = self._log
        if log.options.max_age_ms is None or not log.segments:
            return None
        oldest_ms = log.segments[0].first_ms
        if log.start_offset >= self._known_offset:
            oldest_ms = max(oldest_ms, self._known_ms)
        return int(oldest_ms) + log.options.max_age_ms + 1 - int(self._scheduler.wall_ms())

    def _expire(self) -> None:
        wait_ms, max_age_ms = self._ms_until_expiry(), self._log.options.max_age_ms
        if wait_ms is None or max_age_ms is None or wait_ms > 0:
            self._set_timer(0)
            return
        oldest_ms = self._scheduler.wall_ms() - max_age_ms
        self._reader = LogReader(self._log, self._on_ready, time_ms=oldest_ms)
        self._find_oldest_kept()

    def _on_ready(self) -> None:
        self._scheduler.call_soon(self._find_oldest_kept)

    def _find_oldest_kept(self) -> None:
        log, reader = self._log, self._reader
        if reader is None:
            return
        chunk = reader.peek()
        if chunk is not None:
            self._known_offset, self._known_ms = reader.offset, chunk.timestamp_ms
        elif reader.error is None and reader.offset < log.committed_offset:
            return
        reader.close()
        self._reader = None
        self._truncate(reader.offset)
        self._set_timer(_CHECK_MS_MIN)
