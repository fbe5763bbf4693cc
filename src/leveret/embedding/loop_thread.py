"""Runs an event loop on a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from leveret.server.plugin_faults import run_despite_exits

_T = TypeVar("_T")


class LoopThread:
    """A thread with an event loop, to which other threads hand coroutines."""

    def __init__(self) -> None:
        # Not uvloop, whose first loop opens descriptors for the rest of the process's life.
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        # A daemon, so that a broker that was never stopped does not keep its program alive.
        self._thread = threading.Thread(target=self._run, name="leveret-loop", daemon=True)
        self._thread.start()

    def call(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Run a coroutine on the loop, and block until its result is ready."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        """Cancel the tasks that still run, and wait for the thread to end."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(debug=False, loop_factory=lambda: self._loop) as runner:
            run_despite_exits(runner, self._closing.wait())
