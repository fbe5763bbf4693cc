"""The format of a segment file: a label, then checksummed blocks of records by position."""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i32_be,
    read_i64_be,
    read_u32_be,
    write_i32_be,
    write_i64_be,
    write_u32_be,
)
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u32
from zlib_ng.zlib_ng import crc32

from leveret.message.message import Message
from leveret.storage.bodies import BodyFiles
from leveret.storage.entry import QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.layout import SEGMENTS, file_name
from leveret.storage.message_codec import (
    message_length,
    read_body_size,
    read_inline_size,
    read_message,
    write_message,
)

LABEL_BYTES: Final = 20  # Queue id, subqueue key and a CRC-32. Only a check or repair reads it.
BLOCK_HEADER_BYTES: Final = 8  # Length, and a CRC-32 seeded with the file's id and the offset.
MESSAGE_AT: Final = 24  # After the record's length, position, deadline and deliveries.


def _checksum(file_id: i64, offset: i64, records: bytes) -> i64:
    return crc32(records, (file_id + offset) & 0xFFFFFFFF)


def segment_label(file_id: i64, queue_id: i64, key: i64) -> bytes:
    out = BytesWriter()
    write_i64_be(out, queue_id)
    write_i64_be(out, key)
    write_u32_be(out, u32(_checksum(file_id, 0, out.getvalue())))
    return out.getvalue()


def read_label(file_id: i64, data: bytes) -> tuple[int, int] | None:
    """Return the queue id and subqueue key at the start of a file, or None if they are damaged."""
    if len(data) < LABEL_BYTES:
        return None
    queue_id, key = read_i64_be(data, 0), read_i64_be(data, 8)
    if data[:LABEL_BYTES] != segment_label(file_id, queue_id, key):
        return None
    return int(queue_id), int(key)


@final
class BlockWriter:
    """Encodes records that will be written to a file at `offset`. At 0, the label comes first."""

    def __init__(
        self, file_id: i64, offset: i64, block_bytes: i64, queue_id: i64, key: i64
    ) -> None:
        self.file_id = file_id
        self.offset = offset
        self._block_bytes = block_bytes
        self._out = BytesWriter()
        if not offset:
            self._out.write(segment_label(file_id, queue_id, key))
        self._block = BytesWriter()
        # The first position and the offset of each block.
        self.block_positions = vec[i64]()
        self.block_offsets = vec[i64]()
        self.records: i64 = 0
        self.inline_bytes: i64 = 0

    def end(self) -> i64:
        """Return about how long the file will be with the records so far."""
        return self.offset + len(self._out) + len(self._block)

    def add(self, entry: QueueEntry, message: Message) -> None:
        block = self._begin_record(entry.position, len(message.body))
        write_u32_be(block, u32(MESSAGE_AT + message_length(message)))
        write_i64_be(block, entry.position)
        write_i64_be(block, entry.deadline_ms)
        write_i32_be(block, entry.deliveries)
        write_message(block, message)

    def copy(self, source: "RecordCursor") -> None:
        """Add the cursor's current record without decoding it."""
        size = read_inline_size(source.block, source.at + MESSAGE_AT)
        self._begin_record(source.position, size).write(source.block[source.at : source.stop])

    def finish(self) -> bytes:
        self._end_block()
        return self._out.getvalue()

    def _begin_record(self, position: i64, inline_size: i64) -> BytesWriter:
        if len(self._block) >= self._block_bytes:
            self._end_block()
        if not len(self._block):
            self.block_positions = append(self.block_positions, position)
            self.block_offsets = append(self.block_offsets, self.offset + len(self._out))
        self.records += 1
        self.inline_bytes += inline_size
        return self._block

    def _end_block(self) -> None:
        records = self._block.getvalue()
        if records:
            checksum = _checksum(self.file_id, self.offset + len(self._out), records)
            write_u32_be(self._out, u32(i64(len(records))))
            write_u32_be(self._out, u32(checksum))
            self._out.write(records)
            self._block.truncate(0)


@final
class RecordCursor:
    """Steps through the records in `data`: `length` bytes of whole blocks, read from `offset`."""

    def __init__(self, file_id: i64, offset: i64, length: i64, data: bytes) -> None:
        self._file_id = file_id
        self._offset = offset
        self._length = length
        self._data = data
        self._next_block: i64 = 0
        # The current record is `block[at:stop]`.
        self.block = b""
        self.at: i64 = 0
        self.stop: i64 = 0
        self.position: i64 = -1

    def advance(self) -> bool:
        """Move to the next record. Return False at the end, and raise at a damaged block."""
        if self.stop == len(self.block):
            if self._next_block >= self._length:
                return False
            self._open_block()
        self.at = self.stop
        self.stop += i64(read_u32_be(self.block, self.at))
        self.position = read_i64_be(self.block, self.at + 4)
        return True

    def advance_to(self, needle: bytes) -> bool:
        """Like `advance`, but pass over the records in which these bytes do not begin."""
        while self.advance():
            if not len(needle):
                return True
            found_at: i64 = self.block.find(needle, self.at)
            if found_at >= 0:
                while self.stop <= found_at:
                    self.advance()
                return True
            self.stop = len(self.block)
        return False

    def deadline_ms(self) -> i64:
        return read_i64_be(self.block, self.at + 12)

    def deliveries(self) -> i32:
        return read_i32_be(self.block, self.at + 20)

    def body_size(self) -> i64:
        return read_body_size(self.block, self.at + MESSAGE_AT)

    def message(self, bodies: BodyFiles) -> Message:
        return read_message(self.block, self.at + MESSAGE_AT, bodies)

    def _open_block(self) -> None:
        data, at = self._data, self._next_block
        start = at + BLOCK_HEADER_BYTES
        if start <= len(data):
            stop = start + i64(read_u32_be(data, at))
            block = data[start:stop] if stop <= len(data) else b""
            expected = i64(read_u32_be(data, at + 4))
            if block and _checksum(self._file_id, self._offset + at, block) == expected:
                self.block, self.stop, self._next_block = block, 0, start + len(block)
                return
        problem = "a block fails its checksum" if len(data) == self._length else "it is cut short"
        raise DamageError(file_name(SEGMENTS, self._file_id), self._offset + at, problem)
