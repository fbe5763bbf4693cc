"""Stored offsets and single active consumers, over AMQP 0-9-1 and STOMP."""

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.broker.stream.reading import SINGLE_ACTIVE, STREAM, TRACKING
from tests.support.messaging import numbered, publish, round_trip


def has_nothing(reader, channel):
    """Return whether a reader has had no message, although the broker has synced since."""
    channel.queue_declare("other", durable=True)
    publish(channel, "other", b"", b"", delivery_mode=2)
    round_trip(reader.channel)
    return not reader.messages


def test_a_consumer_resumes_at_its_lowest_unacked_message(channel, stream, read):
    publish(channel, stream, *numbered(6))
    reader = read("first", TRACKING, consumer_tag="billing")
    reader.wait_for(6)
    reader.ack(4, 0, 3)
    reader.channel.basic_reject(reader.messages[1].tag, requeue=False)
    reader.close()
    assert read("first", TRACKING, consumer_tag="billing").offsets(4) == [2, 3, 4, 5]
    assert read("first", TRACKING, consumer_tag="audit").offsets(6)[0] == 0
    assert read("first", consumer_tag="billing").offsets(6)[0] == 0


def test_a_requeued_message_comes_again_at_the_next_start(channel, stream, read):
    publish(channel, stream, *numbered(3))
    reader = read("first", TRACKING, consumer_tag="billing")
    reader.wait_for(3)
    reader.channel.basic_nack(reader.messages[1].tag, requeue=True)
    reader.ack(0, 2)
    reader.close()
    assert read(None, TRACKING, consumer_tag="billing").offsets(2) == [1, 2]


@pytest.mark.parametrize("earlier", [0, 2])
def test_nothing_is_missed_after_a_start_with_no_ack(channel, stream, read, earlier):
    publish(channel, stream, *numbered(earlier))
    read("next", TRACKING, consumer_tag="billing").close()
    publish(channel, stream, b"while it was away")
    assert read("next", TRACKING, consumer_tag="billing").offsets(1) == [earlier]


def test_tracking_needs_a_name(stream, read):
    with pytest.raises(ChannelClosedByBroker, match=r"406.*x-stream-consumer-name"):
        read("first", TRACKING, consumer_tag="amq.ctag-generated")


def test_the_next_member_begins_where_the_last_has_stopped(channel, stream, read):
    publish(channel, stream, *numbered(4))
    first, second = read("first", SINGLE_ACTIVE), read("first", SINGLE_ACTIVE)
    other_group = read("first", SINGLE_ACTIVE | {"x-stream-consumer-name": "audit"})
    assert first.offsets(4) == other_group.offsets(4) == [0, 1, 2, 3]
    first.ack(0)
    first.cancel()
    assert has_nothing(second, channel)
    first.ack(1)
    first.close()
    assert second.offsets(2) == [2, 3]


def test_a_member_gives_way_to_a_higher_priority_once_it_has_settled(channel, stream, read):
    publish(channel, stream, *numbered(2))
    low = read("first", SINGLE_ACTIVE)
    low.wait_for(2)
    high = read("first", SINGLE_ACTIVE | {"x-priority": 1})
    assert has_nothing(high, channel)
    publish(channel, stream, b"2", b"3")
    low.ack(0, 1)
    assert high.offsets(2) == [2, 3]
    high.ack(0)
    high.close()
    assert low.offsets(3) == [0, 1, 3]


def test_the_queue_argument_makes_one_group_of_all_protocols(channel, read, stomp):
    arguments = STREAM | {"x-single-active-consumer": True}
    channel.queue_declare("log", durable=True, arguments=arguments)
    publish(channel, "log", *numbered(3))
    stomp.subscribe("/amq/queue/log", ack="client", prefetch_count=2, x_stream_offset="first")
    frames, standby = stomp.messages(2), read()
    assert has_nothing(standby, channel)
    stomp.call("ACK", id=frames[0]["ack"])
    stomp.close()
    assert standby.offsets(2) == [1, 2]
