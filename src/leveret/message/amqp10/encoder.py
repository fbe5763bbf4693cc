"""Encodes a `Message` of any origin in AMQP 1.0, as a head and a tail around its body."""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_u32_be
from mypy_extensions import i64, u32

from leveret.message.amqp10 import codes, kept, names
from leveret.message.amqp10.annotations import AnnotationWriter
from leveret.message.amqp10.data_sections import SectionCutter
from leveret.message.amqp10.from_properties import BasicProperties
from leveret.message.amqp10.kept import KeptSections
from leveret.message.amqp10.names import is_at
from leveret.message.amqp10.reading import ABSENT, DecodeError, is_utf8
from leveret.message.amqp10.sections import Sections
from leveret.message.amqp10.writing import (
    begin_compound,
    end_compound,
    write_boolean,
    write_byte,
    write_descriptor,
    write_null,
    write_slice,
    write_ubyte,
    write_uint,
)
from leveret.message.hidden_fields import sections_offset
from leveret.message.lookup import header_offset
from leveret.message.message import DELIVERY_COUNT, Message
from leveret.message.scan_cache import slice_equals

COUNT_IN_HEADERS: Final = -1  # As a delivery count: take the header `x-delivery-count`, or else 0.

_CACHED_BYTES_MAX: Final = 1 << 10  # Longer heads seldom repeat, and every link would hold them.
_COUNT_MAX: Final = 0xFFFFFFFF
_BY_SIZE: Final = -1  # As a size's width: the head ends before the format code of a data section.
_DATA: Final = b"\x00\x53\x75"


@final
class MessageEncoder:
    """Encodes the messages for one consumer, or for one stream.

    The bare message of a 1.0 publisher is restored byte for byte, and any other is converted. A
    message that differs from the last one only in its body shares its head.
    """

    def __init__(self, *, is_stored: bool = False) -> None:
        """Encode for a consumer, or with `is_stored` for a stream, which loses no 0-9-1 field."""
        self._is_stored = is_stored
        self.tail = b""  # What follows the body of the last message: its footer, if it has one.
        # If the last message has several data sections, what a `SectionCutter` puts into its body.
        self.prefixes = b""
        self._out, self._bare = BytesWriter(), BytesWriter()
        self._basic = BasicProperties()
        self._annotations = AnnotationWriter(self._basic)
        self._kept = KeptSections()
        self._sections = Sections()
        # The last head without its payload's size, and what it was made from.
        self._head = self._address = self._properties = self._hidden = b""
        self._size_width: i64 = 0
        self._redelivered = False
        self._delivery_count: i64 = 0

    def write_head(
        self, out: BytesWriter, message: Message, redelivered: bool, delivery_count: i64
    ) -> None:
        """Write all that comes before the message's body, and set `tail` and `prefixes`."""
        if (
            not _is_same(message.properties, self._properties)
            or not _is_same(message.hidden_fields, self._hidden)
            or not _is_same(message.address, self._address)
            or redelivered != self._redelivered
            or delivery_count != self._delivery_count
        ):
            self._build(message, redelivered, delivery_count)
        out.write(self._head)
        size, width = message.size(), self._size_width
        if width == _BY_SIZE:
            width = 1 if size <= 0xFF else 4
            write_byte(out, codes.BINARY8 if width == 1 else codes.BINARY32)
        if width == 1:
            write_byte(out, size)
        elif width == 4:
            write_u32_be(out, u32(size))
        if len(self._head) > _CACHED_BYTES_MAX:
            self._drop_cache()

    def head(self, message: Message, redelivered: bool, delivery_count: i64) -> bytes:
        """Return what `write_head` writes, and set `tail` and `prefixes`."""
        out = BytesWriter()
        self.write_head(out, message, redelivered, delivery_count)
        return out.getvalue()

    def body(self, message: Message) -> bytes:
        """Return what is between the last head and its tail, for a body that is in memory."""
        if len(self.prefixes):
            return SectionCutter(self.prefixes).cut(message.body)
        return message.body

    def encode(self, message: Message) -> bytes:
        """Return the whole encoding of a message whose body is in memory."""
        out = BytesWriter()
        self.write_head(out, message, False, COUNT_IN_HEADERS)
        out.write(self.body(message))
        out.write(self.tail)
        return out.getvalue()

    def sections(self, message: Message, redelivered: bool, delivery_count: i64) -> Sections:
        """Return the sections before the body, for a filter. They last until the next call."""
        bodiless = Message(message.address, message.properties, b"")
        bodiless.hidden_fields = message.hidden_fields
        head = self.head(bodiless, redelivered, delivery_count)
        self._sections.load(head, 0, len(head))
        return self._sections

    def _build(self, message: Message, redelivered: bool, delivery_count: i64) -> None:
        out, basic, annotations = self._out, self._basic, self._annotations
        hidden = message.hidden_fields
        self._address, self._properties, self._hidden = message.address, message.properties, hidden
        self._redelivered, self._delivery_count = redelivered, delivery_count
        basic.load(message.properties)
        annotations.reset()
        at = sections_offset(hidden)
        is_kept = at < len(hidden)
        if is_kept:
            self._kept.load(hidden, at)
            annotations.add_kept(hidden, self._kept)
            self._size_width = self._kept.flags & kept.SIZE_WIDTH
            self.tail, self.prefixes = self._kept.footer, self._kept.prefixes
            if len(self.prefixes):
                self._properties = b""  # The head depends on where the body is.
                if (
                    self._is_stored and message.file is not None
                ):  # A stream shares the file as it is.
                    annotations.add_binary(names.DATA_SECTIONS, self.prefixes)
                    self.prefixes, self._size_width = b"", _BY_SIZE
        else:
            self._convert(message)
        out.truncate(0)
        if delivery_count == COUNT_IN_HEADERS and not self._is_stored:
            delivery_count = _count_in_headers(message.properties)
        self._write_header(not redelivered and not annotations.has_deaths, delivery_count)
        annotations.write_section(out, message.address)
        if is_kept:
            write_slice(out, hidden, self._kept.bare_at, len(hidden))
            if self._size_width == _BY_SIZE:
                out.write(_DATA)
        else:
            out.write(self._bare.getvalue())
        self._head = out.getvalue()

    def _convert(self, message: Message) -> None:
        """Collect the annotations and the bare message for 0-9-1 properties."""
        bare, basic, annotations = self._bare, self._basic, self._annotations
        self.tail = self.prefixes = b""
        annotations.add_headers()
        bare.truncate(0)
        basic.write_properties(bare)
        basic.write_application_properties(bare, self._is_stored)
        is_typed = basic.type_at != ABSENT and is_at(basic.data, basic.type_at, names.ENCODED_TYPE)
        if is_typed or annotations.is_utf8:
            self._properties = b""  # The head depends on the body, so the next cannot share it.
        if is_typed and self._is_encoded(message.body):
            self._size_width = 0
        else:
            annotations.add_type()
            self._begin_body(message)
        if self._is_stored and not basic.is_exact:
            annotations.add_binary(names.BASIC_PROPERTIES, basic.data)

    def _begin_body(self, message: Message) -> None:
        body = message.body
        if self._annotations.is_utf8 and message.file is None and is_utf8(body, 0, len(body)):
            write_descriptor(self._bare, codes.AMQP_VALUE)
            write_byte(self._bare, codes.STRING32)
            self._size_width = 4
        else:
            self._bare.write(_DATA)
            self._size_width = _BY_SIZE

    def _is_encoded(self, body: bytes) -> bool:
        """Return whether a body that claims to be encoded sections can be sent as such."""
        sections = Sections()
        try:
            sections.load(body, 0, len(body))
        except DecodeError:
            return False
        if sections.body_at != 0 or sections.body_end == 0:
            return False  # It must not bring properties, such as a user-id that nobody checked.
        is_unwrapped = sections.size_width != 0 or sections.has_many_data_sections
        return not self._is_stored or (sections.body_end == len(body) and not is_unwrapped)

    def _write_header(self, is_first: bool, delivery_count: i64) -> None:
        out, basic = self._out, self._basic
        write_descriptor(out, codes.HEADER)
        start = begin_compound(out, codes.LIST8)
        if basic.delivery_mode == ABSENT and self._is_stored:
            write_null(out)
        else:
            write_boolean(out, basic.delivery_mode == 2)
        if basic.priority == ABSENT:
            write_null(out)
        else:
            write_ubyte(out, basic.priority)
        if basic.ttl_ms == ABSENT:
            write_null(out)
        else:
            write_uint(out, basic.ttl_ms)
        if self._is_stored:
            end_compound(out, start, 3)
            return
        write_boolean(out, is_first and delivery_count == 0)
        write_uint(out, min(delivery_count, i64(_COUNT_MAX)))
        end_compound(out, start, 5)

    def _drop_cache(self) -> None:
        """Forget the last head, and free the buffers that it has made large."""
        self._head = self._properties = self._hidden = b""
        self._out, self._bare = BytesWriter(), BytesWriter()
        self._basic = BasicProperties()
        self._annotations = AnnotationWriter(self._basic)


def _count_in_headers(properties: bytes) -> i64:
    at = header_offset(properties, DELIVERY_COUNT)
    if at and properties[at] == ord("l"):
        return max(read_i64_be(properties, at + 1), i64(0))
    return 0


def _is_same(first: bytes, second: bytes) -> bool:
    return first is second or slice_equals(first, 0, len(first), second)
