"""Finds a message's 0-9-1 properties, and writes the 1.0 sections that say the same."""

from typing import Final, final
from urllib.parse import quote_from_bytes

from librt.strings import BytesWriter, read_i64_be, read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.message import properties as basic
from leveret.message.amqp10 import codes, names
from leveret.message.amqp10.field_values import (
    SECONDS_MAX,
    TTL_MS_MAX,
    UUID_PREFIX,
    UUID_TEXT_BYTES,
    write_short_text,
    write_text,
    write_value,
)
from leveret.message.amqp10.names import is_annotation, is_at
from leveret.message.amqp10.reading import ABSENT
from leveret.message.amqp10.writing import (
    begin_compound,
    end_compound,
    write_byte,
    write_descriptor,
    write_null,
    write_size,
    write_slice,
    write_string,
    write_timestamp,
)
from leveret.message.message import GROUP_ID
from leveret.message.table import skip_value

_EXACT_BYTES_MAX: Final = 64 << 10  # The way back leaves headers out of much longer properties.
_UNRESERVED: Final = bytes(
    quote_from_bytes(bytes([byte]), safe="").encode() == bytes([byte]) for byte in range(256)
)
_HEX_VALUES: Final = bytes(b"0123456789abcdef".find(byte) & 0xFF for byte in range(256))


@final
class BasicProperties:
    """Where each property of one message is. An object can be reused for the next."""

    def __init__(self) -> None:
        self.data = b""
        self._flags: i64 = 0
        self._at: i64 = 0
        self.is_exact = True  # What has been written converts back to the same properties.
        self.table_at: i64 = 0
        self.table_end: i64 = 0
        self.delivery_mode: i64 = ABSENT
        self.priority: i64 = ABSENT
        self.ttl_ms: i64 = ABSENT
        # The offsets of the other properties.
        self.type_at: i64 = ABSENT
        self._content_type: i64 = ABSENT
        self._content_encoding: i64 = ABSENT
        self._correlation_id: i64 = ABSENT
        self._reply_to: i64 = ABSENT
        self._message_id: i64 = ABSENT
        self._timestamp: i64 = ABSENT
        self._user_id: i64 = ABSENT
        self._app_id: i64 = ABSENT
        # The offsets of the values of those headers that become fields of the properties section.
        self._subject_header: i64 = ABSENT
        self._group_header: i64 = ABSENT
        self._message_id_header: i64 = ABSENT
        self._correlation_header: i64 = ABSENT
        self._topic_header: i64 = ABSENT
        # The fields of the properties section that have been written, with the nulls among them.
        self._count: i64 = 0

    def load(self, data: bytes) -> None:
        """Find the properties in `data`, which has passed a scan."""
        self.data, self._flags, self._at = data, i64(read_u16_be(data, 0)), 2
        self.is_exact = len(data) <= _EXACT_BYTES_MAX
        self._content_type = self._next_text(basic.CONTENT_TYPE)
        self._content_encoding = self._next_text(basic.CONTENT_ENCODING)
        self.table_at = self.table_end = 0
        if self._next(basic.HEADERS, 4) != ABSENT:
            self.table_at = self._at
            self._at += i64(read_u32_be(data, self._at - 4))
            self.table_end = self._at
        self.delivery_mode = self._next_byte(basic.DELIVERY_MODE)
        self.priority = self._next_byte(basic.PRIORITY)
        self._correlation_id = self._next_text(basic.CORRELATION_ID)
        self._reply_to = self._next_text(basic.REPLY_TO)
        self.ttl_ms = self._parse_ttl(self._next_text(basic.EXPIRATION))
        self._message_id = self._next_text(basic.MESSAGE_ID)
        self._timestamp = self._next(basic.TIMESTAMP, 8)
        self.type_at = self._next_text(basic.TYPE)
        self._user_id = self._next_text(basic.USER_ID)
        self._app_id = self._next_text(basic.APP_ID)
        if self._at < len(data) or self.delivery_mode == 0 or self.delivery_mode > 2:
            self.is_exact = False
        self._subject_header = self._group_header = self._topic_header = ABSENT
        self._message_id_header = self._correlation_header = ABSENT

    def _next(self, number: i64, size: i64) -> i64:
        if not self._flags & (0x8000 >> number):
            return ABSENT
        self._at += size
        return self._at - size

    def _next_byte(self, number: i64) -> i64:
        if self._next(number, 1) == ABSENT:
            return ABSENT
        return i64(self.data[self._at - 1])

    def _next_text(self, number: i64) -> i64:
        at = self._next(number, 1)
        if at != ABSENT:
            self._at += self.data[at]
        return at

    def _parse_ttl(self, at: i64) -> i64:
        if at == ABSENT:
            return ABSENT
        data, first, end = self.data, at + 1, self._at
        ttl_ms: i64 = 0
        if first == end or data[first] == ord("+") or (data[first] == ord("0") and data[at] > 1):
            self.is_exact = False
        for index in range(first, end):
            digit: i64 = data[index] - ord("0")
            if 0 <= digit <= 9:
                ttl_ms = 10 * ttl_ms + digit
            if digit < 0 or digit > 9 or ttl_ms > TTL_MS_MAX:
                self.is_exact = False
                ttl_ms = min(ttl_ms, i64(TTL_MS_MAX))
        return ttl_ms

    def take_header(self, name_at: i64, at: i64) -> bool:
        """Note a header that a field of the properties section stands for. Return if it is one."""
        data = self.data
        is_text = data[at] == ord("S")
        has_bytes = is_text or data[at] == ord("x")
        if is_at(data, name_at, names.SUBJECT) and is_text:
            self._subject_header = at
        elif is_at(data, name_at, GROUP_ID) and is_text:
            self._group_header = at
        elif is_at(data, name_at, names.MESSAGE_ID) and has_bytes and self._message_id == ABSENT:
            self._message_id_header = at
        elif is_at(data, name_at, names.CORRELATION_ID) and has_bytes:
            self._correlation_header = at
            if self._correlation_id != ABSENT:
                return False
        elif is_at(data, name_at, names.RESPONSE_TOPIC) and is_text and self._reply_to == ABSENT:
            self._topic_header = at
        else:
            return False
        self.is_exact = False
        return True

    def write_properties(self, out: BytesWriter) -> None:
        """Write the properties section, if it has a field. `take_header` has seen the headers."""
        section_at = i64(len(out))
        write_descriptor(out, codes.PROPERTIES)
        start = begin_compound(out, codes.LIST32)
        self._count = 0
        self._write_id(out, 0, self._message_id, self._message_id_header)
        if self._user_id != ABSENT:
            self._begin_field(out, 1)
            write_byte(out, codes.BINARY8)
            write_slice(out, self.data, self._user_id, self._user_id + 1 + self.data[self._user_id])
            self.is_exact = self.is_exact and self.data[self._user_id] != 0
        self._write_header_text(out, 3, self._subject_header)
        self._write_reply_to(out)
        self._write_id(out, 5, self._correlation_id, self._correlation_header)
        self._write_text(out, 6, codes.SYMBOL8, self._content_type)
        self._write_text(out, 7, codes.SYMBOL8, self._content_encoding)
        if self._timestamp != ABSENT:
            seconds = read_i64_be(self.data, self._timestamp)
            if 0 <= seconds <= SECONDS_MAX:
                self._begin_field(out, 9)
                write_timestamp(out, 1000 * seconds)
            else:
                self.is_exact = False
        if not self._write_header_text(out, 10, self._group_header):
            self._write_text(out, 10, codes.STRING8, self._app_id)
        if self._count:
            end_compound(out, start, self._count)
        else:
            out.truncate(section_at)

    def _begin_field(self, out: BytesWriter, index: i64) -> None:
        while self._count < index:
            write_null(out)
            self._count += 1
        self._count += 1

    def _write_text(self, out: BytesWriter, index: i64, code: i64, at: i64) -> None:
        if at != ABSENT:
            self._begin_field(out, index)
            if not write_short_text(out, code, self.data, at):
                write_null(out)
                self.is_exact = False

    def _header_bytes(self, at: i64) -> bytes:
        return self.data[at + 5 : at + 5 + i64(read_u32_be(self.data, at + 1))]

    def _write_header_text(self, out: BytesWriter, index: i64, at: i64) -> bool:
        if at == ABSENT:
            return False
        self._begin_field(out, index)
        write_string(out, self._header_bytes(at).decode(errors="replace").encode())
        return True

    def _write_id(self, out: BytesWriter, index: i64, at: i64, header_at: i64) -> None:
        data = self.data
        if at != ABSENT:
            self._begin_field(out, index)
            is_uuid = data[at] == UUID_TEXT_BYTES and _write_uuid(out, data, at + 1)
            if not is_uuid and not write_text(out, data, at + 1, at + 1 + data[at]):
                self.is_exact = False
        elif header_at != ABSENT:
            self._begin_field(out, index)
            write_value(out, data, header_at, skip_value(data, header_at, len(data), 1), 0)

    def _write_reply_to(self, out: BytesWriter) -> None:
        data, at = self.data, self._reply_to
        if at != ABSENT:
            self._begin_field(out, 4)
            _write_address(out, names.QUEUE_ADDRESS, data[at + 1 : at + 1 + data[at]])
        elif self._topic_header != ABSENT:
            self._begin_field(out, 4)
            _write_address(out, names.TOPIC_ADDRESS, self._header_bytes(self._topic_header))

    def write_application_properties(self, out: BytesWriter, keeps_empty: bool) -> None:
        """Write the headers that are no annotations. 1.0 allows no table or array among them."""
        data, at, end = self.data, self.table_at, self.table_end
        if at == 0:
            return
        section_at = i64(len(out))
        write_descriptor(out, codes.APPLICATION_PROPERTIES)
        start = begin_compound(out, codes.MAP32)
        count: i64 = 0
        while at < end:
            value_at = at + 1 + data[at]
            stop = skip_value(data, value_at, end, 1)
            is_simple = data[value_at] != ord("A") and data[value_at] != ord("F")
            if is_annotation(data, at):
                pass
            elif is_simple and write_short_text(out, codes.STRING8, data, at):
                count += 2
                if not write_value(out, data, value_at, stop, 0) or is_at(data, at, names.BCC):
                    self.is_exact = False
            else:
                self.is_exact = False
            at = stop
        if count or (keeps_empty and self.table_at == end):
            end_compound(out, start, count)
        else:
            out.truncate(section_at)


def _write_uuid(out: BytesWriter, data: bytes, at: i64) -> bool:
    """Write the URN at `at` as a uuid, if it is one in lower case."""
    if not is_at(data, at, UUID_PREFIX):
        return False
    start = i64(len(out))
    write_byte(out, codes.UUID)
    at += len(UUID_PREFIX)
    is_valid = True
    for index in range(i64(16)):
        if 4 <= index <= 10 and not index & 1:
            is_valid = is_valid and data[at] == ord("-")
            at += 1
        high: i64 = _HEX_VALUES[data[at]]
        low: i64 = _HEX_VALUES[data[at + 1]]
        is_valid = is_valid and high | low < 16
        write_byte(out, high << 4 | low)
        at += 2
    if not is_valid:
        out.truncate(start)
    return is_valid


def _write_address(out: BytesWriter, prefix: bytes, name: bytes) -> None:
    for index in range(i64(len(name))):
        if not _UNRESERVED[name[index]]:
            name = quote_from_bytes(name, safe="").encode()
            break
    write_size(out, codes.STRING8, len(prefix) + len(name))
    out.write(prefix)
    out.write(name)
