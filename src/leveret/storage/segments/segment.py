"""What is kept in memory about one segment file: which messages are live, and where they are.

A segment covers a range of a subqueue's positions. A slot is a position less the segment's first.
The file is only appended to, so settling a message changes its slot's flags and nothing on disk.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from leveret.message.message import BodyFile
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.catalog.rows import SegmentRow
from leveret.storage.layout import SEGMENTS, file_name
from leveret.storage.segments.blocks import BlockWriter
from leveret.storage.segments.deadline_index import DeadlineIndex

# The flags of a slot. A removed slot has none.
LIVE: Final = 1  # Ready or taken.
PAGED_OUT: Final = 2  # Ready, with no entry in memory.
DURABLE: Final = 4
_RECOVERED: Final = LIVE | PAGED_OUT | DURABLE
_LIVE_COMBINATIONS: Final = [_RECOVERED, LIVE | PAGED_OUT, LIVE | DURABLE, LIVE]

# Tables for `bytes.translate`.
_TO_DIGITS: Final = bytes(ord("1") if flags & DURABLE else ord("0") for flags in range(256))
_FROM_DIGITS: Final = bytes(_RECOVERED if digit == ord("1") else 0 for digit in range(256))
_CLEAR_PAGED_OUT: Final = bytes(0 if flags & PAGED_OUT else flags for flags in range(256))
_SET_PAGED_OUT: Final = bytes(flags | PAGED_OUT if flags else 0 for flags in range(256))
_SET_DURABLE: Final = bytes(flags | DURABLE if flags else 0 for flags in range(256))
_OFFSET_BITS: Final = 32
_OFFSET_MASK: Final = (1 << _OFFSET_BITS) - 1


@final
class Segment:
    """The flags, delivery counts and file offsets of one segment's slots."""

    def __init__(self, first: i64, file_id: i64) -> None:
        self.first = first
        self.span: i64 = 0  # The number of slots.
        self.file_id = file_id
        self.length: i64 = 0
        self.live: i64 = 0
        self.paged_out: i64 = 0
        self.sealed = False  # A sealed segment takes no more records.
        self.changed = False  # Its row in the catalog is out of date.
        # Sets that the segment adds itself to: the checkpoint's when `changed` is set, and
        # compaction's when its dead bytes next change.
        self.changed_segments: dict[Segment, None] | None = None
        self.report_size_to: dict[Segment, None] | None = None
        self.unsynced = False  # The next checkpoint must sync the file.
        self.in_catalog = False  # Recovery may look for this file.
        self.bodies: dict[int, BodyFile] = {}  # By slot.
        # No paged-out message is due before this. The deadline index, if any, is more exact.
        self.deadline_ms: i64 = NEVER
        self.deadline_index: DeadlineIndex | None = None
        self._earliest_deadline_ms: i64 = NEVER  # Of all durable records, for the catalog.
        # In the middle of a backlog all slots have the same flags, and need no array.
        self._flags = bytearray()
        self._uniform_flags: i64 = 0
        # An extent is a run of blocks that is read as one. Each packs its first slot and offset.
        self._extents = vec[i64]()
        self._deliveries = vec[i32]()  # By slot, where the record's own count is out of date.
        self._records: i64 = 0
        self._inline_bytes: i64 = 0  # Of the bodies that have no file of their own.
        self._live_inline_bytes: i64 = 0

    def name(self) -> str:
        return file_name(SEGMENTS, self.file_id)

    def flags(self, slot: i64) -> i64:
        if self._uniform_flags:
            return self._uniform_flags
        return self._flags[slot]

    def add(self, slot: i64, deadline_ms: i64, *, durable: bool) -> None:
        """Make a slot beyond the last one live. Any slots between count as removed."""
        if slot > self.span:
            self._flags.extend(bytes(int(slot - self.span)))
        self._flags.append(LIVE | DURABLE if durable else LIVE)
        self.span = slot + 1
        self.live += 1
        if durable:
            self._mark_changed()
            if deadline_ms < self._earliest_deadline_ms:
                self._earliest_deadline_ms = deadline_ms

    def extend_file(self, written: BlockWriter, extent_bytes: i64) -> None:
        """Account for blocks that were appended to the file."""
        for block in range(i64(len(written.block_offsets))):
            offset = written.block_offsets[block]
            count: i64 = len(self._extents)
            if not count or offset - self.extent_offset(count - 1) >= extent_bytes:
                slot = written.block_positions[block] - self.first
                self._extents = append(self._extents, (slot << _OFFSET_BITS) | offset)
        self.length = written.end()
        self.unsynced = True
        self._records += written.records
        self._inline_bytes += written.inline_bytes
        self._live_inline_bytes += written.inline_bytes
        self._mark_resized()

    def replace_file(self, written: BlockWriter, extent_bytes: i64) -> None:
        """Move to a file that holds only the live records. No position changes."""
        self.file_id = written.file_id
        self._extents = vec[i64]()
        self._records = self._inline_bytes = self._live_inline_bytes = 0
        self.extend_file(written, extent_bytes)
        self._mark_changed()

    def seal(self) -> None:
        self.sealed = True
        all_flags = self._flags
        if all_flags and all_flags.count(all_flags[0]) == len(all_flags):
            self._uniform_flags, self._flags = all_flags[0], bytearray()

    def page_out(self, slot: i64, deadline_ms: i64, size: i64) -> None:
        self._set_flags(slot, self.flags(slot) | PAGED_OUT)
        self.paged_out += 1
        if deadline_ms != NEVER:
            if self.deadline_index is not None:
                self.deadline_index.add(deadline_ms, slot, size)
            if deadline_ms < self.deadline_ms:
                self.deadline_ms = deadline_ms

    def page_out_all(self) -> i64:
        """Flag every live slot as paged out. Return how many were not already."""
        count = self.live - self.paged_out
        if count:
            self._flags = self._flag_array().translate(_SET_PAGED_OUT)
            self.paged_out, self.deadline_index, self.deadline_ms = self.live, None, 0
        return count

    def page_in(self, slot: i64) -> bool:
        """Clear a slot's PAGED_OUT flag. Return whether its message is durable."""
        flags = self.flags(slot)
        self._set_flags(slot, flags & ~PAGED_OUT)
        self.paged_out -= 1
        return flags & DURABLE != 0

    def remove(self, slot: i64, size: i64, bodies: BodyFiles) -> None:
        if self.flags(slot) & DURABLE:
            self._mark_changed()
        self._set_flags(slot, 0)
        self.live -= 1
        self._mark_resized()
        file = self.bodies.pop(slot, None) if self.bodies else None
        if file is None:
            self._live_inline_bytes -= size
        else:
            bodies.release(file)

    def remove_paged_out(self, low: i64, high: i64, bodies: BodyFiles) -> i64:
        """Remove the paged-out slots from `low` up to `high`. Return how many there were."""
        if low == 0 and high == self.span and self.paged_out == self.live:
            removed = self.live
            self._uniform_flags, self._flags = 0, bytearray(int(self.span))
        else:
            all_flags = self._flag_array()
            before = all_flags[low:high]
            after = before.translate(_CLEAR_PAGED_OUT)
            all_flags[low:high] = after
            removed = after.count(0) - before.count(0)
        if removed:
            # Their sizes are not known here. The estimate only steers compaction.
            self._live_inline_bytes -= self._live_inline_bytes * removed // self.live
            self.live -= removed
            self.paged_out -= removed
            self._mark_resized()
            self._mark_changed()
            for slot in [slot for slot in self.bodies if not self.flags(slot)]:
                bodies.release(self.bodies.pop(slot))
        return removed

    def find(self, flag: i64, low: i64, high: i64) -> i64:
        """Return the first slot from `low` up to `high` that has `flag`, or else `high`."""
        if low >= high or self.flags(low) & flag:
            return low
        if self._uniform_flags:
            return high
        for wanted in _LIVE_COMBINATIONS:
            if wanted & int(flag):
                slot: i64 = self._flags.find(wanted, int(low), int(high))
                if slot >= 0:
                    high = slot
        return high

    def durable_bits(self) -> int:
        """Return a bit for each slot, set if it is durable. The first slot is the lowest bit."""
        if self._uniform_flags & DURABLE:
            return (1 << int(self.span)) - 1
        return int(self._flag_array().translate(_TO_DIGITS)[::-1], 2)

    def make_durable(self) -> None:
        if not self._uniform_flags & DURABLE:
            all_flags = self._flag_array().translate(_SET_DURABLE)
            # For transient messages, neither the file was synced nor the deadline kept.
            if all_flags != self._flags:
                self._flags, self._earliest_deadline_ms = all_flags, 0
                self.unsynced = True
                self._mark_changed()

    def counted_slots(self) -> i64:
        """Return how many slots, from the first, may have a delivery count newer than on disk."""
        return len(self._deliveries)

    def deliveries(self, slot: i64, recorded: i32) -> i32:
        """Return a slot's delivery count, given the count in its record.

        The later count may be the lower, if a leader was lost before it had committed the other.
        """
        if slot < len(self._deliveries) and self._deliveries[slot]:
            return self._deliveries[slot] - 1
        return recorded

    def set_deliveries(self, slot: i64, deliveries: i32) -> None:
        while len(self._deliveries) <= slot:
            self._deliveries = append(self._deliveries, 0)
        self._deliveries[slot] = deliveries + 1  # 0 means not set.
        self._mark_changed()

    def extent_count(self) -> i64:
        return len(self._extents)

    def extent_of(self, slot: i64) -> i64:
        low: i64 = 0
        high = self.extent_count()
        while high - low > 1:
            middle = (low + high) >> 1
            if self.extent_slot(middle) <= slot:
                low = middle
            else:
                high = middle
        return low

    def extent_slot(self, extent: i64) -> i64:
        return self._extents[extent] >> _OFFSET_BITS if extent < len(self._extents) else self.span

    def extent_offset(self, extent: i64) -> i64:
        return self._extents[extent] & _OFFSET_MASK if extent < len(self._extents) else self.length

    def mean_size(self) -> i64:
        """Return the mean size of a record."""
        return self.length // self._records

    def dead_bytes(self) -> i64:
        """Return about how many bytes a rewrite of the file would free."""
        overhead = (self.length - self._inline_bytes) * self.live // self._records
        # The estimate of `remove_paged_out` can take the live bytes below zero.
        return max(self.length - max(self._live_inline_bytes, i64(0)) - overhead, i64(0))

    def row(self, queue_id: i64, subqueue: i64) -> SegmentRow:
        """Return the catalog's row, less the slow part that `finish_row` can do in a later turn."""
        counted = range(i64(len(self._deliveries)))
        return SegmentRow(
            queue_id=queue_id,
            subqueue=subqueue,
            first=self.first,
            span=self.span,
            file_id=self.file_id,
            length=self.length,
            records=self._records,
            inline_bytes=self._inline_bytes,
            live_inline_bytes=self._live_inline_bytes,
            earliest_deadline_ms=self._earliest_deadline_ms,
            live=bytes([self._uniform_flags]) * self.span
            if self._uniform_flags
            else bytes(self._flags),
            extents=list(self._extents),
            deliveries={
                slot: self._deliveries[slot] - 1
                for slot in counted
                if self._deliveries[slot] and self.flags(slot) & DURABLE
            },
            bodies={
                slot: (file.id, file.size)
                for slot, file in self.bodies.items()
                if self.flags(slot) & DURABLE
            },
        )

    def restore(self, row: SegmentRow, bodies: BodyFiles) -> None:
        """Load the catalog's row. Every live message is then paged out."""
        self.span, self.length = row.span, row.length
        self._records, self._inline_bytes = row.records, row.inline_bytes
        self._live_inline_bytes = row.live_inline_bytes
        self.deadline_ms = self._earliest_deadline_ms = row.earliest_deadline_ms
        self._extents = vec[i64](row.extents)
        bits = int.from_bytes(row.live, "big")
        self.live = self.paged_out = bits.bit_count()
        if self.live == self.span:
            self._uniform_flags = _RECOVERED
        else:
            self._flags = bytearray(f"{bits:0{row.span}b}".encode().translate(_FROM_DIGITS))
        for slot, deliveries in row.deliveries.items():
            self.set_deliveries(slot, deliveries)
        for slot, (file_id, size) in row.bodies.items():
            self.bodies[slot] = bodies.find(file_id, size)
            bodies.retain(self.bodies[slot])
        self.sealed = self.in_catalog = True
        self.changed = False

    def _mark_changed(self) -> None:
        if not self.changed:
            self.changed = True
            if self.changed_segments is not None:
                self.changed_segments[self] = None

    def _mark_resized(self) -> None:
        if self.report_size_to is not None:
            self.report_size_to[self] = None
            self.report_size_to = None

    def _set_flags(self, slot: i64, flags: i64) -> None:
        self._flag_array()[int(slot)] = int(flags)

    def _flag_array(self) -> bytearray:
        if self._uniform_flags:
            self._uniform_flags, self._flags = 0, bytearray([self._uniform_flags]) * self.span
        return self._flags


def finish_row(row: SegmentRow) -> bool:
    """Reduce a row's flags to one bit for each durable message. Return False if there is none."""
    bits = int(row.live.translate(_TO_DIGITS), 2)
    if not bits:
        return False
    row.live_inline_bytes = (
        row.live_inline_bytes * bits.bit_count() // (row.span - row.live.count(0))
    )
    row.live = bits.to_bytes((row.span + 7) // 8, "big")
    return True
