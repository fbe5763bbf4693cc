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
    difference = "received 'classic' but current is 'quorum'"
    detail = f"inequivalent arg 'x-queue-type' for {the_queue(queue)}: {difference}"
    with closes_channel(channel, 406, detail):
        channel.queue_declare(queue, durable=True)


@pytest.mark.leveret_only
def test_a_get_shows_the_delivery_count_from_zero(channel, new_quorum_queue):
    queue = new_quorum_queue()
    publish(channel, queue, b"counted", headers={"mine": 1})
    for count in range(3):
        message = get(channel, queue)
        acquired = {"x-acquired-count": count} if count else {}
        assert message.headers == {"mine": 1, "x-delivery-count": count} | acquired
        assert message.redelivered == (count > 0)
        channel.basic_nack(message.tag)


def test_a_consumer_sees_the_delivery_count_from_the_first_redelivery(channel, new_quorum_queue):
    queue = new_quorum_queue()
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"counted")
    channel.basic_reject(inbox.wait_for(1)[0].tag)
    first, second = inbox.wait_for(2)
    assert (first.headers, second.headers) == ({}, {"x-delivery-count": 1, "x-acquired-count": 1})


@pytest.mark.leveret_only
@pytest.mark.parametrize(
    ("arguments", "requeue", "order"),
    [
        ({}, "nack", b"120"),
        ({}, "reject", b"120"),
        ({}, "close", b"012"),
        ({"x-delivery-limit": 5}, "nack", b"012"),
        ({"x-dead-letter-exchange": ""}, "nack", b"120"),
        ({"x-dead-letter-exchange": ""}, "reject", b"012"),
        ({"x-dead-letter-exchange": "", "x-delivery-limit": -1}, "reject", b"120"),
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


@pytest.mark.parametrize(
    ("arguments", "requeue"),
    [
        pytest.param({}, "reject", marks=pytest.mark.leveret_only),
        ({"x-dead-letter-exchange": ""}, "nack"),
        ({"x-dead-letter-exchange": ""}, "recover"),
        ({"x-dead-letter-exchange": "", "x-delivery-limit": -1}, "reject"),
    ],
    ids=str,
)
def test_the_default_limit_needs_a_dead_letter_exchange_and_failures(
    channel, new_quorum_queue, arguments, requeue
):
    queue = new_quorum_queue(arguments)
    publish(channel, queue, b"tireless")
    for _ in range(25):
        REQUEUES[requeue](channel, get(channel, queue).tag)
    assert get(channel, queue).headers["x-acquired-count"] == 25


@pytest.mark.parametrize("requeue", ["reject", "close"])
def test_the_default_limit_allows_21_failed_deliveries(
    connection, channel, new_quorum_queue, graveyard, to_graveyard, requeue
):
    queue = new_quorum_queue(to_graveyard)
    publish(channel, queue, b"poison")
    for _ in range(21):
        channel.basic_nack(get(channel, queue).tag)
        consumer = connection.channel()
        REQUEUES[requeue](consumer, get(consumer, queue).tag)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "delivery_limit"
    assert drain(channel, queue) == []


@pytest.mark.leveret_only
def test_the_default_limit_counts_the_failures_of_transactions_that_wait_for_a_retry(
    channel, plain_channel, new_quorum_queue, graveyard, to_graveyard
):
    queue = new_quorum_queue(to_graveyard | {"x-delayed-retry-min": 1, "x-delayed-retry-max": 1})
    publish(channel, queue, b"poison")
    plain_channel.tx_select()
    for count in range(21):
        message = get(plain_channel, queue)
        assert message.headers["x-delivery-count"] == count
        plain_channel.basic_reject(message.tag)
        plain_channel.tx_commit()
    assert get(channel, graveyard).headers["x-first-death-reason"] == "delivery_limit"


@any_queue_type
@pytest.mark.parametrize(
    "requeue",
    ["reject", "close"]
    + [pytest.param(way, marks=pytest.mark.leveret_only) for way in ("nack", "recover")],
)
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
        channel.basic_reject(inbox.wait_for(count)[-1].tag)
    assert inbox.wait_for_bodies(3) == [b"poison", b"poison", b"healthy"]
    assert get(channel, graveyard).body == b"poison"


def publish_priorities(channel, queue, *priorities):
    for priority in priorities:
        publish(channel, queue, str(priority).encode(), priority=priority)


def test_priorities_go_up_to_31_and_the_default_is_4(channel, new_quorum_queue):
    queue = new_quorum_queue()
    publish_priorities(channel, queue, None, 0, 3, 4, None, 5, 32, 200, 31, 30)
    assert b" ".join(drain(channel, queue)) == b"32 200 31 30 5 None 4 None 3 0"


@pytest.mark.leveret_only
@pytest.mark.parametrize(
    ("arguments", "order"),
    [
        ({"x-max-priority": 2}, b"3 9 1 None 0"),
        ({"x-max-priority": 0}, b"None 0 1 3 9"),
        ({"x-message-groups": True}, b"None 0 1 3 9"),
    ],
    ids=str,
)
def test_a_maximum_priority_or_groups_replace_the_quorum_priorities(
    channel, new_quorum_queue, arguments, order
):
    queue = new_quorum_queue(arguments)
    publish_priorities(channel, queue, None, 0, 1, 3, 9)
    assert b" ".join(drain(channel, queue)) == order


@pytest.mark.parametrize("low", [None, 1])
def test_a_requeued_message_goes_before_higher_priorities(
    channel, plain_channel, new_quorum_queue, low
):
    queue = new_quorum_queue()
    publish(channel, queue, b"requeued", b"untried", priority=low)
    get(plain_channel, queue)
    plain_channel.close()
    wait_for_depth(channel, queue, 2)
    publish(channel, queue, b"urgent", priority=9)
    assert drain(channel, queue) == [b"requeued", b"urgent", b"untried"]


def test_a_single_active_consumer_gives_way_to_a_higher_priority_once_it_has_settled(
    channel, plain_channel, new_quorum_queue
):
    queue = new_quorum_queue({"x-single-active-consumer": True})
    low = Inbox(channel, queue)
    publish(channel, queue, b"first")
    [held] = low.wait_for(1)
    middle = Inbox(plain_channel, queue, arguments={"x-priority": 1})
    high = Inbox(plain_channel, queue, auto_ack=True, arguments={"x-priority": 2})
    publish(channel, queue, b"second")
    wait_for_depth(channel, queue, 1)
    channel.basic_ack(held.tag)
    assert high.wait_for_bodies(1) == [b"second"]
    high.cancel()
    publish(channel, queue, b"third")
    assert (middle.wait_for_bodies(1), low.bodies) == ([b"third"], [b"first"])


@pytest.mark.leveret_only
def test_a_single_active_consumer_goes_on_if_the_higher_one_leaves_first(
    channel, plain_channel, new_quorum_queue
):
    queue = new_quorum_queue({"x-single-active-consumer": True})
    low = Inbox(channel, queue)
    publish(channel, queue, b"first")
    low.wait_for(1)
    high = Inbox(plain_channel, queue, arguments={"x-priority": 1})
    publish(channel, queue, b"second")
    high.cancel()
    assert low.wait_for_bodies(2) == [b"first", b"second"]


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
