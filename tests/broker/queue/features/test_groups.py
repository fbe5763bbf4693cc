"""Ordered groups (`x-message-groups`)."""

import asyncio
import random
from collections import defaultdict

import aio_pika
import pytest

from tests.broker.queue.features.helpers import GROUPS, UNIQUE, after, bodies_of, publish_in_groups
from tests.support.messaging import (
    HOUR_MS,
    Inbox,
    closes_channel,
    drain,
    get,
    publish,
    take,
    try_get,
    wait_for_depth,
)
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only


def take_all(channel, queue):
    return list(iter(lambda: try_get(channel, queue), None))


def test_one_message_of_a_group_is_out_at_a_time(channel, queue_with, view):
    queue = queue_with(GROUPS)
    publish_in_groups(channel, queue, b"a1", b"a2", b"b1", b"b2")
    publish(channel, queue, b"free", b"free")
    out = take_all(channel, queue)
    assert bodies_of(out) == [b"a1", b"b1", b"free", b"free"]
    shown = view(queue)
    assert [shown[n] for n in ("messages_ready", "messages_behind_groups", "groups_held")] == [
        2
    ] * 3
    channel.basic_ack(out[1].tag)
    (message,) = take_all(channel, queue)
    assert (message.body, message.redelivered) == (b"b2", False)


def test_a_group_goes_to_whichever_consumer_is_free(connection, channel, queue_with):
    queue, other = queue_with(GROUPS), connection.channel()
    publish_in_groups(channel, queue, b"a1", b"a2")
    message, inbox = get(channel, queue), Inbox(other, queue)
    channel.basic_ack(message.tag)
    assert inbox.wait_for_bodies(1) == [b"a2"]


@pytest.mark.parametrize("way", ["nack", "reject", "recover", "close", "transaction"])
@pytest.mark.parametrize("retry", [{}, {"x-delayed-retry-min": 10}])
def test_nothing_overtakes_a_requeued_message(connection, channel, queue_with, way, retry):
    queue, worker = queue_with(GROUPS | retry), connection.channel()
    publish_in_groups(channel, queue, b"a1", b"a2")
    tag = get(worker, queue).tag
    {
        "nack": lambda: worker.basic_nack(tag),
        "reject": lambda: worker.basic_reject(tag),
        "recover": lambda: worker.basic_recover(requeue=True),
        "close": worker.close,
        "transaction": lambda: (worker.tx_select(), worker.basic_nack(tag), worker.tx_commit()),
    }[way]()
    first, second = Inbox(channel, queue, auto_ack=True).wait_for(2)
    assert [(m.body, m.redelivered) for m in (first, second)] == [(b"a1", True), (b"a2", False)]


def test_an_ack_in_a_transaction_frees_the_group_at_the_commit(channel, plain_channel, new_queue):
    queue = new_queue(GROUPS)
    publish_in_groups(channel, queue, b"a1", b"a2")
    plain_channel.tx_select()
    plain_channel.basic_ack(get(plain_channel, queue).tag)
    assert try_get(plain_channel, queue) is None
    plain_channel.tx_commit()
    assert try_get(channel, queue).body == b"a2"


def test_priority_chooses_between_groups_never_within_one(channel, queue_with):
    queue = queue_with(GROUPS, {"x-max-priority": 9})
    for body, priority in ((b"a1", 1), (b"a2", 9), (b"b1", 5), (b"b2", 0), (b"c1", 3)):
        publish_in_groups(channel, queue, body, priority=priority)
    assert drain(channel, queue) == [b"b1", b"c1", b"a1", b"a2", b"b2"]


@pytest.mark.parametrize("ending", ["reject", "limit", "cancel", "purge"])
def test_a_group_goes_on_when_its_message_is_given_up(channel, api, queue_with, ending):
    limit = {"x-delivery-limit": 0, "x-park": False} if ending == "limit" else {}
    queue = queue_with(GROUPS | {"x-delayed-retry-min": HOUR_MS} | limit)
    publish_in_groups(channel, queue, b"a1", message_id="m")
    channel.basic_nack(get(channel, queue).tag, requeue=ending != "reject")
    if ending == "purge":
        channel.queue_purge(queue)
    publish_in_groups(channel, queue, b"a2")
    if ending == "cancel":
        assert try_get(channel, queue) is None
        api.delete(f"queues/%2F/{queue}/delayed/m")
    assert get(channel, queue).body == b"a2"


def test_a_purge_leaves_a_group_held_by_its_unacknowledged_message(channel, new_queue):
    queue = new_queue(GROUPS)
    publish_in_groups(channel, queue, b"a1", b"a2")
    (out,) = take_all(channel, queue)
    assert channel.queue_purge(queue).method.message_count == 1
    publish_in_groups(channel, queue, b"a3")
    assert try_get(channel, queue) is None
    channel.basic_ack(out.tag)
    assert drain(channel, queue) == [b"a3"]


def test_messages_expire_and_are_dropped_behind_a_held_one(channel, queue_with):
    queue = queue_with(GROUPS | {"x-max-length": 2})
    publish_in_groups(channel, queue, b"a1")
    out = get(channel, queue)
    publish_in_groups(channel, queue, b"a2", b"a3")
    assert try_get(channel, queue) is None
    publish_in_groups(channel, queue, b"a4", expiration="10")
    wait_for_depth(channel, queue, 1)
    channel.basic_ack(out.tag)
    assert drain(channel, queue) == [b"a3"]


def test_a_delayed_message_joins_its_group_when_due(channel, new_queue):
    queue = new_queue(GROUPS)
    publish_in_groups(channel, queue, b"a-much-later", headers=after(HOUR_MS))
    publish_in_groups(channel, queue, b"a1")
    out = get(channel, queue)
    publish_in_groups(channel, queue, b"a2", headers=after(10))
    wait_for_depth(channel, queue, 1)
    assert try_get(channel, queue) is None
    channel.basic_ack(out.tag)
    assert drain(channel, queue) == [b"a2"]


def test_a_stuck_group_holds_up_no_other(channel, plain_channel, new_queue):
    queue = new_queue(GROUPS)
    publish_in_groups(plain_channel, queue, *[b"a"] * 5000, b"b")
    assert bodies_of(take(channel, queue, 2)) == [b"a", b"b"]


def test_a_policy_applies_to_a_backlog_and_lets_go_of_it(channel, queue, set_policy):
    publish_in_groups(channel, queue, b"a1", b"a2", b"b1", b"a3", b"b2")
    set_policy(queue, GROUPS)
    out = take_all(channel, queue)
    assert bodies_of(out) == [b"a1", b"b1"]
    channel.basic_nack(out[1].tag)
    set_policy(queue, None)
    rest = [(message.body, message.redelivered) for message in take_all(channel, queue)]
    assert rest == [(b"a2", False), (b"b1", True), (b"a3", False), (b"b2", False)]


def test_a_move_leaves_a_held_group_alone(channel, api, new_queue):
    queue, other = new_queue(GROUPS), new_queue()
    publish_in_groups(channel, queue, b"a1", b"a2", b"b1", b"b2")
    out = get(channel, queue)
    assert api.post(f"queues/%2F/{queue}/move", destination=other)["moved"] == 2
    channel.basic_ack(out.tag)
    assert (drain(channel, queue), drain(channel, other)) == ([b"a2"], [b"b1", b"b2"])


def test_a_bad_group_is_refused(channel, new_queue):
    queue, cause = new_queue(GROUPS), "expected a string or an integer, got table"
    with closes_channel(channel, 406, f"invalid header 'x-group-id': {cause}"):
        publish(channel, queue, b"", headers={"x-group-id": {}})


def test_failing_workers_with_every_feature_at_once(broker_url, queue_with, view):
    queue = queue_with(
        GROUPS | UNIQUE | {"x-cache-ttl": HOUR_MS, "x-delayed-retry-min": 2}, {"x-max-priority": 3}
    )
    chance, busy, done = random.Random(1), [], defaultdict(list)
    overlaps = []

    async def work(message):
        group = message.headers["x-group-id"]
        overlaps.append(group in busy)
        busy.append(group)
        await asyncio.sleep(chance.random() / 500)
        busy.remove(group)
        if chance.random() < 0.3:
            await message.nack()
        else:
            done[group].append(int(message.body))
            await message.ack()

    async def scenario():
        async with asyncio.timeout(DEADLINE_S), await aio_pika.connect(broker_url) as connection:
            for _ in range(4):
                channel = await connection.channel()
                await channel.set_qos(prefetch_count=3)
                await (await channel.get_queue(queue)).consume(work)
            for number in [*range(100), *range(50, 150)]:
                headers = {"x-group-id": number % 10, "x-deduplication-header": number}
                message = aio_pika.Message(b"%d" % number, headers=headers, priority=number % 4)
                await channel.default_exchange.publish(message, queue)
            while sum(map(len, done.values())) < 150:
                await asyncio.sleep(0.005)

    asyncio.run(scenario())
    assert not any(overlaps)
    assert done == {group: list(range(group, 150, 10)) for group in range(10)}
    assert wait_until(lambda: view(queue)["discards"]["duplicate"]) == 50
