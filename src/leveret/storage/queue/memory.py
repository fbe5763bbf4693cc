"""One budget for the messages that all subqueues hold in memory."""

from collections.abc import Callable
from operator import attrgetter
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import STORE, PhaseTask, Scheduler, Timer
from leveret.storage.disk_space import RETRY_MS
from leveret.storage.entry import SubqueueBase

_BYTES_PER_STEP: Final = 2 << 20
_SUBQUEUES_PER_STEP: Final = 24


@final
class MemoryBudget:
    """Pages out the largest subqueues when over budget, until a quarter of it is free again."""

    def __init__(self, scheduler: Scheduler, budget: i64, on_paged_out: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._whole_budget = self._budget = budget
        self._target = budget - budget // 4
        self.ceiling = budget + budget // 4  # Above this, publishers wait for paging to catch up.
        self._on_paged_out = on_paged_out
        self.used: i64 = 0
        self._subqueues: dict[SubqueueBase, None] = {}
        self._largest_last: list[SubqueueBase] = []
        self._task = PhaseTask(scheduler, STORE, self._page_out_some)
        self._retry = Timer(scheduler, self._task.schedule)

    def add(self, subqueue: SubqueueBase, size: i64) -> None:
        """Charge memory to the budget. To free it, a subqueue subtracts from `used`."""
        if not subqueue.is_in_budget:
            subqueue.is_in_budget = True
            self._subqueues[subqueue] = None
        self.used += size
        if self.used > self._budget:
            self._task.schedule()

    def reserve(self, size: i64) -> None:
        """Set aside `size` bytes, up to three quarters of the budget, for what cannot page out."""
        self._budget = max(self._whole_budget - size, self._whole_budget // 4)
        self._target = self._budget - self._budget // 4
        if self.used > self._budget:
            self._task.schedule()

    def resize(self, budget: i64) -> None:
        reserved = self._whole_budget - self._budget
        self._whole_budget, self.ceiling = budget, budget + budget // 4
        self.reserve(reserved)

    def forget(self, subqueue: SubqueueBase) -> None:
        self._subqueues.pop(subqueue, None)

    def page_out_now(self) -> None:
        """Get within the budget without yielding, as recovery must."""
        while self.used > self._budget and self._step():
            pass

    def _page_out_some(self) -> None:
        if not self._step():
            self._retry.set_if_sooner(self._scheduler.now_ms + RETRY_MS)
        elif self.used > self._target:
            self._task.schedule()
        self._on_paged_out()

    def _step(self) -> bool:
        """Page out one turn's share. Return False if nothing was freed, or the disk is full."""
        while self._largest_last and not self._largest_last[-1].memory_bytes:
            self._largest_last.pop()
        if not self._largest_last:
            self._sort_by_size()
        self._scheduler.read_clock()
        before, began_ms, written = self.used, self._scheduler.now_ms, True
        goal = max(self._target, self.used - _BYTES_PER_STEP)
        for _ in range(_SUBQUEUES_PER_STEP):
            if self.used <= goal or not self._largest_last:
                break
            subqueue = self._largest_last[-1]
            if subqueue.memory_bytes and not subqueue.page_out(self.used - goal):
                written = False
            if self.used > goal:
                self._largest_last.pop()
            if self.used < before and self._scheduler.has_used_time_slice(began_ms):
                break
        if self.used <= self._target:
            self._largest_last = []
            return True
        return written and self.used < before

    def _sort_by_size(self) -> None:
        for subqueue in self._subqueues:
            subqueue.is_in_budget = subqueue.memory_bytes > 0
        self._largest_last = [subqueue for subqueue in self._subqueues if subqueue.is_in_budget]
        self._subqueues = dict.fromkeys(self._largest_last)
        self._largest_last.sort(key=attrgetter("memory_bytes"))
