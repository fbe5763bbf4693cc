"""Turns an encoded AMQP 1.0 message into a `Message`.

Its body is the payload, and its properties are those that a 0-9-1 consumer gets. All other bytes of
the bare message go into its hidden fields.
"""

from typing import Final, final

from librt.strings import BytesWriter, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.message.amqp10 import kept
from leveret.message.amqp10.data_sections import join_contents, load_stored_head
from leveret.message.amqp10.field_values import write_short_string
from leveret.message.amqp10.reading import (
    ABSENT,
    DecodeError,
    check,
    content,
    is_binary,
    is_string,
    read_size,
    size_width,
)
from leveret.message.amqp10.sections import SECTIONS_BYTES_MAX, Sections, section_value
from leveret.message.amqp10.to_properties import PropertyConverter
from leveret.message.amqp10.writing import patch_u32, write_byte, write_slice
from leveret.message.message import NO_ADDRESS, Message
from leveret.message.properties import NO_PROPERTIES
from leveret.message.scan_cache import slice_equals
from leveret.message.table import MalformedError

_CACHED_BYTES_MAX: Final = 1 << 10  # Longer sections seldom repeat, and every link would hold them.
_BASIC_PROPERTIES_BYTES_MAX: Final = (128 << 10) - 20  # What a 0-9-1 frame can hold.


def require_small_sections(size: i64) -> None:
    if size > SECTIONS_BYTES_MAX:
        raise DecodeError(
            f"a message may have {SECTIONS_BYTES_MAX} bytes of sections besides its body"
        )


@final
class MessageDecoder:
    """Decodes the messages of one publisher, or of one reader of a stream.

    A message that repeats the last one's sections shares its conversion.
    """

    def __init__(self, *, is_stored: bool = False, reads_address: bool = False) -> None:
        """Decode for a publisher, or with `is_stored` for a reader of a stream.

        Stored messages, and any with `reads_address`, get the exchange and key that their
        annotations name.
        """
        self._is_stored, self._reads_address = is_stored, is_stored or reads_address
        self._converter = PropertyConverter(is_stored)
        self._out = BytesWriter()
        self._sections = Sections()
        # The last message up to the size of its payload, and what was made of it.
        self._head = b""
        self._size_width: i64 = 0  # 0 if the next message cannot share the conversion.
        self._body_at: i64 = 0
        self._last = Message(NO_ADDRESS, NO_PROPERTIES, b"")
        self._has_address = False

    @property
    def sections(self) -> Sections:
        """The last message's properties section, as for its `to` and `subject`."""
        if self._sections.data is not self._head:
            self._sections.load(self._head, 0, self._body_at)
        return self._sections

    def decode(self, address: bytes, data: bytes, at: i64, end: i64) -> Message:
        """Return the scanned message for `data[at:end]`, or raise `DecodeError`."""
        width = self._size_width
        size_at = at + len(self._head)
        if (
            width != 0
            and size_at + width <= end
            and read_size(data, size_at, width) == end - size_at - width
            and slice_equals(data, at, size_at, self._head)
        ):
            last = self._last
            if self._has_address:
                address = last.address
            message = Message(address, last.properties, data[size_at + width : end])
            _copy_conversion(last, message)
            return message
        sections = self._sections
        sections.load(data, at, end)
        prefixes = footer = b""
        if sections.has_many_data_sections:
            prefixes, body = join_contents(data, sections.body_at, sections.body_end)
        else:
            body = data[sections.payload_at : sections.body_end]
        if sections.body_end < end:
            footer = data[sections.body_end : end]
        is_encoded = sections.size_width == 0 and len(body) > 0 and len(prefixes) == 0
        message = self._convert(address, at, is_encoded, prefixes, footer)
        message.body = body
        return message

    def decode_parts(
        self, address: bytes, head: bytes, prefixes: bytes, footer: bytes, *, is_encoded: bool
    ) -> Message:
        """Return a message without its body, for a payload that has been taken out as it came.

        `head` is all before the payload, with a size of 0 if the payload has one. `prefixes` are
        those of several data sections, and `is_encoded` says that the payload is encoded sections.
        """
        self._sections.load(head, 0, len(head))
        return self._convert(address, 0, is_encoded, prefixes, footer)

    def decode_stored_head(self, address: bytes, head: bytes, tail: bytes) -> Message:
        """Return a message without its body, for what `MessageEncoder` has put around a file."""
        at, prefixes = load_stored_head(self._sections, head)
        if prefixes is not None or at == len(head):
            return self._convert(address, 0, prefixes is None, prefixes or b"", tail)
        width = size_width(head[section_value(head, at, len(head))])
        head = head[: len(head) - width] + bytes(width)
        return self.decode_parts(address, head, b"", tail, is_encoded=False)

    def _convert(
        self, address: bytes, at: i64, is_encoded: bool, prefixes: bytes, footer: bytes
    ) -> Message:
        sections, converter = self._sections, self._converter
        data, width = sections.data, sections.size_width
        head_end = sections.payload_at - width
        if not self._is_stored:
            require_small_sections(head_end - at + len(prefixes) + len(footer))
        if len(footer):
            check(footer, 0, len(footer), 0)
        message = Message(address, converter.convert(sections, is_encoded), b"")
        self._has_address = False
        if self._reads_address:
            self._restore_address(message, data)
        if not (self._is_stored and self._restore_properties(message, data)):
            message.hidden_fields = self._kept_sections(message.properties, prefixes, footer)
            message.scan()
        if head_end - at <= _CACHED_BYTES_MAX and len(prefixes) + len(footer) == 0:
            self._head, self._body_at = data[at:head_end], sections.body_at - at
            self._size_width = width
            self._last.address, self._last.properties = message.address, message.properties
            _copy_conversion(message, self._last)
        else:
            self._drop_cache()
        sections.data = b"\x00"  # Not a buffer that may be large, and never `_head`.
        return message

    def _drop_cache(self) -> None:
        """Forget a message that is too large to cache, apart from its properties section."""
        sections = self._sections
        data, at = sections.data, sections.properties_at
        self._head = b""
        if at != ABSENT:
            self._head = b"\x00\x53\x73" + data[at : check(data, at, len(data), 0)]
        self._size_width, self._body_at = 0, len(self._head)
        self._converter, self._out = PropertyConverter(self._is_stored), BytesWriter()

    def _restore_address(self, message: Message, data: bytes) -> None:
        headers, out = self._converter.headers, self._out
        out.truncate(0)
        if headers.exchange_at != ABSENT or headers.routing_key_at != ABSENT:
            if not write_short_string(out, data, headers.exchange_at):
                write_byte(out, 0)
            if not write_short_string(out, data, headers.routing_key_at):
                write_byte(out, 0)
            message.address, self._has_address = out.getvalue(), True

    def _restore_properties(self, message: Message, data: bytes) -> bool:
        """Give a stored message the 0-9-1 properties that it carries. Return whether it has any."""
        at = self._converter.headers.basic_properties_at
        if at == ABSENT or not is_binary(data[at]):
            return False
        original = Message(message.address, content(data, at), b"")
        try:  # A client of the stream protocol can write anything.
            original.scan()
        except MalformedError:
            return False
        if len(original.properties) > _BASIC_PROPERTIES_BYTES_MAX:
            return False
        message.properties = original.properties
        _copy_conversion(original, message)
        return True

    def _kept_sections(self, properties: bytes, prefixes: bytes, footer: bytes) -> bytes:
        """Return the hidden fields, which `KeptSections` reads."""
        sections, converter, out = self._sections, self._converter, self._out
        flags = sections.size_width
        head_end = sections.payload_at - flags
        if flags and is_string(sections.data[head_end - 1]):
            flags |= kept.IS_TEXT
        out.truncate(0)
        out.write(b"x\x00\x00\x00\x00\x00")
        if converter.headers.has_annotations:
            flags |= kept.HAS_CHECKSUM
            write_u32_be(out, u32(converter.table_end - converter.table_at))
            checksum = kept.checksum(properties, converter.table_at, converter.table_end)
            write_u32_be(out, u32(checksum))
        if converter.headers.kept_count:
            flags |= kept.HAS_ANNOTATIONS
            write_u32_be(out, u32(4 + len(converter.headers.kept)))
            write_u32_be(out, u32(converter.headers.kept_count))
            out.write(converter.headers.kept.getvalue())
        if len(prefixes):
            flags |= kept.HAS_PREFIXES
            _write_sized(out, prefixes)
        if len(footer):
            flags |= kept.HAS_FOOTER
            _write_sized(out, footer)
        write_slice(out, sections.data, sections.bare_at, head_end)
        patch_u32(out, 1, i64(len(out)) - 5)
        out[5] = u8(flags)
        return out.getvalue()


def _copy_conversion(source: Message, target: Message) -> None:
    target.hidden_fields, target.persistent = source.hidden_fields, source.persistent
    target.priority, target.ttl_ms = source.priority, source.ttl_ms
    target.scan_flags = source.scan_flags


def _write_sized(out: BytesWriter, data: bytes) -> None:
    write_u32_be(out, u32(i64(len(data))))
    out.write(data)
