"""Turns a definitions file into strict JSON.

Files that were written for RabbitMQ 3.10 may have comments, trailing commas, single quotes, raw
control characters in a string, and a backslash that escapes nothing, as in "^amq\\.gen".
"""

import json
import re
from collections.abc import Iterator

import msgspec

from leveret.management.json_errors import not_json, syntax_error

_COMMENT = rb"//[^\n]*+|/\*.*?(?:\*/|\Z)"
_CLOSING = rb"(?:\s|%s)*+[\]}]" % _COMMENT
_ESCAPE = rb'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
# A match is bounded, so that the GIL is released regularly.
_PIECE = re.compile(
    rb"""(?:[^"'/,]++|"(?:[^"\\\x00-\x1f]++|%s)*+"|,(?!%s)){1,1024}+""" % (_ESCAPE, _CLOSING)
    + rb"|(?P<blank>,|%s)" % _COMMENT
    + rb"""|(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')|.+""",
    re.DOTALL,
)
_IN_STRING = re.compile(rb"""(%s)|\\?(')|([\\"\x00-\x1f])""" % _ESCAPE)
_FOREIGN_CONSTANT = re.compile(rb"NaN|Infinity|True|False|None")


def to_strict_json(data: bytes | bytearray) -> bytes:
    """Return the file as strict JSON in UTF-8, or refuse it with the line and column at fault.

    An empty file stands for an empty object.
    """
    encoding = json.detect_encoding(bytes(data[:4]))  # PowerShell saves UTF-16.
    try:
        text = data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise not_json(before, "the text is not UTF-8") from None
    if not text or _first_error(text) is None:
        return text or b"{}"
    strict = b"".join(piece for _, piece in _pieces(text))
    if (first_error := _first_error(strict)) is None:
        return strict
    offset, problem = first_error
    for start, piece in _pieces(text):
        if offset < len(piece):
            text = text[: start + offset]
            break
        offset -= len(piece)
    raise not_json(text.decode(errors="ignore"), problem)


def _pieces(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the strict form of each piece of the text."""
    for match in _PIECE.finditer(text):
        if match["string"]:
            yield match.start(), b'"%s"' % _IN_STRING.sub(_escaped, match[0][1:-1])
        else:
            yield match.start(), b" " if match["blank"] else match[0]


def _escaped(match: re.Match[bytes]) -> bytes:
    return match[1] or match[2] or b"\\u%04x" % match[3][0]


def _first_error(text: bytes) -> tuple[int, str] | None:
    """Return the offset and the description of the first syntax error, if there is one."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except RecursionError:
        return 0, "values are nested too deeply"
    except msgspec.DecodeError as error:
        offset, problem = syntax_error(error, text)
        constant = _FOREIGN_CONSTANT.match(text, offset)
        return offset, f"JSON has no {constant[0].decode()}" if constant else problem
    return None
