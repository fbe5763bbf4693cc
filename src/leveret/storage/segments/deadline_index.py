"""An index of the soonest deadlines in one segment.

All indexes share a fixed number of rows. An index that runs out is built again from the segment's
file. So a message expires on time wherever it stands, with no object for it in memory.

Invariant: every paged-out message that is due before `_beyond_ms` has a row.
"""

from array import array
from bisect import insort
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER

# A row packs the deadline (from `_base_ms`), the slot and the body's size into 64 bits.
_SIZE_BITS: Final = 21
_SIZE_MASK: Final = (1 << _SIZE_BITS) - 1
_SLOT_MASK: Final = (1 << 15) - 1
_DEADLINE_SHIFT: Final = 36
_RANGE_MS: Final = 1 << 25


@final
class DeadlineIndex:
    """Rows in order of deadline, then of slot. A row's message may no longer be paged out."""

    def __init__(self, rows_max: i64) -> None:
        self._rows_max = rows_max
        self._base_ms: i64 = NEVER
        self._unsorted = vec[i64]()  # While building: each deadline, then its slot and size.
        self._rows = array("q")
        self._at: i64 = 0
        self._beyond_ms: i64 = NEVER  # The soonest deadline that has no row.
        self.building = True

    def add(self, deadline_ms: i64, slot: i64, size: i64) -> None:
        if deadline_ms >= self._beyond_ms:
            return
        slot_and_size = (slot << _SIZE_BITS) | (size & _SIZE_MASK)
        if self.building:
            self._unsorted = append(append(self._unsorted, deadline_ms), slot_and_size)
            self._base_ms = min(self._base_ms, deadline_ms)
        elif self.is_empty():
            self._base_ms = deadline_ms
            self._rows, self._at = array("q", [slot_and_size]), 0
        elif deadline_ms < self._base_ms - _RANGE_MS:  # No row can hold it, so start again.
            self._rows, self._at, self._beyond_ms = array("q"), 0, deadline_ms
        elif self._is_in_range(deadline_ms):
            insort(self._rows, self._row(deadline_ms, slot_and_size), self._at)
            if len(self._rows) > 2 * self._rows_max:
                self._trim()

    def finish(self) -> None:
        """End the building, during which rows are added in any order."""
        unsorted, self._unsorted = self._unsorted, vec[i64]()
        rows: list[int] = []
        for at in range(0, i64(len(unsorted)), 2):
            if self._is_in_range(unsorted[at]):
                rows.append(self._row(unsorted[at], unsorted[at + 1]))
        rows.sort()
        self._rows = array("q", rows[: self._rows_max + 1])
        self.building = False
        self._trim()

    def is_empty(self) -> bool:
        return self._at == len(self._rows)

    def next_deadline_ms(self) -> i64:
        return self._beyond_ms if self.is_empty() else self._deadline_in(self._rows[self._at])

    def next_slot(self) -> i64:
        row: i64 = self._rows[self._at]
        return (row >> _SIZE_BITS) & _SLOT_MASK

    def pop(self) -> tuple[i64, i64]:
        """Remove the soonest row. Return its slot and body size, which is wrong for a body file."""
        row: i64 = self._rows[self._at]
        self._at += 1
        return (row >> _SIZE_BITS) & _SLOT_MASK, row & _SIZE_MASK

    def _is_in_range(self, deadline_ms: i64) -> bool:
        """Return whether a row can hold the deadline. If not, lower `_beyond_ms` to it."""
        if deadline_ms - self._base_ms < _RANGE_MS:
            return True
        self._beyond_ms = min(self._beyond_ms, deadline_ms)
        return False

    def _row(self, deadline_ms: i64, slot_and_size: i64) -> i64:
        return (deadline_ms - self._base_ms) * (1 << _DEADLINE_SHIFT) + slot_and_size

    def _deadline_in(self, row: i64) -> i64:
        return self._base_ms + (row >> _DEADLINE_SHIFT)

    def _trim(self) -> None:
        stop = self._at + self._rows_max
        if stop < len(self._rows):
            self._beyond_ms = self._deadline_in(self._rows[stop])
        self._rows, self._at = self._rows[self._at : stop], 0
