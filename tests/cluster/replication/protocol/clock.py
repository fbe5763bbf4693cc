"""Simulated time, and the delays that one seed chooses."""

from heapq import heappop, heappush
from itertools import count
from random import Random


class Clock:
    """An event queue in simulated seconds."""

    def __init__(self, seed):
        self.rng = Random(seed)
        self.random = self.rng.random
        self.now = 0.0
        self.hiccups = 0.0  # The share of delays that are up to 200 times as long.
        self._events = []
        self._numbers = count()

    def delay(self, usual):
        if self.random() < self.hiccups:
            return usual * 200 * self.random()
        return usual * (0.5 + self.random())

    def after(self, delay, process, call, *arguments):
        """Schedule a call. It waits while its process is frozen, and is dropped if that ends."""
        heappush(self._events, (self.now + delay, next(self._numbers), process, call, arguments))

    def run(self, seconds):
        """Run the events that are due. Return True, and stop the time, if none is left."""
        events, end = self._events, self.now + seconds
        while events and events[0][0] <= end:
            self.now, _, process, call, arguments = heappop(events)
            if process is None or process.is_running:
                call(*arguments)
            elif process.is_frozen:
                process.backlog.append((call, arguments))
        if events:
            self.now = end
        return not events
