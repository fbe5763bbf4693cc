"""Decides which events get a line in the log, and counts those that do not."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.events.event import CHANGE, CONNECTION, LOGIN, TEMPORARY, Event

# By category: how many lines may come at once, and the milliseconds in which one more is earned.
# The other categories are never left out.
_ALLOWANCES: Final = {
    CHANGE: (500, 1000),
    TEMPORARY: (20, 5000),
    CONNECTION: (100, 1000),
    LOGIN: (20, 1000),
}


@final
class Allowance:
    """The token bucket of one user's events of one kind."""

    def __init__(self, event: Event, burst: i64, interval_ms: i64) -> None:
        self.action = event.action
        self.user = event.actor.user
        self.category = event.category
        self._interval_ms = interval_ms
        self._burst_ms = burst * interval_ms
        self.full_at_ms: i64 = 0  # When the bucket will have refilled.
        self.left_out = 0  # How many events have had no line since the last summary.
        self.messages = 0  # How many messages those events have removed.

    def take(self, now_ms: i64) -> bool:
        """Take a token, and return whether there was one."""
        full_at_ms = max(self.full_at_ms, now_ms) + self._interval_ms
        if full_at_ms - now_ms > self._burst_ms:
            return False
        self.full_at_ms = full_at_ms
        return True


@final
class Throttle:
    """Limits the rate of lines for each user, action and category.

    Events that remove messages have allowances of their own, so harmless ones cannot hide them.
    """

    def __init__(self) -> None:
        self.allowances: dict[tuple[str, str, str, bool], Allowance] = {}

    def admit(self, event: Event, now_ms: i64) -> bool:
        """Return whether an event gets a line. If not, count it for the next summary."""
        rate = _ALLOWANCES.get(event.category)
        if rate is None:
            return True
        messages = event.messages or 0
        key = event.category, event.action, event.actor.user, messages > 0
        allowance = self.allowances.get(key)
        if allowance is None:
            allowance = self.allowances[key] = Allowance(event, rate[0], rate[1])
        if allowance.take(now_ms):
            return True
        allowance.left_out += 1
        allowance.messages += messages
        return False

    def take_left_out(self, now_ms: i64) -> list[tuple[Allowance, int, int]]:
        """Return and reset each allowance's counts of left-out events and of their messages."""
        found: list[tuple[Allowance, int, int]] = []
        for key, allowance in list(self.allowances.items()):
            if allowance.left_out:
                found.append((allowance, allowance.left_out, allowance.messages))
                allowance.left_out = allowance.messages = 0
            elif allowance.full_at_ms <= now_ms:
                del self.allowances[key]
        return found
