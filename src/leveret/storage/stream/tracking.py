"""What a stream remembers by name: readers' stored offsets, and publishers' highest ids."""

from typing import Final, final

from mypy_extensions import i64

from leveret.storage.catalog.stream_rows import (
    MarkRow,
    TrackingChange,
    TrackingRow,
    TrackingSnapshot,
)
from leveret.storage.stream.chunk import decode_name, encode_name

NAMES_MAX: Final = 10_000  # Of each kind, for each stream.


@final
class Mark:
    """A publisher's highest id, and the first offset of the chunk that has it."""

    def __init__(self, publishing_id: int, offset: int) -> None:
        self.id = publishing_id
        self.offset = offset

    def row(self) -> MarkRow:
        return self.id, self.offset


ReplacedMarks = dict[str, Mark | None]


@final
class Tracking:
    """One stream's stored offsets and publishers' ids, which outlive its messages."""

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        self.publishers: dict[str, Mark] = {}
        self.is_changed = False  # Since the last checkpoint.

    def has_room_for_offset(self, name: str) -> bool:
        return len(self.offsets) < NAMES_MAX or name in self.offsets

    def has_room_for_publisher(self, name: str) -> bool:
        return len(self.publishers) < NAMES_MAX or name in self.publishers

    def set_marks(self, publishers: dict[str, int], offset: i64) -> ReplacedMarks:
        """Take the ids of the chunk at `offset`, and return what `undo` needs."""
        replaced: ReplacedMarks = {}
        for name, publishing_id in publishers.items():
            replaced[name] = self.publishers.get(name)
            self.publishers[name] = Mark(publishing_id, offset)
            self.is_changed = True
        return replaced

    def undo(self, replaced: ReplacedMarks) -> None:
        for name, mark in replaced.items():
            self.is_changed = True
            if mark is None:
                self.publishers.pop(name, None)
            else:
                self.publishers[name] = mark

    def forget_marks_from(self, offset: i64) -> None:
        self.undo({name: None for name, mark in self.publishers.items() if mark.offset >= offset})

    def apply(self, change: TrackingChange) -> None:
        self.is_changed = True
        name = decode_name(change.name)
        if change.is_publisher:
            self.publishers.pop(name, None)
        elif change.offset is None:
            self.offsets.pop(name, None)
        else:
            self.offsets[name] = change.offset

    def snapshot(self, start_offset: i64, uncommitted: list[ReplacedMarks]) -> TrackingSnapshot:
        history = {name: [mark.row()] for name, mark in self.publishers.items()}
        for replaced in reversed(uncommitted):
            for name, old in replaced.items():
                if old is not None and name in history:
                    history[name].append(old.row())
        publishers = {encode_name(name): marks for name, marks in history.items()}
        return TrackingSnapshot(start_offset, self._offset_rows(), publishers)

    def apply_snapshot(self, snapshot: TrackingSnapshot, end_offset: i64) -> None:
        """Take a leader's tables, less the marks of chunks that this copy does not have yet."""
        held: dict[bytes, MarkRow] = {}
        for name, marks in snapshot.publishers.items():
            for mark in reversed(marks):
                if mark[1] < end_offset:
                    held[name] = mark
        self.restore(TrackingRow(0, snapshot.offsets, held))
        self.is_changed = True

    def row(self, log_id: i64) -> TrackingRow:
        publishers = {encode_name(name): mark.row() for name, mark in self.publishers.items()}
        return TrackingRow(log_id, self._offset_rows(), publishers)

    def restore(self, row: TrackingRow) -> None:
        self.offsets = {decode_name(name): offset for name, offset in row.offsets.items()}
        self.publishers = {
            decode_name(name): Mark(mark[0], mark[1]) for name, mark in row.publishers.items()
        }

    def _offset_rows(self) -> dict[bytes, int]:
        return {encode_name(name): offset for name, offset in self.offsets.items()}
