"""The entries of the journal: every durable change, to a queue or to a definition.

A queue's entries are numbered by one index, which is its log. They name a message by its subqueue
and position, never by where it is stored, so they mean the same on any copy of the queue.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from librt.strings import BytesWriter, write_i32_be, write_i64_be
from mypy_extensions import i64, u8

from leveret.message.message import BodyFile, Message
from leveret.runtime.scheduler import Scheduler
from leveret.storage.entry import QueueEntry
from leveret.storage.journal.journal import Journal
from leveret.storage.layout import BODIES, file_name
from leveret.storage.message_codec import write_head, write_sized

if TYPE_CHECKING:
    from leveret.storage.queue.subqueue import Subqueue

DEFINE: Final = 1  # key, value
UNDEFINE: Final = 2  # key
MESSAGE: Final = 3  # The message that the following ENQUEUE entries of its batch refer to.
DROP: Final = 4  # queue id
# These begin with queue id, index, subqueue and position.
ENQUEUE: Final = 5  # deadline, deliveries
SETTLE: Final = 6  # count of positions, body bytes left in the subqueue
DELIVER: Final = 7  # deliveries

SUBQUEUE_ENTRY_BYTES: Final = 33


@final
class JournalWriter:
    """Writes the journal's entries.

    An exception in the middle of one stops the broker, even if a caller swallows it.
    """

    def __init__(self, scheduler: Scheduler, journal: Journal) -> None:
        self._scheduler = scheduler
        self._journal = journal
        self._message: Message | None = None
        self._message_batch: i64 = -1
        # The last entry, if it is a SETTLE that the next position can extend.
        self._run_subqueue: Subqueue | None = None
        self._run_first: i64 = 0
        self._run_end: i64 = 0
        self._run_offset: i64 = -1

    def define(self, key: str, value: bytes | None) -> None:
        try:
            out = self._journal.begin_operation()
            out.append(u8(UNDEFINE) if value is None else u8(DEFINE))
            write_sized(out, key.encode())
            if value is not None:
                write_sized(out, value)
        except BaseException as error:
            self._scheduler.fail(error)
            raise

    def drop(self, queue_id: i64) -> None:
        try:
            out = self._journal.begin_operation()
            out.append(u8(DROP))
            write_i64_be(out, queue_id)
        except BaseException as error:
            self._scheduler.fail(error)
            raise

    def enqueue(self, entry: QueueEntry, message: Message) -> None:
        try:
            journal = self._journal
            if message is not self._message or journal.sealed_offset != self._message_batch:
                self._message, self._message_batch = message, journal.sealed_offset
                out = journal.begin_operation()
                out.append(u8(MESSAGE))
                write_head(out, message)
                journal.finish_operation(message.body)
                if message.file is not None:
                    self.sync_body(message.file)
            out = self._begin(ENQUEUE, entry.subqueue, entry.position)
            write_i64_be(out, entry.deadline_ms)
            write_i32_be(out, entry.deliveries)
            shipper = entry.subqueue.backlog.replicator
            if shipper is not None:
                shipper.enqueue(entry, message)
        except BaseException as error:
            self._scheduler.fail(error)
            raise

    def sync_body(self, file: BodyFile) -> None:
        """Before the open batch is written."""
        if not file.journaled:
            file.journaled = True
            self._journal.sync_body_first(file_name(BODIES, file.id))

    def deliver(self, entry: QueueEntry) -> None:
        try:
            write_i32_be(self._begin(DELIVER, entry.subqueue, entry.position), entry.deliveries)
            shipper = entry.subqueue.backlog.replicator
            if shipper is not None:
                shipper.deliver(entry)
        except BaseException as error:
            self._scheduler.fail(error)
            raise

    def settle(self, subqueue: Subqueue, first: i64, end: i64) -> None:
        """Whatever is left of the positions from `first` up to `end` is gone."""
        try:
            journal = self._journal
            if (
                subqueue is self._run_subqueue
                and first == self._run_end
                and journal.end_offset() == self._run_offset
            ):
                out = journal.buffer
                out.truncate(len(out) - 16)
            else:
                out = self._begin(SETTLE, subqueue, first)
                self._run_subqueue, self._run_first = subqueue, first
            write_i64_be(out, end - self._run_first)
            write_i64_be(out, subqueue.durable_bytes)
            self._run_end, self._run_offset = end, journal.end_offset()
            shipper = subqueue.backlog.replicator
            if shipper is not None:
                shipper.settle(subqueue, first, end)
        except BaseException as error:
            self._scheduler.fail(error)
            raise

    def freeze(self) -> None:
        """Entries written so far must no longer change, as when a checkpoint has taken them in."""
        self._run_subqueue = self._message = None

    def _begin(self, operation: i64, subqueue: Subqueue, position: i64) -> BytesWriter:
        backlog = subqueue.backlog
        backlog.index += 1
        subqueue.mark_dirty()
        out = self._journal.begin_operation()
        out.append(u8(operation))
        write_i64_be(out, backlog.id)
        write_i64_be(out, backlog.index)
        write_i64_be(out, subqueue.key)
        write_i64_be(out, position)
        return out
