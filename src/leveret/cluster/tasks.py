"""Runs the cluster's asyncio tasks and callbacks on the broker's event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler

_T = TypeVar("_T")


class BrokerHost(Protocol):
    """What the cluster needs from whatever runs the broker: the server, or a simulation."""

    scheduler: Scheduler

    def monotonic(self) -> float:
        """Return a fresh reading of a monotonic clock, in seconds. It is never 0.

        `loop.time()` will not do: uvloop caches it, so it is stale after the process was frozen.
        """

    def guard(self, call: Callable[[], object]) -> None:
        """Call into the broker unless it has stopped, and stop it if the call raises."""

    def fail(self, error: BaseException) -> None:
        """Stop the broker because of an error."""

    def is_halted(self) -> bool:
        """Return whether the broker has stopped."""

    async def wait(self, future: Future[Any], seconds: float | None = None) -> None:
        """Wait at most `seconds` for a future. Raise if it fails, or if the broker stops first."""


class Tasks:
    """A node's background tasks. An exception in a task or a callback stops the broker."""

    def __init__(self, host: BrokerHost) -> None:
        self.host = host
        self.now = host.monotonic
        self.scheduler = host.scheduler
        self._running: dict[asyncio.Task[Any], None] = {}  # An ordered set.

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._on_task_done)
        return task

    def notify(self, callbacks: Iterable[Callable[..., object]], *arguments: object) -> None:
        """Call each callback with `arguments`, unless the broker has stopped."""
        self.scheduler.read_clock()
        for callback in callbacks:
            self.host.guard(partial(callback, *arguments))

    async def cancel(self) -> None:
        """Cancel all tasks, and wait until they have ended."""
        while self._running:
            for task in self._running:
                task.cancel()
            # A cancellation can be lost, as when it coincides with the end of a `wait_for`.
            await asyncio.wait(self._running, timeout=0.1)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self.host.fail(error)


class Signal:
    """A condition variable without a lock: `fire` wakes the tasks that are waiting right now."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None = None) -> None:
        """Wait for the next `fire`, or until `seconds` have passed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds. It is checked now, and after each `fire`."""
        while not condition():
            await self._event.wait()
