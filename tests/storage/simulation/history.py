"""The order of what clients did and saw, and how much of it must be on disk.

The broker has one journal. So when it promises that one change is durable, that holds too for
all that it had acted on before the change was asked for.
"""

from bisect import bisect_left
from dataclasses import dataclass
from math import inf


@dataclass(eq=False)
class Moment:
    """A point in the order of events. A crash keeps all of its changes, or none."""

    number: int
    processed_before: int
    promised: bool = False
    is_commit: bool = False


LONG_AGO = Moment(0, 0, promised=True)


class History:
    def __init__(self, clock):
        self._clock = clock
        self._processed_at = [(0, 0)]  # How many moments had been processed, and when.
        self._count = 0
        self._processed = 0
        self._durable = 0

    def now(self):
        self._count += 1
        return Moment(self._count, self._processed)

    def on_all_processed(self, is_applied=True):
        """Record that the broker has read everything. A large commit is applied later."""
        self._processed = self._count
        if is_applied and self._processed_at[-1][0] < self._processed:
            self._processed_at.append((self._processed, self._clock.ms))

    def processed_ms(self, moment):
        """Return a time by which the broker had acted on a moment, if it ever did."""
        index = bisect_left(self._processed_at, (moment.number, 0))
        return self._processed_at[index][1] if index < len(self._processed_at) else inf

    def on_processed_durable(self):
        self._durable = self._processed

    def promise(self, moment, with_all_before=True):
        """Record that the broker has promised that a moment is durable."""
        moment.promised = True
        if with_all_before:
            self._durable = max(self._durable, moment.processed_before)

    def is_durable(self, moment):
        return moment is not None and (moment.promised or moment.number <= self._durable)
