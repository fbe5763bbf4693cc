"""A log for lines that clients can cause, so that no client can flood it."""

import logging
from typing import Final, final

from leveret.runtime.scheduler import Scheduler

_WINDOW_MS: Final = 10_000
_LINES_PER_WINDOW: Final = 10


@final
class RateLimitedLog:
    """Writes a few warnings in each time window, and counts those that it leaves out."""

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._scheduler = scheduler
        self._logger = logging.getLogger(name)
        self._window_ends_ms = 0
        self._lines = 0

    def would_log(self) -> bool:
        """Return whether the next line would be written."""
        return self._lines < _LINES_PER_WINDOW or self._scheduler.now_ms >= self._window_ends_ms

    def warning(self, text: str, *values: object) -> None:
        """Log a warning. Format a client's text with %r, so that it cannot forge a line."""
        if self._scheduler.now_ms >= self._window_ends_ms:
            if self._lines > _LINES_PER_WINDOW:
                text += f" ({self._lines - _LINES_PER_WINDOW} lines of this kind were left out.)"
            self._window_ends_ms, self._lines = self._scheduler.now_ms + _WINDOW_MS, 0
        self._lines += 1
        if self._lines <= _LINES_PER_WINDOW:
            self._logger.warning(text, *values)
