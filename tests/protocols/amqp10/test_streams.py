"""Streams over AMQP 1.0, mostly with RabbitMQ's own Python client."""

from contextlib import closing
from datetime import UTC, datetime

import pytest
from rabbitmq_amqp_python_client import (
    Environment,
    Message,
    MessageProperties,
    OffsetSpecification,
    StreamConsumerOptions,
    StreamFilterOptions,
    StreamSpecification,
)

from leveret.message.amqp10 import codes, values
from leveret.message.amqp10.types import Described, Symbol, Timestamp
from leveret.protocols.amqp10 import performatives as p
from tests.protocols.amqp10.raw import message, queue_address
from tests.support.official_reader import OfficialReader

FIRST = {Symbol("offset"): Described("rabbitmq:stream-offset-spec", "first")}
# The subject, the filter value and the total of each message. The last is there to end a read.
ORDERS = [("eu.new", "a", 10), ("us.new", "b", 200), ("eu.paid", None, 300), ("eu.new", "a", 400)]


@pytest.fixture
def official(next_url, name):
    """A connection of the official client, which has declared a stream."""
    with closing(Environment(uri=next_url())) as environment:
        connection = environment.connection()
        connection.dial()
        connection.management().declare_queue(StreamSpecification(name=name))
        yield connection


@pytest.fixture
def stream(new_queue):
    return new_queue({"x-queue-type": "stream"}, durable=True)


def reader(raw, stream, filters=FIRST, **properties):
    source = p.Source(queue_address(stream), filter=filters)
    named = {Symbol(f"x-{key.replace('_', '-')}"): value for key, value in properties.items()}
    return raw.attach(p.RECEIVER, source, p.Target(), properties=named or None)


def fill(raw, stream, count):
    sender = raw.sender(queue_address(stream))
    for n in range(count):
        assert raw.publish(sender, message(b"%d" % n, n=n)) == p.Accepted()
    return sender


def offsets(deliveries):
    return [delivery.annotations["x-stream-offset"] for delivery in deliveries]


@pytest.mark.parametrize(
    ("offset", "filters", "expected"),
    [
        (OffsetSpecification.first, None, [0, 1, 2, 3]),
        (2, None, [2, 3]),
        (datetime(2020, 1, 1, tzinfo=UTC), None, [0, 1, 2, 3]),
        (0, {"values": ["a"]}, [0, 3]),
        (0, {"values": ["a", "c"], "match_unfiltered": True}, [0, 2, 3]),
        (0, {"message_properties": MessageProperties(subject="&s:.new")}, [0, 1, 3]),
        (0, {"application_properties": {"total": 400}}, [3]),
        (0, {"sql": "p.subject LIKE 'eu.%' AND total > 100"}, [2, 3]),
        (0, {"values": ["a", "b"], "sql": "total > 100"}, [1, 3]),
    ],
)
def test_offsets_and_filters(official, name, offset, filters, expected):
    publisher = official.publisher(queue_address(name))
    for subject, value, total in ORDERS:
        order = Message(body=b"order", subject=subject, application_properties={"total": total})
        order.annotations = {"x-stream-filter-value": value} if value else None
        publisher.publish(order)
    options = StreamConsumerOptions(offset, filters and StreamFilterOptions(**filters))
    received = OfficialReader(official, queue_address(name), options).take(len(expected))
    assert [order.annotations["x-stream-offset"] for order in received] == expected
    assert [order.subject for order in received] == [ORDERS[at][0] for at in expected]


def test_the_bare_message_comes_back_byte_for_byte(raw, stream):
    # Wide encodings, which a broker that decodes and encodes again would shorten.
    bare = (
        b"\x00\x53\x73\xd0\x00\x00\x00\x0b\x00\x00\x00\x01\xb1\x00\x00\x00\x02id"
        b"\x00\x53\x74\xc1\x0d\x02\xa1\x01n\x81\x00\x00\x00\x00\x00\x00\x00\x07"
        b"\x00\x53\x76\xc0\x02\x01\x41\x00\x53\x76\x45"
    ) + values.encode(Described(codes.FOOTER, {Symbol("x-hash"): b"h"}))
    raw.publish(raw.sender(queue_address(stream)), bare)
    (delivery,), _ = raw.drain(reader(raw, stream), 0, 5)
    assert delivery.payload.endswith(bare)
    assert offsets([delivery]) == [0]


def test_a_reader_begins_at_the_end_unless_told_otherwise(raw, stream):
    sender = fill(raw, stream, 2)
    late = {Symbol("offset"): Described("rabbitmq:stream-offset-spec", Timestamp(1 << 42))}
    handles = [reader(raw, stream, filters) for filters in (None, late)]
    assert [raw.drain(handle, 0, 5)[0] for handle in handles] == [[], []]
    raw.publish(sender, message(b"new"))
    assert offsets(raw.drain(handles[0], 5, 5)[0]) == [2]


def test_an_invalid_offset_refuses_the_link(raw, stream):
    reader(raw, stream, {Symbol("offset"): Described("rabbitmq:stream-offset-spec", "soon")})
    assert raw.attached.source is None
    assert "invalid_stream_offset_arg" in raw.expect(p.Detach).error.description


@pytest.mark.leveret_only
def test_a_stored_offset_passes_what_is_accepted_or_filtered_out(raw, stream):
    fill(raw, stream, 6)
    tracked = {"stream_automatic_offset_tracking": True, "stream_consumer_name": "billing"}
    odd = FIRST | {Symbol("odd"): Described("amqp:sql-filter", "n % 2 = 1")}
    handle = reader(raw, stream, odd, **tracked)
    deliveries, _ = raw.drain(handle, 0, 10)
    assert offsets(deliveries) == [1, 3, 5]
    raw.settle(deliveries[0].id)
    raw.detach(handle)
    assert offsets(raw.drain(reader(raw, stream, **tracked), 0, 10)[0]) == [3, 4, 5]


@pytest.mark.leveret_only
def test_the_next_active_consumer_goes_on_from_the_last(raw, dial, stream):
    fill(raw, stream, 3)
    other = dial().open().begin()
    group = {"single_active_consumer": True, "stream_consumer_name": "billing"}
    active = reader(raw, stream, **group)
    raw.flow(active, 0, 2)
    first, _ = raw.receive(), raw.receive()
    standby = reader(other, stream, **group)
    assert other.drain(standby, 0, 5)[0] == []
    other.flow(standby, 5, 5)
    raw.settle(first.id)
    raw.detach(active)
    assert offsets([other.receive(), other.receive()]) == [1, 2]
    assert [flow.properties["rabbitmq:active"] for flow in other.skipped if flow.properties][-1]
