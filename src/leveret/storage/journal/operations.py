"""The operations that the journal records, and their encoding.

An operation on a subqueue names a message by subqueue key and position, never by where it is
stored. So it means the same on every replica, and the journal and replication share `Operation`.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i32_be, read_i64_be, write_i32_be, write_i64_be
from mypy_extensions import i32, i64

from leveret.message.message import Message
from leveret.storage.bodies import BodyFiles
from leveret.storage.message_codec import message_length, read_message, read_sized

DEFINE: Final = 1  # Fields: key, value.
UNDEFINE: Final = 2  # Fields: key.
MESSAGE: Final = 3  # The message for the ENQUEUE operations that follow in the same batch.
DROP: Final = 4  # Fields: queue id.
# In the journal, these three have the queue's id and its log index before the `Operation`.
ENQUEUE: Final = 5
REMOVE: Final = 6
DELIVER: Final = 7
ARRIVAL: Final = 8  # Fields: when the messages of the following ENQUEUE operations arrived.
STREAM: Final = 9  # Fields: log id, and a change as `stream/changes.py` describes it.


@final
class Operation:
    """A change to one subqueue. One object is reused, so that a change allocates nothing."""

    def __init__(self) -> None:
        self.code: i64 = 0
        self.key: i64 = 0
        self.position: i64 = 0
        self.deadline_ms: i64 = 0
        self.deliveries: i32 = 0
        self.end: i64 = 0
        self.durable_bytes: i64 = 0
        self.arrived_ms: i64 = 0  # Not encoded with the rest: the journal has ARRIVAL for it.

    def set_enqueue(self, key: i64, position: i64, deadline_ms: i64, deliveries: i32) -> None:
        """Describe a new message. The message itself is encoded separately."""
        self.code, self.key, self.position = ENQUEUE, key, position
        self.deadline_ms, self.deliveries = deadline_ms, deliveries

    def set_removal(self, key: i64, first: i64, end: i64, durable_bytes: i64) -> None:
        """Describe the removal of a range of positions, which leaves `durable_bytes` of bodies."""
        self.code, self.key, self.position = REMOVE, key, first
        self.end, self.durable_bytes = end, durable_bytes

    def set_deliver(self, key: i64, position: i64, deliveries: i32) -> None:
        """Describe a message's new delivery count."""
        self.code, self.key, self.position = DELIVER, key, position
        self.deliveries = deliveries

    def write(self, out: BytesWriter) -> None:
        """Encode the fields. The caller writes the code."""
        write_i64_be(out, self.key)
        write_i64_be(out, self.position)
        if self.code == ENQUEUE:
            write_i64_be(out, self.deadline_ms)
            write_i32_be(out, self.deliveries)
        elif self.code == REMOVE:
            write_i64_be(out, self.end - self.position)
            write_i64_be(out, self.durable_bytes)
        else:
            write_i32_be(out, self.deliveries)

    def rewrite_removal(self, out: BytesWriter, first: i64) -> None:
        """Extend the REMOVE from `first`, with which `out` ends, to the end of this one."""
        out.truncate(len(out) - 16)
        write_i64_be(out, self.end - first)
        write_i64_be(out, self.durable_bytes)

    def read(self, code: i64, data: bytes, at: i64) -> i64:
        """Decode the fields at `at`, and return the offset after them."""
        key, position = read_i64_be(data, at), read_i64_be(data, at + 8)
        if code == ENQUEUE:
            self.set_enqueue(key, position, read_i64_be(data, at + 16), read_i32_be(data, at + 24))
            return at + 28
        if code == REMOVE:
            end = position + read_i64_be(data, at + 16)
            self.set_removal(key, position, end, read_i64_be(data, at + 24))
            return at + 32
        if code == DELIVER:
            self.set_deliver(key, position, read_i32_be(data, at + 16))
            return at + 20
        raise ValueError(f"unknown operation {code}")


@final
class OperationCursor:
    """Decodes the operations of one journal batch. `code` says which other fields are current."""

    def __init__(self, batch: bytes, bodies: BodyFiles) -> None:
        self._batch = batch
        self._bodies = bodies
        self._at: i64 = 0
        self.code: i64 = 0
        self.definition_key = ""
        self.definition_value: bytes | None = None  # None for UNDEFINE.
        self.message: Message | None = None  # From the latest MESSAGE.
        self.queue_id: i64 = 0
        self.index: i64 = 0
        self.stream_change = b""
        self.operation = Operation()

    def advance(self) -> bool:
        """Move to the next operation. Return False at the end of the batch."""
        batch, at = self._batch, self._at + 1
        if self._at > len(batch):
            raise ValueError("its last operation is cut short")
        if self._at == len(batch):
            return False
        code: i64 = batch[self._at]
        self.code = code
        if code == MESSAGE:
            message = read_message(batch, at, self._bodies)
            self.message, self._at = message, at + message_length(message)
        elif code in (DEFINE, UNDEFINE):
            key = read_sized(batch, at)
            self.definition_key, self.definition_value = key.decode(), None
            self._at = at + 4 + len(key)
            if code == DEFINE:
                value = read_sized(batch, self._at)
                self.definition_value = value
                self._at += 4 + len(value)
        elif code == ARRIVAL:
            self.operation.arrived_ms, self._at = read_i64_be(batch, at), at + 8
        elif code == STREAM:
            self.queue_id, self.stream_change = read_i64_be(batch, at), read_sized(batch, at + 8)
            self._at = at + 12 + len(self.stream_change)
        elif code == DROP:
            self.queue_id, self._at = read_i64_be(batch, at), at + 8
        else:
            self.queue_id, self.index = read_i64_be(batch, at), read_i64_be(batch, at + 8)
            self._at = self.operation.read(code, batch, at + 16)
        return True
