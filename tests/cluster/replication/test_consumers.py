"""Consumers that have unacknowledged messages while their queue changes its leader."""

import pytest

from tests.cluster.clients import api_of, dead_letters_to, durable
from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, wait_until_in_sync
from tests.support.messaging import (
    QUORUM,
    Inbox,
    consumer_count,
    depth,
    drain_messages,
    get,
    numbered,
    publish,
    round_trip,
    wait_on,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("consumers")) as cluster:
        yield cluster


@pytest.fixture
def nodes(cluster):
    return all_running(cluster)


def quorum_queue(cluster, channel, arguments=None):
    queue = durable(channel, QUORUM | (arguments or {}))
    wait_until_in_sync(cluster)
    return queue


def hand_over(cluster, queue, node):
    api_of(node).post(f"queues/%2F/{queue}/promote", node=node.name)
    wait_until(lambda: cluster.groups()[queue].leader == node.name)


def consume(channel, queue, prefetch, **options):
    channel.basic_qos(prefetch_count=prefetch, **options)
    return Inbox(channel, queue)


def count_of(message):
    return (message.headers or {}).get("x-delivery-count", 0)


@pytest.mark.parametrize(("prefetch", "limit"), [(1, 2), (1, 0), (0, 2)])
def test_hand_overs_dead_letter_no_job_that_is_being_worked_on(cluster, nodes, on, prefetch, limit):
    first, second, third = nodes
    channel = on(third)
    dead = durable(channel)
    queue = quorum_queue(cluster, on(first), {"x-delivery-limit": limit} | dead_letters_to(dead))
    worker = consume(channel, queue, prefetch)
    publish(channel, queue, b"job")
    worker.wait_for(1)
    for number, node in enumerate([second, first, second], 2):
        hand_over(cluster, queue, node)
        wait_until(lambda: consumer_count(channel, queue) == 1)
        if not prefetch:
            worker.wait_for(number)
    channel.basic_ack(worker.messages[0].tag)
    again = worker.wait_for(2)[-1]
    assert count_of(again) == min(limit, len(worker.messages) - 1)
    channel.basic_ack(again.tag)
    assert (depth(channel, queue), depth(channel, dead)) == (0, 0)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("prefetch", [1, 2])
def test_a_busy_consumer_is_sent_only_what_it_has_room_for(cluster, nodes, on, prefetch, is_shared):
    first, second, third = nodes
    queue, channel = quorum_queue(cluster, on(first)), on(third)
    busy = consume(channel, queue, prefetch, global_qos=is_shared)
    publish(channel, queue, b"0")
    [held] = busy.wait_for(1)
    hand_over(cluster, queue, second)
    publish(channel, queue, b"1", b"2")
    wait_until(lambda: consumer_count(channel, queue) == 1)
    busy.wait_for(prefetch)
    assert depth(channel, queue) == 4 - prefetch
    channel.basic_ack(held.tag)
    assert busy.wait_for_bodies(prefetch + 1) == [b"0", *numbered(prefetch)]


@pytest.mark.parametrize("arguments", [QUORUM, {"x-ha-policy": "all", "x-max-priority": 1}])
def test_hand_overs_flag_only_what_was_delivered(cluster, nodes, on, arguments):
    first, second, third = nodes
    queue, channel = durable(on(first), arguments), on(third)
    wait_until_in_sync(cluster)
    publish(channel, queue, *numbered(3))
    get(channel, queue)
    for node in (second, first):
        hand_over(cluster, queue, node)
        assert depth(channel, queue) == 3
    assert [message.redelivered for message in drain_messages(channel, queue)] == [
        True,
        False,
        False,
    ]


def test_a_crash_after_a_hand_over_flags_what_was_delivered_since(cluster, nodes, on):
    first, second, third = nodes
    queue, channel = durable(on(first), {"x-ha-policy": "all"}), on(third)
    wait_until_in_sync(cluster)
    publish(channel, queue, b"job")
    hand_over(cluster, queue, second)
    assert not get(channel, queue).redelivered
    second.kill()
    assert get(channel, queue).redelivered


def test_a_lost_leader_has_counted_only_what_clients_were_given(cluster, nodes, on):
    first, second, third = nodes
    queue, channel = quorum_queue(cluster, on(first), {"x-delivery-limit": 5}), on(second)
    Inbox(on(third), queue)
    third.freeze()
    publish(channel, queue, b"job", b"commits the count")
    first.kill()
    third.kill()
    all_running(cluster)
    job = get(channel, queue)
    assert (job.body, count_of(job)) == (b"job", 0)


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_single_active_consumer_that_leaves_keeps_the_order(cluster, nodes, on, hands_over):
    first, second, third = nodes
    queue = quorum_queue(cluster, on(first), {"x-single-active-consumer": True})
    active, standby = consume(on(third), queue, 2), consume(on(second), queue, 0)
    publish(standby.channel, queue, *numbered(4))
    active.wait_for(2)
    if hands_over:
        hand_over(cluster, queue, second)
        wait_until(lambda: consumer_count(standby.channel, queue) == 2)
    active.cancel()
    active.channel.basic_reject(active.messages[1].tag)  # As pika does with what it has buffered.
    round_trip(active.channel)
    active.channel.close()
    wait_on(standby.channel, lambda: len(standby.messages) == 4)
    assert standby.bodies == numbered(4)
