"""Classic queues move between nodes, and become quorum queues, under their clients."""

import itertools
import threading
from functools import partial

import pytest

from tests.cli.commands import Ctl
from tests.cluster.clients import at_once, consume_all, dead_letters_to, durable, fresh
from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running
from tests.management.audit.searching import entries
from tests.management.client import Api
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    depth,
    drain,
    get,
    numbered,
    publish,
    reject_next,
    round_trip,
    wait_for_depth,
    wait_on,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"lease": 4, "password_hashing": "sha256", "message_memory_bytes": 1 << 20}
    with Cluster(tmp_path_factory.mktemp("relocation"), **settings) as cluster:
        yield cluster


@pytest.fixture
def nodes(cluster):
    return all_running(cluster)


@pytest.fixture
def api(nodes):
    """The HTTP API of the node that no test stops. Afterwards all queues are deleted."""
    api = Api.of(nodes[2])
    yield api
    for name in api.names("queues"):
        api.send("DELETE", f"queues/%2F/{name}")


@pytest.fixture
def ctl(nodes):
    return Ctl("--data-dir", nodes[2].data_dir)


def view(api, queue):
    return api.get(f"queues/%2F/{queue}")


def wait_until_on(api, queue, node):
    def place():
        shown = view(api, queue)
        return shown["leader"], shown["members"], shown["moving_to"]

    wait_until(lambda: place() == (node, [node], ""))


def refusal_of_move(api, queue, node):
    return api.send("POST", f"queues/%2F/{queue}/relocate", {"node": node}).refusal[1]


def hold_up_move(api, channel, node):
    """Start the move of a new queue whose consumer holds a message. Return both."""
    queue = durable(channel)
    publish(channel, queue, b"held", b"next")
    held = get(channel, queue)
    api.post(f"queues/%2F/{queue}/relocate", node=node)
    wait_until(lambda: "moving_awaits_acks" in str(view(api, queue)["diagnosis"]))
    return queue, held


def test_a_paged_out_backlog_moves_in_order_under_publishers_on_every_node(nodes, api, ctl, on):
    channel = on(nodes[0], confirms=False)
    queue, backlog = durable(channel), [body.ljust(2000, b"x") for body in numbered(2000)]
    publish(channel, queue, *backlog)  # These are transient.
    round_trip(channel)
    others = [durable(channel) for _ in nodes]
    floods = [on.flood(node, other) for node, other in zip(nodes, others, strict=True)]

    rows = ctl.rows("move_queues", "^test-", "n2", "--from-node", "n1")

    assert rows == [[name, "n2"] for name in sorted([queue, *others])]
    for flood, other in zip(floods, others, strict=True):
        flood.wait_for(flood.confirmed)
        flood.stop()
        assert not flood.nacked
        flood.assert_kept_in(consume_all(channel, other))
    nodes[0].stop()
    assert consume_all(on(nodes[2]), queue) == backlog
    actions = [entry["action"] for entry in entries(api, name=queue)]
    assert actions[:2] == ["queue.moved", "queue.move_requested"]


def test_consumers_on_every_node_carry_on_and_get_nothing_twice(nodes, api, on):
    queue = durable(on(nodes[0]))
    flood, seen, channels = on.flood(nodes[2], queue), [], [on(node) for node in nodes]

    def on_message(channel, method, _, body):
        seen.append(int(body))
        channel.basic_ack(method.delivery_tag)

    def consume_until(condition):
        def holds():
            for channel in channels:
                channel.connection.process_data_events()
            return condition()

        wait_until(holds)

    for channel in channels:
        channel.basic_qos(prefetch_count=20)
        channel.basic_consume(queue, on_message)
    for node in ("n2", "n3", "n1"):
        api.post(f"queues/%2F/{queue}/relocate", node=node)
        consume_until(lambda: not view(api, queue)["moving_to"])
        assert view(api, queue)["members"] == [node]
    flood.stop()
    consume_until(lambda: len(seen) >= flood.sent)

    assert sorted(seen) == list(range(1, flood.sent + 1))
    consume_until(lambda: view(api, queue)["consumers"] == 3)


def test_transactions_on_every_node_commit_once_while_a_queue_moves(nodes, api, on):
    channel, is_over = on(nodes[0]), threading.Event()
    moving, fixed = durable(channel), durable(on(nodes[1]))

    def commit_until_over(own):
        own.tx_select()
        for count in itertools.count():
            if is_over.is_set():
                return count
            for queue in (moving, fixed):
                publish(own, queue, b"")
            own.tx_commit()

    def move_about():
        try:
            for node in ("n2", "n3", "n1"):
                api.post(f"queues/%2F/{moving}/relocate", node=node)
                wait_until_on(api, moving, node)
        finally:
            is_over.set()

    publishers = [partial(commit_until_over, on(node, confirms=False)) for node in nodes]
    _, *counts = at_once(move_about, *publishers)

    assert depth(channel, moving) == depth(channel, fixed) == sum(counts)


def test_what_the_features_of_a_queue_hold_comes_along(nodes, api, on):
    channel, full = on(nodes[0]), {"x-max-length": 1, "x-overflow": "reject-publish"}
    graveyard = durable(channel, full)
    features = {"x-max-priority": 2, "x-message-deduplication": True, "x-delivery-limit": 5}
    at_least_once = {"x-dead-letter-strategy": "at-least-once"}
    queue = durable(channel, features | at_least_once | dead_letters_to(graveyard))
    channel.queue_bind(queue, "amq.direct", queue)
    publish(channel, graveyard, b"in the way")
    publish(channel, queue, b"dead", b"tried")
    reject_next(channel, queue)
    channel.basic_reject(get(channel, queue).tag)
    publish(channel, queue, b"keyed", headers={"x-deduplication-header": "key"})
    publish(channel, queue, b"urgent", priority=2)
    publish(channel, queue, b"later", headers={"x-deliver-after": HOUR_MS})

    api.post(f"queues/%2F/{queue}/relocate", node="n2")
    wait_until_on(api, queue, "n2")

    publish(channel, queue, b"repeat", headers={"x-deduplication-header": "key"})
    publish(channel, queue, b"bound", exchange="amq.direct")
    assert get(channel, queue, auto_ack=True).body == b"urgent"
    assert get(channel, queue, auto_ack=True).properties.headers["x-delivery-count"] == 1
    assert drain(channel, queue) == [b"keyed", b"bound"]
    assert (view(api, queue)["messages_delayed"], view(api, queue)["messages_dlx"]) == (1, 1)
    assert [get(channel, graveyard, auto_ack=True).body for _ in "12"] == [b"in the way", b"dead"]


def test_a_message_that_is_never_acked_is_delivered_again(nodes, api, on):
    channel = on(nodes[2])
    queue, _ = hold_up_move(api, channel, "n2")
    inbox = Inbox(channel, queue)

    wait_on(channel, lambda: view(api, queue)["members"] == ["n2"])

    assert inbox.wait_for_bodies(2) == [b"held", b"next"]


def test_a_move_can_be_taken_back_but_not_redirected(nodes, api, on):
    channel = on(nodes[0])
    queue, held = hold_up_move(api, channel, "n2")
    assert refusal_of_move(api, queue, "n3").endswith("is moving to node 'n2' already")

    api.post(f"queues/%2F/{queue}/relocate", node="n1")

    wait_until_on(api, queue, "n1")
    channel.basic_ack(held.tag)
    assert drain(channel, queue) == [b"next"]


def test_a_move_to_a_node_that_is_drained_meanwhile_is_undone(nodes, api, on):
    channel = on(nodes[0])
    queue, _ = hold_up_move(api, channel, "n2")

    api.post("nodes/n2/drain")

    wait_until_on(api, queue, "n1")
    assert refusal_of_move(api, queue, "n2").endswith("node 'n2' is drained")
    api.post("nodes/n2/revive")
    (undone,) = entries(api, name=queue, action="queue.move_undone")
    assert undone["reason"] == "node 'n2' is drained"
    assert drain(channel, queue) == [b"next"]


def test_a_move_ends_although_the_old_node_is_killed(nodes, api, on):
    queue, _ = hold_up_move(api, on(nodes[0]), "n2")
    stranded = durable(on(nodes[0]))

    nodes[0].kill()

    wait_until_on(api, queue, "n2")
    assert drain(on(nodes[2]), queue) == [b"held", b"next"]
    assert refusal_of_move(api, queue, "n1").endswith("node 'n1' is down or inaccessible")
    assert "node 'n1' of queue" in refusal_of_move(api, stranded, "n2")


def test_a_queue_can_be_deleted_while_it_moves(cluster, nodes, api, on):
    channel = on(nodes[0])
    queue, _ = hold_up_move(api, channel, "n2")
    on(nodes[1]).queue_delete(queue)
    assert queue not in cluster.groups()

    channel.queue_declare(queue, durable=True)
    assert (depth(channel, queue), view(api, queue)["members"]) == (0, ["n1"])


def test_drain_takes_durable_queues_along_and_names_the_others(nodes, api, ctl, on):
    channel = on(nodes[1])
    queues, transient = [durable(channel) for _ in range(4)], fresh()
    channel.queue_declare(transient)
    assert "add and delete members" in refusal_of_move(api, durable(channel, QUORUM), "n3")
    for queue in queues:
        publish(channel, queue, b"kept")
    assert "drain --move-unreplicated" in ctl("drain", "n2")

    result = ctl.attempt("drain", "n2", "--move-unreplicated")

    assert f"move queue '{transient}' in vhost '/': it is not durable" in result.stderr
    assert [name for name in [*queues, transient] if name in result.stdout] == [transient]
    assert {view(api, queue)["node"] for queue in queues} == {"n1", "n3"}
    nodes[1].stop()
    assert [drain(on(nodes[2]), queue) for queue in queues] == [[b"kept"]] * 4


def test_a_converted_queue_outlives_its_node(nodes, api, ctl, on):
    channel, remote = on(nodes[0]), on(nodes[2])
    queue = durable(channel, {"x-message-ttl": HOUR_MS})
    publish(channel, queue, *numbered(20))
    held, flood = get(remote, queue), on.flood(nodes[1], durable(channel))

    rows = ctl.rows("convert_queues", "^test-")

    assert {row[1] for row in rows} == {"quorum"}
    assert view(api, queue)["in_sync"] == ["n1", "n2", "n3"]
    flood.stop()
    assert not flood.nacked
    remote.basic_ack(held.tag)
    publish(remote, queue, b"20")  # Its confirm follows the ack.
    nodes[0].kill()
    for arguments in ({}, QUORUM):
        remote.queue_declare(queue, durable=True, arguments=arguments | {"x-message-ttl": HOUR_MS})
    wait_for_depth(remote, queue, 20)
    assert drain(remote, queue) == numbered(21)[1:]
