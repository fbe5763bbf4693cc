"""Runs the broker's scheduler on an asyncio event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from leveret.broker.faults import stop_if_fatal
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Scheduler

_THREADS = 12  # More than storage ever keeps busy, so that a sync never waits for a thread.
_SLEEP_SECONDS_MAX = 3600


def _as_exception(error: BaseException) -> BaseException:
    """Raised as they are, a `SystemExit` or a cancellation would pass for a clean stop."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"the broker was interrupted by {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


class LoopHost:
    def __init__(self, ahead_ms: int = 0) -> None:
        self._loop = asyncio.get_running_loop()
        # Wall time, kept by the monotonic clock: setting the clock expires no message early.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self.ahead_ms = ahead_ms  # Of the wall time, because a test has advanced the clock.
        self._threads = ThreadPoolExecutor(_THREADS, "leveret")
        self._alarm_clock: asyncio.TimerHandle | None = None
        self._halted = False
        # Set if the core raises. Its state is then not to be trusted, so nothing more runs.
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        self.scheduler = Scheduler(self)
        self.scheduler.on_failure = self.fail

    def now_ms(self) -> int:
        return (self._epoch_ns + time.monotonic_ns()) // 1_000_000 + self.ahead_ms

    def skip(self, duration_ms: int) -> None:
        self.ahead_ms += duration_ms
        self.scheduler.skip(duration_ms)

    def request_turn(self) -> None:
        self._loop.call_soon(self.guard, self.scheduler.run_turn)

    def wake_at(self, when_ms: int) -> None:
        if self._halted:
            return
        if self._alarm_clock is not None:
            self._alarm_clock.cancel()
        seconds = min((when_ms - self.now_ms()) / 1000, _SLEEP_SECONDS_MAX)
        self._alarm_clock = self._loop.call_later(seconds, self._wake, when_ms)

    def offload(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        self._threads.submit(self._work, work, finish)

    def guard(self, call: Callable[[], object]) -> None:
        if not self._halted:
            try:
                call()
            except BaseException as error:
                self.fail(error)
                if not isinstance(error, Exception):  # Such as Ctrl-C, in an embedding program.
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
        """Also look at the exceptions of tasks and callbacks that nobody catches."""
        self._loop.set_exception_handler(self._handle_uncaught)

    def is_halted(self) -> bool:
        return self._halted

    async def wait(self, pending: Pending, seconds: float | None = None) -> None:
        """Raises if it fails, or the broker does first."""
        done: asyncio.Future[None] = self._loop.create_future()
        resolve = partial(done.set_result, None)
        pending.then(resolve)
        either: list[asyncio.Future[Any]] = [done, self.failure]
        try:
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            pending.forget(resolve)
        self.raise_failure()
        if pending.failure is not None:
            raise pending.failure

    def close(self) -> None:
        self._halted = True
        if self._alarm_clock is not None:
            self._alarm_clock.cancel()
        self._threads.shutdown(cancel_futures=True)

    def _handle_uncaught(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is None or not stop_if_fatal(self.scheduler, error):
            loop.default_exception_handler(context)

    def _wake(self, when_ms: int) -> None:
        if self.now_ms() < when_ms:  # The loop's timers may be a little early.
            self._alarm_clock = self._loop.call_later(0.001, self.wake_at, when_ms)
        else:
            self.guard(self.scheduler.run_turn)

    def _work(self, work: Callable[[], None], finish: Callable[[], None]) -> None:
        work()
        self._loop.call_soon_threadsafe(self.guard, finish)
