"""Reads the fields of a composite value, such as a performative, one after another."""

from typing import final

from mypy_extensions import i64

from leveret.message.amqp10 import codes
from leveret.message.amqp10.reading import (
    ABSENT,
    DecodeError,
    content,
    first_item,
    has_content,
    is_list,
    item_count,
    read_boolean,
    read_descriptor,
    read_integer,
    skip,
    skip_content,
    skip_descriptors,
    wrong_type,
)


@final
class FieldReader:
    """A cursor over a described list, to be reused. A field that is null or left off is absent."""

    def __init__(self) -> None:
        self.data = b""
        self.at: i64 = 0  # The next field.
        self.end: i64 = 0  # The end of the list. In a transfer frame, the payload begins here.
        self.remaining: i64 = 0

    def open(self, data: bytes, at: i64, end: i64) -> i64:
        """Begin to read the described list at `at`, and return its descriptor's code."""
        list_at = skip_descriptors(data, at, end)
        descriptor = read_descriptor(data, at)
        self.open_list(data, list_at, end)
        return descriptor

    def open_list(self, data: bytes, at: i64, end: i64) -> None:
        """Begin to read the list whose format code is at `at`."""
        code: i64 = data[at]
        if not is_list(code):
            raise wrong_type("a list", code)
        self.data = data
        self.end = skip_content(data, code, at + 1, end)
        self.remaining = item_count(data, at)
        self.at = first_item(data, at)

    def next(self) -> i64:
        """Pass over the next field, and return its offset, or `ABSENT`."""
        if self.remaining == 0:
            return ABSENT
        self.remaining -= 1
        at = self.at
        self.at = skip(self.data, at, self.end)
        if self.data[at] == codes.NULL:
            return ABSENT
        return at

    def unsigned(self, default: i64, highest: i64 = 0xFFFFFFFF) -> i64:
        """Read an integer of any width, from 0 to `highest`."""
        at = self.next()
        if at == ABSENT:
            return default
        number = read_integer(self.data, at)
        if number < 0 or number > highest:
            raise DecodeError(f"expected a number from 0 to {highest}, got {number}")
        return number

    def boolean(self, default: bool) -> bool:
        at = self.next()
        if at == ABSENT:
            return default
        return read_boolean(self.data, at)

    def content(self) -> bytes | None:
        """Read the bytes of a binary, a string or a symbol."""
        at = self.next()
        if at == ABSENT:
            return None
        if not has_content(self.data[at]):
            raise wrong_type("a binary, a string or a symbol", self.data[at])
        return content(self.data, at)
