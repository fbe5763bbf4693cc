"""A queue's changes as they travel to its other copies.

Each is a code, a subqueue and a position, and then the other fields of that entry in the journal.
An enqueue carries its message, or its offset among those that several queues share.
"""

import struct
from typing import Final, final

from librt.strings import BytesWriter, read_i32_be, read_i64_be, write_i32_be, write_i64_be
from mypy_extensions import i32, i64, u8

from leveret.message.message import BodyFile, Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.entry import QueueEntry
from leveret.storage.journal import writer
from leveret.storage.message_codec import message_length, read_message, write_message
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import DEDUPLICATION_SUBQUEUES, WALL_CLOCK_SUBQUEUE

NOT_SHARED: Final = -1

_ENQUEUE_SHARED: Final = 128
_KEY: Final = struct.Struct(">16sq")


@final
class SharedMessages:
    """Each is read once, so that the queues of a follower share it as the leader's do."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._read: dict[int, Message] = {}

    def message_at(self, offset: i64, bodies: BodyFiles, files: dict[int, int]) -> Message:
        message = self._read.get(offset)
        if message is None:
            message = self._read[offset] = _read_sent(self.data, offset, bodies, files)
        return message


@final
class OperationWriter:
    def __init__(self) -> None:
        self.out = BytesWriter()
        self.files: list[BodyFile] = []  # That the messages name.
        self.has_shared = False
        self._bytes_ahead: i64 = 0

    def size(self) -> i64:
        """With the body files and the shared messages, which travel ahead of it."""
        return self._bytes_ahead + len(self.out)

    def enqueue(
        self,
        subqueue: i64,
        position: i64,
        deadline_ms: i64,
        deliveries: i32,
        message: Message,
        shared_at: i64 = NOT_SHARED,
    ) -> None:
        self._begin(
            writer.ENQUEUE if shared_at == NOT_SHARED else _ENQUEUE_SHARED, subqueue, position
        )
        write_i64_be(self.out, deadline_ms)
        write_i32_be(self.out, deliveries)
        if shared_at == NOT_SHARED:
            write_message(self.out, message)
        else:
            write_i64_be(self.out, shared_at)
            self.has_shared = True
            self._bytes_ahead += message_length(message)
        if message.file is not None:
            self.files.append(message.file)
            self._bytes_ahead += message.file.size

    def settle(self, subqueue: i64, first: i64, end: i64, durable_bytes: i64) -> None:
        self._begin(writer.SETTLE, subqueue, first)
        write_i64_be(self.out, end - first)
        write_i64_be(self.out, durable_bytes)

    def deliver(self, subqueue: i64, position: i64, deliveries: i32) -> None:
        self._begin(writer.DELIVER, subqueue, position)
        write_i32_be(self.out, deliveries)

    def _begin(self, code: i64, subqueue: i64, position: i64) -> None:
        self.out.append(u8(code))
        write_i64_be(self.out, subqueue)
        write_i64_be(self.out, position)


def apply_operations(
    backlog: Backlog,
    data: bytes,
    files: dict[int, int],
    shared: SharedMessages | None = None,
    clock_ahead_ms: i64 = 0,
) -> None:
    """Apply a leader's operations to a copy, and journal them on this node.

    `files` maps the leader's id of each body file to this node's. `clock_ahead_ms` is how far the
    leader's clock is ahead of this node's.
    """
    bodies, journal = backlog.store.bodies, backlog.store.writer
    backlog.last_followed_ms = backlog.store.scheduler.now_ms
    subqueue = backlog.subqueue(0)
    at: i64 = 0
    while at < len(data):
        code: i64 = data[at]
        key, position = read_i64_be(data, at + 1), read_i64_be(data, at + 9)
        if key != subqueue.key:
            subqueue = backlog.subqueue(key)
        at += 17
        if code == writer.ENQUEUE or code == _ENQUEUE_SHARED:
            deadline_ms, deliveries = read_i64_be(data, at), read_i32_be(data, at + 8)
            if code == writer.ENQUEUE:
                message = _read_sent(data, at + 12, bodies, files)
                at += 12 + message_length(message)
            else:
                assert shared is not None
                message = shared.message_at(read_i64_be(data, at + 12), bodies, files)
                at += 20
            if clock_ahead_ms:
                if key in DEDUPLICATION_SUBQUEUES:
                    message = _with_claims_moved(message, -clock_ahead_ms)
                elif key != WALL_CLOCK_SUBQUEUE and deadline_ms != NEVER:
                    deadline_ms -= clock_ahead_ms
            subqueue.next_position = position
            subqueue.push(message, deadline_ms, True, deliveries)
        elif code == writer.SETTLE:
            settle_range(
                subqueue, position, position + read_i64_be(data, at), read_i64_be(data, at + 8)
            )
            at += 16
        else:
            counted = QueueEntry(subqueue, position, 0, 0)
            counted.deliveries = read_i32_be(data, at)
            subqueue.replay_deliveries(position, counted.deliveries)
            backlog.index -= 1  # Catching up repeats counts, and must not outrun the leader.
            journal.deliver(counted)
            at += 4


def _with_claims_moved(record: Message, change_ms: int) -> Message:
    """Copy a record of de-duplication keys, shifting the times at which they lapse.

    Those times are the positive claims. A negative claim names a message.
    """
    moved = record.copy_with(record.address, record.properties)
    moved.body = b"".join(
        [
            _KEY.pack(digest, max(claim + change_ms, 1) if claim > 0 else claim)
            for digest, claim in _KEY.iter_unpack(record.body)
        ]
    )
    return moved


def _read_sent(data: bytes, at: i64, bodies: BodyFiles, files: dict[int, int]) -> Message:
    message = read_message(data, at, bodies)
    if message.file is not None:
        message.file = bodies.files[files[message.file.id]]
    return message


def settle_range(subqueue: Subqueue, first: i64, end: i64, durable_bytes: i64) -> None:
    subqueue.replay_settled(first, end, durable_bytes)
    subqueue.next_position = max(subqueue.next_position, end)  # As replay would.
    subqueue.backlog.store.writer.settle(subqueue, first, end)


def record_index(backlog: Backlog, index: i64) -> None:
    """Have the journal hold that this copy is at `index`, by an entry that settles nothing."""
    backlog.index = index - 1
    backlog.store.writer.freeze()
    backlog.store.writer.settle(backlog.subqueue(0), 0, 0)
    backlog.store.writer.freeze()
