"""Joins the contents of a body's several data sections, and cuts them apart again.

Other protocols get the joined contents. The sections' prefixes, which are their descriptors and
sizes, are kept with the message.
"""

from typing import final

from mypy_extensions import i64

from leveret.message.amqp10 import codes, names
from leveret.message.amqp10.reading import content_end, content_start, read_descriptor, skip
from leveret.message.amqp10.sections import Sections, section_value


def join_contents(data: bytes, at: i64, end: i64) -> tuple[bytes, bytes]:
    """Return the prefixes and the contents of the checked data sections in `data[at:end]`."""
    prefixes: list[bytes] = []
    contents: list[bytes] = []
    while at < end:
        value_at = section_value(data, at, end)
        start, stop = content_start(data, value_at), content_end(data, value_at)
        prefixes.append(data[at:start])
        contents.append(data[start:stop])
        at = stop
    return b"".join(prefixes), b"".join(contents)


def load_stored_head(sections: Sections, head: bytes) -> tuple[int, bytes | None]:
    """Load what a stream has before a body file, up to the body's first section.

    Return where that section begins, and the prefixes if the file has joined several.
    """
    at: i64 = 0
    while at < len(head) and read_descriptor(head, at) < codes.DATA:
        at = skip(head, at, len(head))
    sections.load(head, 0, at)
    return at, sections.text(sections.annotation(names.DATA_SECTIONS[1:]))


@final
class SectionCutter:
    """Puts the prefixes back into a body that passes in pieces."""

    def __init__(self, prefixes: bytes) -> None:
        self._prefixes = prefixes
        self._at: i64 = 0
        self._left: i64 = 0  # Of the present section's content.

    def cut(self, piece: bytes) -> bytes:
        """Return the next piece of the body with the prefixes that fall in it or at its end."""
        prefixes = self._prefixes
        parts: list[bytes] = []
        at: i64 = 0
        while self._left <= len(piece) - at and self._at < len(prefixes):
            value_at = section_value(prefixes, self._at, len(prefixes))
            start = content_start(prefixes, value_at)
            parts.extend([piece[at : at + self._left], prefixes[self._at : start]])
            at += self._left
            self._at, self._left = start, content_end(prefixes, value_at) - start
        parts.append(piece[at:])
        self._left -= len(piece) - at
        return b"".join(parts)
