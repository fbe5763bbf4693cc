"""The soonest deadlines of one segment.

All timetables share a fixed number of rows. One that runs out is built again from the segment's
file, so a message expires on time wherever it stands, with no object for it in memory.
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
_REACH_MS: Final = 1 << 25


@final
class DeadlineIndex:
    """Rows come out by deadline, then by slot. A row may be stale."""

    def __init__(self, rows_max: i64) -> None:
        self._rows_max = rows_max
        self._base_ms: i64 = NEVER
        self._gathered = vec[i64]()  # While it is built: each deadline, then the rest of its row.
        self._rows = array("q")
        self._at: i64 = 0
        self._beyond_ms: i64 = NEVER  # The soonest deadline that has no row.
        self.building = True

    def add(self, deadline_ms: i64, slot: i64, size: i64) -> None:
        if deadline_ms >= self._beyond_ms:
            return
        rest = (slot << _SIZE_BITS) | (size & _SIZE_MASK)
        if self.building:
            self._gathered = append(append(self._gathered, deadline_ms), rest)
            self._base_ms = min(self._base_ms, deadline_ms)
        elif self.is_empty():
            self._base_ms = deadline_ms
            self._rows, self._at = array("q", [rest]), 0
        elif deadline_ms < self._base_ms - _REACH_MS:  # No row can hold it, so start again.
            self._rows, self._at, self._beyond_ms = array("q"), 0, deadline_ms
        elif self._reaches(deadline_ms):
            insort(self._rows, self._row(deadline_ms, rest), self._at)
            if len(self._rows) > 2 * self._rows_max:
                self._trim()

    def finish(self) -> None:
        gathered, self._gathered = self._gathered, vec[i64]()
        rows: list[int] = []
        for at in range(0, i64(len(gathered)), 2):
            if self._reaches(gathered[at]):
                rows.append(self._row(gathered[at], gathered[at + 1]))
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
        """The slot and body size of the soonest row. The size of a body file is not kept here."""
        row: i64 = self._rows[self._at]
        self._at += 1
        return (row >> _SIZE_BITS) & _SLOT_MASK, row & _SIZE_MASK

    def _reaches(self, deadline_ms: i64) -> bool:
        if deadline_ms - self._base_ms < _REACH_MS:
            return True
        self._beyond_ms = min(self._beyond_ms, deadline_ms)
        return False

    def _row(self, deadline_ms: i64, rest: i64) -> i64:
        return (deadline_ms - self._base_ms) * (1 << _DEADLINE_SHIFT) + rest

    def _deadline_in(self, row: i64) -> i64:
        return self._base_ms + (row >> _DEADLINE_SHIFT)

    def _trim(self) -> None:
        stop = self._at + self._rows_max
        if stop < len(self._rows):
            self._beyond_ms = self._deadline_in(self._rows[stop])
        self._rows, self._at = self._rows[self._at : stop], 0
