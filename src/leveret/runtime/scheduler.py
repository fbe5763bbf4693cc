"""The scheduler: turns and their phases, timers, coroutines and work on threads.

A turn is one iteration of the event loop. Work is batched per turn and runs in phases, so that one
write or sync serves many messages.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Coroutine
from typing import Any, Final, TypeVar, final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.runtime.host import Host
from leveret.runtime.peer_clocks import PeerClocks
from leveret.runtime.runner import Runner
from leveret.runtime.wall_clock import WallClock

_T = TypeVar("_T")

NEVER: Final = 1 << 61

WORK: Final = 0  # Resume whatever waited, or ran out of its share of the last turn.
DISPATCH: Final = 1  # Deliver messages to consumers.
STORE: Final = 2  # Write the journal, and page messages out to segments.
OUTPUT: Final = 3  # Write to each socket once.
SYNC: Final = 4  # Sync the journal. This follows OUTPUT, so that no delivery waits for it.

# A sync made on the loop releases confirms, which should leave in the same turn.
_PHASES_OF_A_TURN: Final = (WORK, DISPATCH, STORE, OUTPUT, SYNC, STORE, OUTPUT)
_TIMERS_PER_TURN: Final = 512
_SLICE_MS: Final = 4


@final
class Scheduler:
    """Runs the core's deferred work, and keeps the clock that the core reads."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # The time stands still between calls to `read_clock`, so a batch sees one instant.
        self.now_ms: i64 = host.now_ms()
        self._ahead_of_host_ms: i64 = 0
        self.wall_clock = WallClock()
        self.peer_clocks = PeerClocks(self.wall_clock)
        self.boot_id = ""  # The machine's boot id, if the host knows it.
        self.booted_at_ms: i64 = 0
        self.jobs_running = 0  # On other threads.
        self.failure: BaseException | None = None  # Once set, no task or timer runs again.
        self.on_failure: Callable[[BaseException], None] | None = None
        self.is_strict = False  # If so, no connection contains a fault. A simulation sets this.
        self._phases: list[list[PhaseTask]] = [[] for _ in range(SYNC + 1)]
        self._turn_requested = False
        # A heap of (due time, entry number, timer). A cancelled timer leaves a stale entry.
        self._timers: list[tuple[int, int, Timer]] = []
        self._timers_set = 0
        self._stale_timers = 0
        self._wake_ms: i64 = NEVER
        self._notify_wall_step = PhaseTask(self, WORK, self.wall_clock.notify_listeners)

    def read_clock(self) -> None:
        """Bring `now_ms` up to date."""
        self.now_ms = i64(self._host.now_ms()) + self._ahead_of_host_ms

    def wall_ms(self) -> i64:
        """Return the time of day. Use it for what a user sees or names, never for a duration."""
        return self.now_ms + self.wall_clock.ahead_ms

    def on_wall_clock_step(self, step_ms: i64) -> None:
        """Record that the time of day has been set forward or back. The host calls this."""
        self.wall_clock.ahead_ms += step_ms
        self._notify_wall_step.schedule()

    def set_clock(self, now_ms: i64) -> None:
        """Set the broker's clock, and shift its timers.

        Call it only at the start, before any deadline is in use.
        """
        change_ms = now_ms - self.now_ms
        self.now_ms = now_ms
        self._ahead_of_host_ms += change_ms
        self.booted_at_ms += change_ms
        self.wall_clock.ahead_ms -= change_ms
        self._wake_ms = NEVER
        for timer in self._live_timers():
            timer.set(timer.when_ms + change_ms)

    def has_used_time_slice(self, began_ms: i64) -> bool:
        """Return whether work that began then should yield to others.

        This is for work on the loop whose cost cannot be counted, such as a write that may block.
        """
        self.read_clock()
        return self.now_ms - began_ms >= _SLICE_MS

    def fail(self, error: BaseException) -> None:
        """Stop for good, since state may be half changed. Nothing more is written or sent."""
        if self.failure is None:
            self.failure = error
            if self.on_failure is not None:
                self.on_failure(error)

    def run_turn(self) -> None:
        """Fire the timers that are due, and run each phase's tasks.

        Raises `failure` once that is set, even if a task has caught it.
        """
        self._turn_requested = True
        self.read_clock()
        if self._wake_ms <= self.now_ms:
            self._fire_timers()
        for phase in _PHASES_OF_A_TURN:
            tasks = self._phases[phase]
            if tasks:
                self._phases[phase] = []
                for task in tasks:
                    self._require_running()
                    task.run()
        self._require_running()
        self._turn_requested = False
        if any(self._phases):
            self._request_turn()

    def run_in_thread(self, work: Callable[[], _T]) -> Future[_T]:
        """Run blocking work on another thread. It must touch nothing that the loop changes."""
        job = _ThreadJob(self, work)
        self.jobs_running += 1
        self._host.offload(job.run, job.finish)
        return job.future

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Run a coroutine until its first wait, and the rest of it in later turns.

        An `OperationError` fails the returned future. Any other exception is raised: to the caller
        if the coroutine has not waited yet, and otherwise in a turn, where it stops the broker.
        """
        runner = Runner(coroutine, self.call_soon)
        runner.step()
        return runner.future

    def call_soon(self, action: Callable[[], None]) -> None:
        """Call `action` in the next `WORK` phase."""
        PhaseTask(self, WORK, action).schedule()

    def sleep(self, duration_ms: i64) -> Future:
        """Return a future that is done after that long."""
        elapsed = Future()
        Timer(self, elapsed.resolve).set(self.now_ms + duration_ms)
        return elapsed

    def next_due_ms(self) -> i64:
        """Return when the next timer fires, ignoring steady ones."""
        return min([NEVER] + [timer.when_ms for timer in self._live_timers() if not timer.steady])

    def on_clock_advanced(self, duration_ms: i64) -> None:
        """Catch up after a test has put the host's clock forward. Steady timers ignore that."""
        self.read_clock()
        for timer in self._live_timers():
            if timer.steady:
                timer.set(timer.when_ms + duration_ms)
        self._wake_ms = self.now_ms
        self._request_turn()

    def is_idle(self) -> bool:
        return not self._turn_requested and not self.jobs_running

    def add_task(self, task: PhaseTask) -> None:
        self._phases[task.phase].append(task)
        self._request_turn()

    def add_timer(self, timer: Timer) -> int:
        """Enter a timer in the heap, and return the number that identifies this entry."""
        self._timers_set += 1
        heapq.heappush(self._timers, (timer.when_ms, self._timers_set, timer))
        self._wake_by(timer.when_ms)
        return self._timers_set

    def drop_timer(self) -> None:
        """Count a heap entry as stale, and rebuild the heap once many are."""
        self._stale_timers += 1
        if self._stale_timers > 64 + len(self._timers) // 2:
            self._timers = [entry for entry in self._timers if entry[1] == entry[2].entry_number]
            heapq.heapify(self._timers)
            self._stale_timers = 0

    def _require_running(self) -> None:
        if self.failure is not None:
            raise self.failure

    def _live_timers(self) -> list[Timer]:
        return [entry[2] for entry in self._timers if entry[1] == entry[2].entry_number]

    def _request_turn(self) -> None:
        if not self._turn_requested:
            self._turn_requested = True
            self._host.request_turn()

    def _wake_by(self, when_ms: i64) -> None:
        if when_ms < self._wake_ms:
            self._wake_ms = when_ms
            self._host.wake_at(when_ms - self._ahead_of_host_ms)

    def _fire_timers(self) -> None:
        fired = 0
        while self._timers and self._timers[0][0] <= self.now_ms and fired < _TIMERS_PER_TURN:
            _, entry_number, timer = heapq.heappop(self._timers)
            if entry_number == timer.entry_number:
                fired += 1
                self._require_running()
                timer.fire()
            else:
                self._stale_timers -= 1
        self._wake_ms = NEVER
        if self._timers:
            self._wake_by(self._timers[0][0])


@final
class PhaseTask:
    """An action that runs once in the next phase of its kind, however often it was scheduled."""

    def __init__(self, scheduler: Scheduler, phase: i64, action: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self.phase = phase
        self._action = action
        self._scheduled = False

    def schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._scheduler.add_task(self)

    def run(self) -> None:
        self._scheduled = False
        self._action()

    def close(self) -> None:
        """Stop the task for good. This frees the action's owner without the cycle collector."""
        self._action = do_nothing


@final
class Timer:
    """Calls an action at a time on the broker's clock. It can be set again and again.

    A steady timer measures real time, as heartbeats must, even when a test advances the clock.
    """

    def __init__(
        self, scheduler: Scheduler, action: Callable[[], None], *, steady: bool = False
    ) -> None:
        self.steady = steady
        self._scheduler = scheduler
        self._action = action
        self.when_ms: i64 = NEVER
        self.entry_number = 0  # Identifies its current entry in the heap. 0 if it has none.

    def set(self, when_ms: i64) -> None:
        """Fire at `when_ms`, in place of any earlier setting. `NEVER` only cancels."""
        self.cancel()
        if when_ms < NEVER:
            self.when_ms = when_ms
            self.entry_number = self._scheduler.add_timer(self)

    def set_if_sooner(self, when_ms: i64) -> None:
        """Fire at `when_ms`, unless already set to fire sooner."""
        if when_ms < self.when_ms:
            self.set(when_ms)

    def cancel(self) -> None:
        if self.entry_number:
            self.entry_number, self.when_ms = 0, NEVER
            self._scheduler.drop_timer()

    def close(self) -> None:
        """Stop the timer for good. This frees the action's owner without the cycle collector."""
        self.cancel()
        self._action = do_nothing

    def fire(self) -> None:
        self.entry_number, self.when_ms = 0, NEVER
        self._action()


@final
class _ThreadJob:
    """Carries the outcome of blocking work from its thread to the loop."""

    def __init__(self, scheduler: Scheduler, work: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._scheduler = scheduler
        self._work = work
        self._value: object = None
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            self._value = self._work()
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        self._scheduler.jobs_running -= 1
        self._scheduler.read_clock()
        if self._error is None:
            self.future.set_result(self._value)
        else:
            self.future.fail(self._error)
