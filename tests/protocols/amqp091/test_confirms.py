"""Publisher confirms and returned messages."""

import pytest
from pika import spec
from pika.exceptions import NackError

from tests.support.messaging import collect_returns, depth, drain, publish, round_trip, wait_on
from tests.support.wire import header_frame, method_frame

PERSISTENT = b"\x10\x00\x02"
ALWAYS_FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


def read_confirms(wire, count):
    """Return the verdict on publishes 1 to `count`, checking that each gets exactly one."""
    verdicts = {}
    while len(verdicts) < count:
        confirm = wire.read_method()
        last = confirm.delivery_tag
        assert last <= count
        assert last not in verdicts
        for number in range(1 if confirm.multiple else last, last + 1):
            verdicts.setdefault(number, confirm.NAME)
    return [verdicts[number] for number in range(1, count + 1)]


def test_publishes_are_numbered_from_the_first_select(wire, queue):
    wire.publish(queue, b"before")
    wire.call(1, spec.Confirm.Select())
    wire.publish(queue, b"first")
    assert wire.expect(spec.Basic.Ack).delivery_tag == 1
    wire.call(1, spec.Confirm.Select())
    wire.publish(queue, b"second")
    assert wire.expect(spec.Basic.Ack).delivery_tag == 2


def test_each_channel_numbers_its_own_publishes(wire, queue):
    wire.open_channel(2)
    for number in (1, 2):
        wire.call(number, spec.Confirm.Select())
        wire.publish(queue, channel=number)
        assert wire.expect(spec.Basic.Ack).delivery_tag == 1


def test_every_publish_of_a_mixed_burst_gets_its_own_verdict(wire, channel, new_queue, name):
    durable, transient, full = new_queue(durable=True), new_queue(), new_queue(ALWAYS_FULL)
    wire.call(1, spec.Confirm.Select())
    for key in [durable, full, transient, name] * 100:
        wire.publish(key, b"burst", PERSISTENT)
    assert read_confirms(wire, 400) == ["Basic.Ack", "Basic.Nack", "Basic.Ack", "Basic.Ack"] * 100
    assert (depth(channel, durable), depth(channel, transient)) == (100, 100)


def test_an_unroutable_mandatory_message_is_returned_and_then_acked(wire, name):
    wire.call(1, spec.Confirm.Select())
    method = spec.Basic.Publish(routing_key=name, mandatory=True)
    wire.send(method_frame(1, method), header_frame(1, 0))
    assert wire.read_method() == spec.Basic.Return(312, "NO_ROUTE", "", name)
    wire.read_content()
    assert wire.expect(spec.Basic.Ack).delivery_tag == 1


@pytest.mark.parametrize("size", [0, 5, 2_000_000])
def test_a_return_brings_back_the_whole_message(plain_channel, new_exchange, size):
    exchange, returned = new_exchange(), collect_returns(plain_channel)
    publish(plain_channel, "k", bytes(size), exchange=exchange, mandatory=True, message_id="m")
    [message] = wait_on(plain_channel, lambda: returned)
    assert message.method == spec.Basic.Return(312, "NO_ROUTE", exchange, "k")
    assert (message.properties.message_id, message.body.count(0)) == ("m", size)


def test_only_unroutable_mandatory_messages_are_returned(plain_channel, queue, name):
    returned = collect_returns(plain_channel)
    publish(plain_channel, name, b"dropped")
    publish(plain_channel, queue, b"routed", mandatory=True)
    publish(plain_channel, name, b"returned", mandatory=True)
    round_trip(plain_channel)
    assert [message.body for message in wait_on(plain_channel, lambda: returned)] == [b"returned"]


def test_one_refusing_queue_nacks_the_publish_but_the_others_keep_it(
    channel, new_exchange, new_queue, bound_queue
):
    exchange = new_exchange("fanout")
    channel.queue_bind(new_queue(ALWAYS_FULL), exchange)
    roomy = bound_queue(exchange)
    with pytest.raises(NackError) as nacked:
        publish(channel, "", b"partly", exchange=exchange, mandatory=True)
    assert nacked.value.messages == []  # Not returned.
    assert drain(channel, roomy) == [b"partly"]
