"""Appends to a stream's log: a `Message` of any protocol, or what a stream client has sent."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.broker.stream.records import SUB_ENTRY
from leveret.message.amqp10.encoder import COUNT_IN_HEADERS, MessageEncoder
from leveret.message.amqp10.writing import write_slice
from leveret.message.lookup import header
from leveret.message.message import Message
from leveret.storage.stream.chunk import SUB_ENTRY_HEADER_BYTES, entries_wanted
from leveret.storage.stream.log import StreamLog

_FILTER_VALUE: Final = b"\x15x-stream-filter-value"
_BYTES_PER_APPEND: Final = 512 << 10
_NULL_STRING: Final = 0xFFFF  # As a length.


@final
class MessageAppender:
    """Encodes messages in AMQP 1.0, as a stream keeps them."""

    def __init__(self, log: StreamLog) -> None:
        self._log = log
        self._encoder = MessageEncoder(is_stored=True)
        self._properties = b""
        self._filter_value = b""  # The one in `_properties`.

    def append(self, message: Message) -> None:
        if message.properties is not self._properties:
            self._properties = message.properties
            value = header(message.properties, _FILTER_VALUE)
            self._filter_value = value[5:] if value[:1] in (b"S", b"x") else b""
        if message.file is None:
            self._log.append(self._encoder.encode(message), self._filter_value)
        else:
            head = self._encoder.head(message, False, COUNT_IN_HEADERS)
            self._log.append_file(head, message.file, self._encoder.tail, self._filter_value)


@final
class EntryAppender:
    """Appends the entries of one `StreamLeader.append`, less a named publisher's duplicates."""

    def __init__(self, log: StreamLog, publisher: str, has_filters: bool) -> None:
        self._log = log
        self._publisher = publisher
        self._has_filters = has_filters
        highest = log.publisher_id(publisher) if publisher else None
        self._highest_id: int = -1 if highest is None else highest
        self._entries = BytesWriter()
        self._entry_count: i64 = 0
        self._entries_max: i64 = entries_wanted(log.end_offset)
        self._record_count: i64 = 0
        self._filter_values: list[bytes] = []

    def append(self, data: bytes, at: i64, count: i64) -> i64:
        """Append `count` entries from `at`, and return how many messages that has added."""
        first_offset = self._log.end_offset
        for _ in range(count):
            id_at, value_at = at, at + 10
            at += 8
            if self._has_filters:
                size = i64(read_u16_be(data, at))
                at = value_at if size == _NULL_STRING else value_at + size
            records: i64 = 1
            if data[at] & SUB_ENTRY:
                records = i64(read_u16_be(data, at + 1))
                end = at + SUB_ENTRY_HEADER_BYTES + i64(read_u32_be(data, at + 7))
            else:
                end = at + 4 + i64(read_u32_be(data, at))
            is_full = self._entry_count == self._entries_max
            if is_full or len(self._entries) + end - at > _BYTES_PER_APPEND:
                self._flush()
            if records and (not self._publisher or self._is_new(data, id_at)):
                write_slice(self._entries, data, at, end)
                self._entry_count += 1
                self._record_count += records
                if self._has_filters:
                    self._filter_values.append(data[value_at:at])
            at = end
        self._flush()
        return self._log.end_offset - first_offset

    def _is_new(self, data: bytes, at: i64) -> bool:
        publishing_id = int(read_u32_be(data, at)) << 32 | int(read_u32_be(data, at + 4))
        if publishing_id <= self._highest_id:
            return False
        self._highest_id = publishing_id
        return True

    def _flush(self) -> None:
        if self._entry_count:
            self._log.append_entries(
                self._entries.getvalue(),
                self._entry_count,
                self._record_count,
                self._filter_values if self._has_filters else None,
                self._publisher,
                max(self._highest_id, 0),
            )
            self._entries, self._filter_values = BytesWriter(), []
            self._entry_count = self._record_count = 0
            self._entries_max = entries_wanted(self._log.end_offset)
