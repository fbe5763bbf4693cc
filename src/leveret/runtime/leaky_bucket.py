"""A leaky bucket, which meters a rate on one node or across a cluster.

Each use fills the bucket, and it drains at the rate. A use is allowed while the level is within the
tolerance, whatever its size, so a large one is paid for afterwards.

In a cluster each node keeps a level for every node, from what those report, and the rate is split
evenly among the levels that are not empty. So a node that is alone gets all of the rate, a busy one
starves no other, and nobody waits for a reply.
"""

from __future__ import annotations

from collections.abc import Callable
from math import ceil
from typing import Final, final

from mypy_extensions import i64

_BURST_SECONDS: Final = 0.2
_TIMER_SLACK_SECONDS: Final = 0.01  # At a low rate, this keeps late timers from adding up.
_ROUNDING: Final = 1e-9
_WAIT_MS_MAX: Final = 1e12


@final
class SharedBuckets:
    """The buckets of a node whose rates hold for the whole cluster, by their keys."""

    def __init__(self) -> None:
        self.by_key: dict[str, LeakyBucket] = {}
        self.unreported: dict[str, int] = {}  # What this node has used since its last report.
        self.request_report: Callable[[], None] | None = None  # Set by a cluster.

    def note_use(self, key: str, amount: int) -> None:
        if self.request_report is not None:
            if not self.unreported:
                self.request_report()
            self.unreported[key] = self.unreported.get(key, 0) + amount


@final
class LeakyBucket:
    """Allows `rate` units a second. After an idle time, a fifth of that passes at once."""

    def __init__(self, rate: float, now_ms: i64) -> None:
        self.rate = rate
        self._tolerance = max(rate * _BURST_SECONDS - 1.0, rate * _TIMER_SLACK_SECONDS)
        self._level = 0.0
        self._peer_levels: dict[str, float] = {}  # Only those above 0.
        self._drained_ms = now_ms

    def room(self, now_ms: i64) -> i64:
        """Return how many units may be used now, one at a time."""
        self._drain(now_ms)
        spare = self._tolerance - self._level + _ROUNDING
        return 0 if spare < 0.0 else int(spare) + 1

    def wait_ms(self, now_ms: i64) -> i64:
        """Return how long it takes at least until there is room."""
        if self.room(now_ms):
            return 0
        excess = self._level - self._tolerance - _ROUNDING
        return max(ceil(min(1000.0 * excess / self.rate, _WAIT_MS_MAX)), 1)

    def add(self, amount: int, now_ms: i64) -> None:
        self._drain(now_ms)
        self._level += float(amount)

    def add_for_peer(self, node: str, amount: int, now_ms: i64) -> None:
        self._drain(now_ms)
        self._peer_levels[node] = self._peer_levels.get(node, 0.0) + float(amount)

    def fill(self, now_ms: i64) -> None:
        """Act as if a whole burst had just been used."""
        self._drain(now_ms)
        self._level = max(self._level, self._tolerance + 1.0)

    def _drain(self, now_ms: i64) -> None:
        if now_ms <= self._drained_ms:
            return
        amount = self.rate * float(int(now_ms - self._drained_ms)) / 1000.0
        self._drained_ms = now_ms
        share = self._drain_peers(amount) if self._peer_levels else amount
        self._level = max(self._level - share, 0.0)

    def _drain_peers(self, amount: float) -> float:
        """Drain the other nodes' levels, and return the share of `amount` that each level gets."""
        levels = sorted([self._level, *self._peer_levels.values()])
        share, left = 0.0, len(levels)
        for level in levels:  # What a low level does not need goes to the higher ones.
            share = amount / float(left)
            if level >= share:
                break
            amount, left = amount - level, left - 1
        self._peer_levels = {
            node: level - share for node, level in self._peer_levels.items() if level > share
        }
        return share
