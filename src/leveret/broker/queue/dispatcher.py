"""Brings the queues that changed up to date, a bounded amount of work at a time."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.runtime.scheduler import DISPATCH, PhaseTask, Scheduler
from leveret.storage.queue.memory import MemoryBudget

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

# One unit of work is about the cost of delivering a small message.
_WORK_PER_RUN: Final = 8192
_WORK_PER_QUEUE: Final = 4096
_WORK_FOR_NOTHING: Final = 256
_BYTES_CEDED_PER_UNACKED: Final = 64


@final
class Dispatcher:
    def __init__(self, scheduler: Scheduler, memory: MemoryBudget, unacked: Budget) -> None:
        self._memory = memory
        self._unacked = unacked
        self._changed: deque[Queue] = deque()
        self._has_changes = False
        self._task = PhaseTask(scheduler, DISPATCH, self.run)
        self.halted = False

    def add(self, queue: Queue) -> None:
        self._changed.append(queue)
        self._has_changes = True
        self._task.schedule()

    def run(self, caused: i64 = _WORK_PER_RUN) -> None:
        """Also called before a client looks at a queue, so that batching does not show.

        A client passes the work that it has `caused` since it last called. It pays for about that
        much, so neither its own flood nor a backlog that is none of its doing holds it up.
        """
        if not self._has_changes or self.halted:
            return
        left = min(_WORK_FOR_NOTHING + 2 * caused, i64(_WORK_PER_RUN))
        while self._changed and left > 0:
            left -= 1 + self._changed.popleft().update(min(left, i64(_WORK_PER_QUEUE)))
        self._memory.reserve(self._unacked.used * _BYTES_CEDED_PER_UNACKED)
        self._has_changes = len(self._changed) > 0
        if self._has_changes:
            self._task.schedule()
