"""The order of what clients did and saw, and how much of it must be on disk.

The broker has one journal. So when it promises that one change is durable, that holds too for
all that it had acted on before the change was asked for.
"""

from bisect import bisect_left
from dataclasses import dataclass
from math import inf


@dataclass(eq=False)
class Moment:
    """Changes that share a moment survive a crash together or not at all."""

    number: int
    heard_before: int
    promised: bool = False
    is_commit: bool = False


LONG_AGO = Moment(0, 0, promised=True)


class History:
    def __init__(self, clock):
        self._clock = clock
        self._hearings = [(0, 0)]  # How many moments had been heard, and when.
        self._count = 0
        self._heard = 0
        self._durable = 0

    def now(self):
        self._count += 1
        return Moment(self._count, self._heard)

    def note_all_heard(self, is_applied=True):
        """A large commit is heard some turns before all of it is applied."""
        self._heard = self._count
        if is_applied and self._hearings[-1][0] < self._heard:
            self._hearings.append((self._heard, self._clock.ms))

    def heard_ms(self, moment):
        """A time by which the broker had acted on it, if it ever did."""
        index = bisect_left(self._hearings, (moment.number, 0))
        return self._hearings[index][1] if index < len(self._hearings) else inf

    def note_all_heard_is_durable(self):
        self._durable = self._heard

    def promise(self, moment, with_all_before=True):
        moment.promised = True
        if with_all_before:
            self._durable = max(self._durable, moment.heard_before)

    def is_durable(self, moment):
        return moment is not None and (moment.promised or moment.number <= self._durable)
