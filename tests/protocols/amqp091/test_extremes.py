"""Values at the edge of their range. The compiled build holds many in fixed-width integers."""

import pytest

from tests.support.messaging import Inbox, closes_channel, get, publish, the_queue

HUGE = [1 << 31, (1 << 63) - 1]


@pytest.mark.leveret_only
@pytest.mark.parametrize("value", HUGE)
@pytest.mark.parametrize("argument", ["x-delivery-limit", "x-max-length", "x-max-length-bytes"])
def test_a_huge_limit_is_no_limit(channel, new_queue, argument, value):
    queue = new_queue({argument: value})
    publish(channel, queue, b"kept")
    channel.basic_nack(get(channel, queue).tag)
    assert Inbox(channel, queue).wait_for_bodies(1) == [b"kept"]


@pytest.mark.parametrize("argument", ["x-message-ttl", "x-expires"])
def test_ten_years_is_a_valid_time(channel, new_queue, argument):
    queue = new_queue({argument: 315_360_000_000})
    publish(channel, queue, b"kept", expiration="315360000000")
    assert get(channel, queue).body == b"kept"


def test_consumer_priorities_span_64_bits(channel, queue):
    Inbox(channel, queue, arguments={"x-priority": -(1 << 63)})
    highest = Inbox(channel, queue, arguments={"x-priority": (1 << 63) - 1})
    publish(channel, queue, b"first", b"second")
    assert highest.wait_for_bodies(2) == [b"first", b"second"]


def test_another_connections_exclusive_queue_cannot_be_unbound(connect, channel, new_queue):
    queue = new_queue(exclusive=True)
    channel.queue_bind(queue, "amq.direct", "key")
    other = connect().channel()
    detail = (
        f"cannot obtain exclusive access to locked {the_queue(queue)}. It could be originally"
        " declared on another connection or the exclusive property value does not match that of"
        " the original declaration."
    )
    with closes_channel(other, 405, detail):
        other.queue_unbind(queue, "amq.direct", "key")


@pytest.mark.leveret_only
def test_too_many_copy_keys_are_refused(channel):
    with closes_channel(channel, 406, "CC and BCC may have 4096 keys together"):
        publish(channel, "", b"", headers={"CC": [str(number) for number in range(4097)]})


@pytest.mark.leveret_only
def test_large_consumer_arguments_are_refused(channel, queue):
    with closes_channel(channel, 406, "a consumer's arguments may have 2048 bytes"):
        Inbox(channel, queue, arguments={"note": "." * 2048})


@pytest.mark.leveret_only
def test_a_long_cc_is_not_repeated_in_every_death(channel, new_queue, new_exchange):
    last = target = new_queue()
    for _ in range(20):
        exchange = new_exchange("fanout")
        channel.queue_bind(target, exchange)
        target = new_queue({"x-message-ttl": 0, "x-dead-letter-exchange": exchange})
    copies = [f"{number:0100}" for number in range(100)]
    publish(channel, target, b"", headers={"CC": copies})
    deaths = get(channel, last).headers["x-death"]
    assert [len(death["routing-keys"]) for death in deaths] == [101] + [1] * 19
