"""How the clocks of a cluster's other nodes differ from this broker's.

A deadline is a reading of one broker's clock, so one that comes from another node is converted.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.wall_clock import WallClock

_TOLERANCE_MS: Final = 20


def _never() -> bool:
    return False


@final
class PeerClocks:
    """An estimate, for each other node, of how far its clock is ahead of this one's."""

    def __init__(self, wall_clock: WallClock) -> None:
        self._wall_clock = wall_clock
        self._ahead_ms: dict[str, int] = {}
        # Whether a member may still run the previous release, 0.1.
        self.may_be_outdated: Callable[[], bool] = _never

    def record_reading(self, node: str, reading_ms: int, from_ms: int, to_ms: int) -> None:
        """Record what a node's clock read, at some moment between two readings of this one's.

        The estimate errs towards later deadlines, and is kept while readings agree with it.
        """
        least, most = reading_ms - to_ms, reading_ms - from_ms
        known = self._ahead_ms.get(node, 0)
        still_fits = least - _TOLERANCE_MS <= known <= most + _TOLERANCE_MS
        self._ahead_ms[node] = known if still_fits else least

    def note_outdated(self, node: str) -> None:
        """Record that a node runs release 0.1, which does not report its clock."""
        self._ahead_ms.pop(node, None)

    def is_outdated(self, node: str) -> bool:
        return node not in self._ahead_ms

    def ahead_ms(self, node: str) -> i64:
        """Return what to subtract from a node's deadlines to convert them to this clock.

        A node of release 0.1 gives its deadlines as times of day.
        """
        return self._ahead_ms.get(node, self._wall_clock.ahead_ms)
