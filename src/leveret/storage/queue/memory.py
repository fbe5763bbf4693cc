"""One budget for the messages that all subqueues hold in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import STORE, PhaseTask, Scheduler, Timer
from leveret.storage.disk_space import RETRY_MS

if TYPE_CHECKING:
    from leveret.storage.queue.subqueue import Subqueue

_WEIGHT_PER_STEP: Final = 2 << 20
_SUBQUEUES_PER_STEP: Final = 24


def _weight_of(subqueue: Subqueue) -> int:
    return subqueue.memory_bytes


@final
class MemoryBudget:
    """Past the budget, the heaviest subqueues spill until a quarter of it is free again."""

    def __init__(self, scheduler: Scheduler, budget: i64, relieved: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._whole_budget = self._budget = budget
        self._target = budget - budget // 4
        self.ceiling = budget + budget // 4  # Publishers wait here for the spilling to catch up.
        self._relieved = relieved
        self.used: i64 = 0
        self._subqueues: dict[Subqueue, None] = {}
        self._heaviest_last: list[Subqueue] = []
        self._task = PhaseTask(scheduler, STORE, self._relieve)
        self._retry = Timer(scheduler, self._task.schedule)

    def add(self, subqueue: Subqueue, weight: i64) -> None:
        if not subqueue.is_in_budget:
            subqueue.is_in_budget = True
            self._subqueues[subqueue] = None
        self.used += weight
        if self.used > self._budget:
            self._task.schedule()

    def reserve(self, size: i64) -> None:
        """Leave that much of the budget, up to three quarters, to something that cannot spill."""
        self._budget = max(self._whole_budget - size, self._whole_budget // 4)
        self._target = self._budget - self._budget // 4
        if self.used > self._budget:
            self._task.schedule()

    def forget(self, subqueue: Subqueue) -> None:
        self._subqueues.pop(subqueue, None)

    def page_out_now(self) -> None:
        while self.used > self._budget and self._step():
            pass

    def _relieve(self) -> None:
        if not self._step():
            self._retry.set_if_sooner(self._scheduler.now_ms + RETRY_MS)
        elif self.used > self._target:
            self._task.schedule()
        self._relieved()

    def _step(self) -> bool:
        """False if it could free nothing, or the disk is full."""
        while self._heaviest_last and not self._heaviest_last[-1].memory_bytes:
            self._heaviest_last.pop()
        if not self._heaviest_last:
            self._rank()
        self._scheduler.read_clock()
        before, began_ms, written = self.used, self._scheduler.now_ms, True
        goal = max(self._target, self.used - _WEIGHT_PER_STEP)
        for _ in range(_SUBQUEUES_PER_STEP):
            if self.used <= goal or not self._heaviest_last:
                break
            subqueue = self._heaviest_last[-1]
            if subqueue.memory_bytes and not subqueue.page_out(self.used - goal):
                written = False
            if self.used > goal:
                self._heaviest_last.pop()
            if self.used < before and self._scheduler.has_used_time_slice(began_ms):
                break
        if self.used <= self._target:
            self._heaviest_last = []
            return True
        return written and self.used < before

    def _rank(self) -> None:
        for subqueue in self._subqueues:
            subqueue.is_in_budget = subqueue.memory_bytes > 0
        self._heaviest_last = [subqueue for subqueue in self._subqueues if subqueue.is_in_budget]
        self._subqueues = dict.fromkeys(self._heaviest_last)
        self._heaviest_last.sort(key=_weight_of)
