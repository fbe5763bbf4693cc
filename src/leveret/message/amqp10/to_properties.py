"""Builds the 0-9-1 properties of an AMQP 1.0 message, by which the broker handles it."""

from typing import final
from urllib.parse import unquote_to_bytes

from librt.strings import BytesWriter, write_i64_be, write_u16_be, write_u32_be
from mypy_extensions import i64, u8

from leveret.message import properties as basic
from leveret.message.amqp10 import codes, names
from leveret.message.amqp10.field_values import UUID_TEXT_BYTES, write_short_string, write_uuid_text
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.names import is_at
from leveret.message.amqp10.reading import (
    ABSENT,
    DecodeError,
    check,
    content,
    content_end,
    content_start,
    has_content,
    is_integer,
    is_string,
    is_symbol,
    read_boolean,
    read_integer,
)
from leveret.message.amqp10.sections import Sections
from leveret.message.amqp10.to_headers import HeaderTable
from leveret.message.amqp10.writing import patch_u32, write_byte
from leveret.message.message import GROUP_ID
from leveret.message.properties import SHORT_BYTES_MAX
from leveret.message.table import long_string


@final
class PropertyConverter:
    """Checks the sections before a body, and converts them. An object serves many messages."""

    def __init__(self, is_stored: bool) -> None:
        self._is_stored = is_stored
        self._out = BytesWriter()
        self._fields = FieldReader()
        self._flags: i64 = 0
        self.headers = HeaderTable(self._out, is_stored)
        # Where the header table is in the last result.
        self.table_at: i64 = 0
        self.table_end: i64 = 0

    def convert(self, sections: Sections, is_encoded: bool) -> bytes:
        """Return the properties. `is_encoded` says that the payload is encoded sections."""
        data, out, fields, headers = sections.data, self._out, self._fields, self.headers
        out.truncate(0)
        write_u16_be(out, 0)
        self._flags = 0
        self._open(data, sections.properties_at)
        message_id, user_id = fields.next(), fields.next()
        fields.next()  # `to`
        subject, reply_to, correlation_id = fields.next(), fields.next(), fields.next()
        self._set_if(basic.CONTENT_TYPE, write_short_string(out, data, fields.next()))
        self._set_if(basic.CONTENT_ENCODING, write_short_string(out, data, fields.next()))
        fields.next()  # `absolute-expiry-time`
        creation_time, group_id = fields.next(), fields.next()

        self._begin_headers(sections)
        headers.add(names.SUBJECT, data, subject)
        if group_id != ABSENT and not self._is_stored:
            headers.add(GROUP_ID, data, group_id)
        if not _is_short_id(data, message_id):
            headers.add(names.MESSAGE_ID, data, message_id)
        if not _is_short_id(data, correlation_id):
            headers.add(names.CORRELATION_ID, data, correlation_id)
        if _is_address(data, reply_to, names.TOPIC_ADDRESS):
            key = unquote_to_bytes(content(data, reply_to)[len(names.TOPIC_ADDRESS) :])
            headers.add_encoded(names.RESPONSE_TOPIC, b"S" + long_string(key))
        self._end_headers(sections)

        ttl_ms = self._write_header_fields(data, sections.header_at)
        self._set_if(basic.CORRELATION_ID, _write_id(out, data, correlation_id))
        self._set_if(basic.REPLY_TO, _write_reply_to(out, data, reply_to))
        if ttl_ms >= 0:
            self._set_if(basic.EXPIRATION, _write_digits(out, ttl_ms))
        self._set_if(basic.MESSAGE_ID, _write_id(out, data, message_id))
        self._set_if(basic.TIMESTAMP, _write_seconds(out, data, creation_time))
        if is_encoded:
            out.write(names.ENCODED_TYPE)
        self._set_if(basic.TYPE, is_encoded or write_short_string(out, data, headers.type_at))
        self._set_if(basic.USER_ID, _write_user_id(out, data, user_id))
        self._set_if(basic.APP_ID, write_short_string(out, data, group_id))
        out[0], out[1] = u8(self._flags >> 8), u8(self._flags & 0xFF)
        fields.data = b""  # It may be a large buffer.
        return out.getvalue()

    def _set_if(self, number: i64, is_written: bool) -> None:
        if is_written:
            self._flags |= 0x8000 >> number

    def _open(self, data: bytes, at: i64) -> None:
        if at == ABSENT:
            self._fields.remaining = 0
        else:
            self._fields.open_list(data, at, check(data, at, len(data), 0))

    def _begin_headers(self, sections: Sections) -> None:
        data, headers = sections.data, self.headers
        write_u32_be(self._out, 0)
        self.table_at = len(self._out)
        headers.reset()
        if sections.application_properties_at != ABSENT:
            check(data, sections.application_properties_at, len(data), 0)
            headers.add_application_properties(data, sections.application_properties_at)
        if sections.annotations_at != ABSENT:
            check(data, sections.annotations_at, len(data), 0)
            headers.add_annotations(data, sections.annotations_at)

    def _end_headers(self, sections: Sections) -> None:
        self.table_end = len(self._out)
        # A stream has an empty table as empty application properties.
        is_wanted = self._is_stored and sections.application_properties_at != ABSENT
        if self.table_end > self.table_at or is_wanted:
            patch_u32(self._out, self.table_at - 4, self.table_end - self.table_at)
            self._set_if(basic.HEADERS, True)
        else:
            self._out.truncate(self.table_at - 4)

    def _write_header_fields(self, data: bytes, at: i64) -> i64:
        """Write the delivery mode and the priority. Return the time to live, or -1."""
        self._open(data, at)
        durable = self._fields.next()
        if durable != ABSENT:
            write_byte(self._out, 2 if read_boolean(data, durable) else 1)
            self._set_if(basic.DELIVERY_MODE, True)
        priority = self._fields.unsigned(-1, 0xFF)
        if priority >= 0:
            write_byte(self._out, priority)
            self._set_if(basic.PRIORITY, True)
        return self._fields.unsigned(-1, 0xFFFFFFFF)


def _is_short_id(data: bytes, at: i64) -> bool:
    if at == ABSENT:
        return False
    code: i64 = data[at]
    if is_string(code) or is_symbol(code):
        return content_end(data, at) - content_start(data, at) <= SHORT_BYTES_MAX
    return code == codes.UUID or is_integer(code)


def _write_id(out: BytesWriter, data: bytes, at: i64) -> bool:
    if not _is_short_id(data, at):
        return False
    code: i64 = data[at]
    if code == codes.UUID:
        write_byte(out, UUID_TEXT_BYTES)
        write_uuid_text(out, data, at + 1)
        return True
    if not is_integer(code):
        return write_short_string(out, data, at)
    number = read_integer(data, at)
    if number < 0:
        return _write_short(out, b"%d" % int(number))
    if code == codes.ULONG and data[at + 1] >= 0x80:
        return _write_short(out, b"%d" % int.from_bytes(data[at + 1 : at + 9], "big"))
    return _write_digits(out, number)


def _write_digits(out: BytesWriter, number: i64) -> bool:
    """Write a number that is not negative as a short string."""
    start = i64(len(out))
    write_u16_be(out, 0)
    rest = number
    while rest >= 10:
        rest //= 10
        write_byte(out, 0)
    at = i64(len(out)) - 1
    out[start] = u8(at - start)
    while at > start:
        out[at] = u8(ord("0") + number % 10)
        number //= 10
        at -= 1
    return True


def _write_short(out: BytesWriter, text: bytes) -> bool:
    if len(text) > SHORT_BYTES_MAX:
        return False
    write_byte(out, len(text))
    out.write(text)
    return True


def _is_address(data: bytes, at: i64, prefix: bytes) -> bool:
    if at == ABSENT or not has_content(data[at]):
        return False
    start = content_start(data, at)
    return content_end(data, at) - start >= len(prefix) and is_at(data, start, prefix)


def _write_reply_to(out: BytesWriter, data: bytes, at: i64) -> bool:
    if not _is_address(data, at, names.QUEUE_ADDRESS):
        return write_short_string(out, data, at)
    name = data[content_start(data, at) + len(names.QUEUE_ADDRESS) : content_end(data, at)]
    return _write_short(out, unquote_to_bytes(name) if ord("%") in name else name)


def _write_seconds(out: BytesWriter, data: bytes, at: i64) -> bool:
    if at == ABSENT or data[at] != codes.TIMESTAMP or data[at + 1] >= 0x80:
        return False
    write_i64_be(out, read_integer(data, at) // 1000)
    return True


def _write_user_id(out: BytesWriter, data: bytes, at: i64) -> bool:
    """Write the user id. One that the broker could not check must not reach a consumer."""
    if at == ABSENT or (has_content(data[at]) and content_start(data, at) == content_end(data, at)):
        return False
    if not write_short_string(out, data, at):
        raise DecodeError(f"a user-id must be a binary of up to {SHORT_BYTES_MAX} bytes")
    return True
