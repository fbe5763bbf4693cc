"""A message reaches its consumer as it was sent."""

import random
import struct

import pika
import pytest
from pika import spec

from tests.support.messaging import (
    Inbox,
    closes_channel,
    depth,
    drain,
    get,
    numbered,
    publish,
    round_trip,
)
from tests.support.wire import (
    FRAME_MAX,
    FRAME_OVERHEAD,
    NO_PROPERTIES,
    headers_property,
    sized,
    table,
)

MIB = 1024 * 1024
BODY_BYTES_MAX = 128 * MIB
ONE_FRAME = FRAME_MAX - FRAME_OVERHEAD
PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "headers": {"text": "é", "nested": {"list": [1, "two", None]}},
    "delivery_mode": 2,
    "priority": 7,
    "correlation_id": "request-1",
    "reply_to": "replies",
    "expiration": "3600000",
    "message_id": "message-1",
    "timestamp": 1_700_000_000,
    "type": "order.created",
    "user_id": "guest",
    "app_id": "shop",
    "cluster_id": "east",
}
EVERY_LETTER = {
    b"A": b"A" + sized(b"b\x01S" + sized(b"two") + b"V"),
    b"B": b"B\xff",
    b"D": b"D\x02" + struct.pack(">I", 314),
    b"F": b"F" + table({b"inner": b"u\xff\xff"}),
    b"I": b"I" + struct.pack(">i", -(2**31)),
    b"S": b"S" + sized(b"\xff not UTF-8"),
    b"T": b"T" + struct.pack(">Q", 2**63),
    b"V": b"V",
    b"b": b"b\x80",
    b"d": b"d" + struct.pack(">d", 0.1),
    b"f": b"f" + struct.pack(">f", 0.1),
    b"i": b"i\xff\xff\xff\xff",
    b"l": b"l" + struct.pack(">q", -(2**63)),
    b"s": b"s\x80\x00",
    b"t": b"t\x01",
    b"u": b"u\xff\xff",
    b"x": b"x" + sized(b"\x00\xce"),
    b"\xff": b"V",
}


def noise(size):
    return random.Random(size).randbytes(size)


def fetch(wire, queue):
    wire.cast(1, spec.Basic.Get(queue=queue, no_ack=True))
    wire.expect(spec.Basic.GetOk)
    return wire.read_content()


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "persistent"])
@pytest.mark.parametrize("size", [0, 1, 4096, ONE_FRAME, ONE_FRAME + 1, MIB, MIB + 1, 5 * MIB])
def test_a_body_of_any_size_arrives_whole(channel, new_queue, size, durable):
    queue, body = new_queue(durable=durable), noise(size)
    publish(channel, queue, body, body, delivery_mode=1 + durable)
    pulled = get(channel, queue).body
    [pushed] = Inbox(channel, queue).wait_for_bodies(1)
    assert (pulled == body, pushed == body) == (True, True)  # Spares pytest a huge diff.


@pytest.mark.leveret_only
def test_the_largest_body_arrives_whole(wire, queue):
    body = noise(MIB) * 128
    wire.publish_in_frames(queue, body)
    _properties, chunks = fetch(wire, queue)
    arrived_whole = b"".join(chunks) == body
    assert arrived_whole


@pytest.mark.leveret_only
def test_one_byte_more_is_refused(wire, channel, queue):
    wire.publish_in_frames(queue, bytes(BODY_BYTES_MAX + 1))
    detail = "message size 134217729 is larger than configured max size 134217728"
    assert wire.read_close(spec.Channel) == (406, f"PRECONDITION_FAILED - {detail}", 60, 40)
    assert depth(channel, queue) == 0


def test_a_large_body_fans_out_and_survives_a_requeue(channel, new_exchange, new_queue):
    exchange, body = new_exchange("fanout"), noise(2 * MIB)
    first, second = new_queue(durable=True), new_queue(durable=True)
    channel.queue_bind(first, exchange)
    channel.queue_bind(second, exchange)
    publish(channel, "", body, exchange=exchange, delivery_mode=2)
    channel.queue_delete(first)
    channel.basic_nack(get(channel, second).tag)
    arrived_whole = get(channel, second).body == body
    assert arrived_whole


def test_an_empty_body_has_no_body_frame_and_gains_no_property(wire, queue):
    wire.publish(queue, b"")
    assert fetch(wire, queue) == (NO_PROPERTIES, [])
    assert isinstance(wire.call(1, spec.Basic.Qos()), spec.Basic.QosOk)


@pytest.mark.parametrize("frame_max", [pytest.param(4096, marks=pytest.mark.leveret_only), 8192])
def test_a_body_is_cut_to_the_consumers_frame_max(raw_socket, channel, queue, frame_max):
    body = noise(10_000)
    publish(channel, queue, body)
    _properties, chunks = fetch(raw_socket.handshake(frame_max=frame_max).open_channel(), queue)
    assert max(map(len, chunks)) <= frame_max - FRAME_OVERHEAD
    assert b"".join(chunks) == body


def test_all_properties_arrive_together(channel, new_queue):
    queue = new_queue(durable=True)
    publish(channel, queue, b"", **PROPERTIES)
    assert get(channel, queue).properties == pika.BasicProperties(**PROPERTIES)


def test_each_property_arrives_alone(channel, queue):
    for key, value in PROPERTIES.items():
        publish(channel, queue, b"", **{key: value})
        assert get(channel, queue).properties == pika.BasicProperties(**{key: value})


def test_headers_keep_their_letters(wire, queue):
    properties = headers_property(table(EVERY_LETTER))
    wire.publish(queue, properties=properties)
    assert fetch(wire, queue)[0] == properties


def test_headers_keep_their_letters_when_the_broker_rewrites_the_table(wire, queue):
    wire.publish(queue, properties=headers_property(table({b"BCC": b"A\0\0\0\0", **EVERY_LETTER})))
    assert fetch(wire, queue)[0] == headers_property(table(EVERY_LETTER))


def test_a_capital_l_is_read_as_a_64_bit_integer(wire, channel, queue):
    wire.publish(queue, properties=headers_property(table({b"n": b"L" + struct.pack(">q", 7)})))
    assert get(channel, queue).headers == {"n": 7}


def test_equal_message_ids_mean_nothing(channel, queue):
    publish(channel, queue, b"same", b"same", message_id="1")
    assert drain(channel, queue) == [b"same", b"same"]


def test_a_user_id_must_be_the_login(channel, queue):
    detail = "user_id property set to 'mallory' but authenticated user was 'guest'"
    with closes_channel(channel, 406, detail):
        publish(channel, queue, b"forged", user_id="mallory")


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
def test_a_backlog_comes_out_in_order(channel, plain_channel, new_queue, durable):
    queue, bodies = new_queue(durable=durable), numbered(3000)
    for index, body in enumerate(bodies):
        publish(plain_channel, queue, body, delivery_mode=1 + index % 2)
    round_trip(plain_channel)
    assert Inbox(channel, queue, auto_ack=True).wait_for_bodies(len(bodies)) == bodies
