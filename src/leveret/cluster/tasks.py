"""How the cluster's coroutines and callbacks run beside the broker."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler

_T = TypeVar("_T")


class BrokerHost(Protocol):
    """What runs the broker."""

    scheduler: Scheduler

    def guard(self, call: Callable[[], object]) -> None:
        """Call into the broker, unless that has failed. If the call raises, it fails."""

    def fail(self, error: BaseException) -> None: ...

    def is_halted(self) -> bool: ...

    async def wait(self, pending: Future, seconds: float | None = None) -> None: ...


class Tasks:
    """A fault in a task or a callback stops the broker, as one in a turn does."""

    def __init__(self, loop: BrokerHost) -> None:
        self.host = loop
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def notify(self, callbacks: Iterable[Callable[..., object]], *arguments: object) -> None:
        self.host.scheduler.read_clock()
        for callback in callbacks:
            self.host.guard(partial(callback, *arguments))

    async def cancel(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            # A cancellation can be lost, as when it meets the end of a `wait_for`.
            await asyncio.wait(self._running, timeout=0.1)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self.host.fail(error)


class Signal:
    """Wakes whoever waits for a condition, to look at it again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None = None) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._event.wait()
        except TimeoutError:
            return

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
