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
from leveret.message.amqp10.kept import has_sections
from leveret.message.amqp10.reading import ABSENT
from leveret.message.amqp10.sections import Sections
from leveret.message.amqp10.values import value_at
from leveret.message.lookup import header
from leveret.message.message import Message
from leveret.message.properties import SHORT_BYTES_MAX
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
        self._encoder = MessageEncoder()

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
            sections = self._open_sections()
            if number >= IN_HEADER:
                return _value(sections.data, sections.header_field(number - IN_HEADER))
            return _value(sections.data, sections.property_field(number))
        except MalformedError:
            return None

    def application_property(self, name: PropertyName) -> object:
        message = self._message
        if message is not None and not has_sections(message):
            return _header_value(header(message.properties, name.short_string))
        try:
            return _value(self._open_sections().data, self._find(name))
        except MalformedError:
            return None

    def has_application_property(self, name: PropertyName) -> bool:
        message = self._message
        if message is not None and not has_sections(message):
            return len(header(message.properties, name.short_string)) > 0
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
        if self._sections is None:
            assert self._message is not None
            self._sections = self._encoder.sections(self._message, False, 0)
        return self._sections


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
