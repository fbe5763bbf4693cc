"""Delivery tags, and acking, rejecting and requeueing deliveries."""

import pytest
from pika import spec

from tests.support.messaging import (
    Inbox,
    closes_channel,
    depth,
    drain,
    drain_messages,
    get,
    numbered,
    publish,
    round_trip,
    take,
    wait_for_depth,
)

SETTLEMENTS = {
    "ack": lambda channel, tag: channel.basic_ack(tag),
    "ack multiple": lambda channel, tag: channel.basic_ack(tag, multiple=True),
    "nack": lambda channel, tag: channel.basic_nack(tag),
    "nack multiple": lambda channel, tag: channel.basic_nack(tag, multiple=True),
    "reject": lambda channel, tag: channel.basic_reject(tag),
}


@pytest.fixture
def holder(channel, plain_channel, queue):
    """A channel that holds messages 0 to 3 under tags 1 to 4; message 4 is still ready."""
    publish(channel, queue, *numbered(5))
    take(plain_channel, queue, 4)
    return plain_channel


def test_delivery_tags_count_from_one_across_queues_gets_and_auto_ack(channel, new_queue):
    pulled, pushed = new_queue(), new_queue()
    publish(channel, pulled, *numbered(3))
    publish(channel, pushed, b"pushed")
    tags = [get(channel, pulled).tag, get(channel, pulled, auto_ack=True).tag]
    tags.append(Inbox(channel, pushed, auto_ack=True).wait_for(1)[0].tag)
    tags.append(get(channel, pulled).tag)
    assert tags == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settle", "left"),
    [
        pytest.param(lambda ch: ch.basic_ack(2), b"0234", id="ack"),
        pytest.param(lambda ch: ch.basic_ack(2, multiple=True), b"234", id="ack multiple"),
        pytest.param(lambda ch: ch.basic_ack(0, multiple=True), b"4", id="ack all"),
        pytest.param(lambda ch: ch.basic_reject(2, requeue=False), b"0234", id="reject"),
        pytest.param(lambda ch: ch.basic_nack(2, False, False), b"0234", id="nack"),
        pytest.param(lambda ch: ch.basic_nack(2, True, False), b"234", id="nack multiple"),
        pytest.param(lambda ch: ch.basic_nack(0, True, False), b"4", id="nack all"),
    ],
)
def test_a_settled_message_is_gone_for_good(channel, holder, queue, settle, left):
    settle(holder)
    holder.close()
    wait_for_depth(channel, queue, len(left))
    assert b"".join(drain(channel, queue)) == left


def test_multiple_passes_over_tags_that_are_already_settled(holder, queue):
    holder.basic_ack(2)
    holder.basic_nack(3, multiple=True)
    assert drain(holder, queue) == [b"0", b"2", b"4"]


def test_multiple_covers_every_queue_of_the_channel(channel, new_queue):
    queues = [new_queue(), new_queue()]
    for queue in queues:
        publish(channel, queue, b"held")
        last = get(channel, queue)
    channel.basic_nack(last.tag, multiple=True)
    assert [drain(channel, queue) for queue in queues] == [[b"held"], [b"held"]]


def test_requeued_messages_regain_their_old_positions(holder, queue):
    holder.basic_reject(2)
    holder.basic_nack(4)
    holder.basic_reject(1)
    messages = [(message.body, message.redelivered) for message in drain_messages(holder, queue)]
    assert messages == [(b"0", True), (b"1", True), (b"3", True), (b"4", False)]


@pytest.mark.parametrize(
    "let_go",
    [
        pytest.param(lambda holder: holder.basic_recover(requeue=True), id="recover"),
        pytest.param(lambda holder: holder.basic_nack(0, multiple=True), id="nack all"),
        pytest.param(lambda holder: holder.close(), id="channel close"),
        pytest.param(lambda holder: holder.basic_ack(99), id="channel error"),
    ],
)
def test_everything_unacked_comes_back_in_order(channel, holder, queue, let_go):
    let_go(holder)
    wait_for_depth(channel, queue, 5)
    messages = drain_messages(channel, queue)
    assert [message.body for message in messages] == numbered(5)
    assert [message.redelivered for message in messages] == [True] * 4 + [False]


@pytest.mark.parametrize(
    "let_go",
    [
        pytest.param(lambda wire: wire.close(), id="lost socket"),
        pytest.param(lambda wire: wire.cast(0, spec.Connection.Close(200, "", 0, 0)), id="close"),
        pytest.param(lambda wire: wire.cast(1, spec.Basic.RecoverAsync(True)), id="recover-async"),
    ],
)
def test_a_raw_client_gives_back_what_it_held(wire, channel, queue, let_go):
    publish(channel, queue, b"held")
    wire.call(1, spec.Basic.Get(queue=queue))
    wire.read_content()
    let_go(wire)
    assert get(channel, queue).redelivered


def test_a_requeued_message_is_pushed_again_under_a_new_tag(channel, queue):
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"again")
    channel.basic_nack(inbox.wait_for(1)[0].tag)
    inbox.wait_for(2)
    channel.basic_recover(requeue=True)
    deliveries = [(message.tag, message.redelivered) for message in inbox.wait_for(3)]
    assert deliveries == [(1, False), (2, True), (3, True)]


def test_a_requeue_does_not_flag_the_copy_in_another_queue(channel, new_exchange, bound_queue):
    exchange = new_exchange("fanout")
    first, second = bound_queue(exchange), bound_queue(exchange)
    publish(channel, "", b"shared", exchange=exchange)
    channel.basic_nack(get(channel, first).tag)
    assert (get(channel, first).redelivered, get(channel, second).redelivered) == (True, False)


def test_auto_acked_messages_never_come_back(channel, plain_channel, queue):
    publish(channel, queue, b"pulled", b"held", b"pushed")
    get(plain_channel, queue, auto_ack=True)
    get(plain_channel, queue)
    Inbox(plain_channel, queue, auto_ack=True).wait_for(1)
    plain_channel.close()
    assert get(channel, queue).body == b"held"
    assert depth(channel, queue) == 0


@pytest.mark.parametrize("settlement", SETTLEMENTS)
def test_a_tag_that_was_never_given_is_refused(holder, settlement):
    with closes_channel(holder, 406, "unknown delivery tag 9"):
        SETTLEMENTS[settlement](holder, 9)


@pytest.mark.parametrize("settlement", SETTLEMENTS)
def test_a_tag_cannot_be_settled_twice(holder, settlement):
    holder.basic_ack(2)
    with closes_channel(holder, 406, "unknown delivery tag 2"):
        SETTLEMENTS[settlement](holder, 2)


def test_tag_zero_is_unknown_without_multiple(holder):
    with closes_channel(holder, 406, "unknown delivery tag 0"):
        holder.basic_ack(0)


@pytest.mark.usefixtures("holder")
def test_a_tag_belongs_to_its_channel(channel):
    with closes_channel(channel, 406, "unknown delivery tag 1"):
        channel.basic_ack(1)


def test_an_auto_acked_tag_cannot_be_acked(channel, queue):
    publish(channel, queue, b"settled")
    with closes_channel(channel, 406, "unknown delivery tag 1"):
        channel.basic_ack(get(channel, queue, auto_ack=True).tag)


def test_acking_everything_when_nothing_is_outstanding_is_no_error(channel):
    channel.basic_ack(0, multiple=True)
    round_trip(channel)
    assert channel.is_open


@pytest.mark.parametrize("settlement", SETTLEMENTS)
def test_settling_after_the_queue_was_deleted_is_no_error(channel, holder, queue, settlement):
    channel.queue_delete(queue)
    SETTLEMENTS[settlement](holder, 2)
    round_trip(holder)
    assert holder.is_open
