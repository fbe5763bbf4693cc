"""The time of day, which NTP, an operator or a suspend can step either way.

Durations are measured on the broker's clock, `Scheduler.now_ms`, which is never stepped. The two
agree until the first step.
"""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64


@final
class WallClock:
    def __init__(self) -> None:
        self.ahead_ms: i64 = 0  # Of the broker's clock. Negative if it is behind.
        self.listeners: dict[Callable[[], None], None] = {}  # Called in the turn after a step.

    def notify_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()
