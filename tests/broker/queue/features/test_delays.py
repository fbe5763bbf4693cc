"""The headers `x-deliver-after` and `x-deliver-at`."""

import random
from datetime import UTC, datetime

import pytest
from pika.exceptions import NackError

from tests.broker.queue.features.helpers import after, bodies_of, now_ms
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    closes_channel,
    depth,
    drain,
    get,
    publish,
    take,
    the_queue,
    try_get,
    wait_for_depth,
)

pytestmark = pytest.mark.leveret_only

YEAR_MS = 365 * 24 * HOUR_MS


@pytest.mark.parametrize("arguments", [{}, QUORUM, {"x-max-priority": 3}])
def test_a_message_comes_when_due_without_the_header(channel, new_queue, arguments):
    queue = new_queue(arguments, durable=True)
    inbox, began_ms = Inbox(channel, queue), now_ms()
    publish(channel, queue, b"later", headers=after(60) | {"mine": 1})
    (message,) = inbox.wait_for(1)
    assert now_ms() >= began_ms + 60
    assert (message.headers, message.redelivered) == ({"mine": 1}, False)


def test_messages_come_in_order_of_due_time_and_never_early(channel, queue):
    start_ms, arrivals = int(now_ms()) + 200, []
    times = [start_ms + wait for wait in random.Random(1).choices(range(100), k=200)]
    channel = channel.connection.channel()
    channel.tx_select()  # So that all wait before any is due, however slow the machine.
    for number, due_ms in enumerate(times):
        publish(channel, queue, b"%d" % number, headers={"x-deliver-at": due_ms})
    channel.tx_commit()
    was_in_time = now_ms() < start_ms
    for _ in times:
        arrivals.append(int(get(channel, queue, auto_ack=True).body))
        assert now_ms() >= times[arrivals[-1]]
    assert not was_in_time or arrivals == sorted(range(200), key=times.__getitem__)


def test_a_delayed_message_is_invisible_and_counted_apart(channel, queue, view):
    publish(channel, queue, b"later", headers=after(10 * YEAR_MS), mandatory=True)
    publish(channel, queue, b"now")
    shown = view(queue)
    assert (shown["messages"], shown["messages_ready"], depth(channel, queue)) == (1, 1, 1)
    assert (shown["messages_delayed"], shown["message_bytes_delayed"]) == (1, 5)
    assert drain(channel, queue) == [b"now"]


@pytest.mark.parametrize(
    "headers",
    [
        after(0),
        after("0"),
        after(None),
        {"x-deliver-at": 5},
        {"x-deliver-at": -5},
        {"x-deliver-at": datetime(2001, 1, 1, tzinfo=UTC)},
    ],
)
def test_a_time_in_the_past_means_now(channel, queue, headers):
    publish(channel, queue, b"now", headers=headers)
    assert try_get(channel, queue).headers == {}


def test_of_both_headers_the_later_counts(channel, queue, view):
    publish(channel, queue, b"", headers={"x-deliver-at": 5} | after(HOUR_MS))
    publish(channel, queue, b"", headers={"x-deliver-at": int(now_ms()) + HOUR_MS} | after(0))
    assert view(queue)["messages_delayed"] == 2


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x-deliver-after", "soon", "expected milliseconds, got 'soon'"),
        ("x-deliver-after", True, "expected milliseconds, got bool"),
        ("x-deliver-after", -1, "-1 is negative"),
        ("x-deliver-after", 11 * YEAR_MS, "it is more than ten years ahead"),
        ("x-deliver-at", [1], "expected milliseconds, got array"),
        ("x-deliver-at", 2**63 - 1, "it is more than ten years ahead"),
    ],
)
def test_a_bad_time_is_refused(channel, queue, name, value, cause):
    with closes_channel(channel, 406, f"invalid header '{name}': {cause}"):
        publish(channel, queue, b"", headers={name: value})


def test_it_is_routed_at_the_publish(channel, new_exchange, bound_queue):
    exchange = new_exchange("fanout")
    first, second = bound_queue(exchange), bound_queue(exchange)
    publish(channel, "", b"later", exchange=exchange, headers=after(50))
    channel.exchange_delete(exchange)
    assert [get(channel, queue).body for queue in (first, second)] == [b"later"] * 2


@pytest.mark.parametrize(
    ("arguments", "properties"), [({"x-message-ttl": 50}, {}), ({}, {"expiration": "50"})]
)
def test_the_ttl_starts_when_it_is_due(
    channel, new_queue, graveyard, to_graveyard, arguments, properties
):
    queue, began_ms = new_queue(arguments | to_graveyard), now_ms()
    publish(channel, queue, b"", headers=after(100), **properties)
    assert get(channel, graveyard).headers["x-first-death-reason"] == "expired"
    assert now_ms() >= began_ms + 150


def test_a_ttl_of_0_reaches_a_consumer_that_is_ready_when_it_is_due(channel, new_queue):
    queue = new_queue({"x-message-ttl": 0})
    inbox = Inbox(channel, queue)
    publish(channel, queue, b"later", headers=after(20))
    assert inbox.wait_for_bodies(1) == [b"later"]


def test_priority_counts_once_it_is_due(channel, new_queue):
    queue = new_queue({"x-max-priority": 5})
    publish(channel, queue, b"low")
    publish(channel, queue, b"high", headers=after(20), priority=5)
    wait_for_depth(channel, queue, 2)
    assert drain(channel, queue) == [b"high", b"low"]


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}])
def test_delayed_messages_fill_a_queue(channel, new_queue, limit):
    queue = new_queue(limit | {"x-overflow": "reject-publish"})
    publish(channel, queue, b"1", b"2", headers=after(HOUR_MS))
    for headers in (None, after(HOUR_MS)):
        with pytest.raises(NackError):
            publish(channel, queue, b"3", headers=headers)


def test_drop_head_drops_ready_messages_first(channel, new_queue, graveyard, to_graveyard):
    queue = new_queue({"x-max-length": 2} | to_graveyard)
    publish(channel, queue, b"first", headers=after(HOUR_MS))
    publish(channel, queue, b"ready")
    publish(channel, queue, b"second", b"third", headers=after(HOUR_MS))
    assert bodies_of(take(channel, graveyard, 2)) == [b"ready", b"first"]


def test_in_a_transaction_a_delay_counts_from_the_commit(channel, plain_channel, queue, view):
    plain_channel.tx_select()
    publish(plain_channel, queue, b"undone", headers=after(HOUR_MS))
    plain_channel.tx_rollback()
    publish(plain_channel, queue, b"later", headers=after(50))
    channel.connection.sleep(0.06)
    began_ms = now_ms()
    plain_channel.tx_commit()
    assert get(channel, queue).body == b"later"
    assert now_ms() >= began_ms + 50
    assert view(queue)["messages_delayed"] == 0


@pytest.mark.parametrize("verb", ["queue_purge", "queue_delete"])
def test_purge_and_delete_count_delayed_messages(channel, queue, verb):
    publish(channel, queue, b"1", b"2", headers=after(HOUR_MS))
    publish(channel, queue, b"3")
    assert getattr(channel, verb)(queue).method.message_count == 3


def test_a_queue_with_delayed_messages_is_not_empty(channel, queue):
    publish(channel, queue, b"", headers=after(HOUR_MS))
    with closes_channel(channel, 406, f"{the_queue(queue)} not empty"):
        channel.queue_delete(queue, if_empty=True)


def test_a_body_in_a_file_of_its_own_can_wait(channel, queue):
    body = random.Random(1).randbytes(3 << 20)
    publish(channel, queue, body, headers=after(20))
    assert get(channel, queue).body == body
