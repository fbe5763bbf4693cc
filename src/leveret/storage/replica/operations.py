"""A queue's operations as a leader sends them to its followers.

Each is its code and its `Operation`, as in the journal but without the queue's id and index. An
ENQUEUE is followed by its message, or by the offset of a message that several queues share.
A change of the queue's history is as `history/operations.py` describes it.
"""

import struct
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i32, i64, u8

from leveret.message.message import BodyFile, Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.history.histories import Histories
from leveret.storage.history.operations import apply_operation
from leveret.storage.journal.operations import ENQUEUE, REMOVE, Operation
from leveret.storage.message_codec import message_length, read_message, write_message
from leveret.storage.queue.arrivals import UNKNOWN
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import (
    DEDUPLICATION_SUBQUEUES,
    MAIN_SUBQUEUE,
    WALL_CLOCK_SUBQUEUE,
)

NOT_SHARED: Final = -1

_ENQUEUE_SHARED: Final = 128
_HISTORY: Final = 129  # Unknown to release 0.1.
_DEDUPLICATION_KEY: Final = struct.Struct(">16sq")  # A digest, and its expiry time or message.


@final
class SharedMessages:
    """Messages sent once for several queues. Each is decoded once, so the queues share it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._decoded: dict[int, Message] = {}

    def message_at(self, offset: i64, bodies: BodyFiles, files: dict[int, int]) -> Message:
        message = self._decoded.get(offset)
        if message is None:
            message = self._decoded[offset] = _read_sent_message(self.data, offset, bodies, files)
        return message


@final
class OperationWriter:
    """Encodes operations for followers."""

    def __init__(self) -> None:
        self.out = BytesWriter()
        self.files: list[BodyFile] = []  # The body files that the messages name.
        self.has_shared = False
        self._bytes_ahead: i64 = 0

    def size(self) -> i64:
        """Return the bytes to send, with the body files and shared messages that go first."""
        return self._bytes_ahead + len(self.out)

    def add(self, operation: Operation) -> None:
        """Write a REMOVE or a DELIVER."""
        self.out.append(u8(operation.code))
        operation.write(self.out)

    def add_enqueue(
        self, operation: Operation, message: Message, shared_at: i64 = NOT_SHARED
    ) -> None:
        if shared_at == NOT_SHARED:
            self.add(operation)
            write_message(self.out, message)
        else:
            self.out.append(u8(_ENQUEUE_SHARED))
            operation.write(self.out)
            write_i64_be(self.out, shared_at)
            self.has_shared = True
            self._bytes_ahead += message_length(message)
        if message.file is not None:
            self.files.append(message.file)
            self._bytes_ahead += message.file.size

    def add_history(self, operation: bytes, file: BodyFile | None) -> None:
        self.out.append(u8(_HISTORY))
        self.out.write(operation)
        if file is not None:
            self.files.append(file)
            self._bytes_ahead += file.size


def apply_operations(
    backlog: Backlog,
    data: bytes,
    files: dict[int, int],
    shared: SharedMessages | None = None,
    clock_ahead_ms: i64 = 0,
    *,
    is_catch_up: bool = False,
    histories: Histories | None = None,
) -> None:
    """Apply a leader's operations to a replica, and journal them on this node.

    `files` maps the leader's id of each body file to this node's. `clock_ahead_ms` is how far the
    leader's clock is ahead of this node's. A catch-up does not say when its messages arrived.
    """
    bodies, operation = backlog.resources.bodies, Operation()
    backlog.last_followed_ms = backlog.resources.scheduler.now_ms
    operation.arrived_ms = backlog.last_followed_ms
    if is_catch_up:
        operation.arrived_ms = UNKNOWN
    subqueue = backlog.subqueue(MAIN_SUBQUEUE)
    at: i64 = 0
    while at < len(data):
        code: i64 = data[at]
        if code == _HISTORY:
            assert histories is not None
            at = apply_operation(histories.open(backlog), data, at + 1, files)
            continue
        if code == _ENQUEUE_SHARED:
            at = operation.read(ENQUEUE, data, at + 1)
        else:
            at = operation.read(code, data, at + 1)
        if operation.key != subqueue.key:
            subqueue = backlog.subqueue(operation.key)
        if code == ENQUEUE:
            message = _read_sent_message(data, at, bodies, files)
            at += message_length(message)
            _enqueue(subqueue, operation, message, clock_ahead_ms)
        elif code == _ENQUEUE_SHARED:
            assert shared is not None
            message = shared.message_at(read_i64_be(data, at), bodies, files)
            at += 8
            _enqueue(subqueue, operation, message, clock_ahead_ms)
        elif code == REMOVE:
            remove_range(subqueue, operation.position, operation.end, operation.durable_bytes)
        else:
            # A catch-up sends counts again. If each took an index, this log would pass the
            # leader's.
            backlog.index -= 1
            set_deliveries(subqueue, operation.position, operation.deliveries)


def remove_range(subqueue: Subqueue, first: i64, end: i64, durable_bytes: i64) -> None:
    """Remove the positions from `first` up to `end` on a follower, and journal that."""
    subqueue.replay_removed(first, end, durable_bytes)
    subqueue.log_removed(first, end)


def set_deliveries(subqueue: Subqueue, position: i64, deliveries: i32) -> None:
    """Set a message's delivery count, and journal that."""
    subqueue.replay_deliveries(position, deliveries)
    subqueue.backlog.log_deliveries(subqueue, position, deliveries)


def journal_log_index(backlog: Backlog, index: i64) -> None:
    """Journal that a replica is at `index`, by a REMOVE of no positions."""
    writer = backlog.resources.writer
    backlog.index = index - 1
    writer.stop_merging()
    backlog.subqueue(MAIN_SUBQUEUE).log_removed(0, 0)
    writer.stop_merging()


def _enqueue(
    subqueue: Subqueue, operation: Operation, message: Message, clock_ahead_ms: i64
) -> None:
    deadline_ms = operation.deadline_ms
    if clock_ahead_ms:
        if subqueue.key in DEDUPLICATION_SUBQUEUES:
            message = _with_claims_shifted(message, -clock_ahead_ms)
        elif subqueue.key != WALL_CLOCK_SUBQUEUE and deadline_ms != NEVER:
            deadline_ms -= clock_ahead_ms
    subqueue.next_position = operation.position
    subqueue.push_at(
        operation.arrived_ms, message, deadline_ms, durable=True, deliveries=operation.deliveries
    )


def _with_claims_shifted(record: Message, change_ms: int) -> Message:
    """Copy a record of de-duplication keys, shifting the times at which they expire.

    A key's claim is that time if positive. A negative claim names the message that holds the key.
    """
    shifted = record.copy_with(record.address, record.properties)
    shifted.body = b"".join(
        [
            _DEDUPLICATION_KEY.pack(digest, max(claim + change_ms, 1) if claim > 0 else claim)
            for digest, claim in _DEDUPLICATION_KEY.iter_unpack(record.body)
        ]
    )
    return shifted


def _read_sent_message(data: bytes, at: i64, bodies: BodyFiles, files: dict[int, int]) -> Message:
    message = read_message(data, at, bodies)
    if message.file is not None:
        message.file = bodies.files[files[message.file.id]]
    return message
