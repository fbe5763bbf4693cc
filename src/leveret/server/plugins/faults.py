"""What becomes of an exception in a plugin's code."""

import asyncio
import traceback

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.runtime.logs import LimitedLog
from leveret.runtime.scheduler import Scheduler

# Neither a library that calls `sys.exit` nor the result of a cancelled task may end the broker.
FAULTS = (Exception, SystemExit, asyncio.CancelledError)


def pass_on_cancellation(error: BaseException) -> None:
    """In a coroutine. That of its own task is no fault, but that of one which it awaited is."""
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error


def summary(error: BaseException) -> str:
    """On one line."""
    try:
        text = " ".join(str(error).split())
    except FAULTS:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Faults:
    """Of one plugin."""

    def __init__(self, plugin: str, scheduler: Scheduler) -> None:
        self.count = 0
        self._plugin = plugin
        self._log = LimitedLog(scheduler, "leveret.plugins")

    def note(self, doing: str, error: BaseException, may_quote: bool = True) -> None:
        """`may_quote` is false where the error's text could hold a password."""
        self.count += 1
        frames = "".join(traceback.format_tb(error.__traceback__)) if self._log.is_open() else ""
        self._log.warning(
            "The plugin %r failed %s. Traceback:\n%s%r",
            self._plugin,
            doing,
            frames,
            summary(error) if may_quote else type(error).__name__,
        )

    def refusal(self, doing: str, error: BaseException) -> RefusalError:
        """What the client is told. A refusal that the plugin meant is no fault."""
        if isinstance(error, RefusalError) and isinstance(error.detail, str):
            return error
        self.note(doing, error)
        return precondition_failed(
            f"the plugin '{self._plugin}' failed {doing}; see the broker's log"
        )
