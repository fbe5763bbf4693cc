"""Records when a subqueue's messages arrived, without storing a time for each message.

Positions that arrive within 20 ms form a run, which keeps its first position and the time of that
message. Old runs are merged. So an age is never too low, and is too high by at most 20 ms or a
fiftieth of itself. A run that lasts is followed by an empty one with the time of its last message,
so the latest time at which a message can have arrived is known too.
"""

from typing import Final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import DETACHED, index_of
from leveret.storage.queue.paging import PagedSubqueue
from leveret.storage.queue.state import BacklogState
from leveret.storage.segments.segment import LIVE

UNKNOWN: Final = NEVER  # The arrival of a message that a replica got while catching up.

_RUN_MS: Final = 20
_RUN_BYTES: Final = 16  # A position and a time.
_MERGE_EVERY_BYTES: Final = 16 * _RUN_BYTES
_AGE_PER_RUN_MIN: Final = 50


class TimedSubqueue(PagedSubqueue):
    """The part of `Subqueue` that knows its oldest message, and when that arrived."""

    def __init__(self, backlog: BacklogState, key: i64, next_position: i64) -> None:
        super().__init__(backlog, key, next_position)
        # The latest run is not packed, so that a subqueue which keeps up allocates nothing.
        self._run_position: i64 = 0
        self._run_ms: i64 = UNKNOWN
        self._last_ms: i64 = UNKNOWN  # Of the latest run's last message.
        self._earlier_runs = b""
        self._merged_ms: i64 = -NEVER  # Runs were last merged no later than this.
        self._live_from: i64 = 0  # No position before this one is ready or taken.

    def record_arrival(self, arrived_ms: i64) -> None:
        """Note when the message that takes the next position arrived."""
        if arrived_ms < self._run_ms or arrived_ms >= self._run_ms + _RUN_MS:
            self._begin_run(arrived_ms)
        self._last_ms = arrived_ms

    def oldest_position(self) -> i64:
        """Return the first position at which a message is ready or taken, or NEVER."""
        segment_list = self.segment_list
        if segment_list is not None and segment_list.segments:
            segment = segment_list.segments[0]
            return segment.first + segment.find(LIVE, 0, segment.span)
        for index in range(index_of(self.tail, self._live_from, 0), i64(len(self.tail))):
            entry = self.tail[index]
            if entry.state != DETACHED:
                self._live_from = entry.position
                return entry.position
        return NEVER

    def arrival_ms(self, position: i64) -> i64:
        """Return the earliest time at which the message at a position arrived, or UNKNOWN."""
        if position >= self._run_position:
            return self._run_ms
        at = self._end_of_run(position)
        return read_i64_be(self._earlier_runs, at - 8) if at else i64(UNKNOWN)

    def latest_arrival_ms(self, position: i64, now_ms: i64) -> i64:
        """Return the latest time at which the message at a position arrived, or UNKNOWN."""
        if position >= self._run_position:
            return self._last_ms
        runs, at = self._earlier_runs, self._end_of_run(position)
        if not at:
            return UNKNOWN
        first_ms = read_i64_be(runs, at - 8)
        next_ms = read_i64_be(runs, at + 8) if at < len(runs) else self._run_ms
        if next_ms == UNKNOWN or next_ms < first_ms:
            return first_ms
        merged_ms = min(now_ms, self._merged_ms)
        may_be_merged = next_ms < merged_ms and _is_short(first_ms, next_ms, merged_ms)
        return next_ms if may_be_merged or next_ms - first_ms < _RUN_MS else first_ms

    def _end_of_run(self, position: i64) -> i64:
        """Return the offset after the earlier run that has a position, or 0 if none has."""
        runs = self._earlier_runs
        low: i64 = 0
        high = i64(len(runs)) // _RUN_BYTES
        while low < high:
            middle = (low + high) >> 1
            if read_i64_be(runs, middle * _RUN_BYTES) <= position:
                low = middle + 1
            else:
                high = middle
        return low * _RUN_BYTES

    def packed_runs(self) -> bytes:
        out = BytesWriter()
        out.write(self._earlier_runs)
        write_i64_be(out, self._run_position)
        write_i64_be(out, self._run_ms)
        if self._last_ms > self._run_ms:
            write_i64_be(out, self.next_position)
            write_i64_be(out, self._last_ms)
        return out.getvalue()

    def restore_runs(self, packed: bytes) -> None:
        if len(packed):
            at = i64(len(packed)) - _RUN_BYTES
            self._earlier_runs = packed[:at]
            self._run_position, self._run_ms = read_i64_be(packed, at), read_i64_be(packed, at + 8)
            self._last_ms, self._merged_ms = self._run_ms, NEVER

    def _begin_run(self, arrived_ms: i64) -> None:
        if self.is_empty():
            self._earlier_runs, self._merged_ms = b"", -NEVER
        else:
            runs = self.packed_runs()
            if len(runs) // _MERGE_EVERY_BYTES > len(self._earlier_runs) // _MERGE_EVERY_BYTES:
                self._merged_ms = self._latest_known_ms(arrived_ms)
                runs = _merged(runs, self.oldest_position(), self._merged_ms)
            self._earlier_runs = runs
        self._run_position, self._run_ms = self.next_position, arrived_ms

    def _latest_known_ms(self, arrived_ms: i64) -> i64:
        """Return a time no later than now. The clock itself is not yet set during a recovery."""
        return self._run_ms if arrived_ms == UNKNOWN else arrived_ms


def _is_short(first_ms: i64, next_ms: i64, now_ms: i64) -> bool:
    """Return whether a time between two runs is so short for its age that it may be one run."""
    return next_ms - first_ms <= (now_ms - next_ms) // _AGE_PER_RUN_MIN


def _merged(runs: bytes, oldest_position: i64, now_ms: i64) -> bytes:
    """Drop the runs whose messages are gone, and merge those that are short for their age."""
    out = BytesWriter()
    kept_ms: i64 = UNKNOWN
    for at in range(0, i64(len(runs)), _RUN_BYTES):
        arrived_ms = read_i64_be(runs, at + 8)
        if at + _RUN_BYTES < len(runs):
            if read_i64_be(runs, at + _RUN_BYTES) <= oldest_position:
                continue
            next_ms = read_i64_be(runs, at + _RUN_BYTES + 8)
            is_known = kept_ms <= arrived_ms and arrived_ms <= next_ms and next_ms <= now_ms
            if is_known and _is_short(kept_ms, next_ms, now_ms):
                continue
        out.write(runs[at : at + _RUN_BYTES])
        kept_ms = arrived_ms
    return out.getvalue()
