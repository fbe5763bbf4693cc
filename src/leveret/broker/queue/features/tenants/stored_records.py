"""A queue's tenant records, which spare a restart or a new leader the reading of its backlog.

They are stored and replicated like messages, in a subqueue of their own. A record is logged after
its messages, and a durable message's position is never reused, so a record stays true. Any may be
missing: the messages that it covered are then read. One subqueue's records are in order.
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.tenants.records import RecordReader, RecordWriter
from leveret.message.message import NO_ADDRESS, Message
from leveret.message.properties import NO_PROPERTIES
from leveret.runtime.scheduler import NEVER
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.seek import find_ready, first_ready, has_ready, is_paged_out
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import TENANTS_SUBQUEUE

_CHECKS_PER_RECORD: Final = 4


def purge_records(backlog: Backlog) -> None:
    subqueue = backlog.subqueues.get(TENANTS_SUBQUEUE)
    if subqueue is not None and subqueue.ready:
        subqueue.purge()


@final
class _Stored:
    """Where a record is, and which messages it covers."""

    def __init__(self, position: i64, size: i64, covered: Subqueue, first: i64, end: i64) -> None:
        self.position = position
        self.size = size
        self.covered = covered
        self.first = first
        self.end = end


@final
class StoredRecords:
    """Reads the records that there are, then adds new ones, and removes those of no more use."""

    def __init__(self, backlog: Backlog, header: bytes) -> None:
        self._backlog = backlog
        self._header = header
        self._messages_max: i64 = backlog.resources.limits.tenant_record_messages
        self._bytes_max: i64 = backlog.resources.limits.tenant_record_body_bytes
        self._stored: deque[_Stored] = deque()  # From the one that was checked longest ago.
        self._cursor: i64 = 0
        self.has_unread = TENANTS_SUBQUEUE in backlog.subqueues

    def count(self) -> int:
        return len(self._stored)

    def read_next(self) -> RecordReader | None:
        """Return the next record, or None if there is none or it is still being read."""
        subqueue = self._backlog.subqueue(TENANTS_SUBQUEUE)
        self._cursor = first_ready(subqueue, self._cursor)
        if self._cursor == NEVER:
            self.has_unread = False
            return None
        entry = find_ready(subqueue, self._cursor)
        if entry is None:
            subqueue.open_segment_list().load_from(self._cursor)
            return None
        assert entry.message is not None
        record = RecordReader(entry.message.body)
        if record.header != self._header:  # A policy has changed while the queue was down.
            self.purge()
            return None
        covered = self._backlog.subqueue(record.subqueue_key)
        self._stored.append(
            _Stored(self._cursor, i64(entry.size), covered, record.first, record.end)
        )
        self._cursor += 1
        subqueue.page_out_entry(entry)
        return record

    def is_full(self, record: RecordWriter) -> bool:
        return record.count >= self._messages_max or record.size >= self._bytes_max

    def add(self, record: RecordWriter) -> None:
        """Store a record, unless the backlog is so short that reading it costs little."""
        backlog = self._backlog
        self.remove_unused(_CHECKS_PER_RECORD)
        if backlog.ready < self._messages_max >> 1 and backlog.ready_bytes < self._bytes_max >> 1:
            return
        if backlog.resources.scheduler.peer_clocks.may_be_outdated():
            return  # A leader on release 0.1 would deliver the record as a message.
        message = Message(NO_ADDRESS, NO_PROPERTIES, record.finish(self._header))
        message.persistent = True
        entry = backlog.subqueue(TENANTS_SUBQUEUE).push(message, NEVER, durable=True, deliveries=0)
        covered = backlog.subqueue(record.subqueue_key)
        self._stored.append(
            _Stored(entry.position, i64(entry.size), covered, record.first, record.end)
        )

    def remove_unused(self, checks: int) -> None:
        """Look at so many records, and remove those that cover no ready message."""
        for _ in range(min(checks, len(self._stored))):
            stored = self._stored.popleft()
            if has_ready(stored.covered, stored.first, stored.end):
                self._stored.append(stored)
            else:
                self._remove(stored)

    def purge(self) -> None:
        purge_records(self._backlog)
        self._stored.clear()
        self.has_unread = False

    def _remove(self, stored: _Stored) -> None:
        subqueue, position = self._backlog.subqueue(TENANTS_SUBQUEUE), stored.position
        entry = find_ready(subqueue, position)
        if is_paged_out(subqueue, position):
            segments = subqueue.open_segment_list()
            segment = segments.segment_of(position)
            entry = segments.page_in(segment, position - segment.first, stored.size, NEVER)
        if entry is not None:
            subqueue.take_out_of_order(entry)
            subqueue.remove(entry)
