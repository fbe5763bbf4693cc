"""Reads single fields of a message, as an AMQP 1.0 consumer would see them.

The values are those of `expression.py`. One of another type, such as a list, reads as NULL, and so
does one that is malformed: a stream stores whatever its clients send.
"""

from decimal import Decimal
from typing import Final, final
from uuid import UUID

from mypy_extensions import i64

from leveret.message.amqp10 import codes, reading
from leveret.message.amqp10.encoder import MessageEncoder
from leveret.message.amqp10.kept import KeptSections, has_sections
from leveret.message.amqp10.reading import ABSENT
from leveret.message.amqp10.sections import DURABLE, Sections
from leveret.message.amqp10.values import value_at
from leveret.message.hidden_fields import sections_offset
from leveret.message.lookup import header, octet_property
from leveret.message.message import Message
from leveret.message.properties import DELIVERY_MODE, PRIORITY, SHORT_BYTES_MAX
from leveret.message.table import MalformedError, Timestamp, decode_value

# A standard field's number is its index in the properties section, or this plus that in the header.
IN_HEADER: Final = 16


@final
class PropertyName:
    """The name of an application property, ready for a look-up in either encoding."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.short_string = b"" if len(name) > SHORT_BYTES_MAX else bytes([len(name)]) + name
        # AMQP 1.0 has another protocol's `x-` headers as annotations.
        self.may_be_annotation = name.startswith(b"x-")


@final
class MessageFields:
    """The message that a filter is looking at. Its sections are found when first needed."""

    def __init__(self) -> None:
        self.wall_ms: i64 = 0
        self._message: Message | None = None
        self._sections: Sections | None = None
        self._encoded = Sections()
        self._kept = KeptSections()
        self._encoder: MessageEncoder | None = None

    def open_message(self, message: Message) -> None:
        self._message = message

    def open_encoded(self, data: bytes, at: i64, end: i64) -> None:
        try:
            self._encoded.load(data, at, end)
        except MalformedError:
            self._encoded.load(b"", 0, 0)
        self._sections = self._encoded

    def close(self) -> None:
        """Let go of the message, which may be large."""
        self._message = self._sections = None
        self._encoded.data = b""

    def standard_field(self, number: i64) -> object:
        try:
            if number >= IN_HEADER:
                return self._header_field(number - IN_HEADER)
            sections = self._open_sections()
            return _value(sections.data, sections.property_field(number))
        except MalformedError:
            return None

    def application_property(self, name: PropertyName) -> object:
        message = self._message
        if message is not None and not has_sections(message):
            return _header_value(header(message.properties, name.short_string))
        try:
            at = self._find(name)
            if at == ABSENT and message is not None and name.may_be_annotation:
                return _header_value(header(message.properties, name.short_string))
            return _value(self._open_sections().data, at)
        except MalformedError:
            return None

    def has_application_property(self, name: PropertyName) -> bool:
        message = self._message
        if message is not None and (name.may_be_annotation or not has_sections(message)):
            if len(header(message.properties, name.short_string)):
                return True
            if not has_sections(message):
                return False
        try:
            return self._find(name) != ABSENT
        except MalformedError:
            return False

    def _find(self, name: PropertyName) -> i64:
        sections = self._open_sections()
        at = sections.application_property(name.name)
        if at == ABSENT and name.may_be_annotation:
            return sections.annotation(name.name)
        return at

    def _open_sections(self) -> Sections:
        """Return the sections. Of a `Message`, only those of its bare message are certain."""
        if self._sections is None:
            message = self._message
            assert message is not None
            if has_sections(message):
                self._load_kept(message.hidden_fields)
                self._sections = self._encoded
            else:
                self._encoder = self._encoder or MessageEncoder()
                self._sections = self._encoder.sections(message, False, 0)
        return self._sections

    def _load_kept(self, hidden: bytes) -> None:
        """Load a 1.0 publisher's properties in place. The body that follows them is cut short."""
        self._kept.load(hidden, sections_offset(hidden))
        end = self._kept.bare_at
        while end < len(hidden) and reading.read_descriptor(hidden, end) < codes.DATA:
            end = reading.skip(hidden, end, len(hidden))
        self._encoded.load(hidden, self._kept.bare_at, end)

    def _header_field(self, index: i64) -> object:
        """Return the priority, or whether the message is durable."""
        message = self._message
        if message is None:
            return _value(self._encoded.data, self._encoded.header_field(index))
        octet = octet_property(message.properties, DELIVERY_MODE if index == DURABLE else PRIORITY)
        if index == DURABLE:
            return octet == 2
        return None if octet < 0 else int(octet)


def _value(data: bytes, at: i64) -> object:
    if at == ABSENT:
        return None
    code: i64 = data[at]
    if reading.has_content(code):
        return reading.content(data, at)
    if code == codes.DESCRIBED or code >= codes.LIST8:
        return None
    if reading.is_integer(code) and code != codes.ULONG:  # That one may not fit 64 signed bits.
        return int(reading.read_integer(data, at))
    value = value_at(data, at)
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, UUID):
        return value.bytes
    return value if isinstance(value, int | float) else None


def _header_value(encoded: bytes) -> object:
    if not len(encoded) or encoded[0] == ord("F") or encoded[0] == ord("A"):
        return None
    if encoded[0] == ord("S") or encoded[0] == ord("x"):
        return encoded[5:]
    value = decode_value(encoded)
    if isinstance(value, Timestamp):
        return value.seconds * 1000
    return float(value) if isinstance(value, Decimal) else value
