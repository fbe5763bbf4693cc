"""AMQP 1.0 values and messages, and 0-9-1 properties on their way through that encoding.

Bytes may be refused when they are first decoded. Once they have passed, nothing that the broker
later does with them may fail.
"""

from contextlib import suppress
from random import Random
from uuid import UUID

from fuzz import traffic
from leveret.broker.named_properties import PROPERTY_BYTES_MAX
from leveret.message import headers
from leveret.message.amqp10 import codes, types
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.amqp10.encoder import MessageEncoder
from leveret.message.amqp10.reading import DecodeError
from leveret.message.amqp10.splitter import PayloadSplitter
from leveret.message.amqp10.types import Array, Described, Symbol
from leveret.message.amqp10.values import composite, decode, encode, symbols
from leveret.message.message import NO_ADDRESS, Message, make_address
from leveret.message.properties import HEADERS, split_properties
from leveret.message.table import MalformedError, split_table
from tests.support.bare_messages import SMALL, bare_of

_VALUE, _MESSAGE, _STORED, _BASIC = range(4)  # What an input's first byte says that the rest is.
_ADDRESS = make_address("x", "k")
_EVERY_TYPE = [
    *(None, True, 1, 1 << 40, 1.5, b"\xff", "é", Symbol("s"), UUID(int=1), types.Char("c")),
    *(kind(1) for kind in (types.UByte, types.UShort, types.UInt, types.ULong, types.Byte)),
    *(kind(1) for kind in (types.Short, types.Int, types.Timestamp, types.Float)),
    *(types.Decimal(bytes(4)), [[]], {1: {}}, symbols("a"), Array(codes.NULL, [None], (7,))),
]
_ANNOTATIONS = {
    "x-cc": ["copy"],
    "x-all": _EVERY_TYPE,
    "x-exchange": "x",
    "x-basic-properties": b"\x10\x00\x02",
    "x-opt-delivery-time": types.Timestamp(5),
    "x-opt-deaths": Array(codes.MAP32, [{Symbol("queue"): "a", Symbol("ttl"): types.UInt(5)}]),
}


def seeds():
    random = Random(0)
    yield bytes([_VALUE]) + encode(_EVERY_TYPE)
    envelope = encode(composite(codes.HEADER, True, types.UByte(4), types.UInt(500)))
    named = {Symbol(name): value for name, value in _ANNOTATIONS.items()}
    envelope += encode(Described(codes.MESSAGE_ANNOTATIONS, named))
    fields = UUID(int=1), b"user", "to", "subject", "/queues/a%20b", b"id", Symbol("text/plain")
    properties = encode(composite(codes.PROPERTIES, *fields, None, None, types.Timestamp(5), "g"))
    for bare in (*SMALL, properties):
        for kind in (_MESSAGE, _STORED):
            yield bytes([kind]) + envelope + bare
    for _ in range(30):
        yield bytes([_BASIC]) + traffic.properties(random)


def check(data):
    kind, rest = data[0] % 4 if data else _VALUE, data[1:]
    if kind == _VALUE:
        _check_value(rest)
    elif kind == _BASIC:
        _check_basic(rest)
    else:
        _check_message(rest, is_stored=kind == _STORED)


def _check_value(encoded):
    try:
        shortest = encode(decode(encoded))
    except DecodeError:
        return
    with suppress(DecodeError):  # Shorter, it may have too few bytes for its empty elements.
        assert len(encode(decode(shortest))) == len(shortest)


def _check_message(encoded, is_stored):
    decoder = MessageDecoder(is_stored=is_stored)
    try:
        message = decoder.decode(_ADDRESS, encoded, 0, len(encoded))
    except DecodeError:
        with suppress(DecodeError):
            _in_pieces(encoded)
        return
    assert _fields(decoder.decode(_ADDRESS, encoded, 0, len(encoded))) == _fields(message)
    assert len(message.properties) <= PROPERTY_BYTES_MAX
    if not is_stored and len(encoded) < 1000:  # In pieces, a longer descriptor is refused.
        assert _fields(_in_pieces(encoded)) == _fields(message)
    letter = headers.make_dead_letter(message, "a", headers.EXPIRED, "", "k", 1000)
    for copy in (message, letter, _through_a_stream(letter)):
        delivered = MessageEncoder().encode(copy)
        MessageDecoder().decode(_ADDRESS, delivered, 0, len(delivered))
        assert not message.hidden_fields or bare_of(delivered) == bare_of(encoded)


def _check_basic(properties):
    message = Message(_ADDRESS, properties, b"body")
    try:
        message.scan()
    except MalformedError:
        return
    delivered = MessageEncoder().encode(message)
    assert MessageDecoder().decode(_ADDRESS, delivered, 0, len(delivered)).body == b"body"
    again = _through_a_stream(message)
    sent, got = split_properties(properties), split_properties(again.properties)
    assert (again.address, again.body, sent.keys()) == (_ADDRESS, b"body", got.keys())
    assert split_table(sent.pop(HEADERS, b"")) == split_table(got.pop(HEADERS, b""))
    assert sent == got


def _in_pieces(encoded):
    splitter, body = PayloadSplitter(), b""
    for at in range(0, len(encoded), 7):
        ranges = splitter.split(encoded, at, min(at + 7, len(encoded)))
        body += b"".join(data[start:stop] for data, start, stop in ranges)
    message = splitter.finish(MessageDecoder(), _ADDRESS)
    message.body = body
    return message


def _through_a_stream(message):
    stored = MessageEncoder(is_stored=True).encode(message)
    return MessageDecoder(is_stored=True).decode(NO_ADDRESS, stored, 0, len(stored))


def _fields(message):
    return message.address, message.properties, message.hidden_fields, message.body
