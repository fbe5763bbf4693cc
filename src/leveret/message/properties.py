"""Reading and editing a message's properties, for the features that need more than a scan."""

from typing import Final, final

from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.message.table import (
    Fields,
    MalformedError,
    join_table,
    long_string,
    short_string,
    split_table,
    to_text,
)

# Properties by their place on the wire. Those not named here are short strings too.
HEADERS: Final = 2
DELIVERY_MODE: Final = 3
PRIORITY: Final = 4
REPLY_TO: Final = 6
EXPIRATION: Final = 7
MESSAGE_ID: Final = 8
TIMESTAMP: Final = 9
USER_ID: Final = 11
PROPERTY_COUNT: Final = 14


def skip_property(encoded: bytes, which: i64, at: i64) -> i64:
    """The offset after property number `which`, which starts at `at`."""
    end: i64 = len(encoded)
    stop = at + 1
    if which == HEADERS:
        stop = at + 4
        if stop <= end:
            stop += i64(read_u32_be(encoded, at))
    elif which == TIMESTAMP:
        stop = at + 8
    elif which != DELIVERY_MODE and which != PRIORITY and stop <= end:
        stop += encoded[at]
    if stop > end:
        raise MalformedError("a property runs past the end of its frame")
    return stop


@final
class Properties:
    """Whatever is not set here is encoded again byte for byte."""

    def __init__(self, encoded: bytes) -> None:
        flags = i64(read_u16_be(encoded, 0))
        self._values = [b""] * PROPERTY_COUNT
        at: i64 = 2
        for which in range(i64(PROPERTY_COUNT)):
            if flags & (0x8000 >> which):
                stop = skip_property(encoded, which, at)
                self._values[which] = encoded[at:stop]
                at = stop

    def text(self, which: i64) -> str | None:
        value = self._values[which]
        return to_text(value[1:]) if value else None

    def set_text(self, which: i64, text: str | None) -> None:
        self._values[which] = b"" if text is None else short_string(text)

    def headers(self) -> Fields:
        return split_table(self._values[HEADERS][4:])

    def set_headers(self, headers: Fields) -> None:
        self._values[HEADERS] = long_string(join_table(headers))

    def encode(self) -> bytes:
        flags = 0
        for which, value in enumerate(self._values):
            if value:
                flags |= 0x8000 >> which
        return flags.to_bytes(2, "big") + b"".join(self._values)
