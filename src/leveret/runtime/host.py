"""The interface between the core and whatever runs it: an event loop, or a simulation."""

from collections.abc import Callable
from typing import Protocol


class Host(Protocol):
    """Gives the scheduler a clock, its turns and threads."""

    def now_ms(self) -> int:
        """Return the time of day at the start plus the time since, in ms since the epoch.

        A later step of the time of day is reported to `Scheduler.on_wall_clock_step` instead.
        """

    def request_turn(self) -> None:
        """Call `Scheduler.run_turn` soon, after looking for input."""

    def wake_at(self, when_ms: int) -> None:
        """Call `Scheduler.run_turn` at that time. This replaces the previous request."""

    def offload(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        """Call `work` on another thread, and then `finish` on this one."""
