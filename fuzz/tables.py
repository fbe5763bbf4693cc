"""Field tables and message properties.

Bytes may be refused as malformed when they are first checked. Once they have passed, nothing that
the broker later does with them may fail, because by then there is no client to blame.
"""

from contextlib import suppress
from random import Random

from pika.data import encode_table as pika_encode_table

from fuzz import traffic
from leveret.broker.arguments import Arguments
from leveret.broker.binding import Binding, Destination
from leveret.broker.errors import RefusalError
from leveret.broker.queue.features.registry import require_same_options
from leveret.broker.queue.options import QueueOptions
from leveret.broker.records import ExchangeRecord
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.headers import HeadersMatcher
from leveret.message import headers
from leveret.message.message import Message, make_address
from leveret.message.properties import EXPIRATION, Properties
from leveret.message.table import (
    MalformedError,
    check_table,
    comparable,
    decode_table,
    join_table,
    long_string,
    split_table,
)
from tests.support.wire import headers_property

_TABLE, _PROPERTIES, _DEATH = range(3)  # What an input's first byte says that the rest is.
_ADDRESS = make_address("x", "k")
_EVERY_TYPE = b"".join(
    bytes([1, letter, letter]) + bytes(width)
    for letters, width in {b"V": 0, b"tbB": 1, b"su": 2, b"IifSxAF": 4, b"D": 5, b"lLdT": 8}.items()
    for letter in letters
)


def seeds():
    random = Random(0)
    nested = b""
    for _ in range(63):
        nested = b"\0F" + long_string(nested)
    death = _encoded({"count": 1, "reason": "expired", "queue": "a"})
    for table in (_EVERY_TYPE, nested, death, _encoded({"x-match": "any", "k": 1})):
        yield bytes([_TABLE]) + table
        yield bytes([_DEATH]) + table
    for _ in range(30):
        yield bytes([_TABLE]) + _encoded(traffic.arguments(random))
        yield bytes([_PROPERTIES]) + traffic.properties(random)


def check(data):
    kind, rest = data[0] % 3 if data else _TABLE, data[1:]
    if kind == _PROPERTIES:
        _check_properties(rest)
        return
    if kind == _DEATH:
        rest = b"\x07x-deathA" + long_string(b"F" + long_string(rest))
    is_sound = _check_properties(headers_property(long_string(rest)))
    try:
        check_table(rest, 0, len(rest), 1)
    except MalformedError:
        assert not is_sound, "refused as arguments, but taken as headers"
    else:
        assert is_sound, "refused as headers, but taken as arguments"
        _use_table(rest)


def _use_table(table):
    fields = split_table(table)
    assert split_table(join_table(fields)) == fields
    assert decode_table(table).keys() == fields.keys()
    for value in fields.values():
        assert comparable(value) in {comparable(bytes(bytearray(value)))}
    with suppress(RefusalError):
        QueueOptions(Arguments(table, "a queue"))
    with suppress(RefusalError):
        require_same_options("a queue", table, b"")
    try:
        exchange = Exchange(
            ExchangeRecord(1, "/", "x", "headers", False, False, table), HeadersMatcher()
        )
        binding = Binding(2, exchange, Destination(3, "a", False), "", table)
        exchange.matcher.add(binding)
    except RefusalError:
        return
    assert binding.identity() in {binding.identity()}
    exchange.matcher.match("", Message(_ADDRESS, headers_property(long_string(table)), b""), [])
    exchange.matcher.remove(binding)


def _check_properties(encoded):
    message = Message(_ADDRESS, encoded, b"")
    try:
        message.scan()
    except MalformedError:
        return False
    assert Properties(encoded).encode() == encoded
    headers.cc_routing_keys(message)
    headers.queues_in_cycle(message)
    headers.with_headers(message, {"k": b"V"}).scan()
    for queue, reason, key in (("a", headers.EXPIRED, None), ("b", headers.REJECTED, "k")):
        message = headers.make_dead_letter(message, queue, reason, "", key, 1000)
        assert Properties(message.properties).text(EXPIRATION) is None
        cycle = headers.queues_in_cycle(message)
        assert cycle[:1] == ([] if reason == headers.REJECTED else [queue])
    return True


def _encoded(table):
    pieces = []
    pika_encode_table(pieces, table)
    return b"".join(pieces)[4:]
