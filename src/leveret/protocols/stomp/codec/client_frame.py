"""Parses the command and headers of a client frame.

Most frames repeat the previous one, except for the receipt, the content-length or the id in an ACK.
So a parsed frame keeps its bytes around those values, and is reused for the next frame if the rest
matches.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.message.properties import SHORT_BYTES_MAX
from leveret.protocols.stomp.codec.errors import StompError, invalid_header, malformed, quoted
from leveret.protocols.stomp.codec.escaping import V1_0, V1_2, unescape

HEADERS_MAX: Final = 1000
NO_LENGTH: Final = -1

_DIGITS_MAX: Final = 18
_REUSED_BYTES_MAX: Final = 2048
_VARYING_BYTES_MAX: Final = 255

# The header values that may vary when a frame is reused.
_RECEIPT: Final = 0
_LENGTH: Final = 1
_ACK_ID: Final = 2


@final
class ClientFrame:
    """A client frame without its body."""

    def __init__(self, text: bytes, version: i64) -> None:
        """Parse `text`, which ends with the blank line after the headers."""
        lines = text.split(b"\n", HEADERS_MAX + 3)
        if len(lines) > HEADERS_MAX + 3:
            raise malformed(f"a frame may have {HEADERS_MAX} headers")
        self.command = _without_cr(lines[0])
        self.is_send = self.command == b"SEND"
        self.is_ack = self.command == b"ACK"
        self.headers: dict[bytes, bytes] = {}  # All but the three headers below.
        self.receipt: bytes | None = None
        self.body_bytes: i64 = NO_LENGTH
        self.ack_id: bytes | None = None
        self._fixed: list[bytes] = []  # The bytes before, between and after the varying values.
        self._varying: list[int] = []
        self._read_headers(text, lines, version)

    def required(self, name: bytes) -> bytes:
        value = self.headers.get(name)
        if value is None:
            raise self.missing(name)
        return value

    def missing(self, name: bytes) -> StompError:
        """Return the error for a required header that is absent."""
        title = "Missing destination" if name == b"destination" else "Missing header"
        return StompError(title, f"{quoted(self.command)} must include the {quoted(name)} header")

    def flag(self, name: bytes, *, default: bool) -> bool:
        value = self.headers.get(name)
        if value is None:
            return default
        if value.lower() not in (b"true", b"false"):
            raise invalid_header(name, f"must be true or false, not {quoted(value)}")
        return value.lower() == b"true"

    def is_reusable(self) -> bool:
        return len(self._fixed) > 0

    def reuse(self, data: bytes, at: i64) -> i64:
        """Reuse this object for the frame at `at`, and return the offset of that frame's body.

        Return -1 if the headers there are incomplete, or differ in more than the varying values.
        """
        end: i64 = len(data)
        count: i64 = len(self._varying)
        for index in range(count + 1):
            fixed = self._fixed[index]
            start = at + len(fixed)
            if start > end or data[at:start] != fixed:
                return -1
            at = start
            if index < count:
                at = _end_of_plain_value(data, start)
                if at < 0 or not self._set(self._varying[index], data, start, at):
                    return -1
        return at

    def _read_headers(self, text: bytes, lines: list[bytes], version: i64) -> None:
        command = self.command
        # The specifications exempt CONNECT, which is sent before a version is agreed.
        is_escaped = b"\\" in text and version != V1_0 and command != b"CONNECT"
        is_settling = self.is_ack or command == b"NACK"
        is_reusable = (self.is_send or is_settling) and len(text) <= _REUSED_BYTES_MAX
        ack_name = ack_header(version) if is_settling else b""
        fixed_at: i64 = 0
        line_at: i64 = len(lines[0]) + 1
        for index in range(1, i64(len(lines)) - 2):
            line = _without_cr(lines[index])
            colon = _find_colon(line)
            name, value = line[:colon], line[colon + 1 :]
            if is_escaped:
                name, value = unescape(name), unescape(value)
            elif version == V1_0:
                value = value.lstrip(b" ")
            kind = _varying_kind(name, ack_name)
            if kind < 0:
                self.headers.setdefault(name, value)  # Of repeated headers, the first counts.
            elif kind not in self._varying:
                if not self._set(kind, value, 0, len(value)):
                    raise malformed(f"content-length must be a number, not {quoted(value)}")
                self._varying.append(kind)
                if is_reusable:
                    self._fixed.append(text[fixed_at : line_at + colon + 1])
                    fixed_at = line_at + len(line)
            line_at += len(lines[index]) + 1
        if is_reusable:
            self._fixed.append(text[fixed_at:])

    def _set(self, kind: int, data: bytes, at: i64, end: i64) -> bool:
        """Set a varying value from `data[at:end]`. Return False for an invalid content-length."""
        if kind == _LENGTH:
            self.body_bytes = read_decimal(data, at, end)
            return self.body_bytes >= 0
        if kind == _RECEIPT:
            self.receipt = data[at:end]
        else:
            self.ack_id = data[at:end]
        return True


def ack_header(version: i64) -> bytes:
    """Return the name of the header by which an ACK or a NACK identifies its message."""
    return b"id" if version == V1_2 else b"message-id"


def read_decimal(data: bytes, at: i64, end: i64) -> i64:
    """Return the number in `data[at:end]`, or -1 unless that is 1 to 18 digits."""
    if not 0 < end - at <= _DIGITS_MAX:
        return -1
    number: i64 = 0
    while at < end:
        digit = i64(data[at]) - ord("0")
        if digit < 0 or digit > 9:
            return -1
        number = 10 * number + digit
        at += 1
    return number


def parse_number(name: bytes, value: bytes, highest: i64) -> i64:
    number = read_decimal(value, 0, len(value))
    if not 0 <= number <= highest:
        raise invalid_header(name, f"must be a number from 0 to {highest}, not {quoted(value)}")
    return number


def short_value(name: bytes, value: bytes) -> bytes:
    if len(value) > SHORT_BYTES_MAX:
        raise invalid_header(name, f"may have {SHORT_BYTES_MAX} bytes")
    return value


def text_of(name: bytes, value: bytes) -> str:
    """Decode a header value that names something in the broker. Other values stay bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise invalid_header(name, "is not UTF-8") from None


def _varying_kind(name: bytes, ack_name: bytes) -> int:
    if name == b"receipt":
        return _RECEIPT
    if name == b"content-length":
        return _LENGTH
    return _ACK_ID if name == ack_name else -1


def _without_cr(line: bytes) -> bytes:
    return line[:-1] if line.endswith(b"\r") else line


def _find_colon(line: bytes) -> i64:
    colon: i64 = line.find(b":")
    if colon <= 0:  # The line is not quoted, as it may hold a password.
        raise malformed("a header must have a name and a colon")
    return colon


def _end_of_plain_value(data: bytes, start: i64) -> i64:
    """Return where a header value ends, or -1 if it is incomplete, long or needs decoding."""
    end = min(i64(len(data)), start + _VARYING_BYTES_MAX)
    for at in range(start, end):
        octet: i64 = data[at]
        if octet == ord("\n") or octet == ord("\r"):
            return at
        if octet == ord("\\") or octet == 0 or (octet == ord(" ") and at == start):
            break
    return -1
