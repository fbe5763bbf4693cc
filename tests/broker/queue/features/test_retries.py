"""Requeued messages wait before their next delivery (`x-delayed-retry-*`)."""

import pytest
from pika.exceptions import NackError

from tests.broker.queue.features.helpers import now_ms
from tests.support.messaging import (
    HOUR_MS,
    Inbox,
    depth,
    drain,
    get,
    publish,
    try_get,
    wait_for_depth,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

BRIEFLY = {"x-delayed-retry-min": 10}
FOR_LONG = {"x-delayed-retry-min": HOUR_MS}


@pytest.mark.parametrize(
    ("settings", "waits_ms"),
    [
        ({}, [20, 40, 60, 80]),
        ({"x-delayed-retry-max": 50}, [20, 40, 50, 50]),
        ({"x-delayed-retry-multiplier": 1}, [20, 20, 20]),
        ({"x-delayed-retry-multiplier": 3, "x-delayed-retry-max": 100}, [20, 60, 100]),
    ],
)
def test_the_waits_grow(channel, queue_with, settings, waits_ms):
    queue = queue_with({"x-delayed-retry-min": 20} | settings)
    publish(channel, queue, b"")
    message = get(channel, queue)
    assert message.headers == {"x-delivery-count": 0}
    for count, wait_ms in enumerate(waits_ms, 1):
        began_ms = now_ms()
        channel.basic_nack(message.tag)
        message = get(channel, queue)
        assert now_ms() >= began_ms + wait_ms
        assert (message.headers["x-delivery-count"], message.redelivered) == (count, True)


@pytest.mark.parametrize(
    ("settings", "hours"),
    [
        ({}, 4),
        ({"x-delayed-retry-max": 3 * HOUR_MS}, 3),
        ({"x-delayed-retry-multiplier": 2}, 8),
        ({"x-delayed-retry-multiplier": 1.5}, 3.375),
        ({"x-delayed-retry-multiplier": 1e200, "x-delayed-retry-max": 9 * HOUR_MS}, 9),
    ],
)
def test_the_fourth_wait_exactly(channel, api, queue, set_policy, settings, hours):
    set_policy(queue, {"x-delayed-retry-min": 1})
    publish(channel, queue, b"")
    for _ in range(3):
        channel.basic_nack(get(channel, queue).tag)
    message = get(channel, queue)
    set_policy(queue, FOR_LONG | settings)
    began_ms = now_ms()
    channel.basic_nack(message.tag)
    (waiting,) = wait_until(lambda: api.get(f"queues/%2F/{queue}/delayed"))
    assert began_ms - 2 <= waiting["due_at"] - hours * HOUR_MS <= now_ms() + 2
    assert waiting["delivery_count"] == 4


def test_a_delayed_message_frees_its_prefetch_slot(channel, queue_with, view):
    queue = queue_with(FOR_LONG)
    publish(channel, queue, b"bad", b"good")
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel, queue)
    channel.basic_nack(inbox.wait_for(1)[0].tag)
    assert inbox.wait_for_bodies(2) == [b"bad", b"good"]
    shown = view(queue)
    assert (shown["messages_delayed"], shown["messages_unacknowledged"]) == (1, 1)


@pytest.mark.parametrize(
    ("kind", "held"),
    [
        ({}, {"nack", "reject", "close"}),
        ({"x-delayed-retry-type": "all"}, {"nack", "reject", "close"}),
        ({"x-delayed-retry-type": "failed"}, {"reject", "close"}),
        ({"x-delayed-retry-type": "returned"}, {"nack"}),
        ({"x-delayed-retry-type": "disabled"}, set()),
    ],
)
def test_the_type_says_which_requeues_wait(connection, channel, new_queue, kind, held):
    for way in ("nack", "reject", "close"):
        queue, worker = new_queue(FOR_LONG | kind), connection.channel()
        publish(channel, queue, b"")
        tag = get(worker, queue).tag
        if way != "close":
            getattr(worker, f"basic_{way}")(tag, requeue=True)
        worker.close()
        assert depth(channel, queue) == (way not in held), way


def test_past_the_limit_it_is_dead_lettered(channel, queue_with, graveyard, to_graveyard):
    queue = queue_with(BRIEFLY | {"x-delivery-limit": 2} | to_graveyard)
    publish(channel, queue, b"")
    for _ in range(3):
        channel.basic_nack(get(channel, queue).tag)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "delivery_limit"


def test_or_parked_and_sent_back_for_a_fresh_start(channel, api, queue_with, parked):
    queue = queue_with(BRIEFLY | {"x-delivery-limit": 1})
    publish(channel, queue, b"")
    for _ in range(2):
        channel.basic_nack(get(channel, queue).tag)
    wait_for_depth(channel, parked, 1)
    assert api.post(f"queues/%2F/{parked}/move")["moved"] == 1
    assert try_get(channel, queue).headers["x-delivery-count"] == 0


def test_a_reject_without_requeue_does_not_wait(channel, new_queue, graveyard, to_graveyard):
    queue = new_queue(FOR_LONG | to_graveyard)
    publish(channel, queue, b"")
    channel.basic_nack(get(channel, queue).tag, requeue=False)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "rejected"


def test_a_due_retry_goes_before_untried_messages_of_its_priority(channel, queue_with):
    queue = queue_with(BRIEFLY, {"x-max-priority": 2})
    publish(channel, queue, b"retried", b"untried", priority=1)
    channel.basic_nack(get(channel, queue).tag)
    publish(channel, queue, b"urgent", priority=2)
    wait_for_depth(channel, queue, 3)
    assert drain(channel, queue) == [b"urgent", b"retried", b"untried"]


def test_the_ttl_starts_when_it_is_due(channel, new_queue, set_policy, graveyard, to_graveyard):
    queue = new_queue({"x-delayed-retry-min": 80} | to_graveyard)
    publish(channel, queue, b"")
    message = get(channel, queue)
    set_policy(queue, {"x-message-ttl": 40})
    began_ms = now_ms()
    channel.basic_nack(message.tag)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "expired"
    assert now_ms() >= began_ms + 120


def test_it_counts_toward_the_length_limit_and_a_purge(channel, queue_with):
    queue = queue_with(FOR_LONG | {"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(channel, queue, b"")
    channel.basic_nack(get(channel, queue).tag)
    assert depth(channel, queue) == 0
    with pytest.raises(NackError):
        publish(channel, queue, b"")
    assert channel.queue_purge(queue).method.message_count == 1


def test_in_a_transaction_the_wait_starts_at_the_commit(channel, plain_channel, new_queue, view):
    queue = new_queue(FOR_LONG)
    publish(channel, queue, b"")
    plain_channel.tx_select()
    plain_channel.basic_nack(get(plain_channel, queue).tag)
    assert (depth(plain_channel, queue), view(queue)["messages_delayed"]) == (0, 0)
    plain_channel.tx_commit()
    assert (depth(plain_channel, queue), view(queue)["messages_delayed"]) == (0, 1)


def test_a_wait_outlasts_its_policy(channel, queue, set_policy):
    publish(channel, queue, b"")
    message = get(channel, queue)
    set_policy(queue, {"x-delayed-retry-min": 100})
    began_ms = now_ms()
    channel.basic_nack(message.tag)
    depth(channel, queue)
    set_policy(queue, None)
    message = get(channel, queue)
    assert now_ms() >= began_ms + 100
    channel.basic_nack(message.tag)
    assert try_get(channel, queue).redelivered
