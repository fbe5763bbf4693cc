"""Dead letters reach a queue on another node once each, and in order."""

import pytest
from pika import spec

from tests.cluster.clients import PERSISTENT, api_of, dead_letters_to, durable
from tests.cluster.harness import Cluster
from tests.cluster.replicas import wait_until_in_sync
from tests.support.messaging import QUORUM, Inbox, depth, drain, numbered, publish, wait_on
from tests.support.waiting import wait_until
from tests.support.wire import publish_frames

pytestmark = pytest.mark.leveret_only

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-message-ttl": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), size=2) as cluster:
        yield cluster


@pytest.fixture
def nodes(cluster):
    return cluster.nodes


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_small_dead_letter_does_not_overtake_a_large_one_that_did_not_fit(nodes, on, kind):
    channel, bodies = on(nodes[1]), [b"a" * 60, b"b" * 60, b"c"]
    target = durable(channel, kind | {"x-max-length-bytes": 100, "x-overflow": "reject-publish"})
    source = durable(on(nodes[0]), AT_LEAST_ONCE | dead_letters_to(target))
    on.wire(nodes[0]).publish_burst(source, bodies)
    received = []
    wait_until(lambda: received.extend(drain(channel, target)) or len(received) >= 3)
    assert received == bodies


@pytest.mark.parametrize("order", ["promote", "drain"])
def test_a_hand_over_repeats_no_dead_letter(cluster, nodes, on, order):
    target = durable(on(nodes[1]))
    source = durable(on(nodes[0]), QUORUM | dead_letters_to(target) | {"x-message-ttl": 1})
    wait_until_in_sync(cluster, 2)
    flood = on.flood(nodes[1], source)
    for old, new in [nodes, nodes[::-1]] * 3:
        flood.wait_for(flood.confirmed)
        if order == "promote":
            api_of(old).post(f"queues/%2F/{source}/promote", node=new.name)
        else:
            api_of(old).post(f"nodes/{old.name}/drain")
            api_of(old).post(f"nodes/{old.name}/revive")
    flood.stop()
    inbox = Inbox(on(nodes[1]), target, auto_ack=True)
    wait_on(inbox.channel, lambda: b"%d" % flood.sent in inbox.bodies)
    flood.assert_kept_in(inbox.bodies)


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_clean_stop_repeats_no_dead_letter(nodes, on, kind):
    owner, other = nodes
    target, bodies = durable(on(other)), numbered(5000)
    source = durable(on(owner), kind | dead_letters_to(target) | {"x-message-ttl": 500})
    wire, watcher = on.wire(owner), on(other)
    wire.send(*[publish_frames(source, body, PERSISTENT) for body in bodies[:-1]])
    wire.call(1, spec.Queue.Declare(queue=source, passive=True))
    wait_until(lambda: depth(watcher, target))
    owner.stop()
    owner.start()
    publish(on.when_reached(owner, source), source, bodies[-1])
    assert Inbox(on(other), target, auto_ack=True).wait_for_bodies(len(bodies)) == bodies
