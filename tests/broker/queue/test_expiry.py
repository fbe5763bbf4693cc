"""Message TTLs and queue expiry.

Nothing here sleeps. To let time pass, a test waits for another message to expire.
"""

import random
import time

import pytest
from pika import spec

from tests.support.messaging import (
    HOUR_MS,
    Inbox,
    closes_channel,
    depth,
    drain,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    wait_for_depth,
    wait_on,
)
from tests.support.waiting import wait_until
from tests.support.wire import method_frame


@pytest.fixture
def let_pass(channel, new_queue):
    def wait(duration_ms):
        alarm = new_queue()
        clock = new_queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": alarm})
        publish(channel, clock, b"tick", expiration=str(duration_ms))
        get(channel, alarm, auto_ack=True)

    return wait


@pytest.mark.parametrize(
    ("arguments", "expiration"),
    [
        pytest.param({"x-message-ttl": 100}, None, id="queue"),
        pytest.param({}, "100", id="message"),
        pytest.param({"x-message-ttl": 100}, str(HOUR_MS), id="queue is shorter"),
        pytest.param({"x-message-ttl": HOUR_MS}, "100", id="message is shorter"),
    ],
)
def test_a_message_expires_after_the_shorter_ttl_and_not_before(
    channel, new_queue, graveyard, to_graveyard, arguments, expiration
):
    queue = new_queue(to_graveyard | arguments)
    started = time.monotonic()
    publish(channel, queue, b"brief", expiration=expiration)
    assert get(channel, graveyard).body == b"brief"
    assert time.monotonic() - started >= 0.099  # A broker may round to a millisecond.
    assert depth(channel, queue) == 0


def test_a_message_is_delivered_within_its_ttl(channel, new_queue):
    queue = new_queue({"x-message-ttl": HOUR_MS})
    publish(channel, queue, b"fresh", expiration=str(HOUR_MS))
    assert drain(channel, queue) == [b"fresh"]


def test_expired_messages_leave_the_count_without_a_consumer(channel, new_queue):
    queue = new_queue({"x-message-ttl": 20})
    publish(channel, queue, *numbered(3))
    wait_for_depth(channel, queue, 0)
    assert drain(channel, queue) == []


def test_an_expired_message_behind_a_live_one_is_never_delivered(channel, queue, let_pass):
    publish(channel, queue, b"first")
    publish(channel, queue, b"stale", expiration="10")
    publish(channel, queue, b"last")
    let_pass(20)
    assert Inbox(channel, queue).wait_for_bodies(2) == [b"first", b"last"]


def test_each_queue_expires_its_own_copy(channel, new_queue, queue):
    brief = new_queue({"x-message-ttl": 10})
    publish(channel, brief, b"shared", headers={"CC": [queue]})
    wait_for_depth(channel, brief, 0)
    assert drain(channel, queue) == [b"shared"]


def test_ttl_zero_expires_what_no_consumer_is_ready_for(
    channel, new_queue, graveyard, to_graveyard
):
    queue = new_queue(to_graveyard | {"x-message-ttl": 0})
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"in time", b"no room")
    assert inbox.wait_for_bodies(1) == [b"in time"]
    assert get(channel, graveyard).body == b"no room"


def test_ttl_zero_lets_a_whole_burst_through_to_a_ready_consumer(wire, channel, new_queue):
    queue = new_queue({"x-message-ttl": 0})
    inbox = Inbox(channel, queue)
    wire.publish_burst(queue, numbered(100))
    assert inbox.wait_for_bodies(100) == numbered(100)


def test_an_unacked_message_expires_only_once_it_is_requeued(
    channel, new_queue, graveyard, to_graveyard, let_pass
):
    queue = new_queue(to_graveyard)
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"held", expiration="50")
    [held] = inbox.wait_for(1)
    let_pass(60)
    assert drain(channel, graveyard) == []

    # Were the clock restarted, the waiting consumer would get it again instead.
    channel.basic_nack(held.tag)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "expired"


@pytest.mark.leveret_only
def test_a_short_ttl_does_not_wait_behind_a_long_one(channel, new_queue, graveyard, to_graveyard):
    queue = new_queue(to_graveyard)
    publish(channel, queue, b"never")
    publish(channel, queue, b"late", expiration=str(HOUR_MS))
    publish(channel, queue, b"soon", expiration="20")
    publish(channel, queue, b"last")
    assert get(channel, graveyard).body == b"soon"
    assert depth(channel, queue) == 3
    assert drain(channel, queue) == [b"never", b"late", b"last"]


def test_a_delay_queue_passes_on_every_message_once_and_none_early(
    channel, plain_channel, new_queue, graveyard, to_graveyard
):
    queue, due, early = new_queue(to_graveyard), {}, []

    def check(_channel, _method, _properties, body):
        if time.monotonic() < due.pop(body):
            early.append(body)

    channel.basic_consume(graveyard, check, auto_ack=True)
    ttls_ms = random.Random(0).choices(range(500), k=500)
    for body, ttl_ms in zip(numbered(500), ttls_ms, strict=True):
        due[body] = time.monotonic() + (ttl_ms - 1) / 1000
        publish(plain_channel, queue, body, expiration=str(ttl_ms))
    wait_on(channel, lambda: not due)
    assert early == []


@pytest.mark.leveret_only
def test_a_low_priority_message_expires_behind_a_high_one(
    channel, new_queue, graveyard, to_graveyard
):
    queue = new_queue(to_graveyard | {"x-max-priority": 5})
    publish(channel, queue, b"urgent", priority=5)
    publish(channel, queue, b"brief", priority=1, expiration="20")
    assert get(channel, graveyard).body == b"brief"


@pytest.mark.parametrize(
    ("expiration", "reason"),
    [
        ("abc", "no_integer"),
        ("", "no_integer"),
        ("-1", "{value_negative,-1}"),
        ("1.5", '{leftover_string,".5"}'),
        ("315360000001", "{value_too_large,315360000001}"),
    ],
)
def test_an_expiration_must_be_a_whole_number_in_range(channel, queue, expiration, reason):
    with closes_channel(channel, 406, f"invalid expiration '{expiration}': {reason}"):
        publish(channel, queue, b"refused", expiration=expiration)


def test_an_unused_queue_expires_without_dead_lettering(
    connection, channel, new_queue, graveyard, to_graveyard
):
    queue = new_queue(to_graveyard | {"x-expires": 100})
    # Publishing is not use, whereas looking with a passive declare would be.
    wait_until(lambda: not is_routed(channel, queue))
    assert not queue_exists(connection, queue)
    assert drain(channel, graveyard) == []


def test_a_consumer_keeps_a_queue_from_expiring(wire, channel, name, let_pass):
    wire.send(
        method_frame(1, spec.Queue.Declare(queue=name, arguments={"x-expires": 500}, nowait=True)),
        method_frame(1, spec.Basic.Consume(queue=name)),
    )
    wire.expect(spec.Basic.ConsumeOk)
    let_pass(600)
    assert is_routed(channel, name)
    wire.close()
    wait_until(lambda: not is_routed(channel, name))


@pytest.mark.parametrize("use", ["get", "redeclare"])
def test_using_a_queue_restarts_its_idle_timer(channel, new_queue, let_pass, use):
    arguments = {"x-expires": 1000}
    queue = new_queue(arguments)
    let_pass(100)
    used = time.monotonic()
    if use == "get":
        channel.basic_get(queue)
    else:
        channel.queue_declare(queue, arguments=arguments)
    wait_until(lambda: not is_routed(channel, queue))
    assert time.monotonic() - used >= 0.999
