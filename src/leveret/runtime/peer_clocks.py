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
    def __init__(self, wall_clock: WallClock) -> None:
        self._wall_clock = wall_clock
        self._ahead_ms: dict[str, int] = {}
        # Whether a member may still run an earlier release.
        self.may_be_outdated: Callable[[], bool] = _never

    def record_reading(self, node: str, reading_ms: int, from_ms: int, to_ms: int) -> None:
        """Record what that node's clock read, at some moment between two readings of ours.

        An estimate errs towards later deadlines, and stands for as long as readings bear it out.
        """
        least, most = reading_ms - to_ms, reading_ms - from_ms
        known = self._ahead_ms.get(node, 0)
        is_borne_out = least - _TOLERANCE_MS <= known <= most + _TOLERANCE_MS
        self._ahead_ms[node] = known if is_borne_out else least

    def note_outdated(self, node: str) -> None:
        """Note that the node runs an earlier release, which does not report its clock."""
        self._ahead_ms.pop(node, None)

    def is_outdated(self, node: str) -> bool:
        return node not in self._ahead_ms

    def ahead_ms(self, node: str) -> i64:
        """What to subtract from that node's deadlines.

        An earlier release gives its deadlines as times of day.
        """
        return self._ahead_ms.get(node, self._wall_clock.ahead_ms)
