"""Finds the messages of a queue that match one filter, in order and from any depth.

Invariant: every ready message that matches is either in `found` or in `unscanned`, for its
subqueue. So each message is looked at once, and again only after a requeue near it.

Messages that are paged out are tested as they are read, and only those that match are paged in.
"""

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.filters.filter import Filter
from leveret.broker.queue.feature import FeatureContext
from leveret.broker.queue.features.position_ranges import PositionRanges
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.queue.seek import find_ready, is_paged_out
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import Segment

# Why `take` has found nothing.
EXHAUSTED: Final = 0  # No ready message matches.
BLOCKED: Final = 1  # It waits for a read or a commit, whose end updates the queue.
UNFINISHED: Final = 2  # It has done its share of work, and can go on at once.

_WORK_PER_TAKE: Final = 256
_RECORD_BYTES_MIN: Final = 64  # What a record is taken to have beside its body.
_FIELDS_BYTES: Final = 256  # What it is taken to have for a filter to go through.
_RECORDS_PER_READ_MIN: Final = 64
_WORK_PER_READ: Final = 4096


@final
class _Progress:
    """How far the search of one subqueue has come."""

    def __init__(self) -> None:
        self.found: list[int] = []  # Descending. Some may have been taken or removed since.
        self.unscanned = PositionRanges()
        self.unscanned.add(0, NEVER)


@final
class FilterSearch:
    """The search for one filter, which all consumers with that filter share."""

    def __init__(self, queue: FeatureContext, message_filter: Filter) -> None:
        self._queue = queue
        self.filter = message_filter
        self._progress: dict[int, _Progress] = {}  # By the subqueue's key.
        self._is_reading = False
        self._records_per_read: i64 = _RECORDS_PER_READ_MIN  # Less, when matches are evicted.
        self.state: i64 = UNFINISHED
        self.work: i64 = 0  # Of the last `take`.

    def take(self, subqueues: list[Subqueue]) -> QueueEntry | None:
        """Take the first match of the first subqueue that has one, or else set `state`."""
        self.work = 0
        self.state = BLOCKED if self._is_reading else EXHAUSTED
        for subqueue in subqueues:
            if self.state == EXHAUSTED and subqueue.ready:
                entry = self._first_match(subqueue)
                if entry is not None:
                    subqueue.take_out_of_order(entry)
                    return entry
        return None

    def scan_again(self, key: i64, positions: PositionRanges) -> None:
        """Note that messages have returned to those positions of a subqueue."""
        progress = self._progress.get(key)
        if progress is not None:
            progress.unscanned.add_all(positions)

    def restart(self) -> None:
        self._progress = {}

    def _first_match(self, subqueue: Subqueue) -> QueueEntry | None:
        progress = self._progress.get(subqueue.key)
        if progress is None:
            progress = self._progress[subqueue.key] = _Progress()
        found = progress.found
        while self.state == EXHAUSTED:
            first: i64 = progress.unscanned.bounds[0]
            end: i64 = found[-1] if found else subqueue.next_position
            if self.work >= _WORK_PER_TAKE:
                self.state = UNFINISHED
            elif first < end:
                self._scan(subqueue, progress, first, min(end, i64(progress.unscanned.bounds[1])))
            elif not found:
                break
            else:
                entry = find_ready(subqueue, end)
                if entry is None and is_paged_out(subqueue, end):  # It must be read again.
                    progress.unscanned.add(end, found[0] + 1)
                    found.clear()
                    self._records_per_read = max(self._records_per_read >> 3, i64(1))
                elif entry is None:
                    found.pop()
                    self.work += 1
                elif end < subqueue.committed_until:
                    found.pop()
                    return entry
                else:
                    self.state = BLOCKED
        return None

    def _scan(self, subqueue: Subqueue, progress: _Progress, first: i64, end: i64) -> None:
        """Scan the start of a range in memory, or begin to read it if it is paged out."""
        entries = subqueue.in_memory_from(first)
        stop = end
        if entries:
            stop = min(stop, entries[-1].position + 1)
        if subqueue.segment_list is not None and subqueue.segment_list.paged_out:
            stop = subqueue.segment_list.first_paged_out(first, stop)
        if stop == first:
            self._start_read(subqueue, progress, first, end)
            return
        self.work += 1
        matches: list[int] = []
        wall_ms = self._queue.scheduler.wall_ms()
        for entry in entries:
            if entry.position >= stop:
                break
            message = entry.message
            if entry.state == READY and message is not None:
                self.work += self.filter.cost(message.memory_bytes() - len(message.body))
                if self.filter.matches(message, wall_ms):
                    matches.append(entry.position)
                if self.work >= _WORK_PER_TAKE:
                    stop = entry.position + 1
        _record(progress, first, stop, matches)

    def _start_read(self, subqueue: Subqueue, progress: _Progress, first: i64, end: i64) -> None:
        segments = subqueue.open_segment_list()
        segment = segments.segment_of(first)
        count = min(end - first, self._records_per_read)
        count_max = 1 + _WORK_PER_READ // self.filter.cost(_FIELDS_BYTES)
        self._records_per_read = min(2 * self._records_per_read, count_max)
        size = min(
            count * (segment.mean_size() + _RECORD_BYTES_MIN),
            i64(segments.files.limits.read_ahead_bytes),
        )
        self._is_reading, self.state = True, BLOCKED
        use = partial(self._scan_records, subqueue, segment, progress, first, end)
        segments.reader.read_from(segment, first - segment.first, size, use).then(self._end_read)

    def _scan_records(
        self,
        subqueue: Subqueue,
        segment: Segment,
        progress: _Progress,
        first: i64,
        end: i64,
        records: RecordCursor,
    ) -> None:
        matches: list[int] = []
        stop, wall_ms = first, self._queue.scheduler.wall_ms()
        while records.advance() and records.position < end:
            position = records.position
            if position >= first and segment.flags(position - segment.first):
                stop = position + 1
                if self.filter.matches(records.message(subqueue.resources.bodies), wall_ms):
                    matches.append(position)
                    subqueue.open_segment_list().load_record(segment, records)
        _record(progress, first, stop, matches)

    def _end_read(self) -> None:
        self._is_reading = False
        self._queue.backlog.notify_progress()


def _record(progress: _Progress, first: i64, stop: i64, matches: list[int]) -> None:
    """Note the matches of a range that has been scanned. It lies before all that were found."""
    progress.unscanned.remove(first, stop)
    matches.reverse()
    progress.found.extend(matches)
