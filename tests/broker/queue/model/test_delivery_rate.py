"""Delivery rates and pauses, on a clock that the test moves."""

from collections import Counter
from decimal import Decimal

import pytest
from pika import spec

from leveret.broker.events.actor import BROKER
from tests.broker.queue.model.client import Client
from tests.broker.queue.model.test_features import declare, drain, is_accepted, set_policy
from tests.support.wire import method_frame

STREAM = {"x-queue-type": "stream"}


def fill(node, count, arguments=None):
    client = declare(node, arguments)
    assert all(is_accepted(client, number, {"n": number}) for number in range(count))
    return client


def consume(client, tag="c", prefetch=0, **options):
    client.call(1, spec.Basic.Qos(0, prefetch))
    client.call(1, spec.Basic.Consume(0, "q", tag, **options))


def counts_by_step(node, client, step_ms, steps):
    counts = []
    for _ in range(steps):
        node.host.advance(step_ms)
        counts.append(len(client.take_deliveries()))
    return counts


def set_paused(node, is_paused):
    pauses = node.broker.pauses
    (pauses.pause if is_paused else pauses.resume)(node.broker.vhosts["/"].queues["q"], BROKER)
    node.host.settle()


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"x-queue-type": "quorum", "x-fair-by": "n"}, {}),
        ({}, {"x-sql-filter": "n >= 0"}),
        (STREAM, {"x-stream-offset": "first"}),
    ],
)
def test_consumers_share_an_even_rate_and_a_rest_saves_up_little(node, arguments, options):
    client = fill(node, 90, arguments | {"x-delivery-rate": 50})
    node.host.advance(60_000)
    for tag in "ab":
        consume(client, tag, 1000, arguments=options)
    assert len(client.take_deliveries()) == 10
    assert counts_by_step(node, client, 100, 5) == [5] * 5
    node.host.advance(1000)
    assert Counter(each.method.consumer_tag for each in client.take_deliveries()) == {
        "a": 25,
        "b": 25,
    }


def test_a_fraction_holds_for_redeliveries_too(node):
    client = fill(node, 1, {"x-delivery-rate": Decimal("0.25")})
    consume(client)
    for tag in (1, 2, 3):
        assert [each.method.delivery_tag for each in client.take_deliveries()] == [tag]
        client.cast(1, spec.Basic.Reject(tag, requeue=True))
        assert counts_by_step(node, client, 3900, 1) == [0]
        node.host.advance(100)


def test_a_get_waits_up_to_a_second_for_its_turn(node):
    client = fill(node, 3)
    set_policy(node, {"delivery-rate": 0.5})
    assert drain(client) == ["0"]
    node.host.advance(1500)
    assert client.send(method_frame(1, spec.Basic.Get(0, "q", True))) == []
    node.host.advance(500)
    assert [answer.body for answer in client.answers()] == [b"1"]


def test_a_policy_changes_a_live_rate_and_the_lower_of_two_applies(node):
    client = fill(node, 30, {"x-delivery-rate": 4})
    consume(client)
    for rate, expected in ((1, 2), (1000, 8), (2, 4)):
        set_policy(node, {"delivery-rate": rate})
        client.take_deliveries()
        assert counts_by_step(node, client, 2000, 1) == [expected]


def test_a_restart_allows_no_new_burst(node):
    fill(node, 30, {"x-delivery-rate": 50})
    node.restart()
    client = Client(node)
    consume(client)
    assert client.take_deliveries() == []
    assert counts_by_step(node, client, 100, 2) == [5, 5]


@pytest.mark.parametrize("rate", [0, -1, "fast", True, 10**10])
def test_a_bad_rate_is_refused(node, rate):
    declare = spec.Queue.Declare(0, "q", arguments={"x-delivery-rate": rate})
    (answer,) = Client(node).send(method_frame(1, declare))
    assert "invalid arg 'x-delivery-rate'" in answer.reply_text


@pytest.mark.parametrize("arguments", [None, STREAM])
def test_a_pause_outlives_a_restart_and_publishes_go_on(node, arguments):
    fill(node, 2, arguments)
    set_paused(node, True)
    node.restart()
    client = declare(node, arguments)
    consume(client, prefetch=10, arguments=arguments and {"x-stream-offset": "first"})
    assert is_accepted(client, 2, None)
    assert counts_by_step(node, client, 60_000, 1) == [0]
    set_paused(node, False)
    assert [each.body for each in client.take_deliveries()] == [b"0", b"1", b"2"]


def test_messages_expire_in_a_paused_queue_and_the_queue_does_not(node):
    client = fill(node, 1, {"x-expires": 1000, "x-message-ttl": 3000})
    queue = node.broker.vhosts["/"].queues["q"]
    set_paused(node, True)
    assert drain(client) == []
    node.host.advance(5500)
    assert (queue.deleted, queue.ready()) == (False, 0)
    set_paused(node, False)
    node.host.advance(900)
    assert not queue.deleted
    node.host.advance(200)
    assert queue.deleted


def test_repeating_a_pause_or_a_resume_changes_nothing(node):
    client = fill(node, 2)
    for is_paused in (False, True, True):
        set_paused(node, is_paused)
    assert drain(client) == []
    for _ in range(2):
        set_paused(node, False)
    assert (drain(client), node.broker.parameters.by_key) == (["0", "1"], {})


def test_a_namesake_is_not_paused_and_old_pauses_do_not_add_up(node):
    for _ in range(3):
        client = fill(node, 1)
        assert drain(client) == ["0"]
        set_paused(node, True)
        client.call(1, spec.Queue.Delete(0, "q"))
    assert len(node.broker.parameters.by_key) == len(node.broker.paused_queues) == 1
