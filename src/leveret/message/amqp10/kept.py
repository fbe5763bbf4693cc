"""The bytes of a 1.0 message besides its payload, as they are kept in `Message.hidden_fields`.

They are one binary field: a byte of flags, the optional parts that the flags announce, and the bare
message up to the size of its payload. docs/storage.md has the format.
"""

from typing import Final, final

from librt.strings import read_u32_be
from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

from leveret.message.hidden_fields import sections_offset
from leveret.message.message import Message

SIZE_WIDTH: Final = 7  # A mask: how many bytes the size before the payload takes.
IS_TEXT: Final = 8
HAS_CHECKSUM: Final = 16
HAS_ANNOTATIONS: Final = 32
HAS_PREFIXES: Final = 64
HAS_FOOTER: Final = 128


def has_sections(message: Message) -> bool:
    """Return whether a message was published in AMQP 1.0's encoding."""
    return sections_offset(message.hidden_fields) < len(message.hidden_fields)


def has_text_body(message: Message) -> bool:
    """Return whether a message's body was published as an AMQP 1.0 string."""
    at = sections_offset(message.hidden_fields) + 5
    return at < len(message.hidden_fields) and message.hidden_fields[at] & IS_TEXT != 0


def checksum(data: bytes, at: i64, end: i64) -> i64:
    return i64(crc32(data[at:end]))


@final
class KeptSections:
    """Where the parts are in the hidden fields of one message. An object can be reused."""

    def __init__(self) -> None:
        self.flags: i64 = 0
        # The header table as it was converted, to tell what the broker has changed since.
        self.table_bytes: i64 = 0
        self.table_checksum: i64 = 0
        # The publisher's annotations, as the items of a map.
        self.annotations_count: i64 = 0
        self.annotations_at: i64 = 0
        self.annotations_end: i64 = 0
        self.prefixes = b""  # A body of several data sections, without their contents.
        self.footer = b""
        self.bare_at: i64 = 0

    def load(self, hidden: bytes, at: i64) -> None:
        """Read the field at `at`."""
        flags: i64 = hidden[at + 5]
        self.flags = flags
        at += 6
        if flags & HAS_CHECKSUM:
            self.table_bytes = i64(read_u32_be(hidden, at))
            self.table_checksum = i64(read_u32_be(hidden, at + 4))
            at += 8
        self.annotations_count = 0
        self.annotations_at = at
        if flags & HAS_ANNOTATIONS:
            self.annotations_count = i64(read_u32_be(hidden, at + 4))
            self.annotations_at = at + 8
            at += 4 + i64(read_u32_be(hidden, at))
        self.annotations_end = at
        self.prefixes = self.footer = b""
        if flags & HAS_PREFIXES:
            self.prefixes = hidden[at + 4 : at + 4 + i64(read_u32_be(hidden, at))]
            at += 4 + len(self.prefixes)
        if flags & HAS_FOOTER:
            self.footer = hidden[at + 4 : at + 4 + i64(read_u32_be(hidden, at))]
            at += 4 + len(self.footer)
        self.bare_at = at
