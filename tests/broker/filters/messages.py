"""The same message as each kind of publisher leaves it, and the answers of a filter for them."""

import proton
from pika import spec

from leveret.broker.filters.lexer import Dialect
from leveret.broker.filters.parser import parse_filter
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.message import NO_ADDRESS, Message

NOW_MS = 1_800_000_000_000


def amqp091(**properties):
    return Message(NO_ADDRESS, b"".join(spec.BasicProperties(**properties).encode()), b"body")


def amqp10(**fields):
    return bytes(proton.Message(body="body", **fields).encode())


def truth(text, message, dialect=Dialect.SQL):
    """Return True, False or None for a 0-9-1 message, or for the encoding of a 1.0 one."""
    is_true, is_false = (
        _matches(parse_filter(each, dialect), message) for each in (text, f"NOT ({text})")
    )
    assert not (is_true and is_false)
    return is_true if is_true or is_false else None


def _matches(message_filter, message):
    if isinstance(message, Message):
        return message_filter.matches(message, NOW_MS)
    in_stream = message_filter.matches_encoded(b"xx" + message, 2, 2 + len(message), NOW_MS)
    in_queue = MessageDecoder().decode(NO_ADDRESS, message, 0, len(message))
    assert message_filter.matches(in_queue, NOW_MS) == in_stream
    return in_stream
