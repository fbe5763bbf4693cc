"""SQL filters and JMS selectors, and the messages that they read.

An input is a filter's text, a zero byte and any bytes for a message in a stream. The text may be
refused, with its place. Once it has passed, no evaluation may fail.
"""

from leveret.broker.errors import RefusalError
from leveret.broker.filters.lexer import Dialect
from leveret.broker.filters.parser import parse_filter
from leveret.message.message import NO_ADDRESS, Message
from leveret.message.table import MalformedError, to_text
from tests.broker.filters.messages import amqp091, amqp10

_TEXTS = (
    "a = 1 AND (b <> 'x''y' OR NOT c) AND d IS NOT NULL",
    "a * -2.5E3 / (a % 3) + UTC() >= p.creation_time - h.priority",
    "b LIKE '%x_!%%' ESCAPE '!' OR [a b] NOT IN (0x00FF, \"q\", 7) OR EXISTS(d)",
    "JMSMessageID = 'ID:AMQP_ULONG:7' and JMSDeliveryMode > 'A' and a not between 01 and 0xFL",
)
_VALUES = {"a": 7, "b": "xyz%", "c": True, "d": None}


def seeds():
    for text in _TEXTS:
        yield text.encode() + b"\0" + amqp10(properties=_VALUES, id=7, subject="s", priority=1)
        yield text.encode() + b"\0" + amqp091(headers=_VALUES, message_id="7").properties


def check(data):
    source, _, encoded = data.partition(b"\0")
    text = to_text(source)
    for dialect in Dialect:
        try:
            message_filter = parse_filter(text, dialect)
        except RefusalError as refusal:
            _check_refusal(refusal, text)
            continue
        message_filter.matches_encoded(encoded, 0, len(encoded), 0)
        message = Message(NO_ADDRESS, encoded, b"")
        try:
            message.scan()
        except MalformedError:
            continue
        message_filter.matches(message, 0)


def _check_refusal(refusal, text):
    assert 1 <= refusal.parameters["position"] <= len(text) + 1
    assert refusal.detail.isprintable()
