"""Nothing that a client or another queue can see comes from state that is not committed."""

import time
from contextlib import contextmanager, nullcontext

import pytest
from pika import spec

from tests.cluster.clients import DELAYED, dead_letters_to, durable, fresh
from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, wait_until_in_sync
from tests.support.messaging import (
    QUORUM,
    Inbox,
    depth,
    drain,
    get,
    numbered,
    publish,
    round_trip,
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


def test_a_ttl_of_0_overtakes_no_message_that_awaits_the_lease_to_expire(cluster, on):
    leader, *followers = cluster.nodes
    channel, unconfirmed = on(leader), on(leader, confirms=False)
    dead = durable(channel)
    queue = durable(channel, QUORUM | dead_letters_to(dead))
    wait_until_in_sync(cluster)
    publish(channel, queue, b"first", expiration="600")
    overdue_at = time.monotonic() + 0.7
    with frozen(*followers):
        wait_until(lambda: time.monotonic() > overdue_at)
        publish(unconfirmed, queue, b"second", b"third", expiration="0")
        round_trip(unconfirmed)
    assert Inbox(channel, dead).wait_for_bodies(3) == [b"first", b"second", b"third"]


@contextmanager
def deposed(cluster, node, fault):
    with frozen(node) if fault == "frozen" else nullcontext():
        if fault == "cut off":
            cluster.isolate(node)
        yield


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_deposed_leader_does_nothing_with_its_stale_replica(tmp_path, on, fault):
    with Cluster(tmp_path, proxied=True) as cluster:
        old, other, _ = cluster.nodes
        founder, channel = on(old), on(other)
        dead = durable(founder)
        dying = durable(founder, QUORUM | dead_letters_to(dead))
        keyed, backlog, purged = (durable(founder, QUORUM | KEYS) for _ in range(3))
        wait_until_in_sync(cluster)
        publisher, getter, purger, rejecter = (on.wire(old) for _ in range(4))
        publisher.call(1, spec.Confirm.Select())
        publish(founder, keyed, b"first", headers={"x-deduplication-header": "key"})
        for queue in (backlog, dying):
            publish(founder, queue, b"done")
        tag = rejecter.call(1, spec.Basic.Get(queue=dying)).delivery_tag

        with deposed(cluster, old, fault):
            for queue in (dying, keyed, backlog):
                channel.basic_ack(get(channel, queue).tag)
            publish(channel, purged, b"unwanted")
            key = spec.BasicProperties(headers={"x-deduplication-header": "key"})
            publisher.send(publish_frames(keyed, b"second", b"".join(key.encode())))
            getter.send(method_frame(1, spec.Basic.Get(queue=backlog)))
            purger.send(method_frame(1, spec.Queue.Purge(queue=purged)))
            rejecter.send(method_frame(1, spec.Basic.Reject(tag, requeue=False)))
        confirm, got, purge = [answer_on(wire) for wire in (publisher, getter, purger)]
        cluster.heal()

        channel = on.when_reached(other, dead)
        faults = {
            "confirmed and dropped": isinstance(confirm, spec.Basic.Ack)
            and drain(channel, keyed) != [b"second"],
            "delivered again": isinstance(got, spec.Basic.GetOk),
            "not purged": isinstance(purge, spec.Queue.PurgeOk) and depth(channel, purged) > 0,
            "dead-lettered after its ack": drain(channel, dead) != [],
        }
        assert [name for name, has_happened in faults.items() if has_happened] == []


def answer_on(wire):
    """Return the next method on a wire. The deposed node may close the connection instead."""
    try:
        return wire.read_method()
    except (ConnectionError, EOFError):
        return None
