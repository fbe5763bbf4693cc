"""`Future`, the result of a call that cannot answer at once. All waiting is done through it.

Work of several steps is an `async def` that awaits futures, and `Scheduler.spawn` runs it. A task
of asyncio can await the same futures.

Anything may change during an `await`, so a coroutine checks its preconditions again after one. It
must not await inside `except` or `finally`: once compiled, it would leave its exception as the
current one for the code that runs meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Final, Generic, cast, final

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_T = TypeVar("_T")
_Value_co = TypeVar("_Value_co", covariant=True, default=None)


def do_nothing() -> None:
    """Stand in for a callback that is not set."""


class OperationError(Exception):
    """An expected failure, such as a refused request, as opposed to a bug or a broken disk.

    Raised in a spawned coroutine, it fails that coroutine's future and the broker goes on.
    """


class OperationCancelledError(OperationError):
    """The error of a future that was cancelled."""


@final
class Future(Generic[_Value_co]):
    """A value or an error that is known later. A plain `Future` means `Future[None]`."""

    def __init__(self, *, done: bool = False) -> None:
        self.done = done
        self.error: Exception | None = None
        self.on_cancel: Callable[[], None] | None = None  # Stops the work behind this future.
        self._value: object = None
        self._callbacks: list[Callable[[], None]] = []
        self._parts_left = 0  # If `join` made this future: how many of its two are not done.
        self._joins: list[Future] | None = None  # The joins that this future is a part of.
        self._last_partner: Future | None = None
        self._last_join: Future | None = None

    # For whoever waits

    def __await__(self) -> Generator[Any, None, _Value_co]:
        if not self.done:
            yield Suspension(self)
        return self.result()

    async def wait(self) -> None:
        """Wait until the future is done, without raising its error."""
        if not self.done:
            await Suspension(self)

    def result(self) -> _Value_co:
        """Return the value of a future that is done, or raise its error."""
        assert self.done
        error = self.error
        if error is None:
            return cast(_Value_co, self._value)
        # Many waiters may share one refusal, and each raise would lengthen its traceback.
        raise error.with_traceback(None) if isinstance(error, OperationError) else error

    def then(self, callback: Callable[[], None]) -> None:
        """Call `callback` as soon as the future is done, whether it has succeeded or failed."""
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def remove_callback(self, callback: Callable[[], None]) -> None:
        if callback in self._callbacks:
            self._callbacks.remove(callback)

    def join(self: Future, other: Future) -> Future:
        """Return a future that is done when both are, and fails if either does.

        Joining the same pair again returns the same future, so a run of publishes shares one.
        """
        if other is self or (other.done and other.error is None):
            return self
        if self.done and self.error is None:
            return other
        if self._last_join is not None and self._last_partner is other:
            return self._last_join
        both: Future = Future()
        both.error = self.error or other.error
        for part in (self, other):
            if not part.done:
                both._parts_left += 1
                part._joins = part._joins or []
                part._joins.append(both)
        both.done = not both._parts_left
        self._last_partner, self._last_join = other, both
        return both

    def cancel(self) -> None:
        """Stop a spawned coroutine where it waits, and fail its future.

        Its `finally` blocks run. The future that it was waiting for is not cancelled. Any future
        that is not a coroutine's is left as it is, since others may be waiting for it.
        """
        if self.on_cancel is not None:
            self.on_cancel()

    # For whoever does the work

    def resolve(self: Future) -> None:
        """Succeed with no value."""
        self._finish()

    def set_result(self: Future[_T], value: _T) -> None:
        self._value = value
        self._finish()

    def fail(self, error: Exception) -> None:
        self.error = error
        self._finish()

    def complete_with(self: Future[_T], source: Future[_T]) -> None:
        """End when `source` does, with the same value or error."""

        def copy_outcome() -> None:
            self._value, self.error = source._value, source.error
            self._finish()

        source.then(copy_outcome)

    def _finish(self) -> None:
        # This loops rather than recurses, since a fan-out makes a long chain of joins.
        finished: list[Future[object]] = [self]
        while finished:
            finished.pop()._notify(finished)

    def _notify(self, finished: list[Future[object]]) -> None:
        self.done = True
        joins, self._joins = self._joins, None
        self._last_partner = self._last_join = self.on_cancel = None
        for both in joins or ():
            both.error = both.error or self.error
            both._parts_left -= 1
            if not both._parts_left:
                finished.append(both)
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()


def failed(error: Exception) -> Future[Any]:
    """Return a future that has already failed."""
    future: Future[Any] = Future(done=True)
    future.error = error
    return future


async def wait_all(futures: Iterable[Future[object] | None]) -> None:
    """Wait until all the futures are done, without raising their errors. None counts as done."""
    for future in list(futures):
        if future is not None and not future.done:
            await Suspension(future)


@final
class Suspension:
    """What a waiting coroutine yields to whatever runs it: the scheduler, or a task of asyncio.

    The scheduler reads `future`. The other members are asyncio's protocol for a future-like object.
    """

    def __init__(self, future: Future[object]) -> None:
        self.future = future
        self._asyncio_future_blocking = True
        self._waiter: Any = None  # An asyncio future, if a task of asyncio is waiting.

    def __await__(self) -> Generator[Any, None, None]:
        yield self

    def get_loop(self) -> AbstractEventLoop:
        from asyncio import get_running_loop  # Imported here, so that the commands start faster.

        return get_running_loop()

    def add_done_callback(self, callback: Callable[[Any], None], *, context: Context) -> None:
        self._waiter = self.get_loop().create_future()
        self._waiter.add_done_callback(callback, context=context)
        self.future.then(self._wake)

    def cancel(self, msg: object = None) -> bool:
        self.future.remove_callback(self._wake)
        return self._waiter is not None and bool(self._waiter.cancel(msg))

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


@final
class _NextTurn:
    """Yields None, which both the scheduler and asyncio take as a request to be resumed soon."""

    def __await__(self) -> Generator[None, None, None]:
        yield None


_NEXT_TURN: Final = _NextTurn()


async def next_turn() -> None:
    """Let other work run, and go on in the next turn."""
    await _NEXT_TURN
