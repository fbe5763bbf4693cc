"""Returns a history's matches in the order that they had in their queue, in bounded memory.

A history has the order in which messages left. One pass notes, for each run of matches, its lowest
and highest sort key. Each window of the result then reads only the runs that reach into it.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from leveret.broker.inspection.search.handles import HISTORY_PART
from leveret.broker.inspection.search.queue_search import QueueSearch, rank_of
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import Where
from leveret.broker.queue.queue import Queue
from leveret.storage.subqueue_keys import is_deliverable

_RUN_BYTES = 2 << 20
_WINDOW_BYTES = 16 << 20
_MATCH_BYTES = 400

_Key = tuple[int, int, int]


@dataclass(slots=True)
class _Run:
    first_offset: int
    last_offset: int
    lowest: _Key
    highest: _Key
    size: int = 0


class OriginalOrder:
    """The matches of a `Where` that has only outcomes as its states. It must be closed.

    Call `count_matches`, and then `next_window` until it returns nothing.
    """

    def __init__(self, queue: Queue, where: Where, window_bytes: int = _WINDOW_BYTES) -> None:
        self._queue, self._where = queue, where
        self._bodies = queue.vhost.context.bodies
        self._window_bytes = window_bytes
        self._runs: list[_Run] = []
        self._window: list[tuple[_Key, Match]] = []
        self._size = 0
        self._returned: _Key | None = None  # All matches up to this key have been returned.
        self.count = 0

    async def count_matches(self) -> None:
        """Count the matches that the history has now. Later ones are left out."""
        runs, run_bytes = self._runs, min(_RUN_BYTES, self._window_bytes // 2)
        async with aclosing(self._matches_from(0)) as steps:
            async for matches in steps:
                for match in matches:
                    key = _key_of(match)
                    if not runs or runs[-1].size >= run_bytes:
                        runs.append(_Run(match.position, match.position, key, key))
                    run = runs[-1]
                    run.lowest, run.highest = min(run.lowest, key), max(run.highest, key)
                    run.last_offset = match.position
                    run.size += _size_of(match)
                self.count += len(matches)
        runs.sort(key=attrgetter("lowest"))

    async def next_window(self) -> list[Match]:
        """Return the next matches. Their body files last until the next call."""
        self._keep(0)
        while self._runs and not self._window:
            ceiling: _Key | None = None
            for run in self._runs:
                if ceiling is not None and run.lowest > ceiling:
                    break
                await self._read(run, ceiling)
                if self._size > self._window_bytes:
                    self._window.sort(key=itemgetter(0))
                    self._keep(len(self._window) * 3 // 4 or 1)
                    ceiling = self._window[-1][0]
            self._returned = ceiling
            self._runs = [run for run in self._runs if ceiling and run.highest > ceiling]
        self._window.sort(key=itemgetter(0))
        return [match for _, match in self._window]

    def close(self) -> None:
        self._keep(0)

    async def _matches_from(self, offset: int) -> AsyncGenerator[list[Match]]:
        start = rank_of(self._queue, HISTORY_PART), offset
        with closing(QueueSearch(self._queue, self._where, start, only_present=True)) as search:
            while (matches := await search.step()) is not None:
                yield matches

    async def _read(self, run: _Run, ceiling: _Key | None) -> None:
        async with aclosing(self._matches_from(run.first_offset)) as steps:
            async for matches in steps:
                for match in matches:
                    key = _key_of(match)
                    is_new = self._returned is None or key > self._returned
                    if match.position <= run.last_offset and is_new and key <= (ceiling or key):
                        self._add(key, match)
                if matches and matches[-1].position >= run.last_offset:
                    return

    def _add(self, key: _Key, match: Match) -> None:
        self._window.append((key, match))
        self._size += _size_of(match)
        if match.message.file is not None:
            self._bodies.retain(match.message.file)

    def _keep(self, count: int) -> None:
        for _, match in self._window[count:]:
            self._size -= _size_of(match)
            if match.message.file is not None:
                self._bodies.release(match.message.file)
        del self._window[count:]


def _key_of(match: Match) -> _Key:
    """Put higher priorities first, as the queue would have, and delayed messages last."""
    subqueue_key, position = match.first_place
    return -subqueue_key if is_deliverable(subqueue_key) else subqueue_key, position, match.position


def _size_of(match: Match) -> int:
    return match.message.memory_bytes() + _MATCH_BYTES
