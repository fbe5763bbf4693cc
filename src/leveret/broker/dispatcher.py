"""Brings the queues that changed up to date, a bounded amount of work at a time."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.runtime.scheduler import DISPATCH, Scheduler, Task
from leveret.storage.memory import Memory

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

# One unit of work is about the cost of delivering a small message.
_WORK_PER_RUN: Final = 8192
_WORK_PER_QUEUE: Final = 4096
_BYTES_CEDED_PER_UNACKED: Final = 64


@final
class Dispatcher:
    def __init__(self, scheduler: Scheduler, memory: Memory, unacked: Budget) -> None:
        self._memory = memory
        self._unacked = unacked
        self._changed: deque[Queue] = deque()
        self._has_changes = False
        self._task = Task(scheduler, DISPATCH, self._run_in_turn)
        self.halted = False

    def add(self, queue: Queue) -> None:
        self._changed.append(queue)
        self._has_changes = True
        self._task.schedule()

    def run(self) -> i64:
        """Also called before a client looks at a queue, so that batching does not show."""
        if not self._has_changes or self.halted:
            return 0
        work: i64 = 0
        while self._changed and work < _WORK_PER_RUN:
            work += 1 + self._changed.popleft().update(_WORK_PER_QUEUE)
        self._memory.cede(self._unacked.used * _BYTES_CEDED_PER_UNACKED)
        self._has_changes = len(self._changed) > 0
        if self._has_changes:
            self._task.schedule()
        return work

    def _run_in_turn(self) -> None:
        self.run()
