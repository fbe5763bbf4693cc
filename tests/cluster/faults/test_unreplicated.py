"""Confirmed traffic through a killed node, a frozen one, partitions and a stopped etcd."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pika import spec
from pika.exceptions import NackError

from tests.cluster.clients import (
    DELAYED,
    api_of,
    code_of,
    consume_all,
    dead_letters_to,
    durable,
    fresh,
    refused,
)
from tests.cluster.harness import Cluster
from tests.support.messaging import (
    Inbox,
    depth,
    drain,
    exchange_exists,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    reject_next,
    round_trip,
    wait_on,
)
from tests.support.waiting import wait_until
from tests.support.wire import method_frame, publish_frames

pytestmark = pytest.mark.leveret_only

EVERYWHERE = ("n1", "n2", "n3")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("faults"), lease=2, proxied=True) as cluster:
        for node in cluster.nodes:
            with node.connect() as connection:
                connection.channel().queue_declare(node.name, durable=True)
        yield cluster


@pytest.fixture
def nodes(cluster, on):
    """The cluster's nodes, once all serve and reach each other."""
    cluster.heal()
    cluster.start(*[node for node in cluster.nodes if not node.is_running])
    for node in cluster.nodes:
        for queue in EVERYWHERE:
            on.when_reached(node, queue).connection.close()
    return cluster.nodes


@contextmanager
def frozen(node):
    node.freeze()
    try:
        yield
    finally:
        node.thaw()


def fault(cluster, kind, node):
    """Return the functions that begin and end a fault."""
    return {
        "killed": (node.kill, node.start),
        "frozen": (node.freeze, node.thaw),
        "cut off": (lambda: cluster.isolate(node), cluster.heal),
    }[kind]


@pytest.mark.parametrize("kind", ["killed", "frozen", "cut off"])
def test_a_node_fails_under_traffic_and_returns_whole(cluster, nodes, on, kind):
    failing, client_node, third = nodes
    there, survivor, watcher = on(failing), on(third), on(client_node)
    theirs, ours, cancels = durable(there), durable(survivor), []
    temporary = there.queue_declare(fresh(), exclusive=True).method.queue
    publish(survivor, ours, *numbered(5), delivery_mode=2)
    Inbox(there, ours).wait_for(5)
    successor = Inbox(survivor, ours)
    watcher.add_on_cancel_callback(cancels.append)
    watcher.basic_qos(prefetch_count=3)
    orphan = Inbox(watcher, theirs)
    flood, bystander = (
        on.flood(client_node, theirs),
        on.flood(client_node, undisturbed := durable(survivor)),
    )
    flood.wait_for(flood.confirmed)
    held = orphan.wait_for(3)

    begin, end = fault(cluster, kind, failing)
    begin()
    try:
        flood.wait_for(flood.nacked)
        inherited = successor.wait_for(5)
        wait_on(watcher, lambda: cancels)
        watcher.basic_ack(held[-1].tag, multiple=True)  # It is stale, and must settle nothing.
        with refused(404, "is down or inaccessible"):
            on(client_node).queue_declare(theirs, durable=True)
        wait_until(lambda: not code_of(lambda: on(third).queue_declare(temporary)))
    finally:
        end()
    flood.wait_for(flood.confirmed)
    flood.stop()
    bystander.stop()

    assert [(message.body, message.redelivered) for message in inherited] == [
        (n, True) for n in numbered(5)
    ]
    flood.assert_kept_in(consume_all(on.when_reached(third, theirs), theirs))
    bystander.assert_kept_in(consume_all(on(third), undisturbed))
    assert not bystander.nacked
    publish(on.when_reached(failing, temporary), temporary, b"to the new one")
    assert drain(on(third), temporary) == [b"to the new one"]


def test_two_nodes_that_lose_each_other_serve_on_and_agree_afterwards(cluster, nodes, on):
    first, second, third = nodes
    owner, apart = on(first), on(second)
    queue, exchange = durable(owner), fresh()
    leaving = owner.queue_declare("", exclusive=True).method.queue
    owner.exchange_declare(exchange, "fanout", auto_delete=True)
    owner.queue_bind(queue, exchange)
    cut, whole = on.flood(second, queue), on.flood(third, other := durable(owner))
    cut.wait_for(cut.confirmed)

    cluster.cut([first], [second])
    cut.wait_for(cut.nacked)
    wire = on.wire(first)
    coming = wire.declare_queue()
    wire.call(1, spec.Queue.Bind(queue=coming, exchange=exchange))
    owner.queue_delete(leaving)
    apart.queue_unbind(queue, exchange)  # For all that this node knows, it is unused now.
    cluster.heal()
    cut.wait_for(cut.confirmed)
    cut.stop()
    whole.stop()

    assert is_routed(apart, "", exchange)
    assert not is_routed(apart, leaving)
    cut.assert_kept_in(consume_all(apart, queue))
    whole.assert_kept_in(consume_all(apart, other))
    assert not whole.nacked


def test_without_etcd_messages_flow_and_stored_definitions_wait(cluster, nodes, on):
    owner, consumer = on(nodes[0]), on(nodes[2])
    queue, empty, exchange = durable(owner), durable(owner), fresh()
    unused = durable(owner, auto_delete=True)
    owner.exchange_declare(exchange, auto_delete=True)
    owner.queue_bind(unused, exchange)
    leaver, flood = Inbox(on(nodes[1]), unused), on.flood(nodes[1], queue)
    requests = [
        spec.Queue.Declare(queue=fresh(), durable=True),
        spec.Queue.Bind(queue=queue, exchange="amq.direct"),
        spec.Queue.Delete(queue=empty, if_empty=True),
        spec.Exchange.Declare(exchange=fresh(), durable=True),
    ]
    wires = [on.wire(nodes[1]) for _ in requests]
    users = {"users": [{"name": fresh(), "password_hash": "", "tags": []} for _ in range(100)]}

    cluster.etcd.stop()
    try:
        with ThreadPoolExecutor() as threads:
            left = threads.submit(leaver.cancel)
            imported = threads.submit(api_of(nodes[2]).send, "POST", "definitions", users)
            for wire, request in zip(wires, requests, strict=True):
                wire.cast(1, request)
            closes = [wire.read_close() for wire in wires]
            assert "is etcd up?" in imported.result().json["reason"]
            left.result()
        assert {(close.code, close.text[-11:]) for close in closes} == {(541, "is etcd up?")}
        with pytest.raises(NackError):  # Its deletion may yet go through.
            publish(consumer, empty, b"must not be lost")
        temporary = consumer.queue_declare("", exclusive=True).method.queue
        consumer.queue_bind(temporary, "amq.direct", temporary)
        assert is_routed(owner, temporary, "amq.direct")
        consumer.queue_declare(queue, durable=True)
        flood.wait_for(flood.confirmed)
    finally:
        cluster.etcd.start()
    flood.stop()

    assert not flood.nacked
    flood.assert_kept_in(consume_all(consumer, queue))
    wait_until(lambda: not exchange_exists(owner.connection, exchange))
    assert not queue_exists(owner.connection, unused)
    wait_until(lambda: is_accepted(consumer, empty))


def is_accepted(channel, queue):
    try:
        return is_routed(channel, queue)
    except NackError:
        return False


def test_a_queue_that_its_owner_has_not_heard_of_yet_loses_nothing(cluster, nodes, on):
    slow, other, _ = nodes
    queue, channel = fresh(), on(other)
    declarer, asker, committer = on.wire(slow), on.wire(other), on.wire(other)
    committer.call(1, spec.Tx.Select())
    durable(on(slow))  # Its connection to etcd stays open.

    cluster.cut([cluster.etcd], [slow], both_ways=False)
    declarer.cast(1, spec.Queue.Declare(queue=queue, durable=True))
    wait_until(lambda: f"q/%2F/{queue}" in cluster.etcd.values())
    wait_until(
        lambda: queue in [entry["name"] for entry in api_of(other).get("definitions")["queues"]]
    )
    asker.cast(1, spec.Queue.Declare(queue=queue, passive=True))
    committer.send(publish_frames(queue, b"committed"), method_frame(1, spec.Tx.Commit()))
    confirmed = is_accepted(channel, queue)
    cluster.heal()

    asker.expect(spec.Queue.DeclareOk)
    committer.expect(spec.Tx.CommitOk)
    assert sorted(drain(channel, queue)) == [b"committed", *[b"probe"] * confirmed]


def test_a_node_that_has_not_heard_of_a_queues_move_vouches_for_nothing(cluster, nodes, on):
    owner, successor, slow = nodes
    queue, committer, deleter = durable(on(owner)), on(slow, confirms=False), on(slow)
    committer.tx_select()
    publish(committer, queue, b"committed")
    policy = {"pattern": queue, "definition": {"ha-mode": "nodes", "ha-params": [successor.name]}}

    cluster.cut([cluster.etcd], [slow], both_ways=False)
    with ThreadPoolExecutor() as threads:
        threads.submit(api_of(owner).put, f"policies/%2F/{queue}", **policy)
        wait_until(
            lambda: (group := cluster.groups().get(queue)) and group.nodes == (successor.name,)
        )
        commit = threads.submit(committer.tx_commit)
        deletion = threads.submit(deleter.queue_delete, queue)
        assert commit.exception() is not None
        cluster.heal()

    assert queue_exists(on(successor).connection, queue) == (deletion.exception() is not None)


def test_a_queue_that_came_and_went_while_a_node_stalled_leaves_no_trace(nodes, on):
    owner, _, stalled = nodes
    wire, watcher = on.wire(owner).open_channel(2), on(owner)

    def generated():
        metrics = api_of(owner).send("GET", "/metrics/per-object").body.decode()
        return set(re.findall(r'queue="(amq\.gen-[^"]+)"', metrics))

    earlier = generated()
    with frozen(stalled):
        wire.cast(1, spec.Queue.Declare(exclusive=True))  # Its answer waits for that node.
        (queue,) = wait_until(lambda: generated() - earlier)
        wire.cast(2, spec.Queue.Delete(queue=queue))
        wait_until(lambda: not is_routed(watcher, queue))

    later = watcher.queue_declare("").method.queue
    assert not is_routed(on.when_reached(stalled, later), queue)


def test_a_vhost_in_use_is_deleted_and_made_again_while_a_node_stalls(cluster, nodes, on):
    api, stalled, vhost = api_of(nodes[0]), nodes[2], fresh()
    api.put(f"vhosts/{vhost}")
    api.put(f"queues/{vhost}/shared", durable=True)
    wire = on.wire(stalled, stalled.url + vhost)
    wire.declare_queue()
    api.publish(vhost, "shared")
    wire.call(1, spec.Basic.Get(queue="shared"))  # So that its close takes a round trip.

    def is_stored():
        return f"vhost/{vhost}" in cluster.etcd.values()

    with ThreadPoolExecutor() as threads, frozen(stalled):
        threads.submit(api.delete, f"vhosts/{vhost}")
        wait_until(lambda: not is_stored())
        threads.submit(wait_until, lambda: api.status("PUT", f"vhosts/{vhost}", {}) == 201)
        wait_until(is_stored)

    later = durable(on(nodes[0]))
    assert is_routed(on.when_reached(stalled, later), later)
    assert api_of(stalled).get(f"queues/{vhost}") == []


def test_a_name_is_claimed_again_when_its_lease_has_ended(cluster, nodes, on):
    queue, prefix = fresh(), b"/leveret/default/name/%2F/"
    on(nodes[0]).queue_declare(queue)
    (claim,) = cluster.etcd.ask("kv/range", key=prefix + queue.encode())["kvs"]
    late = prefix + b"late"
    value = b"123 " + cluster.etcd.values()[f"name/%2F/{queue}"].split()[1]
    cluster.etcd.ask("kv/put", key=late, value=value, lease=claim["lease"])
    on(nodes[1]).queue_declare("late")  # As after a claim that timed out and was applied.

    cluster.etcd.ask("lease/revoke", ID=claim["lease"])

    wait_until(lambda: f"name/%2F/{queue}" in cluster.etcd.values())
    assert is_routed(on.when_reached(nodes[1], queue), queue)


def test_a_claim_under_a_lease_that_has_ended_waits_for_the_next(cluster, nodes, on):
    wire, other, queue = on.wire(nodes[0]), on(nodes[0]), fresh()
    (live,) = cluster.etcd.ask("kv/range", key=b"/leveret/default/live/n1")["kvs"]
    cluster.cut(nodes[:1], [cluster.etcd])
    wire.cast(1, spec.Queue.Declare(queue=queue, exclusive=True))
    round_trip(other)  # The claim is on its way.

    cluster.etcd.ask("lease/revoke", ID=live["lease"])
    cluster.heal()

    assert wire.expect(spec.Queue.DeclareOk).queue == queue


@pytest.mark.parametrize("victim", [0, 1], ids=["source", "target"])
def test_dead_letters_and_due_messages_arrive_though_a_node_is_killed(nodes, on, victim):
    source, target, third = [on(node) for node in nodes]
    graveyard, exchange, count = durable(target), fresh(), 2000
    queue = durable(source, dead_letters_to(graveyard))
    source.exchange_declare(exchange, durable=True, **DELAYED)
    source.queue_bind(graveyard, exchange)
    filler = on(nodes[0], confirms=False)
    filler.tx_select()
    publish(filler, queue, *numbered(count), delivery_mode=2)
    filler.tx_commit()
    messages = Inbox(third, queue).wait_for(count)
    publish(source, "", b"due", exchange=exchange, headers={"x-delay": 20}, delivery_mode=2)

    third.basic_nack(messages[-1].tag, multiple=True, requeue=False)
    wait_until(lambda: depth(target, graveyard) > 1)
    nodes[victim].kill()
    nodes[victim].start()

    channel = on.when_reached(nodes[2], queue)
    returned = Inbox(channel, queue)  # Rejections that had not reached the disk.
    dead_letters = Inbox(on.when_reached(nodes[2], graveyard), graveyard)

    def has_all():
        channel.connection.process_data_events(0)
        return {*dead_letters.bodies, *returned.bodies} == {*numbered(count), b"due"}

    wait_on(dead_letters.channel, has_all)


def test_dead_letters_for_a_node_that_is_down_wait_and_hold_up_nothing(nodes, on):
    first, second, third = nodes
    api, vhost = api_of(first), fresh()
    source = on(first)
    graveyard = durable(on(second))
    queue, stuck = durable(source, dead_letters_to(graveyard)), {"x-message-ttl": 0}
    api.put(f"vhosts/{vhost}")
    api_of(second).put(f"queues/{vhost}/graveyard", durable=True)
    api.put(f"queues/{vhost}/q", durable=True, arguments=dead_letters_to("graveyard") | stuck)
    second.kill()
    publish(source, queue, b"waits", delivery_mode=2)
    reject_next(source, queue)
    api.publish(vhost, "q", "goes with its vhost", delivery_mode=2)
    first.stop()
    api_of(third).delete(f"vhosts/{vhost}")
    api_of(third).put(f"vhosts/{vhost}")

    first.start()
    second.start()

    assert get(on.when_reached(third, graveyard), graveyard).body == b"waits"
    assert api_of(first).get(f"queues/{vhost}") == []


def test_a_transaction_whose_node_is_lost_is_not_reported_as_committed(nodes, on):
    source, target = durable(on(nodes[0])), durable(on(nodes[1]))
    channel = on(nodes[2], confirms=False)
    publish(on(nodes[0]), source, b"kept")
    channel.tx_select()
    channel.basic_ack(get(channel, source).tag)
    publish(channel, target, b"moved")
    with frozen(nodes[1]), refused(541, "may or may not have happened"):
        channel.tx_commit()
    assert get(on(nodes[0]), source).body == b"kept"


def test_a_node_stops_while_a_client_waits_for_a_frozen_one(nodes, on):
    wire = on.wire(nodes[0])
    wire.declare_queue()
    with frozen(nodes[1]):
        wire.cast(0, spec.Connection.Close(200, "", 0, 0))
        nodes[0].stop()
    assert "Traceback" not in nodes[0].log()
