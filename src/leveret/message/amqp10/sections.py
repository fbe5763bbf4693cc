"""Finds the sections of an encoded AMQP 1.0 message, and their fields when asked."""

from typing import Final, final

from mypy_extensions import i64

from leveret.message.amqp10 import codes
from leveret.message.amqp10.reading import (
    ABSENT,
    DecodeError,
    content,
    content_start,
    has_content,
    is_binary,
    is_list,
    is_map,
    is_string,
    list_item,
    map_value,
    read_descriptor,
    size_width,
    skip,
    skip_descriptors,
    wrong_type,
)
from leveret.message.amqp10.values import value_at

SECTIONS_BYTES_MAX: Final = 256 << 10  # For all of a message that is not its payload.

# The fields of the header section.
DURABLE: Final = 0
PRIORITY: Final = 1
TTL: Final = 2
FIRST_ACQUIRER: Final = 3
DELIVERY_COUNT: Final = 4

# The fields of the properties section.
MESSAGE_ID: Final = 0
USER_ID: Final = 1
TO: Final = 2
SUBJECT: Final = 3
REPLY_TO: Final = 4
CORRELATION_ID: Final = 5
CONTENT_TYPE: Final = 6
CONTENT_ENCODING: Final = 7
ABSOLUTE_EXPIRY_TIME: Final = 8
CREATION_TIME: Final = 9
GROUP_ID: Final = 10
GROUP_SEQUENCE: Final = 11
REPLY_TO_GROUP_ID: Final = 12


@final
class Sections:
    """Where the sections of one message are in `data`. An object can be reused for the next.

    A look-up returns an offset for the functions of `reading`, or `ABSENT`. Loading does not look
    inside the sections, so a look-up may raise `DecodeError`.
    """

    def __init__(self) -> None:
        self.data = b""
        # The offsets of the sections' lists and maps.
        self.header_at: i64 = ABSENT
        self.annotations_at: i64 = ABSENT
        self.properties_at: i64 = ABSENT
        self.application_properties_at: i64 = ABSENT
        self.bare_at: i64 = 0  # Where the bare message begins.
        self.body_at: i64 = 0  # Where the body's sections begin.
        self.body_end: i64 = 0
        # The payload ends with the body. It is the content of a lone data section or of a string
        # or binary value, after a size of `size_width` bytes. With 0, it is the body's sections.
        self.payload_at: i64 = 0
        self.size_width: i64 = 0
        self.has_many_data_sections = False

    def load(self, data: bytes, at: i64, end: i64) -> None:
        """Find the sections of the message `data[at:end]`, and check their order and types."""
        self.data = data
        self.header_at = self.annotations_at = ABSENT
        self.properties_at = self.application_properties_at = ABSENT
        self.bare_at = self.body_at = self.body_end = self.payload_at = at
        self.size_width = 0
        self.has_many_data_sections = False
        last: i64 = 0
        while at < end:
            inner = section_value(data, at, end)
            section = read_descriptor(data, at)
            code: i64 = data[inner]
            check_section(last, section, code)
            stop = skip(data, inner, end)
            if section < codes.DATA:
                self._note(section, inner, stop)
            elif section != codes.FOOTER:
                self.body_end = stop
                if section != last and is_plain(section, code):
                    self.payload_at, self.size_width = content_start(data, inner), size_width(code)
                else:
                    self.payload_at, self.size_width = self.body_at, 0
                    self.has_many_data_sections = section == codes.DATA
            last, at = section, stop

    def _note(self, section: i64, at: i64, stop: i64) -> None:
        self.body_at = self.body_end = self.payload_at = stop
        if section < codes.PROPERTIES:
            self.bare_at = stop
        if self.data[at] == codes.NULL:
            return
        if section == codes.HEADER:
            self.header_at = at
        elif section == codes.MESSAGE_ANNOTATIONS:
            self.annotations_at = at
        elif section == codes.PROPERTIES:
            self.properties_at = at
        elif section == codes.APPLICATION_PROPERTIES:
            self.application_properties_at = at

    def header_field(self, index: i64) -> i64:
        return list_item(self.data, self.header_at, index)

    def property_field(self, index: i64) -> i64:
        return list_item(self.data, self.properties_at, index)

    def annotation(self, name: bytes) -> i64:
        return map_value(self.data, self.annotations_at, name)

    def application_property(self, name: bytes) -> i64:
        return map_value(self.data, self.application_properties_at, name)

    def text(self, at: i64) -> bytes | None:
        """Return the bytes of a string, symbol or binary that a look-up found, or else None."""
        if at == ABSENT or not has_content(self.data[at]):
            return None
        return content(self.data, at)

    def value(self, at: i64) -> object:
        """Decode what a look-up found."""
        return value_at(self.data, at)


def section_value(data: bytes, at: i64, end: i64) -> i64:
    """Return where the value of the section at `at` begins."""
    if data[at] != codes.DESCRIBED:
        raise wrong_type("a message section", data[at])
    if at + 3 < end and data[at + 1] == codes.SMALL_ULONG:
        return at + 3
    skip_descriptors(data, at, end)
    return skip(data, at + 1, end)


def is_plain(section: i64, code: i64) -> bool:
    """Return whether a body section holds bytes that another protocol can take as they are."""
    return section != codes.AMQP_SEQUENCE and (is_binary(code) or is_string(code))


def check_section(last: i64, section: i64, code: i64) -> None:
    """Check that a section may follow the last one, and that its value has the right type."""
    if section < codes.HEADER or section > codes.FOOTER:
        raise DecodeError("a message has a section of an unknown kind")
    if section <= last or (last >= codes.DATA and section != codes.FOOTER):
        is_repeatable = section == codes.DATA or section == codes.AMQP_SEQUENCE
        if section != last or not is_repeatable:
            raise DecodeError("a message's sections are repeated or out of order")
    if section == codes.DATA:
        if not is_binary(code):
            raise wrong_type("a binary in a data section", code)
    elif section == codes.AMQP_VALUE or code == codes.NULL:
        return
    elif section == codes.HEADER or section == codes.PROPERTIES or section == codes.AMQP_SEQUENCE:
        if not is_list(code):
            raise wrong_type("a list in this section", code)
    elif not is_map(code):
        raise wrong_type("a map in this section", code)
