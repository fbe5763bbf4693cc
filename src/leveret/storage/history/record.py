"""The record of a message that has left its queue, as an entry of a chunk.

After the entry's length come the outcome, the number of deliveries, the message's subqueue and
position, a time, the consumer, and the message. When it left is the chunk's timestamp.
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    read_u32_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64, u8, u16, u32

from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.bodies import BodyFiles
from leveret.storage.message_codec import message_length, read_message, write_message
from leveret.storage.stream.chunk import Chunk
from leveret.storage.subqueue_keys import is_deliverable

# How a message has left. The numbers are stored, and are indexes of `OUTCOMES`.
ACKED: Final = 0
REJECTED: Final = 1
EXPIRED: Final = 2
DROPPED: Final = 3
PURGED: Final = 4
MOVED: Final = 5
OUTCOMES: Final = ("acked", "rejected", "expired", "dropped", "purged", "moved")

_SAME_CONSUMER: Final = 0xFFFF  # In place of a length: that of the chunk's previous record.
_FIELDS_BYTES: Final = 31


@final
class Place:
    """Where a message stood in its queue, and since when.

    `time_ms` is the time of day of its arrival or, in a subqueue of delayed messages, when it is
    due. It is NEVER if that is unknown.
    """

    def __init__(self, subqueue_key: i64, position: i64, time_ms: i64) -> None:
        self.subqueue_key = subqueue_key
        self.position = position
        self.time_ms = time_ms


def write_record(
    out: BytesWriter,
    message: Message,
    outcome: i64,
    deliveries: i64,
    place: Place,
    consumer: bytes | None,
) -> None:
    """Write the record of a message that has no body file. None repeats the last `consumer`."""
    length = _FIELDS_BYTES + message_length(message)
    if consumer is not None:
        length += len(consumer)
    write_u32_be(out, u32(length))
    out.append(u8(outcome))
    write_u32_be(out, u32(deliveries))
    write_i64_be(out, place.subqueue_key)
    write_i64_be(out, place.position)
    write_i64_be(out, place.time_ms)
    if consumer is None:
        write_u16_be(out, _SAME_CONSUMER)
    else:
        write_u16_be(out, u16(i64(len(consumer))))
        out.write(consumer)
    write_message(out, message)


@final
class HistoryCursor:
    """Steps through the records of one chunk, and decodes only what is asked for."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.data = chunk.data
        self.offset: i64 = chunk.first_offset - 1
        # The current record's message is `data[message_at:stop]`.
        self.message_at: i64 = 0
        self.stop: i64 = chunk.entries_at
        self._at: i64 = 0
        self._consumer_at: i64 = 0

    def advance(self) -> bool:
        """Move to the next record. Return False at the end."""
        if self.stop >= self.chunk.entries_end:
            return False
        at = self._at = self.stop + 4
        self.stop = at + i64(read_u32_be(self.data, at - 4))
        self.offset += 1
        self.message_at = at + _FIELDS_BYTES
        consumer_bytes = i64(read_u16_be(self.data, self.message_at - 2))
        if consumer_bytes != _SAME_CONSUMER:
            self._consumer_at = self.message_at
            self.message_at += consumer_bytes
        return True

    def outcome(self) -> str:
        return OUTCOMES[self.data[self._at]]

    def deliveries(self) -> i64:
        return i64(read_u32_be(self.data, self._at + 1))

    def subqueue_key(self) -> i64:
        return read_i64_be(self.data, self._at + 5)

    def position(self) -> i64:
        return read_i64_be(self.data, self._at + 13)

    def arrived_ms(self) -> int | None:
        """Return the time of day at which the message became ready, if that is known."""
        return self._time_ms() if is_deliverable(self.subqueue_key()) else None

    def due_ms(self) -> int | None:
        """Return the time of day at which the message was due, if it left while delayed."""
        return None if is_deliverable(self.subqueue_key()) else self._time_ms()

    def consumer(self) -> bytes:
        """Return the field table that describes the consumer, or nothing if there was none."""
        at = self._consumer_at
        return self.data[at : at + i64(read_u16_be(self.data, at - 2))]

    def message(self, bodies: BodyFiles) -> Message:
        """Return the message, which is not scanned. Its body file lasts while the chunk is kept."""
        message = read_message(self.data, self.message_at, bodies)
        message.file = self.chunk.file
        return message

    def _time_ms(self) -> int | None:
        time_ms = read_i64_be(self.data, self._at + 21)
        return None if time_ms == NEVER else int(time_ms)
