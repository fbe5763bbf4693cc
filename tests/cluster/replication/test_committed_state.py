"""Nothing that a client or another queue can see comes from state that is not committed."""

import time
from contextlib import contextmanager

import pytest
from pika import spec

from tests.cluster.clients import DELAYED, api_of, dead_letters_to, durable, fresh
from tests.cluster.copies import all_running, wait_until_in_sync
from tests.cluster.harness import Cluster
from tests.support.messaging import (
    QUORUM,
    Inbox,
    depth,
    drain,
    numbered,
    publish,
    round_trip,
    take,
    wait_for_depth,
)
from tests.support.waiting import wait_until
from tests.support.wire import method_frame, publish_frames

pytestmark = pytest.mark.leveret_only

KEYS = {"x-message-deduplication": True}
DROPPING = [
    {"x-max-length": 1},
    {"x-max-length": 1, "x-message-groups": True},
    {"x-max-length": 5, "x-overflow": "reject-publish"},
    {"x-message-ttl": 0},
    {"x-message-ttl": 1},
]
TTL_MS = 5000


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), lease=5) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    all_running(shared_cluster)
    return shared_cluster


@contextmanager
def frozen(*nodes):
    for node in nodes:
        node.freeze()
    try:
        yield
    finally:
        for node in nodes:
            node.thaw()


@pytest.mark.parametrize("arguments", DROPPING, ids=str)
@pytest.mark.parametrize("consumer_at", [0, 1], ids=["leader", "follower"])
def test_a_burst_reaches_a_waiting_consumer_whole(cluster, on, arguments, consumer_at):
    queue = durable(on(cluster.nodes[0]), QUORUM | arguments)
    inbox = Inbox(on(cluster.nodes[consumer_at]), queue, auto_ack=True)
    on.wire(cluster.nodes[0]).publish_burst(queue, numbered(100))
    assert inbox.wait_for_bodies(100) == numbered(100)


def test_what_a_waiting_consumer_has_no_room_for_is_dropped(cluster, on):
    channel = on(cluster.nodes[0])
    channel.basic_qos(prefetch_count=2)
    limited = durable(channel, QUORUM | {"x-max-length": 3})
    expiring = durable(channel, QUORUM | {"x-message-ttl": 0})
    for queue, left in ((limited, [b"7", b"8", b"9"]), (expiring, [])):
        inbox = Inbox(channel, queue)
        on.wire(cluster.nodes[0]).publish_burst(queue, numbered(10))
        assert inbox.wait_for_bodies(2) == [b"0", b"1"]
        wait_for_depth(channel, queue, len(left))
        assert drain(channel, queue) == left


def test_nothing_leaves_a_queue_that_no_majority_has(cluster, on):
    leader, *followers = cluster.nodes
    channel, exchange = on(leader, confirms=False), fresh()
    queues = [durable(channel, QUORUM | arguments) for arguments in DROPPING]
    target = durable(channel)
    dying = durable(channel, QUORUM | dead_letters_to(target) | {"x-message-ttl": 0})
    channel.exchange_declare(exchange, durable=True, **DELAYED)
    channel.queue_bind(target, exchange)
    wait_until_in_sync(cluster)
    inboxes = [Inbox(channel, queue, auto_ack=True) for queue in [*queues, target]]
    with frozen(*followers):
        for queue in [*queues, dying]:
            publish(channel, queue, *numbered(3))
        publish(channel, "", b"due", exchange=exchange, headers={"x-delay": 1})
        for _ in range(100):
            round_trip(channel)
        assert [inbox.bodies for inbox in inboxes] == [[]] * len(inboxes)
    for inbox in inboxes[:-1]:
        assert inbox.wait_for_bodies(3) == numbered(3)
    assert sorted(inboxes[-1].wait_for_bodies(4)) == [*numbered(3), b"due"]


def test_a_deposed_leader_does_nothing_with_its_stale_copy(cluster, on):
    old, other, _ = cluster.nodes
    founder, channel, exchange = on(old), on(other), fresh()
    dead = durable(founder)
    expiring = durable(founder, QUORUM | dead_letters_to(dead))
    keyed, backlog = durable(founder, QUORUM | KEYS), durable(founder, QUORUM)
    founder.exchange_declare(exchange, durable=True, **DELAYED)
    founder.queue_bind(dead, exchange)
    wait_until_in_sync(cluster)
    publisher, getter, purger = on.wire(old), on.wire(old), on.wire(old)
    purged = durable(founder, QUORUM)
    publisher.call(1, spec.Confirm.Select())
    publish(founder, keyed, b"first", headers={"x-deduplication-header": "key"})
    publish(founder, backlog, b"done")
    later = {"headers": {"x-delay": 2 * TTL_MS}, "message_id": "m"}
    publish(founder, "", b"cancelled", exchange=exchange, **later)
    due_at = time.monotonic() + 2 * TTL_MS / 1000
    publish(founder, expiring, *numbered(10), expiration=str(2 * TTL_MS))
    with frozen(old):
        for queue, count in ((expiring, 10), (keyed, 1), (backlog, 1)):
            channel.basic_ack(take(channel, queue, count)[-1].tag, multiple=True)
        api_of(other).delete(f"exchanges/%2F/{exchange}/delayed/m")
        publish(channel, purged, b"unwanted")
        key = spec.BasicProperties(delivery_mode=2, headers={"x-deduplication-header": "key"})
        publisher.send(publish_frames(keyed, b"second", b"".join(key.encode())))
        getter.send(method_frame(1, spec.Basic.Get(queue=backlog)))
        purger.send(method_frame(1, spec.Queue.Purge(queue=purged)))
        wait_until(lambda: time.monotonic() > due_at)
    answers = [answer_on(wire) for wire in (publisher, getter, purger)]

    wait_until_in_sync(cluster)
    channel = on.when_reached(other, dead)
    if isinstance(answers[0], spec.Basic.Ack):
        assert drain(channel, keyed) == [b"second"]
    assert not isinstance(answers[1], spec.Basic.GetOk)
    if isinstance(answers[2], spec.Queue.PurgeOk):
        assert depth(channel, purged) == 0
    assert drain(channel, dead) == []


def answer_on(wire):
    """A thawed node may also close the connection."""
    try:
        return wire.read_method()
    except (ConnectionError, EOFError):
        return None


def test_a_leader_that_is_cut_off_stops_delivering(tmp_path, on):
    with Cluster(tmp_path, lease=5, proxied=True) as cluster:
        old, other, _ = cluster.nodes
        stale, channel = on(old), on(other)
        queue = durable(stale, QUORUM)
        wait_until_in_sync(cluster)
        publish(stale, queue, b"once")
        wire = on.wire(old)
        cluster.isolate(old)
        assert drain(channel, queue) == [b"once"]
        wire.send(method_frame(1, spec.Basic.Get(queue=queue)))
        assert not isinstance(answer_on(wire), spec.Basic.GetOk)
