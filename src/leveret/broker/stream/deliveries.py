"""Lets a session keep and settle a stream's deliveries as it does those of any queue."""

from typing import final

from mypy_extensions import i64

from leveret.broker.stream.tracker import OffsetTracker
from leveret.storage.entry import QueueEntry, SubqueueBase


@final
class StreamSubqueue(SubqueueBase):
    """Stands in for the subqueue of one reader's entries, whose positions are offsets.

    Settling an entry removes no message. It can only move the reader's stored offset.
    """

    def __init__(self, tracker: OffsetTracker | None) -> None:
        super().__init__(0, 0)
        self.tracker = tracker

    def remove(self, entry: QueueEntry) -> None:
        if self.tracker is not None:
            self.tracker.on_settled(entry.position, is_requeued=False)

    def put_back(self, entry: QueueEntry) -> None:
        if self.tracker is not None:
            self.tracker.on_settled(entry.position, is_requeued=True)

    # It stores nothing, so the rest has nothing to do.

    def peek(self) -> QueueEntry | None:
        return None

    def take_out_of_order(self, entry: QueueEntry) -> None:
        pass

    def count_delivery(self, entry: QueueEntry) -> None:
        pass

    def count_failure(self, entry: QueueEntry) -> None:
        pass

    def release_message(self, entry: QueueEntry) -> None:
        pass

    def page_out_entry(self, entry: QueueEntry) -> None:
        pass

    def mark_dirty(self) -> None:
        pass

    def add_loaded(self, entries: list[QueueEntry]) -> None:
        pass

    def has_newer_delivery_count(self, entry: QueueEntry) -> bool:
        return False

    def page_out(self, bytes_max: i64) -> bool:
        return True

    def in_memory_from(self, position: i64) -> list[QueueEntry]:
        return []
