"""Measures how much of the time a queue's consumers could take a message at once."""

from typing import Final, final

from mypy_extensions import i64

_WINDOW_MS: Final = 5000


@final
class Utilisation:
    """A moving average, which does work only when the consumers fill up or make room."""

    def __init__(self) -> None:
        self._is_saturated = False  # A message is ready, and no consumer has credit.
        self._since_ms: i64 = 0
        self._average: float = 1.0  # As of `_since_ms`.

    def set_saturated(self, is_saturated: bool, now_ms: i64) -> None:
        if is_saturated != self._is_saturated:
            self._average, self._since_ms = self.at(now_ms), now_ms
            self._is_saturated = is_saturated

    def at(self, now_ms: i64) -> float:
        """Return the average, from 0 to 1. A state that has lasted five seconds is all of it."""
        present = 0.0 if self._is_saturated else 1.0
        elapsed_ms = now_ms - self._since_ms
        if elapsed_ms >= _WINDOW_MS:
            return present
        return self._average + (present - self._average) * float(elapsed_ms) / _WINDOW_MS
