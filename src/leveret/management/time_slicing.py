"""Splits long work into slices, so that the event loop keeps serving messages meanwhile."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from leveret.runtime.scheduler import Scheduler

_SLICE_SECONDS = 0.002
_BATCH = 512
_SORT_RUN = 2048
_LARGE_SORTS_AT_ONCE = 2

_T = TypeVar("_T")


class TimeSlicer:
    """Iterates and sorts, yielding to the event loop every two milliseconds.

    All requests share one slicer, so a turn of the loop runs one slice however many are at work.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._turn = asyncio.Lock()
        self._large_sorts = asyncio.Semaphore(_LARGE_SORTS_AT_ONCE)

    async def iterate(self, items: Iterable[_T]) -> AsyncIterator[_T]:
        """Yield the items, pausing between slices. Pass a copy if the broker may change them."""
        slice_ends = perf_counter() + _SLICE_SECONDS
        for item in items:
            yield item
            if perf_counter() > slice_ends:
                async with self._turn:
                    await asyncio.sleep(0)
                self._scheduler.read_clock()
                slice_ends = perf_counter() + _SLICE_SECONDS

    def batches(self, items: Iterable[_T], size: int = _BATCH) -> AsyncIterator[list[_T]]:
        """Yield the items in lists. Use this for work that takes about a microsecond an item."""
        remaining = iter(items)
        return self.iterate(iter(lambda: list(islice(remaining, size)), []))

    async def total(self, items: Iterable[_T], measure: Callable[[_T], int]) -> int:
        return sum([sum(map(measure, batch)) async for batch in self.batches(items)])

    async def sort(self, items: list[_T], key: Callable[[_T], Any]) -> list[_T]:
        """Sort stably. Each key is computed only once, since it may change during the sort."""
        if len(items) <= _SORT_RUN:
            return await self._sort(items, key)
        async with self._large_sorts:  # The keys take far more memory than the result.
            return await self._sort(items, key)

    async def smallest(
        self,
        items: list[_T],
        key: Callable[[_T], Any],
        count: int,
        *,
        reverse: bool,
        batch_size: int,
    ) -> list[_T]:
        """Return the first `count` items of a stable sort, at far less cost than the whole sort."""
        kept: list[tuple[Any, int]] = []
        bound = None  # No item beyond this one can be among the first.
        order = range(len(items))[:: -1 if reverse else 1]  # Items tend to be in order already.
        async for batch in self.batches(order, batch_size):
            pairs = [(key(items[index]), index) for index in batch]
            kept += (
                pairs if bound is None else [pair for pair in pairs if (pair < bound) != reverse]
            )
            if len(kept) >= 2 * count:
                kept = sorted(kept, reverse=reverse)[:count]
                bound = kept[-1]
        return [items[index] for _, index in sorted(kept, reverse=reverse)[:count]]

    async def _sort(self, items: list[_T], key: Callable[[_T], Any]) -> list[_T]:
        """Merge sorted runs of indexes, which burden the garbage collector less than pairs."""
        keys = [key(item) async for item in self.iterate(items)]
        runs = [
            sorted(batch, key=keys.__getitem__)
            async for batch in self.batches(range(len(items)), _SORT_RUN)
        ]
        ordered: list[_T] = []
        async for batch in self.batches(heapq.merge(*runs, key=keys.__getitem__)):
            ordered += map(items.__getitem__, batch)
        async for run in self.iterate(runs):  # Freeing all keys at once would stall the loop.
            del keys[-len(run) :], run[:]
        return ordered
