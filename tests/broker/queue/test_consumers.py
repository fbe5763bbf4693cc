"""Consumers: their rotation, priorities, exclusivity, cancellation and timeouts."""

import re

import pytest
from pika import spec

from tests.support.messaging import (
    Inbox,
    closes_channel,
    consumer_count,
    depth,
    drain,
    get,
    numbered,
    publish,
    round_trip,
    the_queue,
    try_get,
    wait_on,
)
from tests.support.waiting import wait_until

SINGLE_ACTIVE = {"x-single-active-consumer": True}


def test_a_consumer_gets_the_backlog_and_then_new_messages(channel, queue):
    publish(channel, queue, b"old")
    inbox = Inbox(channel, queue, consumer_tag="mine")
    publish(channel, queue, b"new")
    assert inbox.wait_for_bodies(2) == [b"old", b"new"]
    assert inbox.messages[1].method == spec.Basic.Deliver("mine", 2, False, "", queue)


def test_consume_ok_precedes_the_first_delivery_and_brings_a_tag(wire, channel, queue):
    publish(channel, queue, b"waiting")
    wire.cast(1, spec.Basic.Consume(queue=queue))
    tag = wire.expect(spec.Basic.ConsumeOk).consumer_tag
    assert re.fullmatch(r"amq\.ctag-[A-Za-z0-9_-]{22}", tag)
    assert wire.expect(spec.Basic.Deliver).consumer_tag == tag


def test_a_consumer_tag_is_unique_on_its_channel_only(wire, queue):
    consume = spec.Basic.Consume(queue=queue, consumer_tag="twin")
    wire.open_channel(2)
    assert [wire.call(number, consume).consumer_tag for number in (1, 2)] == ["twin", "twin"]
    wire.cast(1, consume)
    assert wire.read_close() == (530, "NOT_ALLOWED - attempt to reuse consumer tag 'twin'", 60, 20)


def test_no_local_is_ignored(wire, queue):
    wire.call(1, spec.Basic.Consume(queue=queue, no_local=True))
    wire.publish(queue, b"my own")
    assert isinstance(wire.read_method(), spec.Basic.Deliver)


def test_get_reports_how_many_are_left(channel, queue):
    publish(channel, queue, *numbered(2))
    assert [get(channel, queue).method.message_count for _ in range(2)] == [1, 0]
    assert try_get(channel, queue) is None


def test_consumers_take_turns_whether_or_not_they_ack(channel, queue):
    inboxes = [Inbox(channel, queue, auto_ack=auto_ack) for auto_ack in (False, True, False)]
    publish(channel, queue, *numbered(6))
    shares = sorted(inbox.wait_for_bodies(2) for inbox in inboxes)
    assert shares == [[b"0", b"3"], [b"1", b"4"], [b"2", b"5"]]


def test_cancel_stops_deliveries_and_requeues_nothing(channel, plain_channel, queue):
    inbox = Inbox(plain_channel, queue)
    publish(channel, queue, b"held")
    [held] = inbox.wait_for(1)
    inbox.cancel()
    publish(channel, queue, b"later")
    assert (consumer_count(channel, queue), depth(channel, queue)) == (0, 1)
    plain_channel.basic_ack(held.tag)
    plain_channel.close()
    assert drain(channel, queue) == [b"later"]


def test_cancelling_an_unknown_tag_is_no_error(wire):
    assert wire.call(1, spec.Basic.Cancel("unknown")) == spec.Basic.CancelOk("unknown")


def test_deleting_a_queue_notifies_its_consumers(channel, plain_channel, queue):
    cancelled = []
    plain_channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    inbox = Inbox(plain_channel, queue)
    channel.queue_delete(queue)
    assert wait_on(channel, lambda: cancelled) == [inbox.tag]


def test_a_client_without_the_capability_is_not_notified(wire, channel, queue):
    wire.call(1, spec.Basic.Consume(queue=queue))
    channel.queue_delete(queue)
    assert isinstance(wire.call(1, spec.Queue.Declare(queue=queue)), spec.Queue.DeclareOk)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_an_exclusive_consumer_clashes_with_any_other(channel, plain_channel, queue, first, second):
    Inbox(channel, queue, exclusive=first)
    with closes_channel(plain_channel, 403, f"{the_queue(queue)} in exclusive use"):
        Inbox(plain_channel, queue, exclusive=second)


def test_a_queue_is_free_again_once_its_exclusive_consumer_goes(channel, queue):
    Inbox(channel, queue, exclusive=True).cancel()
    Inbox(channel, queue)
    Inbox(channel, queue)
    assert consumer_count(channel, queue) == 2


def test_a_consumer_goes_with_a_lost_socket(wire, channel, queue):
    wire.call(1, spec.Basic.Consume(queue=queue, no_ack=True))
    wire.close()
    wait_until(lambda: consumer_count(channel, queue) == 0)
    publish(channel, queue, b"kept")
    assert drain(channel, queue) == [b"kept"]


def test_a_higher_priority_consumer_is_served_while_it_has_credit(channel, queue):
    channel.basic_qos(prefetch_count=2)
    low = Inbox(channel, queue, arguments={"x-priority": -1})
    normal = Inbox(channel, queue)
    high = Inbox(channel, queue, arguments={"x-priority": 10})
    publish(channel, queue, *numbered(5))
    assert high.wait_for_bodies(2) == [b"0", b"1"]
    assert normal.wait_for_bodies(2) == [b"2", b"3"]
    assert low.wait_for_bodies(1) == [b"4"]

    channel.basic_ack(high.messages[0].tag)
    round_trip(channel)
    publish(channel, queue, b"again")
    assert high.wait_for_bodies(3)[-1] == b"again"


def test_consumers_of_equal_priority_take_turns(channel, queue):
    Inbox(channel, queue)
    equals = [Inbox(channel, queue, arguments={"x-priority": 1}) for _ in range(2)]
    publish(channel, queue, *numbered(4))
    assert sorted(inbox.wait_for_bodies(2) for inbox in equals) == [[b"0", b"2"], [b"1", b"3"]]


def test_a_consumer_priority_must_be_an_integer(channel, queue):
    detail = f"invalid arg 'x-priority' for {the_queue(queue)}: \"expected integer, got longstr\""
    with closes_channel(channel, 406, detail):
        Inbox(channel, queue, arguments={"x-priority": "high"})


def test_the_single_active_consumer_keeps_the_queue_even_when_full(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    channel.basic_qos(prefetch_count=2)
    active, standby = Inbox(channel, queue), Inbox(channel, queue)
    publish(channel, queue, *numbered(3))
    assert active.wait_for_bodies(2) == [b"0", b"1"]
    assert (depth(channel, queue), consumer_count(channel, queue)) == (1, 2)
    assert standby.bodies == []


def test_the_next_in_line_takes_over_when_the_active_consumer_cancels(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    first, second, _third = (Inbox(channel, queue) for _ in range(3))
    first.cancel()
    publish(channel, queue, *numbered(2))
    assert second.wait_for_bodies(2) == numbered(2)


@pytest.mark.leveret_only
def test_the_next_in_line_takes_over_once_the_cancelled_consumer_has_acked(channel, new_queue):
    # RabbitMQ hands over at the cancel, so later messages overtake those that are held.
    queue = new_queue(SINGLE_ACTIVE)
    channel.basic_qos(prefetch_count=1)
    active, standby = Inbox(channel, queue), Inbox(channel, queue)
    publish(channel, queue, b"held", b"backlog")
    [held] = active.wait_for(1)
    active.cancel()
    assert depth(channel, queue) == 1
    channel.basic_ack(held.tag)
    assert standby.wait_for_bodies(1) == [b"backlog"]


@pytest.mark.leveret_only
@pytest.mark.parametrize("is_in_line", [True, False])
def test_the_next_in_line_keeps_the_order(channel, plain_channel, new_queue, is_in_line):
    queue = new_queue(SINGLE_ACTIVE)
    plain_channel.basic_qos(prefetch_count=2)
    active = Inbox(plain_channel, queue)
    standby = Inbox(channel, queue) if is_in_line else None
    publish(channel, queue, *numbered(4))
    active.wait_for(2)
    active.cancel()
    standby = standby or Inbox(channel, queue)
    plain_channel.close()
    assert standby.wait_for_bodies(4) == numbered(4)


def test_the_next_in_line_inherits_what_the_active_consumer_held(channel, plain_channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    active = Inbox(plain_channel, queue)
    standby = Inbox(channel, queue)
    publish(channel, queue, *numbered(2))
    active.wait_for(2)
    plain_channel.close()
    inherited = [(message.body, message.redelivered) for message in standby.wait_for(2)]
    assert inherited == [(b"0", True), (b"1", True)]


def test_a_single_active_queue_takes_no_exclusive_consumer(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    with closes_channel(channel, 403, f"{the_queue(queue)} in exclusive use"):
        Inbox(channel, queue, exclusive=True)


@pytest.mark.leveret_only
@pytest.mark.parametrize("set_on", ["queue", "consumer"])
def test_a_consumer_timeout_closes_the_channel_and_requeues(wire, channel, new_queue, set_on):
    timeout = {"x-consumer-timeout": 100}
    queue = new_queue(timeout if set_on == "queue" else None)
    publish(channel, queue, b"slow")
    wire.call(1, spec.Basic.Consume(queue=queue, arguments=timeout if set_on == "consumer" else {}))
    wire.expect(spec.Basic.Deliver)
    wire.read_content()
    close = wire.read_close(spec.Channel)
    assert close.code == 406
    assert close.text.startswith(
        "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out."
    )
    wire.cast(1, spec.Channel.CloseOk())
    assert get(channel, queue).redelivered


@pytest.mark.leveret_only
def test_a_consumer_timeout_spares_consumers_that_owe_nothing(wire, channel, new_queue):
    idle, automatic, overdue = (new_queue({"x-consumer-timeout": 100}) for _ in range(3))
    Inbox(channel, idle)
    inbox = Inbox(channel, automatic, auto_ack=True)
    publish(channel, automatic, b"settled")
    # A later delivery that does time out shows that the time has passed.
    publish(channel, overdue, b"clock")
    wire.call(1, spec.Basic.Consume(queue=overdue))
    wire.expect(spec.Basic.Deliver)
    wire.read_content()
    wire.read_close(spec.Channel)
    publish(channel, automatic, b"still consuming")
    assert inbox.wait_for_bodies(2) == [b"settled", b"still consuming"]
