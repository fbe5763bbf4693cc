"""Verifies the logs of streams, and works out the rows that keep all that is readable.

Invariant: a message keeps its offset. What is lost leaves a gap, and no offset is used again.
"""

from functools import partial

from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.stream_rows import (
    encode,
    stream_row_key,
    stream_segment_row_key,
    tracking_row_key,
)
from leveret.storage.errors import DamageError
from leveret.storage.layout import BODIES, INDEXES, STREAMS, file_name, history_id, is_history_id
from leveret.storage.repair.definitions import Definitions
from leveret.storage.repair.directory import Directory
from leveret.storage.repair.report import Report, pluralize
from leveret.storage.repair.segments import SegmentRepairer
from leveret.storage.repair.stream_file import StreamFile
from leveret.storage.repair.stream_segments import KeptSegments
from leveret.storage.store import Store
from leveret.storage.stream.chunk import HAS_FILE, Chunk
from leveret.storage.stream.index import ENTRY_BYTES
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.segment import LABEL_BYTES, StreamSegment

# Where the end of a log is uncertain, its offsets go on this much higher.
SKIPPED_OFFSETS = 1 << 32


class StreamRepairer:
    """Fills `rows`, `files` and `with_losses` for the logs that replay has left in a store."""

    def __init__(
        self,
        directory: Directory,
        store: Store,
        report: Report,
        definitions: Definitions,
        segments: SegmentRepairer,
    ) -> None:
        self._directory = directory
        self._store = store
        self._report = report
        self._definitions = definitions
        self._body_finding = segments.body_finding
        self.rows: Changes = {}
        self.files: set[str] = set()
        self.with_losses: set[int] = set()
        self._lost_bodies: set[int] = set()  # The offsets, in the log at hand.

    def run(self, *, has_unknown_losses: bool) -> None:
        streams = self._store.streams
        unlisted = self._unlisted_files() if has_unknown_losses else {}
        for log_id in [*unlisted, *(self._definitions.stream_ids() if has_unknown_losses else ())]:
            streams.open(log_id)
        for log in streams.logs.values():
            self._lost_bodies = set()
            kept = KeptSegments(self._store, log)
            for segment in log.segments:
                self._keep_segment(log, segment, kept)
            for file in unlisted.get(log.id, []):
                kept.keep_file(file, self._has_no_body_file)
                self._report.lost_uncounted |= file.damage is not None
            if is_history_id(log.id):
                self._finish_history(log, kept, is_cut=has_unknown_losses)
            else:
                self._finish(log, kept, has_unknown_losses=has_unknown_losses)

    def _unlisted_files(self) -> dict[int, list[StreamFile]]:
        """Return the files that may have chunks of lost rows or batches, by log."""
        logs = self._store.streams.logs.values()
        listed = {each.file_id: each.written for log in logs for each in log.segments}
        index_sizes = self._directory.numbered(INDEXES)
        found: dict[int, list[StreamFile]] = {}
        for file_id, size in sorted(self._directory.numbered(STREAMS).items()):
            if size > listed.get(file_id, LABEL_BYTES):
                index_length = index_sizes.get(file_id, 0) // ENTRY_BYTES * ENTRY_BYTES
                file = StreamFile(self._directory, file_id, size, index_length)
                log_id = file.log_id()
                if log_id is not None:
                    found.setdefault(log_id, []).append(file)
                elif file_id not in listed:
                    self._report.lost_uncounted = True
                    self._report.add(_label_damage(file), "its stream is unknown, so it is lost")
        return found

    def _keep_segment(self, log: StreamLog, segment: StreamSegment, kept: KeptSegments) -> None:
        """Keep the part of a segment that its row names, and then the part in the journal."""
        report, name = self._report, self._name_of(log)
        is_whole = partial(self._is_whole, log, segment)
        replayed = list(segment.recent.values())
        if segment.written > LABEL_BYTES:
            file = StreamFile(
                self._directory, segment.file_id, segment.written, segment.index_length
            )
            before = kept.count() + len(self._lost_bodies)
            kept.keep_file(file, is_whole)
            if file.damage is not None:
                end = replayed[0].first_offset if replayed else segment.end_offset
                expected = max(end - max(segment.first_offset, log.start_offset), 0)
                readable = kept.count() + len(self._lost_bodies) - before
                report.add_loss(report.add(file.damage), name, expected - readable)
                self.with_losses.add(log.id)
            elif file.log_id() != log.id:
                report.add(_label_damage(file), f"queue {name!r}: the label is written anew")
            elif damage := file.index_damage():
                report.add(damage, f"queue {name!r}: the index is written anew")
        kept.copy(filter(is_whole, replayed))

    def _is_whole(self, log: StreamLog, segment: StreamSegment, chunk: Chunk) -> bool:
        if chunk.first_offset < segment.first_offset or chunk.end_offset > segment.end_offset:
            return False
        if not chunk.flags & HAS_FILE:
            return True
        chunk.file = segment.bodies[chunk.first_offset]
        finding = self._body_finding(chunk.file)
        is_visible = chunk.first_offset >= log.start_offset
        if finding is not None and is_visible and chunk.first_offset not in self._lost_bodies:
            self._lost_bodies.add(chunk.first_offset)
            self.with_losses.add(log.id)
            self._report.add_loss(finding, self._name_of(log), 1)
        return finding is None

    def _has_no_body_file(self, chunk: Chunk) -> bool:
        """Return whether a chunk is whole by itself. Only a row or a batch names a body's file."""
        has_file = bool(chunk.flags & HAS_FILE)
        self._report.lost_uncounted |= has_file
        return not has_file

    def _name_of(self, log: StreamLog) -> str:
        if is_history_id(log.id):
            return f"{self._definitions.queue_name(log.id - history_id(0))} (history)"
        return self._definitions.queue_name(log.id)

    def _finish_history(self, log: StreamLog, kept: KeptSegments, *, is_cut: bool) -> None:
        """Keep what is readable of a queue's history. Its losses retire no replica."""
        if not self._definitions.has_definition(log.id - history_id(0)):
            return
        if is_cut or log.id in self.with_losses:
            ends = [each.end_offset for each in kept.segments]
            _commit_all(log, kept, max([log.end_offset, *ends]))
        for chunk in log.uncommitted:
            chunk.position = kept.positions[chunk.first_offset]
        self._add_rows(log, kept.segments)

    def _finish(self, log: StreamLog, kept: KeptSegments, *, has_unknown_losses: bool) -> None:
        definitions, report, count = self._definitions, self._report, kept.count()
        name = definitions.queue_name(log.id)
        if not definitions.has_definition(log.id):
            if not count:
                return
            definitions.add_recovered_stream(log.id)
            log.replica_state = b""
            messages, vhost = pluralize(count, "message"), definitions.vhost_of(log.id)
            report.add(
                "a stream has lost its definition",
                f"queue {name!r} takes {messages}, in vhost {vhost!r}",
            )
        report.messages += count
        if has_unknown_losses or log.id in self.with_losses or not log.replica_state:
            end = max([log.end_offset, *(each.end_offset for each in kept.segments)])
            if has_unknown_losses:
                end += SKIPPED_OFFSETS
                report.add(
                    f"stream {name!r} may have lost its last messages, stored offsets or ids",
                    f"its next offset is {end}, so that none that a reader has seen is used again",
                )
            _commit_all(log, kept, end)
        for chunk in log.uncommitted:
            chunk.position = kept.positions[chunk.first_offset]
        self._add_rows(log, kept.segments)

    def _add_rows(self, log: StreamLog, segments: list[StreamSegment]) -> None:
        self.rows[stream_row_key(log.id)] = encode(log.row(0))
        self.rows[tracking_row_key(log.id)] = encode(log.tracking.row(log.id))
        for segment in segments:
            self.rows[stream_segment_row_key(log.id, segment.file_id)] = encode(segment.row())
            self.files.add(segment.name())
            if segment.index_length:
                self.files.add(segment.index_name())
            self.files.update(file_name(BODIES, body.id) for body in segment.bodies.values())


def _commit_all(log: StreamLog, kept: KeptSegments, end: int) -> None:
    log.uncommitted = []
    log.committed_offset = log.sealed_offset = end
    log.committed_chunk_offset, last_ms = kept.last_chunk
    log.committed_ms = max(log.last_ms, last_ms)
    log.start_offset = max(
        log.start_offset, kept.segments[0].first_offset if kept.segments else end
    )


def _label_damage(file: StreamFile) -> DamageError:
    return DamageError(file.name, 0, "its label fails its checksum")
