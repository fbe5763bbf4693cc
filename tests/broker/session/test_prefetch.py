"""The limits of `basic.qos`, per consumer and per channel."""

import pytest
from pika import spec

from tests.support.messaging import Inbox, depth, get, numbered, publish, take, wait_for_depth

PY_AMQP = {"product": "py-amqp"}


@pytest.fixture
def backlog(channel, queue):
    """A queue of ten messages: its depth shows how many the broker has let out."""
    publish(channel, queue, *numbered(10))
    return queue


def assert_holds(inbox, count, queue, left):
    assert len(inbox.wait_for(count)) == count
    assert depth(inbox.channel, queue) == left


def read_deliveries(wire, count):
    for _ in range(count):
        wire.expect(spec.Basic.Deliver)
        wire.read_content()


def depth_seen_by(wire, queue):
    wire.cast(1, spec.Queue.Declare(queue=queue, passive=True))
    return wire.expect(spec.Queue.DeclareOk).message_count


@pytest.mark.parametrize("global_qos", [False, True], ids=["consumer", "channel"])
def test_each_settled_message_makes_room_for_one_more(channel, backlog, global_qos):
    channel.basic_qos(prefetch_count=3, global_qos=global_qos)
    inbox = Inbox(channel, backlog)
    assert_holds(inbox, 3, backlog, left=7)
    channel.basic_ack(2)
    assert_holds(inbox, 4, backlog, left=6)
    channel.basic_reject(1, requeue=False)
    assert_holds(inbox, 5, backlog, left=5)
    channel.basic_ack(5, multiple=True)
    assert_holds(inbox, 8, backlog, left=2)


def test_each_consumer_has_a_limit_of_its_own(channel, backlog):
    channel.basic_qos(prefetch_count=2)
    first, second = Inbox(channel, backlog), Inbox(channel, backlog)
    assert_holds(second, 2, backlog, left=6)
    channel.basic_ack(first.wait_for(2)[0].tag)
    assert_holds(first, 3, backlog, left=5)


def test_a_limit_applies_only_to_consumers_created_afterwards(channel, backlog):
    channel.basic_qos(prefetch_count=1)
    earlier = Inbox(channel, backlog)
    channel.basic_qos(prefetch_count=3)
    later = Inbox(channel, backlog)
    assert_holds(later, 3, backlog, left=6)
    assert_holds(earlier, 1, backlog, left=6)


def test_a_global_limit_is_shared_by_the_channels_queues(channel, backlog, new_queue):
    other = new_queue()
    channel.basic_qos(prefetch_count=2, global_qos=True)
    first = Inbox(channel, backlog)
    first.wait_for(2)
    second = Inbox(channel, other)
    publish(channel, other, b"waits")
    assert depth(channel, other) == 1
    first.cancel()
    channel.basic_ack(1)
    assert second.wait_for_bodies(1) == [b"waits"]


def test_a_global_limit_comes_on_top_of_the_consumers(channel, backlog):
    channel.basic_qos(prefetch_count=2)
    channel.basic_qos(prefetch_count=3, global_qos=True)
    assert_holds(Inbox(channel, backlog), 2, backlog, left=8)
    assert_holds(Inbox(channel, backlog), 1, backlog, left=7)


def test_raising_a_global_limit_takes_effect_at_once(channel, backlog):
    channel.basic_qos(prefetch_count=1, global_qos=True)
    inbox = Inbox(channel, backlog)
    channel.basic_qos(prefetch_count=4, global_qos=True)
    assert_holds(inbox, 4, backlog, left=6)
    channel.basic_qos(prefetch_count=0, global_qos=True)
    assert_holds(inbox, 10, backlog, left=0)


def test_a_global_limit_does_not_reach_other_channels(channel, plain_channel, backlog):
    plain_channel.basic_qos(prefetch_count=1, global_qos=True)
    assert_holds(Inbox(channel, backlog), 10, backlog, left=0)


@pytest.mark.parametrize("global_qos", [False, True], ids=["consumer", "channel"])
def test_auto_ack_consumers_are_exempt(channel, backlog, global_qos):
    channel.basic_qos(prefetch_count=1, global_qos=global_qos)
    assert_holds(Inbox(channel, backlog, auto_ack=True), 10, backlog, left=0)


@pytest.mark.parametrize("global_qos", [False, True], ids=["consumer", "channel"])
def test_gets_are_exempt_and_use_no_room(channel, backlog, global_qos):
    channel.basic_qos(prefetch_count=1, global_qos=global_qos)
    take(channel, backlog, 3)
    assert_holds(Inbox(channel, backlog), 1, backlog, left=6)
    channel.basic_ack(get(channel, backlog).tag)
    assert depth(channel, backlog) == 5


def test_a_full_consumer_is_passed_over(channel, plain_channel, queue):
    plain_channel.basic_qos(prefetch_count=1)
    full, free = Inbox(plain_channel, queue), Inbox(channel, queue)
    publish(channel, queue, *numbered(6))
    wait_for_depth(channel, queue, 0)
    assert (len(free.wait_for(5)), len(full.wait_for(1))) == (5, 1)


@pytest.mark.leveret_only
def test_py_amqp_changes_the_limit_of_its_live_consumers(raw_socket, backlog):
    wire = raw_socket.handshake(properties=PY_AMQP).open_channel()
    wire.call(1, spec.Basic.Qos(prefetch_count=1))
    wire.call(1, spec.Basic.Consume(queue=backlog))
    read_deliveries(wire, 1)

    wire.cast(1, spec.Basic.Qos(prefetch_count=3))
    wire.expect(spec.Basic.QosOk)
    read_deliveries(wire, 2)
    assert depth_seen_by(wire, backlog) == 7

    wire.call(1, spec.Basic.Qos(prefetch_count=1))
    wire.cast(1, spec.Basic.Ack(2, multiple=True))
    assert depth_seen_by(wire, backlog) == 7
    wire.cast(1, spec.Basic.Ack(3))
    read_deliveries(wire, 1)
    assert depth_seen_by(wire, backlog) == 6
