"""Publishing to a stream and reading it, over AMQP 0-9-1 and STOMP."""

import os
from datetime import UTC, datetime

import pika
import pytest

from tests.broker.stream.reading import STREAM, TRACKING, Reader
from tests.support.messaging import depth, numbered, publish, reject_next, round_trip
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("start", "first"),
    [
        ("first", 0),
        ("last", 4),
        ("next", 5),
        (None, 5),
        (3, 3),
        (-7, 0),
        (1000, 5),
        ("1h", 0),
        (datetime(2001, 1, 1, tzinfo=UTC), 0),
        (datetime(2201, 1, 1, tzinfo=UTC), 5),
    ],
)
def test_a_reader_begins_where_it_asks_to(channel, stream, read, start, first):
    publish(channel, stream, *numbered(5))
    reader = read(start)
    publish(channel, stream, b"5")
    assert reader.offsets(6 - first) == list(range(first, 6))
    assert reader.bodies == numbered(6)[first:]


def test_an_offset_within_a_chunk_is_exact(operator, stream, read):
    channel = operator.connect().channel()
    channel.tx_select()
    publish(channel, stream, b"rolled back")
    channel.tx_rollback()
    publish(channel, stream, *numbered(3000))
    channel.tx_commit()
    assert read(2990).wait_for_bodies(10) == numbered(3000)[2990:]
    assert read("first", prefetch=3000).wait_for_bodies(3000) == numbered(3000)


def test_a_message_keeps_its_address_and_properties(channel, stream, read):
    channel.queue_bind(stream, "amq.topic", "#")
    headers = {"n": 1, "table": {"a": [1, "b"]}, "x-stream-offset": "forged"}
    sent = {"content_type": "text/plain", "expiration": "1", "message_id": "m", "priority": 3}
    publish(channel, "a.b", b"hello", b"", exchange="amq.topic", headers=headers, **sent)
    first, second = read("first").wait_for(2)
    assert (first.method.exchange, first.method.routing_key) == ("amq.topic", "a.b")
    assert {name: getattr(first.properties, name) for name in sent} == sent
    assert second.headers == headers | {"x-stream-offset": 1}
    assert (first.body, second.body) == (b"hello", b"")


def test_large_bodies_are_read_whole(channel, stream, read):
    bodies = [os.urandom(size) for size in (10, 200_000, 3_000_000, 10)]
    publish(channel, stream, *bodies, message_id="large")
    reader = read("first")
    assert reader.wait_for_bodies(4) == bodies
    assert {message.properties.message_id for message in reader.messages} == {"large"}


def test_any_settlement_is_credit_and_nothing_comes_again(channel, stream, read):
    publish(channel, stream, *numbered(6))
    reader = read("first", prefetch=2)
    reader.wait_for(2)
    round_trip(reader.channel)
    assert reader.offsets(2) == [0, 1]
    reader.channel.basic_nack(1, requeue=True)
    reader.channel.basic_reject(2, requeue=False)
    reader.wait_for(4)
    reader.ack(2, 3)
    assert reader.offsets(6) == list(range(6))
    assert depth(channel, stream) == 6


@pytest.mark.parametrize(
    ("arguments", "offsets"),
    [
        ({"x-stream-filter": "red"}, [0, 4]),
        ({"x-stream-filter": ["red", "blue"]}, [0, 1, 4]),
        ({"x-stream-filter": "red", "x-stream-match-unfiltered": True}, [0, 2, 4]),
        ({"x-sql-filter": "n > 2"}, [3, 4]),
    ],
)
def test_a_filter_is_exact_within_a_chunk(operator, stream, read, arguments, offsets):
    channel = operator.connect().channel()
    channel.tx_select()
    for n, value in enumerate(["red", "blue", None, "green", "red"]):
        headers = {"n": n} | ({"x-stream-filter-value": value} if value else {})
        publish(channel, stream, b"", headers=headers)
    channel.tx_commit()
    assert read("first", arguments).offsets(len(offsets)) == offsets


def test_a_purge_keeps_the_offsets_and_hides_what_a_reader_has_read_ahead(operator, stream, read):
    channel = operator.connect().channel()
    channel.tx_select()
    publish(channel, stream, *numbered(5))
    channel.tx_commit()
    reader = read("first", prefetch=1)
    reader.wait_for(1)
    assert channel.queue_purge(stream).method.message_count == 5
    assert depth(channel, stream) == 0
    publish(operator.channel(), stream, b"5")
    reader.ack(0)
    assert reader.offsets(2) == [0, 5]
    assert read("first").offsets(1) == [5]


def test_an_idle_stream_drops_what_is_too_old(channel, read):
    channel.queue_declare("log", durable=True, arguments=STREAM | {"x-max-age": "1s"})
    publish(channel, "log", b"old")
    wait_until(lambda: depth(channel, "log") == 0)
    reader = read("first")
    publish(channel, "log", b"new")
    assert reader.wait_for_bodies(1) == [b"new"]


def test_dead_letters_and_due_messages_reach_a_stream(channel, stream, read):
    to_stream = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": stream}
    channel.queue_declare("work", durable=True, arguments=to_stream)
    publish(channel, "work", b"dead")
    reject_next(channel, "work")
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.queue_bind(stream, "later")
    publish(channel, "", b"due", exchange="later", headers={"x-delay": 20})
    dead, due = read("first").wait_for(2)
    assert (dead.body, dead.headers["x-death"][0]["queue"], due.body) == (b"dead", "work", b"due")


def test_a_shovel_between_streams_resumes_where_it_stopped(operator, channel, stream, read):
    channel.queue_declare("source", durable=True, arguments=STREAM)
    uri = f"amqp:///{operator.vhost}"
    shovel = {"src-uri": uri, "src-queue": "source", "dest-uri": uri, "dest-queue": stream}
    shovel["src-consumer-args"] = {"x-stream-offset": "first"}
    path, reader = f"parameters/shovel/{operator.vhost}/copy", read()
    for count in (1, 2):
        publish(channel, "source", b"%d" % count)
        operator.put(path, {"value": shovel})
        reader.wait_for(count)
        operator.delete(path)
    publish(channel, stream, b"end")
    assert reader.wait_for_bodies(3) == [b"1", b"2", b"end"]


def test_a_shovel_that_names_no_offset_skips_nothing_while_it_is_away(
    operator, channel, stream, read
):
    channel.queue_declare("source", durable=True, arguments=STREAM)
    uri = f"amqp:///{operator.vhost}"
    shovel = {"src-uri": uri, "src-queue": "source", "dest-uri": uri, "dest-queue": stream}
    path, reader = f"parameters/shovel/{operator.vhost}/copy", read()

    def wait_for_readers(count):
        wait_until(lambda: channel.queue_declare("source", True).method.consumer_count == count)

    publish(channel, "source", b"before it existed")
    operator.put(path, {"value": shovel})
    wait_for_readers(1)
    operator.delete(path)
    wait_for_readers(0)
    publish(channel, "source", b"meanwhile")
    operator.put(path, {"value": shovel})
    assert reader.wait_for_bodies(1) == [b"meanwhile"]


def test_stomp_declares_filters_and_seeks(stomp):
    for value in "abab":
        stomp.send("/queue/log", value.encode(), x_queue_type="stream", x_stream_filter_value=value)
    cases = [
        ({"x_stream_offset": "first", "x_stream_filter": "b,c"}, ["1", "3"]),
        ({"x_stream_offset": "offset=2"}, ["2", "3"]),
        ({"x_stream_offset": "timestamp=1000"}, ["0", "1", "2", "3"]),
        ({"x_stream_offset": "last"}, ["3"]),
    ]
    for number, (headers, offsets) in enumerate(cases):
        stomp.subscribe("/queue/log", str(number), ack="client", prefetch_count=9, **headers)
        assert [frame["x-stream-offset"] for frame in stomp.messages(len(offsets))] == offsets
    stomp.cast("SUBSCRIBE", destination="/queue/log", id="no prefetch", ack="client")
    assert "prefetch count is not set" in stomp.last_error()[1]


def test_messages_and_stored_offsets_outlive_a_kill(tmp_path):
    def connect():
        channel = pika.BlockingConnection(pika.URLParameters(broker.url)).channel()
        channel.confirm_delivery()
        return channel

    with BrokerProcess(tmp_path) as broker:
        channel = connect()
        channel.queue_declare("log", durable=True, arguments=STREAM)
        publish(channel, "log", *numbered(3), delivery_mode=1)
        reader = Reader(channel, "log", "first", TRACKING, consumer_tag="billing")
        reader.wait_for(3)
        reader.ack(0)
        reader.cancel()
        broker.kill()
        broker.start()
        reader = Reader(connect(), "log", "first", TRACKING, consumer_tag="billing")
        publish(reader.channel, "log", b"3")
        assert reader.offsets(3) == [1, 2, 3]
        reader.close()
