"""The answer of a call that cannot finish at once."""

from collections.abc import Callable
from typing import final


def do_nothing() -> None:
    """Stands in for a callback."""


@final
class Future:
    """Something that will have happened later, such as a sync or a read from disk.

    What involves another node may instead end in a `failure`. Whoever answers a client must look.
    """

    def __init__(self, done: bool = False) -> None:
        self.done = done
        self.error: Exception | None = None
        self._callbacks: list[Callable[[], None]] = []
        self._parts = 0  # Of a joint: how many of its two are not done.
        self._joints: list[Future] | None = None
        self._partner: Future | None = None  # The last that it was joined to.
        self._joint: Future | None = None

    def then(self, callback: Callable[[], None]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def remove_callback(self, callback: Callable[[], None]) -> None:
        if callback in self._callbacks:
            self._callbacks.remove(callback)

    def resolve(self) -> None:
        ended = [self]  # A loop, since a fan-out makes a long chain of joints.
        while ended:
            ended.pop()._end(ended)

    def fail(self, failure: Exception | None) -> None:
        """With None it succeeds."""
        self.error = failure
        self.resolve()

    def join(self, other: "Future") -> "Future":
        """Done when both are, and failed if either has. Asking again gives the same one."""
        if other is self or (other.done and other.error is None):
            return self
        if self.done and self.error is None:
            return other
        if self._joint is None or self._partner is not other:
            joint = self._joint = Future()
            self._partner, joint.error = other, self.error or other.error
            for part in (self, other):
                if not part.done:
                    joint._parts += 1
                    part._joints = part._joints or []
                    part._joints.append(joint)
            joint.done = not joint._parts
            return joint
        return self._joint

    def _end(self, ended: list["Future"]) -> None:
        self.done = True
        joints, self._joints = self._joints, None
        self._partner = self._joint = None
        for joint in joints or ():
            joint.error = joint.error or self.error
            joint._parts -= 1
            if not joint._parts:
                ended.append(joint)
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()


class NotYetError(Exception):
    """The call changed nothing. Make it again once `pending` is done."""

    def __init__(self, pending: Future) -> None:
        super().__init__()
        self.pending = pending
