"""Escaping of header names and values, so that no text can end its line or its frame."""

import re
from typing import Final

from mypy_extensions import i64

from leveret.protocols.stomp.codec.errors import malformed

V1_0: Final = 0
V1_1: Final = 1
V1_2: Final = 2
VERSIONS: Final = (b"1.0", b"1.1", b"1.2")

REPLACEMENT: Final = "\ufffd".encode()  # STOMP has no escape for NUL.

_SPECIAL: Final = re.compile(rb"[\\:\n\r\0]")
_ESCAPED: Final = re.compile(rb"(?:[^\\]++|\\[\\cnr])*+")


def escape_name(name: bytes, version: i64) -> bytes:
    if _SPECIAL.search(name) is None:
        return name
    return escape_value(name, version).replace(b":", b"\\c")


def escape_value(value: bytes, version: i64) -> bytes:
    """Escape a header value.

    STOMP 1.0 has no escapes, and 1.1 has none for CR. Both borrow those that keep a line whole.
    """
    if _SPECIAL.search(value) is None:
        return value
    if version != V1_0:
        value = value.replace(b"\\", b"\\\\").replace(b":", b"\\c")
    return value.replace(b"\n", b"\\n").replace(b"\r", b"\\r").replace(b"\0", REPLACEMENT)


def header_line(name: bytes, value: bytes, version: i64) -> bytes:
    return b"".join([escape_name(name, version), b":", escape_value(value, version), b"\n"])


def unescape(text: bytes) -> bytes:
    """Decode the escapes in a header. The text has no NUL, so NUL marks a decoded backslash."""
    if _ESCAPED.fullmatch(text) is None:
        raise malformed(r"a header has a backslash that begins none of \\, \c, \n and \r")
    text = text.replace(b"\\\\", b"\0").replace(b"\\c", b":")
    return text.replace(b"\\n", b"\n").replace(b"\\r", b"\r").replace(b"\0", b"\\")
