"""Fair delivery at its limits, and what it reads after a restart."""

from contextlib import closing

import pytest
from pika import spec

from leveret.broker.inspection.removal import Removal
from leveret.broker.inspection.search.where import parse_where
from leveret.broker.limits import BrokerLimits
from leveret.broker.queue.features.tenants.fair_delivery import FairDelivery
from leveret.broker.queue.local.local_queue import feature_of
from leveret.storage.disk import opened
from leveret.storage.limits import StorageLimits
from leveret.storage.subqueue_keys import TENANTS_SUBQUEUE
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.test_features import declare, drain, set_policy
from tests.support.manual import ManualNode

FAIR = {"x-fair-by": "tenant"}


def publish(client, *bodies, headers=None, queue="q", **properties):
    """Publish each body for the tenant that its first character names."""
    for body in bodies:
        all_headers = {"tenant": body[0]} | (headers or {})
        client.send(
            message_frames(
                1, queue, body.encode(), delivery_mode=2, headers=all_headers, **properties
            )
        )


def numbered(tenant, count):
    return [f"{tenant}{number}" for number in range(count)]


def queue_of(node):
    return node.broker.vhosts["/"].queues["q"]


def counts(node):
    return dict(feature_of(queue_of(node), FairDelivery).index.most(10)[1])


def records(node):
    return queue_of(node).backlog.subqueue(TENANTS_SUBQUEUE).ready


def remove(node, where):
    removal = Removal(queue_of(node), parse_where(where, 0))
    node.host.settle()
    return removal.taken


def test_a_tenant_whose_flood_was_removed_is_no_longer_the_one_that_loses_messages():
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        client = declare(node, FAIR | {"x-max-length": 10})
        publish(client, "a0", *["a-flood"] * 8, "b0")
        assert remove(node, {"body": "flood"}) == 8
        assert counts(node) == {b"a": 1, b"b": 1}
        publish(client, *numbered("c", 9))
        assert counts(node) == {b"a": 1, b"b": 1, b"c": 8}


@pytest.mark.parametrize("by_policy", [False, True])
def test_a_restart_finds_a_small_tenant_without_reading_the_flood(by_policy):
    limits = StorageLimits(reserve_bytes=16, segment_span=50, tenant_record_messages=50)
    with closing(ManualNode(limits)) as node:
        client = declare(node, None if by_policy else FAIR)
        publish(client, *numbered("f", 300), "s0", *numbered("f", 300), "t0")
        if by_policy:
            set_policy(node, {"fair-by": "tenant"})
        node.restart()
        for segment in queue_of(node).backlog.subqueue(0).segments()[1:6]:
            with opened(node.disk, segment.name()) as file:  # To read this would stop the queue.
                file.write(100, b"damage")
        node.restart()
        client = Client(node)
        assert counts(node) == {b"f": 600, b"s": 1, b"t": 1}
        assert [client.get(1, "q").body for _ in range(4)] == [b"f0", b"s0", b"t0", b"f1"]


@pytest.mark.parametrize(
    "limits",
    [
        BrokerLimits(queue_tenants_max=3),
        BrokerLimits(group_index_bytes=0, group_index_bytes_share=1000),
    ],
)
def test_past_a_limit_of_the_index_later_messages_wait_and_all_keep_their_order(limits):
    with closing(ManualNode(broker_limits=limits)) as node:
        client = declare(node, FAIR)
        bodies = [*numbered("a", 5), *(f"{name}{n}" for n in range(3) for name in "bcdefg")]
        publish(client, *bodies)
        assert counts(node) == {b"a": 5, b"b": 1, b"c": 1}
        assert feature_of(queue_of(node), FairDelivery).unindexed() == 16
        node.restart()
        got = drain(Client(node))
        assert got[:3] == ["a0", "b0", "c0"]
        assert sorted(got, key=lambda body: body[0]) == sorted(bodies)
        assert node.broker.group_index_budget.used == 0


def test_a_policy_can_change_the_header_and_take_the_turns_away(node):
    client = declare(node)
    for number, body in enumerate(numbered("a", 9) + numbered("b", 2)):
        publish(client, body, headers={"half": number // 6})
    set_policy(node, {"fair-by": "tenant"})
    out = [client.get(1, "q", auto_ack=False) for _ in range(2)]
    assert [got.body for got in out] == [b"a0", b"b0"]
    set_policy(node, {"fair-by": "half"})
    client.cast(1, spec.Basic.Nack(out[1].method.delivery_tag))
    node.restart()
    client = Client(node)
    assert [client.get(1, "q").body for _ in range(4)] == [b"a0", b"a6", b"a1", b"a7"]
    assert records(node)
    set_policy(node, {"max-length": 100})
    assert not records(node)
    rest = list(iter(lambda: client.get(1, "q"), None))
    assert b" ".join(got.body for got in rest) == b"a2 a3 a4 a5 a8 b0 b1"
    assert [got.body for got in rest if got.method.redelivered] == [b"b0"]


def test_a_message_that_was_out_before_the_policy_returns_to_its_tenant(node):
    client = declare(node)
    publish(client, "a0", "b0")
    out = [client.get(1, "q", auto_ack=False) for _ in range(2)]
    publish(client, *numbered("c", 40), "b1")
    set_policy(node, {"fair-by": "tenant"})
    client.cast(1, spec.Basic.Nack(out[1].method.delivery_tag, multiple=True))
    assert drain(client)[:6] == ["c0", "b0", "a0", "c1", "b1", "c2"]


def test_expired_messages_leave_the_counts_the_index_and_the_records(node):
    client = declare(node, FAIR)
    publish(client, *numbered("f", 40), expiration="100")
    publish(client, "f-kept", "s0")
    assert records(node) == 10
    node.host.advance(2500)
    assert (counts(node), records(node)) == ({b"f": 1, b"s": 1}, 0)
    publish(client, *numbered("s", 20), expiration="100")  # Behind one that stays.
    node.host.advance(2500)
    assert counts(node) == {b"f": 1, b"s": 1}
    assert drain(client) == ["f-kept", "s0"]
    assert node.broker.group_index_budget.used == 0


def test_a_limit_in_bytes_drops_from_the_tenant_with_the_most_bytes(node):
    client = declare(node, FAIR | {"x-max-length-bytes": 100})
    publish(client, *numbered("s", 8), *[f"L{number}" + "." * 38 for number in range(5)])
    got = [body[:2] for body in drain(client)]
    assert sorted(got) == ["L3", "L4", *numbered("s", 8)]


def test_a_delayed_message_joins_the_back_of_its_tenant(node):
    client = declare(node, FAIR)
    publish(client, "s-late", headers={"x-deliver-after": 50})
    publish(client, *numbered("f", 4), "s0")
    node.host.advance(100)
    assert drain(client) == ["f0", "s0", "f1", "s-late", "f2", "f3"]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_with_ordered_groups_tenants_take_turns_among_the_free_groups(is_restarted):
    with closing(ManualNode()) as node:
        client = declare(node, FAIR | {"x-message-groups": True})
        for number in range(30):
            publish(client, f"f{number}", headers={"x-group-id": number})
        publish(client, "s0", "s1", headers={"x-group-id": "one"})
        publish(client, "u0", "u1")
        if is_restarted:
            node.restart()
            client = Client(node)
        out = [client.get(1, "q", auto_ack=False) for _ in range(6)]
        assert b" ".join(got.body for got in out) == b"f0 s0 u0 f1 u1 f2"
        client.cast(1, spec.Basic.Ack(out[1].method.delivery_tag))
        assert drain(client) == ["f3", "s1", *numbered("f", 30)[4:]]
        client.cast(1, spec.Basic.Ack(0, multiple=True))
        assert node.broker.group_index_budget.used == 0


def test_the_queue_of_an_mqtt_session_keeps_its_order(node):
    client = declare(node, FAIR, "mqtt-subscription-xqos1")
    publish(client, "a0", "a1", "b0", queue="mqtt-subscription-xqos1")
    assert drain(client, "mqtt-subscription-xqos1") == ["a0", "a1", "b0"]
