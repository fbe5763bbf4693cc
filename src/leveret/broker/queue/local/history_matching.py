"""Finds the records of a history's chunk that a search matches."""

from typing import Final

from mypy_extensions import i64

from leveret.broker.filters.matcher import MessageMatcher
from leveret.message.message import Message
from leveret.storage.bodies import BodyFiles
from leveret.storage.history.record import HistoryCursor

_DECODING_WORK: Final = 2


class HistoryMatcher:
    """Decodes only the records that have a wanted outcome and the matcher's needle."""

    def __init__(self, matcher: MessageMatcher, states: frozenset[str], bodies: BodyFiles) -> None:
        self._matcher = matcher
        self._states = states
        self._bodies = bodies
        self.work: i64 = 0  # Its user resets this.

    def may_match(self, records: HistoryCursor) -> bool:
        """Return False if no record of the chunk can match."""
        chunk = records.chunk
        self.work += 1 + (chunk.size >> 10)
        return self._has_needle(records, chunk.entries_at, chunk.entries_end)

    def next_match(self, records: HistoryCursor, wall_ms: i64, work_max: i64) -> Message | None:
        """Move to the next match. Return None at the chunk's end, or when `work` has run out."""
        matcher = self._matcher
        while self.work < work_max and records.advance():
            self.work += 1
            is_wanted = records.outcome() in self._states
            if is_wanted and self._has_needle(records, records.message_at, records.stop):
                message = records.message(self._bodies)
                self.work += _DECODING_WORK + matcher.cost(message.property_bytes())
                if matcher.matches(message, wall_ms):
                    return message
        return None

    def _has_needle(self, records: HistoryCursor, at: i64, stop: i64) -> bool:
        needle = self._matcher.needle
        if not len(needle) or records.chunk.file is not None:
            return True
        return records.data.find(needle, at, stop) >= 0
