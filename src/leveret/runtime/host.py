"""What the core asks of whatever runs it: an event loop, or a simulation."""

from collections.abc import Callable
from typing import Protocol


class Host(Protocol):
    def now_ms(self) -> int:
        """The time of day at the start, in ms since the epoch, plus the time that has passed.

        A later step of the time of day is reported to `Scheduler.note_wall_step` instead.
        """

    def request_turn(self) -> None:
        """Call `Scheduler.run_turn` soon, after looking for input."""

    def wake_at(self, when_ms: int) -> None:
        """Call `Scheduler.run_turn` at that time. Replaces the previous request."""

    def offload(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        """Call `work` on another thread, and then `finish` on this one."""
