"""The contents of a stream's log, and the changes that both a running log and recovery make.

Invariant: `start_offset <= committed_offset <= end_offset`. What is below `committed_offset` never
changes. Offsets have gaps only between segments, and only after a repair.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.future import do_nothing
from leveret.storage.catalog.stream_rows import (
    StreamRow,
    UncommittedRow,
    stream_segment_row_key,
)
from leveret.storage.errors import DamageError
from leveret.storage.stream.chunk import Chunk, decode_name, encode_name
from leveret.storage.stream.resources import LogOptions, StreamResources
from leveret.storage.stream.segment import LABEL_BYTES, StreamSegment
from leveret.storage.stream.tracking import Mark, ReplacedMarks, Tracking

_DEFAULT_OPTIONS: Final = LogOptions()


@final
class UncommittedChunk:
    """What it takes to cut a chunk off again."""

    def __init__(
        self, first_offset: i64, timestamp_ms: i64, position: i64, replaced: ReplacedMarks
    ) -> None:
        self.first_offset = first_offset
        self.timestamp_ms = timestamp_ms
        self.position = position
        self.replaced = replaced

    def row(self) -> UncommittedRow:
        replaced = {
            encode_name(name): None if mark is None else mark.row()
            for name, mark in self.replaced.items()
        }
        return self.first_offset, self.timestamp_ms, self.position, replaced


class LogState:
    """A log's segments and offsets, which are all that its readers see of a `StreamLog`."""

    def __init__(self, resources: StreamResources, log_id: i64) -> None:
        self.resources = resources
        self.id = log_id
        self.options = _DEFAULT_OPTIONS
        self.segments: list[StreamSegment] = []
        self.changed_segments: dict[StreamSegment, None] = {}  # Since the last checkpoint.
        self.size_bytes: i64 = 0  # On disk, with body files.
        self.start_offset: i64 = 0
        self.sealed_offset: i64 = 0  # The end of the last chunk that is complete.
        self.end_offset: i64 = 0  # What the next message gets.
        self.committed_offset: i64 = 0  # Readers see what is before it.
        self.committed_chunk_offset: i64 = -1  # The first offset of the last committed chunk.
        self.last_chunk_offset: i64 = -1
        self.committed_ms: i64 = 0  # The timestamps of those two chunks.
        self.last_ms: i64 = 0
        self.uncommitted: list[UncommittedChunk] = []
        self.tracking = Tracking()
        self.replica_state = b""  # Replication's own record. Empty if the log has no other copy.
        self.is_dropped = False
        self.damage: DamageError | None = None
        self.on_damage: Callable[[], None] = do_nothing
        # The readers that have reached the committed offset, and those that have reached the end.
        self.awaiting_commit: dict[object, Callable[[], None]] = {}
        self.awaiting_chunk: dict[object, Callable[[], None]] = {}
        self._has_gaps = False

    def count_from(self, first: int) -> i64:
        """Return how many committed messages are at or after an offset, which may be any number."""
        if first >= int(self.committed_offset):
            return 0
        offset = max(i64(first), self.start_offset)
        if not self._has_gaps:
            return max(self.committed_offset - offset, 0)
        count: i64 = 0
        for segment in self.segments:
            end = min(segment.end_offset, self.committed_offset)
            count += max(end - max(segment.first_offset, offset), 0)
        return count

    def report_damage(self, damage: DamageError) -> None:
        """Record the first damage found. It stops only the readers that reach it."""
        if self.damage is None:
            self.damage = damage
            self.on_damage()

    def add_chunk(self, chunk: Chunk, file_id: i64) -> None:
        """Add a chunk to the last segment if that is the file's, and else to a new one."""
        resources, segments = self.resources, self.segments
        if chunk.first_offset > self.sealed_offset:
            self._has_gaps = True
        if (
            not segments
            or segments[-1].file_id != file_id
            or segments[-1].end_offset != chunk.first_offset
        ):
            segments.append(StreamSegment(self.id, file_id, chunk.first_offset, chunk.timestamp_ms))
            self.size_bytes += LABEL_BYTES
        segment = segments[-1]
        position = segment.length
        segment.add(chunk, resources.limits.stream_index_step_bytes)
        resources.tail.add(segment, position, chunk.size)
        self.changed_segments[segment] = None
        self.size_bytes += chunk.size
        if chunk.file is not None:
            resources.bodies.retain(chunk.file)
            self.size_bytes += chunk.file.size
        replaced = self.tracking.set_marks(chunk.publishers(), chunk.first_offset)
        self.uncommitted.append(
            UncommittedChunk(chunk.first_offset, chunk.timestamp_ms, position, replaced)
        )
        self.sealed_offset = self.end_offset = chunk.end_offset
        self.last_chunk_offset, self.last_ms = chunk.first_offset, chunk.timestamp_ms
        if self.awaiting_chunk:
            awaiting, self.awaiting_chunk = self.awaiting_chunk, {}
            _wake(awaiting)

    def commit_chunks(self, offset: i64) -> None:
        """Commit the chunks that begin before an offset."""
        uncommitted, count = self.uncommitted, 0
        while count < len(uncommitted) and uncommitted[count].first_offset < offset:
            count += 1
        if not count:
            return
        last = uncommitted[count - 1]
        self.committed_chunk_offset, self.committed_ms = last.first_offset, last.timestamp_ms
        del uncommitted[:count]
        self.committed_offset = uncommitted[0].first_offset if uncommitted else self.sealed_offset
        if self.awaiting_commit:
            awaiting, self.awaiting_commit = self.awaiting_commit, {}
            _wake(awaiting)

    def cut_chunks(self, offset: i64) -> None:
        """Remove the uncommitted chunks from an offset on, with their publishers' marks."""
        uncommitted = self.uncommitted
        while uncommitted and uncommitted[-1].first_offset >= offset:
            cut, segment = uncommitted.pop(), self.segments[-1]
            self.tracking.undo(cut.replaced)
            self.size_bytes -= segment.size_bytes()
            file = segment.cut(cut.first_offset, cut.position)
            self.size_bytes += segment.size_bytes()
            self.changed_segments[segment] = None
            if file is not None:
                self.resources.bodies.release(file)
            if segment.length == LABEL_BYTES:
                self._remove_segment(self.segments.pop())
            self.sealed_offset = self.end_offset = max(cut.first_offset, self.committed_offset)
            self._find_last_chunk()
            if self.segments:
                self.segments[-1].last_ms = self.last_ms

    def remove_before(self, offset: i64) -> None:
        """Move the start to a committed offset, and remove the segments that end before it."""
        self.commit_chunks(offset)
        self.start_offset = max(self.start_offset, min(offset, self.committed_offset))
        segments, count = self.segments, 0
        while count < len(segments) and segments[count].end_offset <= self.start_offset:
            self._remove_segment(segments[count])
            count += 1
        del segments[:count]
        if self.start_offset == self.committed_offset:
            self.committed_chunk_offset = -1
            self._find_last_chunk()

    def start_afresh(self, offset: i64) -> None:
        """Remove all chunks, and go on at an offset. Readers keep their own offsets."""
        self.cut_chunks(0)
        self.remove_before(self.committed_offset)
        self.tracking.forget_marks_from(offset)
        self.start_offset = self.committed_offset = self.sealed_offset = self.end_offset = offset
        self.committed_ms = self.last_ms = 0
        self._has_gaps = False
        self.wake_readers()

    def wake_readers(self) -> None:
        awaiting = self.awaiting_commit | self.awaiting_chunk
        self.awaiting_commit, self.awaiting_chunk = {}, {}
        _wake(awaiting)

    def row(self, journal_offset: i64) -> StreamRow:
        return StreamRow(
            log_id=self.id,
            journal_offset=journal_offset,
            start_offset=self.start_offset,
            end_offset=self.sealed_offset,
            committed_offset=self.committed_offset,
            committed_chunk_offset=self.committed_chunk_offset,
            committed_ms=self.committed_ms,
            uncommitted=[chunk.row() for chunk in self.uncommitted],
            replica_state=self.replica_state,
        )

    def restore(self, row: StreamRow) -> None:
        self.start_offset, self.committed_offset = row.start_offset, row.committed_offset
        self.sealed_offset = self.end_offset = row.end_offset
        self.committed_chunk_offset = row.committed_chunk_offset
        self.committed_ms, self.replica_state = row.committed_ms, row.replica_state
        for first_offset, timestamp_ms, position, marks in row.uncommitted:
            replaced = {
                decode_name(name): None if mark is None else Mark(mark[0], mark[1])
                for name, mark in marks.items()
            }
            self.uncommitted.append(
                UncommittedChunk(first_offset, timestamp_ms, position, replaced)
            )
        self._find_last_chunk()

    def set_segments(self, segments: list[StreamSegment]) -> None:
        """Take the segments that were restored, in any order."""
        self.segments = sorted(segments, key=_first_offset)
        self.size_bytes = sum([int(segment.size_bytes()) for segment in segments])
        self._has_gaps = True
        self._has_gaps = self.count_from(0) != self.committed_offset - self.start_offset

    def _find_last_chunk(self) -> None:
        if self.uncommitted:
            last = self.uncommitted[-1]
            self.last_chunk_offset, self.last_ms = last.first_offset, last.timestamp_ms
        else:
            self.last_chunk_offset, self.last_ms = self.committed_chunk_offset, self.committed_ms

    def _remove_segment(self, segment: StreamSegment) -> None:
        resources = self.resources
        self.size_bytes -= segment.size_bytes()
        self.changed_segments.pop(segment, None)
        segment.is_removed, segment.recent = True, {}
        if self.damage is not None and self.damage.file == segment.name():
            self.damage = None
        for file in segment.bodies.values():
            resources.bodies.release(file)
        segment.bodies = {}
        if segment.checkpointed:
            resources.remove_row(self.id, stream_segment_row_key(self.id, segment.file_id))
        resources.file_remover.remove_after_sync(segment.name())
        resources.file_remover.remove_after_sync(segment.index_name())


def _first_offset(segment: StreamSegment) -> int:
    return segment.first_offset


def _wake(awaiting: dict[object, Callable[[], None]]) -> None:
    for wake in awaiting.values():
        wake()
