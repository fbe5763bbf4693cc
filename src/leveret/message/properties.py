"""Decodes and encodes all of a message's properties, for work that needs more than a scan."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_be, read_u32_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.message.table import Fields, MalformedError, join_table, split_table, to_bytes, to_text

# Each property's number, which is its order on the wire. All are short strings, but for the
# headers, the delivery mode, the priority and the timestamp.
CONTENT_TYPE: Final = 0
CONTENT_ENCODING: Final = 1
HEADERS: Final = 2
DELIVERY_MODE: Final = 3
PRIORITY: Final = 4
CORRELATION_ID: Final = 5
REPLY_TO: Final = 6
EXPIRATION: Final = 7
MESSAGE_ID: Final = 8
TIMESTAMP: Final = 9
TYPE: Final = 10
USER_ID: Final = 11
APP_ID: Final = 12
PROPERTY_COUNT: Final = 14

NO_PROPERTIES: Final = b"\x00\x00"
PERSISTENT: Final = b"\x02"
SHORT_BYTES_MAX: Final = 255

# Values by property number, without their lengths: text, a table's fields, or a big-endian integer.
PropertyValues = dict[int, bytes]


def skip_property(encoded: bytes, number: i64, at: i64) -> i64:
    """Return the offset after the property with that number, which starts at `at`."""
    end: i64 = len(encoded)
    stop = at + 1
    if number == HEADERS:
        stop = at + 4
        if stop <= end:
            stop += i64(read_u32_be(encoded, at))
    elif number == TIMESTAMP:
        stop = at + 8
    elif number != DELIVERY_MODE and number != PRIORITY and stop <= end:
        stop += encoded[at]
    if stop > end:
        raise MalformedError("a property runs past the end of its frame")
    return stop


def split_properties(encoded: bytes) -> PropertyValues:
    values: PropertyValues = {}
    flags = i64(read_u16_be(encoded, 0))
    at: i64 = 2
    for number in range(i64(PROPERTY_COUNT)):
        if flags & (0x8000 >> number):
            stop = skip_property(encoded, number, at)
            values[number] = encoded[at + _length_bytes(number) : stop]
            at = stop
    return values


def join_properties(values: PropertyValues) -> bytes:
    flags: i64 = 0
    out = BytesWriter()
    for key in sorted(values):
        number, value = i64(key), values[key]
        flags |= 0x8000 >> number
        if number == HEADERS:
            write_u32_be(out, u32(i64(len(value))))
        elif _length_bytes(number):
            if len(value) > SHORT_BYTES_MAX:
                raise MalformedError(f"a property may have {SHORT_BYTES_MAX} bytes")
            out.append(u8(len(value)))
        out.write(value)
    return int(flags).to_bytes(2, "big") + out.getvalue()


def _length_bytes(number: i64) -> i64:
    if number == HEADERS:
        return 4
    if number in (DELIVERY_MODE, PRIORITY, TIMESTAMP):
        return 0
    return 1


@final
class Properties:
    """Editable properties. Whatever is not set is encoded again byte for byte."""

    def __init__(self, encoded: bytes) -> None:
        self._values = split_properties(encoded)

    def text(self, number: int) -> str | None:
        value = self._values.get(number)
        return None if value is None else to_text(value)

    def set_text(self, number: int, text: str | None) -> None:
        if text is None:
            self._values.pop(number, None)
        else:
            self._values[number] = to_bytes(text)

    def headers(self) -> Fields:
        return split_table(self._values.get(HEADERS, b""))

    def set_headers(self, headers: Fields) -> None:
        self._values[HEADERS] = join_table(headers)

    def encode(self) -> bytes:
        return join_properties(self._values)
