"""Reads and replaces the parts of `Message.hidden_fields`.

They are up to three values of a field table, in this order: an array of BCC keys, how many
`x-death` entries cycle detection ignores, and a binary with the sections of an AMQP 1.0 message.
Release 0.1 knows only the array, and passes over whatever follows it.
"""

from librt.strings import read_i64_be, read_u32_be
from mypy_extensions import i64

from leveret.message.message import Message
from leveret.message.table import encode_value


def bcc_array(message: Message) -> bytes:
    """Return the encoded value of a message's BCC header, or empty bytes if it had none."""
    return message.hidden_fields[: _count_offset(message.hidden_fields)]


def set_bcc_array(message: Message, array: bytes) -> None:
    """Keep the value of a removed BCC header with a new message, so that routing still sees it."""
    hidden = message.hidden_fields
    message.hidden_fields = array + hidden[_count_offset(hidden) :]


def ignored_deaths(message: Message) -> int:
    """Return how many of the oldest `x-death` entries date from before the last publish."""
    hidden = message.hidden_fields
    at = _count_offset(hidden)
    return int(read_i64_be(hidden, at + 1)) if at < sections_offset(hidden) else 0


def set_ignored_deaths(message: Message, count: int) -> None:
    hidden = message.hidden_fields
    value = encode_value(count) if count else b""
    message.hidden_fields = bcc_array(message) + value + hidden[sections_offset(hidden) :]


def sections_offset(hidden: bytes) -> i64:
    """Return where the AMQP 1.0 sections begin. Without any, that is the end."""
    at = _count_offset(hidden)
    if at < len(hidden) and hidden[at] == ord("l"):
        return at + 9
    return at


def _count_offset(hidden: bytes) -> i64:
    if len(hidden) and hidden[0] == ord("A"):
        return 5 + i64(read_u32_be(hidden, 1))
    return 0
