"""Runs one coroutine of the core, a step at a time.

A step lasts from one wait to the next. The first runs at once. Every later one runs in a turn of
the scheduler, never inside the call that finished the awaited future, since that caller may be in
the middle of a change.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Final, final

from leveret.runtime.future import Future, OperationCancelledError, OperationError, Suspension

_NOT_A_FUTURE: Final = "a coroutine that the scheduler runs can await only the broker's own futures"


@final
class Runner:
    """Steps a coroutine, and gives its outcome to `future`."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], call_soon: Callable[[Callable[[], None]], None]
    ) -> None:
        self.future: Future[Any] = Future()
        self._coroutine = coroutine
        self._call_soon = call_soon
        self._awaited: Future[object] | None = None
        self._is_stepping = False
        self._is_cancelled = False

    def step(self) -> None:
        """Run the coroutine until it waits or ends. An unexpected exception is raised on."""
        if self._is_cancelled:
            return
        suspension: Suspension | None = None
        value: object = None
        error: OperationError | None = None
        has_ended = self._is_stepping = True
        try:
            yielded = self._coroutine.send(None)
            if yielded is not None and not isinstance(yielded, Suspension):
                yielded = self._coroutine.throw(TypeError(_NOT_A_FUTURE))
            suspension = yielded
            has_ended = False
        except StopIteration as stop:
            value = stop.value
        except OperationError as raised:
            error = raised
        self._is_stepping = False
        if error is not None:
            self.future.fail(error)
        elif has_ended:
            self.future.set_result(value)
        elif self._is_cancelled:
            self._cancel()
        else:
            self.future.on_cancel = self._cancel
            self._awaited = None if suspension is None else suspension.future
            if self._awaited is None:
                self._resume()
            else:
                self._awaited.then(self._resume)

    def _resume(self) -> None:
        self._awaited = None
        self._call_soon(self.step)

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._is_stepping:  # It has caused its own cancellation, and stops at its next wait.
            return
        self.future.on_cancel = None
        if self._awaited is not None:
            self._awaited.remove_callback(self._resume)
        self._coroutine.close()
        self.future.fail(OperationCancelledError())
