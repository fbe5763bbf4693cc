"""Saves the copy and the scan of properties that repeat, as one publisher's usually do."""

from typing import Final, final

from librt.strings import read_i64_le
from mypy_extensions import i64

from leveret.message.message import NO_PRIORITY, NO_TTL, Message
from leveret.message.properties import NO_PROPERTIES

_KEPT_BYTES_MAX: Final = 256  # Longer properties seldom repeat, and every channel would hold them.


def slice_equals(data: bytes, at: i64, end: i64, other: bytes) -> bool:
    """Return whether `data[at:end] == other`, without allocating the slice."""
    length = end - at
    if length != len(other):
        return False
    while length >= 8:  # Start at the end, where keys and ids differ.
        length -= 8
        if read_i64_le(data, at + length) != read_i64_le(other, length):
            return False
    while length:
        length -= 1
        if data[at + length] != other[length]:
            return False
    return True


@final
class ScanCache:
    """The last properties of one publisher, and what their scan found."""

    def __init__(self) -> None:
        self._properties = NO_PROPERTIES
        self._persistent = False
        self._priority: i64 = NO_PRIORITY
        self._ttl_ms: i64 = NO_TTL
        self._scan_flags: i64 = 0

    def new_message(self, address: bytes, data: bytes, at: i64, end: i64) -> Message:
        """Return a scanned message with the properties `data[at:end]`, and no body yet."""
        if slice_equals(data, at, end, self._properties):
            message = Message(address, self._properties, b"")
            message.persistent, message.priority = self._persistent, self._priority
            message.ttl_ms, message.scan_flags = self._ttl_ms, self._scan_flags
            return message
        message = Message(address, data[at:end], b"")
        message.scan()
        if end - at <= _KEPT_BYTES_MAX:
            self._properties = message.properties
            self._persistent, self._priority = message.persistent, message.priority
            self._ttl_ms, self._scan_flags = message.ttl_ms, message.scan_flags
        return message
