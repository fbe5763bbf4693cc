"""A clock, an event loop and a thread pool, all on one thread and in seeded order."""

import heapq
from itertools import count

from leveret.runtime.scheduler import Scheduler
from tests.storage.simulation.errors import require

_TURN_MS = 0.02
_PATIENCE_MS = 30_000
_EVENTS_MAX = 30_000


class Clock:
    """The simulated time, which outlives each broker as the disk does."""

    def __init__(self, ms=1_800_000_000_000.0):
        self.ms = ms
        self.job_ms = None  # While a job works: how long it has blocked its own thread.

    def block(self, duration_ms):
        if self.job_ms is None:
            self.ms += duration_ms
        else:
            self.job_ms += duration_ms


class SimulatedHost:
    def __init__(self, clock, thread_delay_ms):
        self._clock = clock
        self._thread_delay_ms = thread_delay_ms
        self._events = []
        self._order = count()
        self._alarm = None
        self.turns_requested = 0
        self.turns = 0
        self.before_turn = self.after_turn = lambda: None
        self.scheduler = Scheduler(self)

    def now_ms(self):
        return int(self._clock.ms)

    def request_turn(self):
        self.turns_requested += 1
        self.call_later(_TURN_MS, self._turn)

    def wake_at(self, when_ms):
        alarm = self._alarm = object()

        def ring():
            if self._alarm is alarm:
                self.scheduler.run_turn()

        self._call_at(when_ms, ring)

    def offload(self, work, finish):
        def run():
            self._clock.job_ms = 0.0
            try:
                work()
                self.call_later(self._clock.job_ms + self._thread_delay_ms(), finish)
            finally:
                self._clock.job_ms = None

        self.call_later(self._thread_delay_ms(), run)

    def jump(self, duration_ms):
        self._clock.block(duration_ms)

    def call_later(self, delay_ms, call):
        self._call_at(self._clock.ms + delay_ms, call)

    def run_for(self, duration_ms, done=lambda: False):
        """Run events for a time, and return whether `done` came true in it."""
        end_ms = self._clock.ms + duration_ms
        events = count()
        while not done():
            require(next(events) < _EVENTS_MAX, "the broker is busy and gets nowhere")
            if not self._events or self._events[0][0] > end_ms:
                self._clock.ms = max(self._clock.ms, end_ms)
                return False
            when_ms, _, call = heapq.heappop(self._events)
            self._clock.ms = max(self._clock.ms, when_ms)
            call()
        return True

    def run_until(self, done, awaited):
        require(self.run_for(_PATIENCE_MS, done), f"waited in vain for {awaited}")

    def _call_at(self, when_ms, call):
        heapq.heappush(self._events, (when_ms, next(self._order), call))

    def _turn(self):
        self.turns_requested -= 1
        self.turns += 1
        self.before_turn()
        self.scheduler.run_turn()
        self.after_turn()
