"""Dead letters and due messages on their way to queues on other nodes."""

import pytest

from tests.cluster.clients import (
    DELAYED,
    api_of,
    consume_all,
    dead_letters_to,
    durable,
    fresh,
    refused,
)
from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, wait_until_in_sync
from tests.support.messaging import (
    QUORUM,
    Inbox,
    depth,
    drain,
    drain_messages,
    get,
    numbered,
    publish,
    queue_exists,
    reject_next,
    wait_for_depth,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

PARKED = "leveret.parked"
AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once"}
KINDS = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), lease=5) as cluster:
        yield cluster


@pytest.fixture
def nodes(shared_cluster):
    return all_running(shared_cluster)


def padded(count):
    """Return bodies that together exceed what may be in flight."""
    return [body.ljust(50_000) for body in numbered(count)]


def held_by(node, queue):
    return api_of(node).get(f"queues/%2F/{queue}")["messages_dlx"]


def parked_from(channel, queue):
    if not queue_exists(channel.connection, PARKED):
        return []
    dead_letters = drain_messages(channel, PARKED)
    return [
        message for message in dead_letters if message.headers.get("x-first-death-queue") == queue
    ]


@pytest.mark.parametrize("target_at", [0, 1], ids=["beside", "elsewhere"])
def test_deleting_a_queue_sends_its_dead_letters_first(nodes, on, target_at):
    channel, bodies = on(nodes[0]), numbered(5000)
    target = durable(on(nodes[target_at]))
    source = durable(channel, QUORUM | dead_letters_to(target))
    on.wire(nodes[0]).publish_burst(source, bodies)
    inbox = Inbox(channel, source)
    channel.basic_nack(inbox.wait_for(len(bodies))[-1].tag, multiple=True, requeue=False)
    channel.queue_delete(source, if_empty=True)
    assert consume_all(on(nodes[2]), target) == bodies


def test_deleting_a_delayed_exchange_sends_what_is_due_first(nodes, on):
    channel, exchange = on(nodes[0]), fresh()
    target = durable(on(nodes[2]))
    channel.exchange_declare(exchange, durable=True, **DELAYED)
    channel.queue_bind(target, exchange)
    other = on(nodes[1])
    nodes[2].stop()
    publish(channel, "", b"due", exchange=exchange, headers={"x-delay": 1})
    wait_until(lambda: not api_of(nodes[0]).get(f"exchanges/%2F/{exchange}/delayed"))
    other.exchange_delete(exchange)
    (dead_letter,) = [
        message for message in drain_messages(other, PARKED) if message.body == b"due"
    ]
    assert dead_letter.headers["x-parked-reason"] == "target_down"


def test_the_messages_of_a_deleted_replicated_queue_are_counted(nodes, on):
    def deleted():
        return api_of(nodes[0]).get("vhosts/%2F")["discards"].get("queue_deleted", 0)

    channel, before = on(nodes[0]), deleted()
    queue = durable(channel, QUORUM)
    publish(channel, queue, *numbered(3))
    get(channel, queue)
    channel.queue_delete(queue)
    channel.close()
    wait_until(lambda: deleted() == before + 3)


@KINDS
def test_a_queue_does_not_expire_while_its_dead_letters_wait(nodes, on, kind):
    channel, target = on(nodes[0]), durable(on(nodes[1]))
    arguments = kind | dead_letters_to(target) | {"x-message-ttl": 1, "x-expires": 2000}
    source = durable(channel, arguments)
    witness = durable(channel, {"x-expires": 2500})
    nodes[1].stop()
    publish(channel, source, *numbered(10))
    wait_until(lambda: witness not in api_of(nodes[0]).names("queues"))
    nodes[1].start()
    assert Inbox(on(nodes[1]), target, auto_ack=True).wait_for_bodies(10) == numbered(10)
    wait_until(lambda: source not in api_of(nodes[0]).names("queues"))


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [({}, {"durable": True}), (QUORUM, {"durable": True}), ({}, {"exclusive": True})],
    ids=["classic", "quorum", "exclusive"],
)
def test_deleting_a_queue_parks_the_dead_letters_for_a_node_that_is_down(
    nodes, on, arguments, flags
):
    channel, target, source = on(nodes[0]), durable(on(nodes[1])), fresh()
    channel.queue_declare(source, arguments=arguments | dead_letters_to(target), **flags)
    nodes[1].stop()
    publish(channel, source, b"stranded")
    reject_next(channel, source)
    channel.queue_delete(source)
    channel.queue_declare(source)
    (dead_letter,) = wait_until(lambda: parked_from(channel, source))
    assert (dead_letter.body, dead_letter.headers["x-parked-reason"]) == (
        b"stranded",
        "target_down",
    )


@pytest.mark.parametrize("source_kind", ["classic", "quorum", "delayed"])
def test_a_target_that_is_down_holds_up_no_other_and_keeps_its_order(nodes, on, source_kind):
    channel, exchange, bodies = on(nodes[0]), fresh(), padded(150)
    down, healthy = durable(on(nodes[1])), durable(on(nodes[2]))
    if source_kind == "delayed":
        arguments = {"x-delayed-type": "direct"}
        channel.exchange_declare(exchange, "x-delayed-message", durable=True, arguments=arguments)
        entrance, properties = exchange, {"headers": {"x-delay": 1}}
    else:
        entrance, properties = fresh(), {"expiration": "0"}
        channel.exchange_declare(exchange, durable=True)
        channel.exchange_declare(entrance, "fanout", durable=True)
        source = durable(channel, {"x-queue-type": source_kind, "x-dead-letter-exchange": exchange})
        channel.queue_bind(source, entrance)
    for queue in (down, healthy):
        channel.queue_bind(queue, exchange, queue)
    nodes[1].stop()
    publish(channel, down, *bodies, exchange=entrance, delivery_mode=2, **properties)
    publish(channel, healthy, b"through", exchange=entrance, **properties)
    assert Inbox(channel, healthy).wait_for_bodies(1) == [b"through"]

    nodes[1].start()
    while not depth(on.when_reached(nodes[0], down), down):
        bodies.append(b"newer %d" % len(bodies))
        publish(channel, down, bodies[-1], exchange=entrance, **properties)
    bodies.append(b"newest")
    publish(channel, down, bodies[-1], exchange=entrance, **properties)
    assert Inbox(on(nodes[1]), down, auto_ack=True).wait_for_bodies(len(bodies)) == bodies


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["restart", "failover"])
def test_dead_letters_for_a_node_that_is_down_outlive_their_own_node(
    shared_cluster, nodes, on, kind
):
    channel, target = on(nodes[0]), durable(on(nodes[1]))
    source = durable(channel, kind | dead_letters_to(target) | {"x-message-ttl": 0})
    wait_until_in_sync(shared_cluster)
    nodes[1].stop()
    publish(channel, source, *numbered(20), delivery_mode=2)
    wait_until(lambda: held_by(nodes[0], source) == 20)
    nodes[0].stop()
    all_running(shared_cluster)
    channel = on(nodes[1])
    wait_for_depth(channel, target, 20)
    assert drain(channel, target) == numbered(20)


@KINDS
def test_at_least_once_keeps_the_order_for_a_full_queue_elsewhere(nodes, on, kind):
    channel = on(nodes[0])
    target = durable(on(nodes[1]), {"x-max-length": 10, "x-overflow": "reject-publish"})
    arguments = kind | AT_LEAST_ONCE | dead_letters_to(target) | {"x-message-ttl": 0}
    publish(channel, durable(channel, arguments), *numbered(30))
    received = []
    wait_until(lambda: received.extend(drain(channel, target)) or len(received) >= 30)
    assert received == numbered(30)


def test_a_dead_letter_is_parked_only_if_every_target_refuses_it(nodes, on):
    channel, exchange = on(nodes[0]), fresh()
    channel.exchange_declare(exchange, "fanout")
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    for node in nodes[1:]:
        channel.queue_bind(durable(on(node), full), exchange)
    source = durable(channel, {"x-dead-letter-exchange": exchange, "x-message-ttl": 0})
    publish(channel, source, b"refused")
    wait_until(lambda: not held_by(nodes[0], source))
    channel.queue_bind(roomy := durable(on(nodes[1])), exchange)
    publish(channel, source, b"taken")
    wait_for_depth(channel, roomy, 1)
    wait_until(lambda: not held_by(nodes[0], source))
    assert [dead_letter.body for dead_letter in parked_from(channel, source)] == [b"refused"]


def test_a_queue_whose_dead_letters_have_no_safe_place_is_not_deleted(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=3) as cluster:
        owner, other = cluster.nodes
        channel, target = on(owner), durable(on(other))
        source = durable(channel, dead_letters_to(target) | {"x-message-ttl": 0})
        channel.queue_declare(PARKED, durable=True)
        wait_until_in_sync(cluster, 2)
        other.stop()
        publish(channel, source, b"kept")
        with refused(406, "1 dead letters that can be neither forwarded nor parked"):
            channel.queue_delete(source)
        other.start()
        channel = on.when_reached(owner, PARKED)
        wait_until(lambda: b"kept" in drain(channel, PARKED))
