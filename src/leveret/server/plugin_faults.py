"""Contains the exceptions of a plugin's code, so that they do not end the broker."""

import asyncio
import logging
import traceback
from collections.abc import Coroutine
from typing import Any

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.faults import stop_if_fatal
from leveret.runtime.rate_limited_log import RateLimitedLog
from leveret.runtime.scheduler import Scheduler

# Neither a library that calls `sys.exit` nor the result of a cancelled task may end the broker.
# A real Ctrl-C is never caught by this, because the event loop handles the signal.
PLUGIN_ERRORS = BaseException

_log = logging.getLogger("leveret.plugins")


def reraise_if_cancelled(error: BaseException) -> None:
    """Raise `error` again if it cancels the current task.

    The cancellation of something that the task merely awaited is a fault like any other.
    """
    if isinstance(error, GeneratorExit):
        raise error
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error


def run_despite_exits(runner: asyncio.Runner, main: Coroutine[Any, Any, object]) -> None:
    """Run `main` to its end, even if another task raises `SystemExit` or `KeyboardInterrupt`.

    asyncio lets these two end the loop from any task or callback, including those of a plugin.
    """
    loop = runner.get_loop()
    task = loop.create_task(main)
    while not task.done():
        try:
            loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            if not task.done():
                _log.warning(
                    "A task or callback raised %s, and the broker goes on. Traceback:\n%s",
                    type(error).__name__,
                    "".join(traceback.format_tb(error.__traceback__)),
                )
    task.result()


def summarize(error: BaseException) -> str:
    """Describe an exception on one line."""
    try:
        text = " ".join(str(error).split())
    except PLUGIN_ERRORS:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class FaultReporter:
    """Counts and logs the faults of one plugin."""

    def __init__(self, plugin: str, scheduler: Scheduler) -> None:
        self.count = 0
        self._plugin = plugin
        self._scheduler = scheduler
        self._log = RateLimitedLog(scheduler, _log.name)

    def report(self, activity: str, error: BaseException, *, log_text: bool = True) -> None:
        """Log a fault, or stop the broker if it interrupted a change of shared state.

        `activity` completes "The plugin failed ...". Pass `log_text=False` where the error's text
        could hold a password.
        """
        if stop_if_fatal(self._scheduler, error):
            return
        self.count += 1
        frames = "".join(traceback.format_tb(error.__traceback__)) if self._log.would_log() else ""
        self._log.warning(
            "The plugin %r failed %s. Traceback:\n%s%r",
            self._plugin,
            activity,
            frames,
            summarize(error) if log_text else type(error).__name__,
        )

    def refusal(self, activity: str, error: BaseException) -> RefusalError:
        """Return the error to give the client.

        A refusal that the plugin raised itself is no fault.
        """
        if isinstance(error, RefusalError) and isinstance(error.detail, str):
            return error
        self.report(activity, error)
        return precondition_failed(
            f"the plugin '{self._plugin}' failed {activity}; see the broker's log"
        )
