"""Reads a history's chunks, and goes on past any that are damaged."""

from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.reader import LogReader
from leveret.storage.stream.state import LogState


@final
class HistoryReader:
    """The chunks from an offset or a time on, up to `end_offset`. It must be closed.

    Uncommitted chunks are included. Damage loses the rest of its segment.
    """

    def __init__(self, log: LogState, offset: i64, end_offset: i64, time_ms: i64 = 0) -> None:
        self._log = log
        self._end_offset = end_offset
        self._time_ms = time_ms
        self._ready = Future()
        self._chunks = self._open(offset)

    async def next(self) -> Chunk | None:
        """Return the next chunk, or None at the end. This waits only if it must read."""
        while not self._is_at_end():
            chunk = self._chunks.next()
            if chunk is not None:
                return chunk if chunk.first_offset < self._end_offset else None
            if self._chunks.error is not None:
                self._skip_segment()
            elif not self._is_at_end():
                self._ready = Future()
                await self._ready
        return None

    def close(self) -> None:
        self._chunks.close()

    def _is_at_end(self) -> bool:
        log = self._log
        return log.is_dropped or self._chunks.offset >= min(self._end_offset, log.sealed_offset)

    def _open(self, offset: i64) -> LogReader:
        return LogReader(
            self._log, self._on_ready, offset=offset, time_ms=self._time_ms, is_copy=True
        )

    def _on_ready(self) -> None:
        self._log.resources.scheduler.call_soon(self._resume)

    def _resume(self) -> None:
        if not self._ready.done:
            self._ready.resolve()

    def _skip_segment(self) -> None:
        offset = self._chunks.offset
        self._chunks.close()
        ends = [each.end_offset for each in self._log.segments if each.end_offset > offset]
        self._chunks = self._open(ends[0] if ends else self._end_offset)
