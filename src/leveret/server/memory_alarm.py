"""The last line behind the broker's budgets: blocks publishers while the process is too large."""

import ctypes
import logging
from pathlib import Path

import psutil

from leveret.broker.gate import Gate
from leveret.runtime.scheduler import Scheduler, Timer

_CHECK_MS = 500
_DEFAULT_SHARE = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

_log = logging.getLogger("leveret.memory")


def _default_limit() -> int:
    available = psutil.virtual_memory().total
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit))
    return int(available * _DEFAULT_SHARE)


def _return_freed_memory() -> None:
    """glibc keeps all that lies below its highest block in use, so the alarm might never end."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class MemoryAlarm:
    def __init__(self, scheduler: Scheduler, gate: Gate, limit_bytes: int) -> None:
        self._scheduler = scheduler
        self._gate = gate
        self.limit_bytes = limit_bytes or _default_limit()
        self._process = psutil.Process()
        self._raised = False
        self._timer = Timer(scheduler, self.check, steady=True)

    def check(self) -> None:
        self._timer.set(self._scheduler.now_ms + _CHECK_MS)
        try:
            used = self._process.memory_info().rss
            if used > self.limit_bytes:
                _return_freed_memory()
                used = self._process.memory_info().rss
        except OSError:  # No file descriptor to spare just now.
            return
        if (used > self.limit_bytes) != self._raised:
            self._raised = not self._raised
            if self._raised:
                _log.warning(
                    "The broker uses %d bytes of memory, over its limit of %d:"
                    " publishers are blocked, consumers go on.",
                    used,
                    self.limit_bytes,
                )
            else:
                _log.info("Memory is back under its limit.")
            self._gate.set_low_on_memory(self._raised)
