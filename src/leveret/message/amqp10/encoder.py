"""Encodes a `Message` of any origin in AMQP 1.0, as a head and a tail around its body."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.amqp10.sections import Sections
from leveret.message.message import Message

COUNT_IN_HEADERS: Final = -1  # As a delivery count: take the header `x-delivery-count`, or else 0.


@final
class MessageEncoder:
    """Encodes the messages for one consumer, or for one stream."""

    def __init__(self, *, is_stored: bool = False) -> None:
        """With `is_stored`, the encoding is for a stream, and keeps all that 0-9-1 can say."""
        self._is_stored = is_stored
        self.tail = b""  # What follows the body of the last message: its footer, if it has one.

    def write_head(
        self, out: BytesWriter, message: Message, redelivered: bool, delivery_count: i64
    ) -> None:
        """Write all that comes before the message's body, and set `tail`."""
        raise NotImplementedError

    def head(self, message: Message, redelivered: bool, delivery_count: i64) -> bytes:
        """Return what `write_head` writes, and set `tail`."""
        raise NotImplementedError

    def encode(self, message: Message) -> bytes:
        """Return the whole encoding of a message whose body is in memory."""
        raise NotImplementedError

    def sections(self, message: Message, redelivered: bool, delivery_count: i64) -> Sections:
        """Return the sections before the body, for a filter. They last until the next call."""
        raise NotImplementedError
