"""After a restore of etcd, a node that has been down since the snapshot runs before the others."""

import pytest

from tests.cluster.clients import api_of
from tests.cluster.harness import Cluster
from tests.cluster.replicas import wait_until_in_sync
from tests.cluster.restore.snapshots import Snapshot
from tests.cluster.restore.test_restore import MIRRORED, kill, start
from tests.support.messaging import QUORUM, drain, numbered, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, lease=2) as cluster:
        yield cluster


def add_users(node, *names):
    for name in names:
        api_of(node).put(f"users/{name}", password="secret", tags="")


def kill_and_restore(cluster, snapshot, running):
    kill(*running)
    snapshot.restore(bump=False)
    for lease in cluster.etcd.ask("lease/leases").get("leases", []):
        cluster.etcd.ask("lease/revoke", **lease)


@pytest.mark.parametrize("is_declared_later", [False, True])
def test_both_sides_keep_their_messages_if_an_older_replica_has_led(cluster, on, is_declared_later):
    old, *others = cluster.nodes
    channel = on(old)
    channel.queue_declare("mirrored", durable=True, arguments=MIRRORED)
    channel.queue_declare("quorum", durable=True, arguments=QUORUM)
    on(others[0]).queue_declare("converted", durable=True)
    api_of(old).put("policies/%2F/ha", pattern="^converted$", definition={"ha-mode": "all"})
    add_users(old, "dismissed-before", "dismissed-after")
    wait_until(lambda: len(cluster.groups()) == 3)
    wait_until_in_sync(cluster)
    snapshot = Snapshot(cluster)
    old.kill()
    channel = on(others[0])
    for name in ("mirrored", "converted", "quorum"):
        publish(channel, name, *numbered(5), delivery_mode=2)
    add_users(others[0], "hired-before")
    api_of(others[0]).delete("users/dismissed-before")
    newest = cluster.etcd.revision()

    kill_and_restore(cluster, snapshot, others)
    old.start()
    channel = on(old)
    for name in ("mirrored", "converted"):
        publish(channel, name, b"later", delivery_mode=2)
    api_of(old).delete("users/dismissed-after")
    while cluster.etcd.revision() <= newest:  # Then its revision no longer shows the restore.
        cluster.etcd.ask("kv/put", key=b"another program's")
    add_users(old, "hired-after")
    if is_declared_later:
        old.stop()
        start(cluster, [old], is_declared=True)
    for node in others:
        start(cluster, [node], is_declared_later)
    others[0].variables.clear()
    others[0].stop()
    others[0].start()

    names = sorted(api_of(old).names("queues"))
    assert [name.partition("-")[0] for name in names] == [
        "converted", "converted.recovered", "mirrored", "mirrored.recovered", "quorum",
    ]  # fmt: skip
    found = [drain(on.when_reached(old, name), name) for name in names]
    assert found == [[b"later"], numbered(5), [b"later"], numbered(5), numbered(5)]
    assert sorted(api_of(old).names("users")) == ["guest", "hired-after", "hired-before"]


def test_each_node_that_returns_undoes_no_deletion_and_brings_its_own(cluster):
    old, middle, newest = cluster.nodes
    add_users(old, "dismissed-before", "dismissed-after", "hired-again")
    snapshot = Snapshot(cluster)
    old.stop()
    add_users(middle, "hired", "hired-briefly")
    api_of(middle).put("permissions/%2F/dismissed-after", **EVERYTHING)
    api_of(middle).delete("users/dismissed-before")
    api_of(middle).delete("users/hired-again")
    middle.stop()
    api_of(newest).delete("users/hired-briefly")
    add_users(newest, "hired-again")

    kill_and_restore(cluster, snapshot, [newest])
    start(cluster, [old], is_declared=True)
    api_of(old).delete("users/dismissed-after")
    add_users(old, "hired-after")
    old.stop()
    for node in cluster.nodes:  # The first still has the setting from its last start.
        start(cluster, [node], is_declared=True)

    assert sorted(api_of(old).names("users")) == ["guest", "hired", "hired-after", "hired-again"]
    assert list(cluster.etcd.values("/leveret/default/perm/")) == ["%2F/guest"]


def test_no_user_comes_back_once_etcd_has_forgotten_who_was_deleted(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=2) as cluster:
        old, other = cluster.nodes
        add_users(old, "dismissed")
        snapshot = Snapshot(cluster)
        old.stop()
        on(other).exchange_declare("shop", durable=True)

        kill_and_restore(cluster, snapshot, [other])
        start(cluster, [old], is_declared=True)
        api_of(old).delete("users/dismissed")
        cluster.etcd.compact()
        start(cluster, [other], is_declared=True)

        assert api_of(other).names("users") == ["guest"]
        assert "shop" in api_of(other).names("exchanges")
        assert "'user/dismissed'" in other.log()
