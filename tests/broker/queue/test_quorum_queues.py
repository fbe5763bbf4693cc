"""Quorum queues, and the delivery limit that Leveret offers on any queue."""

import pytest

from tests.support.messaging import (
    QUORUM,
    Inbox,
    closes_channel,
    drain,
    get,
    numbered,
    publish,
    take,
    the_queue,
    wait_for_depth,
)

REQUEUES = {
    "nack": lambda channel, tag: channel.basic_nack(tag),
    "reject": lambda channel, tag: channel.basic_reject(tag),
    "recover": lambda channel, _tag: channel.basic_recover(requeue=True),
    "close": lambda channel, _tag: channel.close(),
}
any_queue_type = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(QUORUM, id="quorum"),
        pytest.param({}, id="classic", marks=pytest.mark.leveret_only),
    ],
)


@pytest.fixture
def new_quorum_queue(new_queue):
    return lambda arguments=None: new_queue(QUORUM | (arguments or {}), durable=True)


def test_a_quorum_queue_delivers_in_order_within_the_prefetch(channel, new_quorum_queue):
    queue = new_quorum_queue()
    publish(channel, queue, *numbered(4))
    channel.basic_qos(prefetch_count=2)
    inbox = Inbox(channel, queue)
    wait_for_depth(channel, queue, 2)
    channel.basic_ack(inbox.wait_for(2)[-1].tag, multiple=True)
    assert inbox.wait_for_bodies(4) == numbered(4)


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ({}, "non-durable"),
        ({"durable": True, "exclusive": True}, "exclusive-owner"),
        ({"durable": True, "auto_delete": True}, "auto-delete"),
    ],
)
def test_a_quorum_queue_must_be_durable_and_shared(channel, name, flags, fault):
    with closes_channel(channel, 406, f"invalid property '{fault}' for {the_queue(name)}"):
        channel.queue_declare(name, arguments=QUORUM, **flags)


def test_a_redeclare_must_repeat_the_type(channel, new_quorum_queue):
    queue = new_quorum_queue()
    difference = "received none but current is the value 'quorum' of type 'longstr'"
    detail = f"inequivalent arg 'x-queue-type' for {the_queue(queue)}: {difference}"
    with closes_channel(channel, 406, detail):
        channel.queue_declare(queue, durable=True)


def test_a_get_shows_the_delivery_count_from_zero(channel, new_quorum_queue):
    queue = new_quorum_queue()
    publish(channel, queue, b"counted", headers={"mine": 1})
    for count in range(3):
        message = get(channel, queue)
        assert message.headers == {"mine": 1, "x-delivery-count": count}
        assert message.redelivered == (count > 0)
        channel.basic_nack(message.tag)


def test_a_consumer_sees_the_delivery_count_from_the_first_redelivery(channel, new_quorum_queue):
    queue = new_quorum_queue()
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"counted")
    channel.basic_nack(inbox.wait_for(1)[0].tag)
    assert [message.headers for message in inbox.wait_for(2)] == [{}, {"x-delivery-count": 1}]


@pytest.mark.parametrize(
    ("arguments", "requeue", "order"),
    [
        ({}, "nack", b"120"),
        ({}, "reject", b"120"),
        ({}, "close", b"012"),
        ({"x-delivery-limit": 5}, "nack", b"012"),
    ],
    ids=str,
)
def test_without_a_limit_a_refused_message_goes_to_the_back(
    channel, plain_channel, new_quorum_queue, arguments, requeue, order
):
    queue = new_quorum_queue(arguments)
    publish(channel, queue, *numbered(3))
    REQUEUES[requeue](plain_channel, get(plain_channel, queue).tag)
    wait_for_depth(channel, queue, 3)
    assert b"".join(message.body for message in take(channel, queue, 3)) == order


def test_there_is_no_delivery_limit_by_default(channel, new_quorum_queue):
    queue = new_quorum_queue()
    publish(channel, queue, b"tireless")
    for _ in range(25):
        channel.basic_nack(get(channel, queue).tag)
    assert get(channel, queue).headers["x-delivery-count"] == 25


@any_queue_type
@pytest.mark.parametrize("requeue", REQUEUES)
def test_a_limit_of_two_allows_three_deliveries(
    connection, channel, new_queue, graveyard, to_graveyard, kind, requeue
):
    queue = new_queue(kind | to_graveyard | {"x-delivery-limit": 2}, durable=True)
    publish(channel, queue, b"poison")
    for _ in range(3):
        consumer = connection.channel()
        REQUEUES[requeue](consumer, get(consumer, queue).tag)
    [death] = get(channel, graveyard).headers["x-death"]
    assert (death["reason"], death["queue"]) == ("delivery_limit", queue)
    assert drain(channel, queue) == []


@any_queue_type
def test_a_poison_message_stops_blocking_its_consumer(
    channel, new_queue, graveyard, to_graveyard, kind
):
    queue = new_queue(kind | to_graveyard | {"x-delivery-limit": 1}, durable=True)
    publish(channel, queue, b"poison", b"healthy")
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel, queue)
    for count in (1, 2):
        channel.basic_nack(inbox.wait_for(count)[-1].tag)
    assert inbox.wait_for_bodies(3) == [b"poison", b"poison", b"healthy"]
    assert get(channel, graveyard).body == b"poison"


@pytest.mark.parametrize(
    ("arguments", "reason"), [({"x-message-ttl": 10}, "expired"), ({"x-max-length": 1}, "maxlen")]
)
def test_a_quorum_queue_has_ttls_and_length_limits(
    channel, new_quorum_queue, graveyard, to_graveyard, arguments, reason
):
    publish(channel, new_quorum_queue(to_graveyard | arguments), b"old", b"new")
    dead_letter = get(channel, graveyard)
    assert (dead_letter.body, dead_letter.headers["x-first-death-reason"]) == (b"old", reason)


def test_at_least_once_dead_lettering_delivers(channel, new_quorum_queue, graveyard, to_graveyard):
    strategy = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    queue = new_quorum_queue(to_graveyard | strategy)
    publish(channel, queue, b"dead")
    channel.basic_reject(get(channel, queue).tag, requeue=False)
    assert get(channel, graveyard).body == b"dead"
