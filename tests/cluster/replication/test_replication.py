"""Quorum and mirrored queues on three real nodes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import pytest
from pika.exceptions import NackError

from tests.cluster.clients import DELAYED
from tests.cluster.faults.directories import replicas_in
from tests.cluster.harness import Cluster
from tests.cluster.replicas import groups
from tests.management.client import Api
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    closes_channel,
    depth,
    drain,
    get,
    numbered,
    publish,
    reject_next,
    wait_for_depth,
    wait_on,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only
MIRRORED = {"x-ha-policy": "all"}
ALL = {"n1", "n2", "n3"}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), lease=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.start(*[node for node in shared_cluster.nodes if not node.is_running])
    return shared_cluster


@pytest.fixture
def channel_on():
    """Return a function that opens a channel to a node, on a connection of its own."""

    def open_channel(node, confirms=True):
        channel = stack.enter_context(node.connect()).channel()
        if confirms:
            channel.confirm_delivery()
        return channel

    with ExitStack() as stack:
        yield open_channel


def set_policy(cluster, queue, **definition):
    definition = {key.replace("_", "-"): value for key, value in definition.items()}
    api = Api(cluster.nodes[1].http_url)
    api.put(f"policies/%2F/{queue}", pattern=f"^{queue}$", definition=definition)


def group_when(cluster, queue, condition):
    return wait_until(lambda: (group := cluster.groups().get(queue)) and condition(group) and group)


def wait_for_replicas(cluster, queue, nodes):
    def has_them(group):
        return set(group.nodes) == set(group.in_sync.values()) == nodes and group.leader in nodes

    return group_when(cluster, queue, has_them)


def wait_for_replicas_in_sync(cluster, queue, nodes):
    return group_when(cluster, queue, lambda group: set(group.in_sync.values()) == nodes)


def declare(cluster, node, queue, arguments, bodies=()):
    with node.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare(queue, durable=True, arguments=arguments)
        publish(channel, queue, *bodies, delivery_mode=2)
    return wait_for_replicas(cluster, queue, ALL)


@pytest.mark.parametrize(
    ("queue", "arguments", "policy", "replicas", "minimum"),
    [
        ("default", QUORUM, {}, 3, 2),
        ("one", QUORUM | {"x-quorum-initial-group-size": 1}, {}, 1, 1),
        ("two", QUORUM | {"x-quorum-initial-group-size": 2}, {}, 2, 2),
        ("five", QUORUM | {"x-quorum-initial-group-size": 5}, {}, 3, 2),
        ("argument", MIRRORED, {}, 3, 1),
        ("all", {}, {"ha_mode": "all"}, 3, 1),
        ("exactly", {}, {"ha_mode": "exactly", "ha_params": 2}, 2, 1),
    ],
)
def test_a_queue_has_the_replicas_that_it_asks_for(
    cluster, channel_on, queue, arguments, policy, replicas, minimum
):
    if policy:
        set_policy(cluster, queue, **policy)
    channel_on(cluster.nodes[0]).queue_declare(queue, durable=True, arguments=arguments)

    group = group_when(cluster, queue, lambda group: len(group.in_sync) == replicas)
    assert (len(group.nodes), group.minimum) == (replicas, minimum)
    publish(channel_on(cluster.nodes[1]), queue, b"message")
    assert get(channel_on(cluster.nodes[2]), queue, auto_ack=True).body == b"message"


def test_a_queue_with_one_replica_can_be_used_as_soon_as_it_is_declared(cluster, channel_on):
    channel, arguments = channel_on(cluster.nodes[0]), QUORUM | {"x-quorum-initial-group-size": 1}
    for queue in [f"lone-{number}" for number in range(20)]:
        channel.queue_declare(queue, durable=True, arguments=arguments)
        publish(channel, queue, b"message")
        assert channel.queue_delete(queue).method.message_count == 1


def test_a_delayed_exchange_has_its_replicas_from_its_first_revision(cluster, channel_on):
    before, channel = groups(cluster), channel_on(cluster.nodes[0])

    channel.exchange_declare("later", durable=True, **DELAYED)

    (group,) = [group for key, group in groups(cluster).items() if key not in before]
    assert (group.epoch, set(group.in_sync.values())) == (1, ALL)
    channel.exchange_delete("later")


def test_a_queue_can_refuse_to_be_mirrored(cluster, channel_on):
    set_policy(cluster, "single", ha_mode="all")

    channel = channel_on(cluster.nodes[0])
    channel.queue_declare("single", durable=True, arguments={"x-ha-policy": "none"})

    assert "single" not in cluster.groups()


def test_a_queue_moves_to_the_nodes_that_its_policy_names(cluster, channel_on):
    channel = channel_on(cluster.nodes[0])
    set_policy(cluster, "named", ha_mode="nodes", ha_params=["n2", "n3", "elsewhere"])
    channel.queue_declare("named", durable=True)
    publish(channel, "named", *numbered(20))
    wait_for_replicas(cluster, "named", {"n2", "n3"})

    set_policy(cluster, "named", ha_mode="nodes", ha_params=["n1"])

    wait_for_replicas(cluster, "named", {"n1"})
    assert drain(channel, "named") == numbered(20)


def test_a_policy_mirrors_a_queue_that_is_in_use_until_it_is_removed(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    sender, inboxes = channel_on(n3), []
    channel_on(n1).queue_declare("used", durable=True)
    publish(sender, "used", *numbered(30), delivery_mode=2)
    for channel in (channel_on(n1), channel_on(n2)):
        channel.basic_qos(prefetch_count=5)
        inboxes.append(Inbox(channel, "used"))
        inboxes[-1].wait_for(5)

    set_policy(cluster, "used", ha_mode="all")
    wait_for_replicas(cluster, "used", ALL)
    for inbox in inboxes:
        inbox.channel.basic_ack(inbox.messages[4].tag, multiple=True)
        assert not any(message.redelivered for message in inbox.wait_for(10))
    publish(sender, "used", b"30", delivery_mode=2)
    n1.kill()
    inboxes[1].channel.close()
    group = wait_for_replicas_in_sync(cluster, "used", {"n2", "n3"})
    Api(n2.http_url).delete("policies/%2F/used")

    wait_for_replicas(cluster, "used", {group.leader})
    wait_until(lambda: depth(sender, "used") == 21)
    assert drain(sender, "used") == numbered(31)[10:]


def test_consumers_outlive_a_leader_unless_they_ask_not_to(cluster, channel_on):
    leader = cluster.node(declare(cluster, cluster.nodes[0], "consumed", MIRRORED, [b"0"]).leader)
    others = [node for node in cluster.nodes if node is not leader]
    staying, cancelled = Inbox(channel_on(others[0]), "consumed"), []
    staying.wait_for(1)
    leaving = [channel_on(node) for node in others]
    for channel in leaving:
        channel.add_on_cancel_callback(cancelled.append)
        Inbox(channel, "consumed", arguments={"x-cancel-on-ha-failover": True})

    leader.kill()

    for count, channel in enumerate(leaving, 1):
        wait_on(channel, lambda count=count: len(cancelled) == count)
    staying.channel.basic_ack(staying.messages[0].tag)  # Too late, and no error.
    publish(staying.channel, "consumed", b"1")
    seen = [(message.body, message.redelivered) for message in staying.wait_for(3)]
    assert [body for body, _ in seen] == [b"0", b"0", b"1"]
    assert [is_redelivered for _, is_redelivered in seen[:2]] == [False, True]


def test_requests_to_a_frozen_leader_are_answered_by_the_next(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    requests = {
        "got": lambda channel: channel.basic_get("got")[2],
        "purged": lambda channel: channel.queue_purge("purged").method.message_count,
        "counted": lambda channel: depth(channel, "counted"),
        "published": lambda channel: publish(channel, "published", b"3"),
        "deleted": lambda channel: channel.queue_delete("deleted").method.message_count,
        "waiting": lambda channel: commit(channel, "waiting"),
        "doubtful": lambda channel: commit(channel, "doubtful"),
    }
    channels = {}
    for queue, node in zip(requests, cycle([n2, n3])):
        declare(cluster, n1, queue, QUORUM, numbered(3))
        channels[queue] = channel_on(node, confirms=queue == "published")
        if queue != "waiting":  # Then its node knows the leader, and sends the request at once.
            depth(channels[queue], queue)
    led = [cluster.groups()[queue] for queue in requests]

    n1.freeze()
    with ThreadPoolExecutor(len(requests)) as threads:
        *answers, doubtful = [threads.submit(requests[name], channels[name]) for name in requests]
        wait_until(lambda: all(cluster.groups().get(name) not in led for name in requests))
        n1.thaw()

    assert [answer.result() for answer in answers] == [b"0", 3, 3, None, 3, None]
    assert "may or may not have happened" in doubtful.exception().reply_text
    channel = channel_on(n2)
    assert drain(channel, "waiting") == numbered(5)
    assert drain(channel, "doubtful") == numbered(3)


def commit(channel, queue):
    channel.tx_select()
    publish(channel, queue, b"3", b"4")
    channel.tx_commit()


def test_a_minority_neither_delays_nor_parks(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    channel = channel_on(n1)
    channel.exchange_declare("postponed", durable=True, **DELAYED)
    channel.queue_declare("source", durable=True, arguments={"x-dead-letter-exchange": "absent"})
    publish(channel, "source", b"before", b"meanwhile", delivery_mode=2)
    reject_next(channel, "source")
    wait_until(lambda: "leveret.parked" in cluster.groups())
    wait_for_depth(channel, "leveret.parked", 1)
    n2.kill()
    n3.kill()

    reject_next(channel, "source")
    with pytest.raises(NackError):
        publish(channel, "", b"refused", exchange="postponed", headers={"x-delay": HOUR_MS})
    assert cluster.groups()["leveret.parked"].minimum == 2

    n1.kill()
    cluster.start(n1, n2, n3)
    channel = channel_on(n2)
    inbox = Inbox(channel, "leveret.parked", auto_ack=True)
    assert inbox.wait_for_bodies(2)[:2] == [b"before", b"meanwhile"]
    channel.queue_delete("leveret.parked")
    channel.exchange_delete("postponed")


def test_a_minority_confirms_nothing_and_a_stale_replica_never_leads(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    declare(cluster, n1, "majority", QUORUM, [b"0"])
    for queue in ("stale", "awaited", "unwanted"):
        declare(cluster, n1, queue, MIRRORED, [b"0"])
    n2.kill()
    n3.kill()

    alone = channel_on(n1)
    for queue in ("stale", "awaited"):
        publish(alone, queue, b"1")
    with pytest.raises(NackError):
        publish(alone, "majority", b"refused")

    n1.kill()
    cluster.start(n2, n3)
    asking, sending, deleting = channel_on(n3), channel_on(n2), channel_on(n2)
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(publish, sending, "awaited", b"refused")
        deleted = threads.submit(deleting.queue_delete, "unwanted")
        detail = "home node 'n1' of queue 'stale' in vhost '/' is down or inaccessible"
        with closes_channel(asking, 404, detail):
            asking.basic_get("stale")
    assert isinstance(sent.exception(), NackError)
    assert deleted.result().method.message_count == 0
    assert "unwanted" not in cluster.groups()
    assert set(cluster.groups()["stale"].in_sync.values()) == {"n1"}

    n1.start()
    for queue in ("stale", "awaited"):
        wait_for_replicas(cluster, queue, ALL)
        assert drain(sending, queue) == numbered(2)
    assert get(sending, "majority").body == b"0"


def test_a_leader_that_cannot_read_a_body_for_a_returning_replica_is_replaced(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    body = bytes(range(256)) * 8192
    declare(cluster, n1, "large", QUORUM)
    n3.kill()
    publish(channel_on(n2), "large", body)
    (file,) = (n1.data_dir / "bodies").iterdir()
    with file.open("r+b") as spoilt:
        spoilt.write(b"rot")

    n3.start()

    assert wait_for_replicas(cluster, "large", ALL).leader != "n1"
    assert drain(channel_on(n3), "large") == [body]


def test_a_deleted_queue_leaves_no_replica_even_on_a_node_that_was_down(cluster, channel_on):
    n1, n2, n3 = cluster.nodes
    replica_ids = set(declare(cluster, n1, "deleted", QUORUM, numbered(5)).in_sync)
    n3.kill()
    assert replica_ids & set(replicas_in(n3))

    assert channel_on(n2).queue_delete("deleted").method.message_count == 5
    n3.start()

    wait_until(lambda: not cluster.etcd.values("/leveret/default/drop/"))
    assert "deleted" not in cluster.groups()
    for node in cluster.nodes:
        node.kill()
        assert not replica_ids & set(replicas_in(node))


def test_the_quorum_queues_of_a_first_node_grow_as_others_join(tmp_path, channel_on):
    with Cluster(tmp_path, size=0) as cluster:
        n1, n2, n3 = cluster.add(), cluster.add(), cluster.add()
        etcd = n1.settings.pop("etcd")
        with n1, n1.connect() as connection:
            channel = connection.channel()
            channel.queue_declare("old", durable=True, arguments=QUORUM)
            publish(channel, "old", *numbered(100))
        n1.settings["etcd"] = etcd

        n1.start()
        assert wait_for_replicas(cluster, "old", {"n1"}).minimum == 1
        cluster.start(n2, n3)
        assert wait_for_replicas(cluster, "old", ALL).minimum == 2
        n1.kill()

        assert drain(channel_on(n2), "old") == numbered(100)
