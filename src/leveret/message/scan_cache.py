"""A publisher tends to repeat its address and its properties. Then its messages share them."""

from typing import Final, final

from librt.strings import read_i64_le
from mypy_extensions import i64

from leveret.message.message import NO_TTL, Message
from leveret.message.properties import NO_PROPERTIES

_KEPT_BYTES_MAX: Final = 256  # Longer properties seldom repeat, and every channel would hold them.


def slice_equals(data: bytes, at: i64, end: i64, earlier: bytes) -> bool:
    """Whether `data[at:end] == earlier`. Unlike the slice, this allocates nothing."""
    length = end - at
    if length != len(earlier):
        return False
    while length >= 8:  # From the end, where keys and ids differ.
        length -= 8
        if read_i64_le(data, at + length) != read_i64_le(earlier, length):
            return False
    while length:
        length -= 1
        if data[at + length] != earlier[length]:
            return False
    return True


@final
class ScanCache:
    """Remembers what the scan of the last properties found."""

    def __init__(self) -> None:
        self._properties = NO_PROPERTIES
        self._persistent = False
        self._priority: i64 = 0
        self._ttl_ms: i64 = NO_TTL
        self._notable: i64 = 0

    def new_message(self, address: bytes, data: bytes, at: i64, end: i64) -> Message:
        """A scanned one with the properties `data[at:end]`, and no body yet."""
        if slice_equals(data, at, end, self._properties):
            message = Message(address, self._properties, b"")
            message.persistent, message.priority = self._persistent, self._priority
            message.ttl_ms, message.scan_flags = self._ttl_ms, self._notable
            return message
        message = Message(address, data[at:end], b"")
        message.scan()
        if end - at <= _KEPT_BYTES_MAX:
            self._properties = message.properties
            self._persistent, self._priority = message.persistent, message.priority
            self._ttl_ms, self._notable = message.ttl_ms, message.scan_flags
        return message
