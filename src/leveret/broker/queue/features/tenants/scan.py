"""Fills the index of tenants from one subqueue, in order of position.

Invariant: each message before `cursor` was indexed if it was ready when the cursor passed it.
Messages that are paged out are looked at as they are read, and stay paged out.
"""

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.tenants.index import TenantIndex
from leveret.broker.queue.features.tenants.records import RecordReader, RecordWriter
from leveret.broker.queue.features.tenants.stored_records import StoredRecords
from leveret.broker.queue.features.tenants.tenant import UNTRIED, tenant_name
from leveret.message.message import Message
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.seek import find_ready, first_ready, is_paged_out, is_ready
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.blocks import RecordCursor
from leveret.storage.segments.segment import DURABLE, PAGED_OUT, Segment
from leveret.storage.subqueue_keys import FIRST_DUE_RETRY_SUBQUEUE, is_due_retry

_READ_BYTES_MAX: Final = 256 << 10


@final
class TenantScan:
    """The scan of one priority's untried messages, or of its due retries."""

    def __init__(
        self, subqueue: Subqueue, header: bytes, index: TenantIndex, stored: StoredRecords
    ) -> None:
        self.subqueue = subqueue
        self._header = header
        self._index = index
        self._stored = stored
        self._is_of_retries = is_due_retry(subqueue.key)
        self._priority_key = subqueue.key
        if self._is_of_retries:
            self._priority_key -= FIRST_DUE_RETRY_SUBQUEUE
        self.cursor: i64 = 0
        self.is_reading = False
        self._is_stopped = False
        self._record: RecordWriter | None = None

    def stop(self) -> None:
        self._is_stopped = True

    def is_behind(self) -> bool:
        return self.cursor < self.subqueue.next_position

    def add(self, entry: QueueEntry) -> None:
        """Index the ready entry at the cursor."""
        assert entry.message is not None
        self._add(entry.position, entry.message, entry.durable)

    def add_returned(self, position: i64, message: Message) -> None:
        """Index a message before the cursor that is ready again."""
        sort_key = position if self._is_of_retries else position | UNTRIED
        name = tenant_name(message, self._header)
        self._index.add_returned(self._priority_key, name, sort_key, message.size())

    def discount(self, message: Message) -> None:
        """Stop counting a message before the cursor that is no longer ready."""
        name = tenant_name(message, self._header)
        self._index.discount(self._priority_key, name, message.size())

    def step(self, end: i64) -> None:
        """Index the next ready message before a position, or start to read it."""
        subqueue = self.subqueue
        entry = find_ready(subqueue, self.cursor)
        if entry is not None:
            self.add(entry)
        elif not is_paged_out(subqueue, self.cursor):
            self.cursor = min(first_ready(subqueue, self.cursor), end)
        else:
            segments = subqueue.open_segment_list()
            segment = segments.segment_of(self.cursor)
            count = min(end - self.cursor, segment.span)
            size = min(count * segment.mean_size(), i64(_READ_BYTES_MAX))
            self.is_reading = True
            use = partial(self._add_from_disk, segment, end)
            read = segments.reader.read_from(segment, self.cursor - segment.first, size, use)
            read.then(self._end_read)

    def step_by_record(self, record: RecordReader) -> i64:
        """Index the next messages of a record's current run, without reading. Return the work."""
        subqueue, first, end = self.subqueue, self.cursor, record.run_end
        if first < record.run_first:
            self.step(record.run_first)
            return 1
        stop = end if _are_all_paged_out(subqueue, first, end) else first
        known_until = stop
        while stop < end and is_ready(subqueue, stop):
            stop += 1
        if stop > first:
            count = stop - first
            self._index.add_run(subqueue.key, record.name, first, count, count * record.mean_size)
        while stop < end and not is_ready(subqueue, stop):
            stop += 1
        self.cursor = stop
        return 1 + ((stop - known_until) >> 2)

    def _add(self, position: i64, message: Message, is_durable: bool) -> None:
        self.cursor = position + 1
        if self._is_of_retries:
            self.add_returned(position, message)
            return
        name, size = tenant_name(message, self._header), message.size()
        self._index.add_run(self._priority_key, name, position, 1, size)
        if is_durable and not self._stored.has_unread:
            record = self._record
            if record is None or not record.can_hold(position):
                record = self._record = RecordWriter(self._priority_key, position)
            record.add(name, position, size)
            if self._stored.is_full(record):
                self._record = None
                self._stored.add(record)

    def _add_from_disk(self, segment: Segment, end: i64, records: RecordCursor) -> None:
        subqueue = self.subqueue
        while not self._is_stopped and self._index.has_room() and records.advance():
            position = records.position
            if position >= end:
                break
            if position >= self.cursor:
                flags = segment.flags(position - segment.first)
                if flags & PAGED_OUT or find_ready(subqueue, position) is not None:
                    message = records.message(subqueue.resources.bodies)
                    self._add(position, message, flags & DURABLE != 0)

    def _end_read(self) -> None:
        self.is_reading = False
        self.subqueue.backlog.notify_progress()


def _are_all_paged_out(subqueue: Subqueue, first: i64, end: i64) -> bool:
    """Return True if a range lies in one segment, all of whose messages are paged out."""
    if not is_paged_out(subqueue, first):
        return False
    segment = subqueue.open_segment_list().segment_of(first)
    return segment.paged_out == segment.span and end <= segment.first + segment.span
