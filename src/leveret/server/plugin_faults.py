"""What becomes of an exception in a plugin's code."""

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
# A real Ctrl-C is not among these: the event loop takes the signal.
PLUGIN_ERRORS = BaseException

_log = logging.getLogger("leveret.plugins")


def reraise_if_cancelled(error: BaseException) -> None:
    """In a coroutine. That of its own task is no fault, but that of one which it awaited is."""
    if isinstance(error, GeneratorExit):
        raise error
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
        raise error


def run_despite_exits(runner: asyncio.Runner, main: Coroutine[Any, Any, object]) -> None:
    """asyncio lets two exceptions end the loop, from any task or callback that a plugin makes."""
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
    """On one line."""
    try:
        text = " ".join(str(error).split())
    except PLUGIN_ERRORS:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class FaultReporter:
    """Of one plugin."""

    def __init__(self, plugin: str, scheduler: Scheduler) -> None:
        self.count = 0
        self._plugin = plugin
        self._scheduler = scheduler
        self._log = RateLimitedLog(scheduler, _log.name)

    def report(self, doing: str, error: BaseException, may_quote: bool = True) -> None:
        """`may_quote` is false where the error's text could hold a password."""
        if stop_if_fatal(self._scheduler, error):
            return
        self.count += 1
        frames = "".join(traceback.format_tb(error.__traceback__)) if self._log.would_log() else ""
        self._log.warning(
            "The plugin %r failed %s. Traceback:\n%s%r",
            self._plugin,
            doing,
            frames,
            summarize(error) if may_quote else type(error).__name__,
        )

    def refusal(self, doing: str, error: BaseException) -> RefusalError:
        """What the client is told. A refusal that the plugin meant is no fault."""
        if isinstance(error, RefusalError) and isinstance(error.detail, str):
            return error
        self.report(doing, error)
        return precondition_failed(
            f"the plugin '{self._plugin}' failed {doing}; see the broker's log"
        )
