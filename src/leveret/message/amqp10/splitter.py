"""Separates the payload from the other sections of a message that arrives in pieces."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.amqp10 import codes
from leveret.message.amqp10.decoder import MessageDecoder, require_small_sections
from leveret.message.amqp10.reading import (
    I64_MAX,
    DecodeError,
    TruncatedError,
    content_end,
    content_start,
    read_descriptor,
    size_width,
    skip_content,
    skip_descriptors,
    truncated,
)
from leveret.message.amqp10.sections import check_section, is_plain, section_value
from leveret.message.message import Message

_PREFIX_BYTES_MAX: Final = 1 << 10  # A section's descriptors, its format code and its size.

Range = tuple[bytes, int, int]


@final
class PayloadSplitter:
    """Keeps the sections around one message's payload, and passes the payload on."""

    def __init__(self) -> None:
        self.announced: i64 = 0  # The size of the payload in the sections that have begun.
        self.section_bytes: i64 = 0  # Likewise, the size of all else.
        self.section_count: i64 = 0
        self._head, self._prefixes, self._footer = BytesWriter(), BytesWriter(), BytesWriter()
        self._unfinished = b""  # The start of a section, too short to tell its size.
        self._section: i64 = 0
        self._left: i64 = 0  # Of the present section.
        self._plain_sections: i64 = 0
        self._size_width: i64 = 0

    def split(self, data: bytes, at: i64, end: i64) -> list[Range]:
        """Take the next piece, and return the ranges of it that are payload."""
        if len(self._unfinished):
            data, self._unfinished = self._unfinished + data[at:end], b""
            at, end = 0, len(data)
        payload: list[Range] = []
        while at < end:
            if self._left == 0:
                try:
                    at = self._begin_section(data, at, end)
                except TruncatedError:
                    if end - at > _PREFIX_BYTES_MAX:
                        raise DecodeError("a section's descriptor is too long") from None
                    self._unfinished = data[at:end]
                    break
            stop = min(end, at + self._left)
            if self._section < codes.DATA:
                self._head.write(data[at:stop])
            elif self._section == codes.FOOTER:
                self._footer.write(data[at:stop])
            elif stop > at:
                payload.append((data, int(at), int(stop)))
            self._left -= stop - at
            at = stop
        return payload

    def finish(self, decoder: MessageDecoder, address: bytes) -> Message:
        """Return the scanned message, without its body."""
        if self._left or len(self._unfinished):
            raise truncated()
        head, prefixes = self._head.getvalue(), self._prefixes.getvalue()
        if self._plain_sections == 1:
            head += prefixes[: len(prefixes) - self._size_width] + bytes(self._size_width)
            prefixes = b""
        is_encoded = self._plain_sections == 0 and self.announced > 0
        footer = self._footer.getvalue()
        return decoder.decode_parts(address, head, prefixes, footer, is_encoded=is_encoded)

    def _begin_section(self, data: bytes, at: i64, end: i64) -> i64:
        """Read a section's prefix, and return from where its bytes are still to be passed on."""
        value_at = section_value(data, at, end)
        stop = _announced_end(data, skip_descriptors(data, value_at, end), end)
        section = read_descriptor(data, at)
        check_section(self._section, section, data[value_at])
        self._section = section
        self.section_count += 1
        if section < codes.DATA or section == codes.FOOTER:
            self.section_bytes += stop - at
        elif is_plain(section, data[value_at]):
            start = content_start(data, value_at)
            self._prefixes.write(data[at:start])
            self._plain_sections += 1
            self._size_width = size_width(data[value_at])
            self.section_bytes += start - at
            self.announced += stop - start
            at = start
        else:
            self.announced += stop - at
        require_small_sections(self.section_bytes - self._size_width)
        self._left = stop - at
        return at


def _announced_end(data: bytes, at: i64, end: i64) -> i64:
    """Return where a value will end, of which only the format code and the size need be there."""
    if data[at] < codes.BINARY8:
        return skip_content(data, data[at], at + 1, I64_MAX)
    if content_start(data, at) > end:
        raise truncated()
    return skip_content(data, data[at], at + 1, content_end(data, at))
