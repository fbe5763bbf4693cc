"""The time of day, which NTP, an operator or a suspend can step either way.

Durations are measured on the broker's clock, `Scheduler.now_ms`, which is never stepped. The two
agree until the first step.
"""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64


@final
class WallClock:
    """The offset of the time of day from the broker's clock, and who to tell when it changes."""

    def __init__(self) -> None:
        self.ahead_ms: i64 = 0  # Negative if the time of day is behind the broker's clock.
        self.listeners: dict[Callable[[], None], None] = {}  # Called in the turn after a step.

    def notify_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()
