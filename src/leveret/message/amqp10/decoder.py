"""Turns an encoded AMQP 1.0 message into a `Message`."""

from typing import final

from mypy_extensions import i64

from leveret.message.amqp10.sections import Sections
from leveret.message.message import Message


@final
class MessageDecoder:
    """Decodes the messages of one publisher, or of one reader of a stream."""

    def __init__(self, *, is_stored: bool = False) -> None:
        """With `is_stored`, messages come from a stream and bring their own exchange and key."""
        self._is_stored = is_stored
        self.sections = Sections()  # Those of the last message.

    def decode(self, address: bytes, data: bytes, at: i64, end: i64) -> Message:
        """Return the scanned message for `data[at:end]`, or raise `DecodeError`."""
        raise NotImplementedError
