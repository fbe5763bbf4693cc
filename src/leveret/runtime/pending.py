"""The answer of a call that cannot finish at once."""

from collections.abc import Callable
from typing import final


def do_nothing() -> None:
    """Stands in for a callback."""


@final
class Pending:
    """Something that will have happened later, such as a sync or a read from disk."""

    def __init__(self, done: bool = False) -> None:
        self.done = done
        self._callbacks: list[Callable[[], None]] = []

    def then(self, callback: Callable[[], None]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def forget(self, callback: Callable[[], None]) -> None:
        if callback in self._callbacks:
            self._callbacks.remove(callback)

    def resolve(self) -> None:
        self.done = True
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()


class NotYetError(Exception):
    """The call changed nothing. Make it again once `pending` is done."""

    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self.pending = pending
