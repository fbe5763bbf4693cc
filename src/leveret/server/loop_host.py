"""Runs the broker's scheduler on an asyncio event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from leveret.broker.faults import stop_if_fatal
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler

_THREADS = 12  # More than storage ever keeps busy, so that a sync never waits for a thread.
_SLEEP_SECONDS_MAX = 3600
_STEP_NS_MIN = 5_000_000  # A smaller jump of the wall clock is ignored.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_log = logging.getLogger("leveret")


def _wall_ahead_ns() -> int:
    """Measure how far the wall clock is ahead of the monotonic clock.

    This takes the median of three readings, since the thread may be preempted during one.
    """
    return sorted(time.time_ns() - time.monotonic_ns() for _ in range(3))[1]


def _as_exception(error: BaseException) -> BaseException:
    """Wrap a `SystemExit` or a cancellation, which would otherwise pass for a clean stop."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"the broker was interrupted by {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


class LoopHost:
    """The scheduler's `Host` in production: real clocks, the event loop and a thread pool."""

    def __init__(self, ahead_ms: int = 0) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoch_ns = self._wall_ahead_ns = _wall_ahead_ns()
        self._reports_steps = False  # There is no scheduler to report to yet.
        self.ahead_ms = ahead_ms  # How far a test has advanced both clocks.
        self._threads = ThreadPoolExecutor(_THREADS, "leveret")
        self._wake_timer: asyncio.TimerHandle | None = None
        self._halted = False
        # This is set if the core raises. Its state cannot be trusted then, so nothing more runs.
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        self.scheduler = Scheduler(self)
        self.scheduler.on_failure = self.fail
        self.scheduler.booted_at_ms = self._epoch_ns // 1_000_000
        with suppress(OSError):  # Only Linux has it.
            self.scheduler.boot_id = _BOOT_ID.read_text().strip()
        self._reports_steps = True

    def now_ms(self) -> int:
        """Read the clock, and report any step of the wall clock to the scheduler.

        The broker calls this at least once a second.
        """
        monotonic_ns = time.monotonic_ns()
        if not -_STEP_NS_MIN < time.time_ns() - monotonic_ns - self._wall_ahead_ns < _STEP_NS_MIN:
            self._measure_step()
        return (self._epoch_ns + monotonic_ns) // 1_000_000 + self.ahead_ms

    def monotonic(self) -> float:
        return time.monotonic()

    def skip(self, duration_ms: int) -> None:
        """Advance the broker's clocks, for a test."""
        self.ahead_ms += duration_ms
        self.scheduler.on_clock_advanced(duration_ms)

    def request_turn(self) -> None:
        self._loop.call_soon(self.guard, self.scheduler.run_turn)

    def wake_at(self, when_ms: int) -> None:
        if self._halted:
            return
        if self._wake_timer is not None:
            self._wake_timer.cancel()
        seconds = min((when_ms - self.now_ms()) / 1000, _SLEEP_SECONDS_MAX)
        self._wake_timer = self._loop.call_later(seconds, self._wake, when_ms)

    def offload(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        self._threads.submit(self._work, work, finish)

    def guard(self, call: Callable[[], object]) -> None:
        """Call into the core, unless it has halted. Any exception halts it."""
        if not self._halted:
            try:
                call()
            except BaseException as error:
                self.fail(error)
                if not isinstance(error, Exception):  # An embedding program must see Ctrl-C.
                    raise

    def fail(self, error: BaseException) -> None:
        self._halted = True
        self.scheduler.fail(error)
        if not self.failure.done():
            self.failure.set_result(_as_exception(error))

    def raise_failure(self) -> None:
        if self.failure.done():
            raise self.failure.result()

    def watch_loop(self) -> None:
        """Stop the broker on a fatal exception that no task or callback catches."""
        self._loop.set_exception_handler(self._handle_uncaught)

    def is_halted(self) -> bool:
        return self._halted

    async def wait(self, future: Future[object], seconds: float | None = None) -> None:
        """Wait for a future of the core, for at most `seconds`. Raise if it or the broker fails."""
        done: asyncio.Future[None] = self._loop.create_future()
        resolve = partial(done.set_result, None)
        future.then(resolve)
        any_of: list[asyncio.Future[Any]] = [done, self.failure]
        try:
            await asyncio.wait(any_of, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            future.remove_callback(resolve)
        self.raise_failure()
        if future.error is not None:
            raise future.error

    def close(self) -> None:
        self._halted = True
        if self._wake_timer is not None:
            self._wake_timer.cancel()
        self._threads.shutdown(cancel_futures=True)

    def _measure_step(self) -> None:
        step_ns = _wall_ahead_ns() - self._wall_ahead_ns
        if abs(step_ns) >= _STEP_NS_MIN and self._reports_steps:
            step_ms = round(step_ns / 1_000_000)
            self._wall_ahead_ns += step_ms * 1_000_000
            if abs(step_ms) >= 1000:
                _log.info("The time of day has been stepped by %+.0f s.", step_ms / 1000)
            self.scheduler.on_wall_clock_step(step_ms)

    def _handle_uncaught(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, RuntimeError) and str(error).endswith("the handler is closed"):
            return  # uvloop went on with a TLS connection that was given up during its handshake.
        if context["message"] == "Fatal error on SSL protocol" and "handler is closed" in str(
            error
        ):
            return  # uvloop goes on with TLS after a connection was given up or reset.
        if error is None or not stop_if_fatal(self.scheduler, error):
            loop.default_exception_handler(context)

    def _wake(self, when_ms: int) -> None:
        if self.now_ms() < when_ms:  # The loop's timers may be a little early.
            self._wake_timer = self._loop.call_later(0.001, self.wake_at, when_ms)
        else:
            self.guard(self.scheduler.run_turn)

    def _work(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        work()
        self._loop.call_soon_threadsafe(self.guard, finish)
