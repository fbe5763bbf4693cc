"""The soonest deadlines of one segment.

All timetables share a fixed number of rows. One that runs out is built again from the segment's
file, so a message expires on time wherever it stands, with no object for it in memory.
"""

from array import array
from bisect import insort
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER

# A row packs the deadline (from `_base_ms`), the slot and the body's size into 63 bits.
_SIZE_BITS: Final = 21
_SIZE_MASK: Final = (1 << _SIZE_BITS) - 1
_SLOT_MASK: Final = (1 << 15) - 1
_DEADLINE_SHIFT: Final = 36
_REACH_MS: Final = 1 << 26


@final
class Timetable:
    def __init__(self, now_ms: i64, rows_max: i64) -> None:
        self._base_ms = now_ms
        self._rows_max = rows_max
        self._gathered: list[int] = []
        self._rows = array("q")  # Negated, so that the soonest is last. A row may be stale.
        self._beyond_ms: i64 = NEVER  # The soonest deadline that has no row.
        self.building = True

    def add(self, deadline_ms: i64, slot: i64, size: i64) -> None:
        if deadline_ms >= self._beyond_ms:
            return
        after_ms = max(deadline_ms - self._base_ms, i64(-_REACH_MS))
        if after_ms >= _REACH_MS:
            self._beyond_ms = deadline_ms
            return
        row = -((after_ms << _DEADLINE_SHIFT) | (slot << _SIZE_BITS) | (size & _SIZE_MASK))
        if self.building:
            self._gathered.append(row)
            return
        insort(self._rows, row)
        if len(self._rows) > 2 * self._rows_max:
            self._trim()

    def finish(self) -> None:
        self._gathered.sort()
        self._rows = array("q", self._gathered)
        self._gathered = []
        self.building = False
        self._trim()

    def is_empty(self) -> bool:
        return not self._rows

    def next_deadline_ms(self) -> i64:
        return self._deadline_in(self._rows[-1]) if self._rows else self._beyond_ms

    def pop(self) -> tuple[i64, i64]:
        """The slot and body size of the soonest row. The size of a body file is not kept here."""
        row: i64 = -self._rows.pop()
        return (row >> _SIZE_BITS) & _SLOT_MASK, row & _SIZE_MASK

    def _deadline_in(self, row: i64) -> i64:
        return self._base_ms + (-row >> _DEADLINE_SHIFT)

    def _trim(self) -> None:
        excess = len(self._rows) - self._rows_max
        if excess > 0:
            self._beyond_ms = self._deadline_in(self._rows[excess - 1])
            self._rows = self._rows[excess:]
