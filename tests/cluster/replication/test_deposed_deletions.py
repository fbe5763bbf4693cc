"""A leader that has been replaced deletes nothing by what it last saw."""

import pytest
from pika import spec

from tests.cluster.clients import DELAYED, api_of
from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, groups, wait_until_in_sync
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    depth,
    exchange_exists,
    numbered,
    publish,
    queue_exists,
    wait_on,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only
MIRRORED = {"x-ha-policy": "all"}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), lease=3, proxied=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The shared cluster, without what earlier tests have declared."""
    api = api_of(all_running(shared_cluster)[1])
    wait_until(lambda: all(node["running"] for node in api.get("nodes")))
    api.delete("vhosts/%2F")
    api.put("vhosts/%2F")
    api.put("permissions/%2F/guest", configure=".*", write=".*", read=".*")
    return shared_cluster


def wait_until_replaced(cluster, node):
    wait_until(lambda: not {group.leader for group in groups(cluster).values()} & {node.name, ""})


def wait_until_back(cluster, node, on):
    wait_until_in_sync(cluster)
    on.when_reached(node, "witness").queue_declare("after all that it had to write", durable=True)


def test_a_thawed_leader_deletes_no_queue_that_is_in_use(cluster, on):
    old, other, _ = cluster.nodes
    channel, elsewhere = on(old), on(other)
    elsewhere.queue_declare("witness", durable=True)
    channel.queue_declare("auto", durable=True, auto_delete=True, arguments=MIRRORED)
    inbox = Inbox(elsewhere, "auto", auto_ack=True)
    channel.queue_declare("expiring", durable=True, arguments=QUORUM | {"x-expires": 2000})
    publish(channel, "expiring", *numbered(3))
    old.freeze()
    kept = Inbox(elsewhere, "expiring")
    wait_until_replaced(cluster, old)
    wait_until(lambda: old.name not in cluster.live())

    old.thaw()
    wait_until_back(cluster, old, on)

    assert queue_exists(elsewhere.connection, "expiring")
    assert kept.wait_for_bodies(3) == numbered(3)
    publish(elsewhere, "auto", b"later")
    assert inbox.wait_for_bodies(1) == [b"later"]
    inbox.cancel()
    wait_on(elsewhere, lambda: not queue_exists(elsewhere.connection, "auto"))


def test_a_leader_that_has_only_etcd_keeps_a_queue_whose_consumer_waits(cluster, on):
    old, other, third = cluster.nodes
    on(old).queue_declare("auto", durable=True, auto_delete=True, arguments=MIRRORED)
    channel = on(other)
    inbox = Inbox(channel, "auto", auto_ack=True)

    downs = old.log().count("is down")
    cluster.network.block([(other.name, old.name), (third.name, old.name)])
    old.wait_for_log("is down", downs + 2)
    wait_until_replaced(cluster, old)
    cluster.heal()

    assert queue_exists(channel.connection, "auto")
    publish(channel, "auto", b"later")
    assert inbox.wait_for_bodies(1) == [b"later"]


def test_a_conditional_deletion_that_reaches_etcd_late_is_refused(cluster, on):
    old, other, _ = cluster.nodes
    channel, elsewhere = on(old), on(other)
    elsewhere.queue_declare("witness", durable=True)
    for name in ("empty", "unused"):
        channel.queue_declare(name, durable=True, arguments=QUORUM)
    channel.exchange_declare("later", durable=True, **DELAYED)
    deletions = {
        on.wire(old): spec.Queue.Delete(queue="empty", if_empty=True),
        on.wire(old): spec.Queue.Delete(queue="unused", if_unused=True),
        on.wire(old): spec.Exchange.Delete(exchange="later", if_unused=True),
    }
    cluster.isolate(old)
    for wire, deletion in deletions.items():
        wire.cast(1, deletion)
    wait_until_replaced(cluster, old)
    publish(elsewhere, "empty", b"confirmed")
    publish(elsewhere, "", b"waits", exchange="later", headers={"x-delay": HOUR_MS})
    Inbox(elsewhere, "unused")

    cluster.network.heal(hides_closes=True)
    wait_until_back(cluster, old, on)

    assert depth(elsewhere, "empty") == 1
    assert queue_exists(elsewhere.connection, "unused")
    assert api_of(other).get("exchanges/%2F/later")["messages_delayed"] == 1


def test_an_auto_delete_exchange_stays_until_its_leader_has_no_message(cluster, on):
    leader, other, _ = cluster.nodes
    channel = on(other)
    on(leader).exchange_declare("later", durable=True, auto_delete=True, **DELAYED)
    channel.queue_declare("witness", durable=True)
    channel.queue_bind("witness", "later")
    publish(channel, "", b"waits", exchange="later", message_id="m", headers={"x-delay": HOUR_MS})

    channel.queue_unbind("witness", "later")
    leader.kill()
    wait_until_replaced(cluster, leader)

    wait_until(lambda: api_of(other).get("exchanges/%2F/later").get("messages_delayed") == 1)
    api_of(other).delete("exchanges/%2F/later/delayed/m")
    wait_until(lambda: not exchange_exists(channel.connection, "later"))


def test_an_auto_deletion_that_timed_out_takes_no_later_consumers_queue(cluster, on):
    leader = cluster.nodes[0]
    channel, wire = on(leader), on.wire(leader)
    channel.queue_declare("auto", durable=True, auto_delete=True)
    inbox = Inbox(channel, "auto")
    cluster.cut(cluster.nodes, [cluster.etcd])
    inbox.cancel()  # It is answered when the deletion has timed out.
    wire.cast(1, spec.Basic.Consume(queue="auto"))
    channel.exchange_declare("amq.direct", passive=True)

    cluster.network.heal(hides_closes=True)

    answer = wire.read_method()
    if isinstance(answer, spec.Basic.ConsumeOk):  # The deletion was overtaken.
        channel.queue_declare("after all that it had to write", durable=True)
        assert queue_exists(channel.connection, "auto")
    else:
        assert answer.reply_code == 404
