"""Gathers the readable chunks of one log into segments: in their old files, or else in new ones."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterable

from leveret.storage.repair.stream_file import StreamFile
from leveret.storage.store import Store
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.segment import StreamSegment
from leveret.storage.stream.state import LogState

_BUFFER_BYTES = 1 << 20


def _first_offset(segment: StreamSegment) -> int:
    return segment.first_offset


class KeptSegments:
    """The segments of a repaired log. No two of them overlap."""

    def __init__(self, store: Store, log: LogState) -> None:
        self._store = store
        self._log = log
        self.segments: list[StreamSegment] = []
        self.last_chunk = (-1, 0)  # Its first offset and its timestamp.
        # Where each chunk that a replica may yet cut off has come to be.
        self.positions = {chunk.first_offset: chunk.position for chunk in log.uncommitted}

    def count(self) -> int:
        start = self._log.start_offset
        return sum(each.end_offset - max(each.first_offset, start) for each in self.segments)

    def keep_file(self, file: StreamFile, is_whole: Callable[[Chunk], bool]) -> None:
        """Keep the chunks of a file for which `is_whole` holds. It also sets their body files."""
        segment: StreamSegment | None = None
        last_chunk, has_left_out, is_usable = self.last_chunk, False, True
        for chunk in file.chunks():
            if self._overlaps(chunk) or not is_whole(chunk):
                has_left_out = True
                continue
            segment = segment or self._new_segment(file.id, chunk)
            is_usable &= not has_left_out and chunk.first_offset == segment.end_offset
            segment.add(chunk, 1 << 60)
            segment.recent.clear()
            last_chunk = max(last_chunk, (chunk.first_offset, chunk.timestamp_ms))
        if segment is None or segment.end_offset <= self._log.start_offset:
            return
        if is_usable and not (file.damage or file.index_damage()) and file.log_id() == self._log.id:
            segment.index_length, segment.is_sealed = file.index_length, True
            insort(self.segments, segment, key=_first_offset)
            self.last_chunk = last_chunk
        else:
            self.copy(chunk for chunk in file.chunks() if is_whole(chunk))

    def copy(self, chunks: Iterable[Chunk]) -> None:
        """Write chunks to new files, one for each run of offsets."""
        segment: StreamSegment | None = None
        for chunk in chunks:
            if chunk.end_offset <= self._log.start_offset or self._overlaps(chunk):
                continue
            if segment is None or segment.end_offset != chunk.first_offset:
                self._write(segment)
                segment = self._new_segment(self._store.new_id(), chunk)
                insort(self.segments, segment, key=_first_offset)
            if chunk.first_offset in self.positions:
                self.positions[chunk.first_offset] = segment.length
            segment.add(chunk, self._store.limits.stream_index_step_bytes)
            self.last_chunk = max(self.last_chunk, (chunk.first_offset, chunk.timestamp_ms))
            if segment.length - segment.written >= _BUFFER_BYTES:
                self._write(segment)
        self._write(segment)

    def _new_segment(self, file_id: int, first: Chunk) -> StreamSegment:
        return StreamSegment(self._log.id, file_id, first.first_offset, first.timestamp_ms)

    def _overlaps(self, chunk: Chunk) -> bool:
        number = bisect_right(self.segments, chunk.end_offset - 1, key=_first_offset)
        return number > 0 and self.segments[number - 1].end_offset > chunk.first_offset

    def _write(self, segment: StreamSegment | None) -> None:
        if segment is not None:
            while segment.written < segment.length:
                segment.write_some(self._store.disk)
            if segment.unwritten_index:
                segment.write_index(self._store.disk)
            segment.recent.clear()
