"""Delays, retries, keys and groups at their limits, and faults that they once had."""

from contextlib import closing

import pytest
from pika import spec

from leveret.broker.limits import BrokerLimits
from leveret.broker.records import PolicyRecord
from leveret.runtime.future import Future
from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import ManualNode
from tests.support.wire import method_frame

GROUPS = {"x-message-groups": True}
KEYS = {"x-message-deduplication": True}


def declare(node, arguments=None, queue="q"):
    client = Client(node)
    client.call(1, spec.Confirm.Select())
    client.call(1, spec.Queue.Declare(0, queue, durable=True, arguments=arguments))
    return client


def frames(body, headers, queue="q"):
    return message_frames(1, queue, str(body).encode(), delivery_mode=2, headers=headers)


def is_accepted(client, body, headers, queue="q"):
    (answer,) = client.send(frames(body, headers, queue))
    return isinstance(answer, spec.Basic.Ack)


def publish_key(client, key):
    return is_accepted(client, key, {"x-deduplication-header": key})


def drain(client, queue="q"):
    return [got.body.decode() for got in iter(lambda: client.get(1, queue), None)]


def set_policy(node, definition):
    node.broker.put_definition(PolicyRecord(0, "/", "p", False, "", "queues", 0, definition))
    node.host.settle()


def test_past_the_budget_for_keys_new_ones_are_refused_and_none_is_forgotten():
    with closing(ManualNode(broker_limits=BrokerLimits(deduplication_keys_max=3))) as node:
        client = declare(node, KEYS | {"x-cache-ttl": 5000})
        assert [publish_key(client, key) for key in "abcda"] == [True, True, True, False, True]
        assert is_accepted(client, "keyless", None)
        node.host.advance(6000)
        assert publish_key(client, "d")
        assert drain(client) == ["a", "b", "c", "keyless", "d"]


def test_settled_keys_give_their_room_back():
    with closing(ManualNode(broker_limits=BrokerLimits(deduplication_keys_max=2))) as node:
        client = declare(node, KEYS)
        assert [publish_key(client, key) for key in "abc"] == [True, True, False]
        client.get(1, "q")
        node.host.advance(1000)
        assert [publish_key(client, key) for key in "bcd"] == [True, True, False]
        assert drain(client) == ["b", "c"]


def test_past_the_budget_for_groups_a_queue_waits_keeps_its_order_and_starves_no_other():
    limits = BrokerLimits(group_index_bytes=1000, group_index_bytes_share=600)
    with closing(ManualNode(broker_limits=limits)) as node:
        client, other = declare(node, GROUPS), declare(node, GROUPS, "other")
        for number in range(100):
            is_accepted(client, number, {"x-group-id": "stuck"})
        is_accepted(client, "free", {"x-group-id": "free"})
        stuck = client.get(1, "q", auto_ack=False)
        assert client.get(1, "q") is None
        assert 1000 <= node.broker.group_index_budget.used < 1100
        is_accepted(other, "served", {"x-group-id": "a"}, "other")
        assert drain(other, "other") == ["served"]
        client.cast(1, spec.Basic.Ack(stuck.method.delivery_tag))
        assert drain(client) == [*map(str, range(1, 100)), "free"]
        assert node.broker.group_index_budget.used == 0


def test_a_publish_that_restarts_the_scan_of_groups_overtakes_nothing(node):
    for length in range(10, 20):  # By one of these, most of its index is stale.
        client = declare(node, GROUPS | {"x-max-priority": 1, "x-max-length": 3})
        for number in range(length):
            is_accepted(client, number, {"x-group-id": "a"})
        assert drain(client) == [str(number) for number in range(length - 3, length)]
        client.call(1, spec.Queue.Delete(0, "q"))


def test_a_time_in_the_past_does_not_overtake_overdue_messages_on_disk(node):
    is_accepted(declare(node), "overdue", {"x-deliver-after": 5000})
    node.restart()
    client = Client(node)
    node.host.jump(6000)
    node.host.step()  # Its segment is being read.
    client.send(frames("now", {"x-deliver-at": 1}))
    node.host.advance(1)
    assert drain(client) == ["overdue", "now"]


def test_messages_due_at_one_time_keep_their_order_when_that_time_comes(node):
    client, headers = declare(node), {"x-deliver-at": node.host.now_ms() + 10}
    for number in range(3):
        is_accepted(client, number, headers)
        node.host.advance(5)
    assert drain(client) == ["0", "1", "2"]


@pytest.mark.parametrize("limit", [{"x-max-length": 1}, {"x-max-length-bytes": 10}])
def test_a_message_on_its_way_to_a_retry_counts_toward_the_limit(node, limit):
    client = declare(node, limit | {"x-delayed-retry-min": 1000, "x-overflow": "reject-publish"})
    is_accepted(client, "retried", None)
    tag = client.get(1, "q", auto_ack=False).method.delivery_tag
    (answer,) = client.send(method_frame(1, spec.Basic.Nack(tag)), frames("too many", None))
    assert isinstance(answer, spec.Basic.Nack)


def test_a_retry_that_a_policy_has_only_just_asked_for_is_a_redelivery(node):
    client = declare(node)
    is_accepted(client, "tried", None)
    tag = client.get(1, "q", auto_ack=False).method.delivery_tag
    set_policy(node, {"delayed-retry-min": 10})
    client.cast(1, spec.Basic.Nack(tag))
    node.host.advance(11)
    assert client.get(1, "q").method.redelivered


def test_a_key_follows_its_message_although_a_policy_has_given_later_keys_a_ttl(node):
    client = declare(node, KEYS)
    is_accepted(client, "original", {"x-deduplication-header": "a", "x-deliver-after": 10})
    set_policy(node, {"cache-ttl": 1000})
    node.host.advance(5000)
    publish_key(client, "a")
    assert drain(client) == ["original"]
    node.host.advance(1000)
    assert node.broker.deduplication_budget.used == 0


def test_due_messages_that_expire_at_once_wait_for_their_dead_letters_to_leave():
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        client = declare(node, {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-park": False})
        for _ in range(12):
            client.send(frames("", {"x-deliver-after": 10}) * 1000)
        queue = node.broker.vhosts["/"].queues["q"]
        node.host.jump(11)
        for _ in range(5):
            node.host.step()
        assert 8000 < queue.backend.dead_letterer.pending() <= 8192


@pytest.mark.parametrize("fate", ["held up", "deleted"])
def test_a_due_message_that_cannot_be_released_takes_no_memory(node, fate):
    """The message is taken, so the memory budget cannot page it out."""
    assert is_accepted(declare(node), "body", {"x-deliver-after": 500})
    vhost, memory = node.broker.vhosts["/"], node.broker.store.memory
    queue = vhost.queues["q"]
    delays = queue.backend.delays
    delays.delayed.write_to_segments(1 << 30, node.host.now_ms() + 1000)
    assert memory.used  # It is due soon, so it has stayed in memory too.
    node.host.jump(1000)
    node.broker.scheduler.read_clock()
    delays.request_check()
    delays.run(1)
    assert (delays.delayed.ready, delays.count()) == (0, 1)
    if fate == "deleted":
        vhost.delete_queue(queue)
    else:
        delays._backpressure.wait_for(Future())
    node.host.settle()
    assert memory.used == 0
