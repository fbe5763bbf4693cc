"""Nodes with seeds form one cluster, and look after its etcd."""

import base64
import shutil
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.cluster.builtin_etcd.harness import (
    SeededCluster,
    ask_etcd,
    etcd_of,
    members_seen_by,
    tls_of,
    wait_for_members,
)
from tests.support.operator import Operator
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

QUORUM = {"x-queue-type": "quorum"}


def put(node, queue, body):
    with node.connect() as connection:
        channel = connection.channel()
        channel.queue_declare(queue, durable=True, arguments=QUORUM)
        channel.confirm_delivery()
        channel.basic_publish("", queue, body)


def take(node, queue):
    with node.connect() as connection:
        return connection.channel().basic_get(queue, auto_ack=True)[2]


def launch(threads, node, awaited_log):
    """Start a node that must wait for others, and return the future of its start."""
    seen = node.log().count(awaited_log) if node.url else 0
    started = threads.submit(node.start)
    wait_until(lambda: node.is_running)
    node.wait_for_log(awaited_log, times=seen + 1)
    return started


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_seed_with_data_founds_the_cluster_though_it_starts_last(tmp_path):
    with SeededCluster(tmp_path) as cluster, ThreadPoolExecutor() as threads:
        first, second, last = cluster.nodes
        with BrokerProcess(last.data_dir) as single:
            Operator(single).put("users/kept", {"password": "p", "tags": ""})
        waiting = [launch(threads, node, "needs every seed") for node in (second, first)]
        assert etcd_of(first) is None
        assert etcd_of(second) is None

        last.start()
        for started in waiting:
            started.result()

        assert members_seen_by(first).keys() == {"n1", "n2", "n3"}
        assert Operator(first).request("GET", "users/kept")[0] == 200
        with pytest.raises(OSError, match=r"(?i)certificate|EOF|reset|closed|pipe"):
            ask_etcd(first, "cluster/member/list", tls_of(first, has_certificate=False))


def test_a_member_dies_with_its_node_and_is_replaced_if_its_disk_is_lost(tmp_path):
    with SeededCluster(tmp_path, lease=3) as cluster:
        first, second, third = cluster.nodes
        cluster.start(*cluster.nodes)
        before, etcd = members_seen_by(second), etcd_of(first)
        put(second, "orders", b"kept")

        first.kill()
        wait_until(lambda: has_ended(etcd))
        put(third, "while down", b"too")
        shutil.rmtree(first.data_dir)
        first.start()

        after = members_seen_by(second)
        assert after.keys() == before.keys()
        assert [name for name in after if after[name] != before[name]] == ["n1"]
        crashed = etcd_of(second)
        crashed.kill()
        wait_until(lambda: etcd_of(second) not in (None, crashed))
        assert (take(first, "orders"), take(first, "while down")) == (b"kept", b"too")


def test_two_seeds_that_have_lost_their_disks_form_no_second_cluster(tmp_path):
    with ThreadPoolExecutor() as threads, SeededCluster(tmp_path) as cluster:
        cluster.start(*cluster.nodes)
        for node in cluster.nodes:
            node.kill()
        for node in cluster.nodes[:2]:
            shutil.rmtree(node.data_dir)
            launch(threads, node, "needs every seed")

        assert [etcd_of(node) for node in cluster.nodes[:2]] == [None, None]


def test_members_follow_the_nodes_and_their_zones(tmp_path):
    with SeededCluster(tmp_path, zone="east") as cluster:
        first, second, third = cluster.nodes
        cluster.start(*cluster.nodes)
        spare = cluster.add().start()
        assert etcd_of(spare) is None

        first.stop()
        Operator(second).delete("nodes/n1")
        wait_for_members(second, third, spare)

        west = cluster.add(zone="west", cluster_seeds=f"127.0.0.1:{spare.settings['cluster_port']}")
        west.start()
        wait_for_members(second, third, west)
        wait_until(lambda: etcd_of(spare) is None)
        put(spare, "orders", b"still served")
        assert take(west, "orders") == b"still served"


def test_a_stopped_cluster_starts_again_with_a_new_secret_and_refuses_the_old_one(tmp_path):
    with SeededCluster(tmp_path) as cluster:
        cluster.start(*cluster.nodes)
        Operator(cluster.nodes[0]).put("users/kept", {"password": "p", "tags": ""})
        put(cluster.nodes[0], "orders", b"kept")
        for node in cluster.nodes:
            node.kill()
            node.settings["cluster_secret"] = "another secret that is long enough"

        cluster.start(*cluster.nodes)

        assert take(cluster.nodes[2], "orders") == b"kept"
        assert Operator(cluster.nodes[1]).request("GET", "users/kept")[0] == 200
        assert "wrong secret" in cluster.add().refusal()


def test_a_full_etcd_is_compacted_and_its_alarm_is_cleared(tmp_path):
    with SeededCluster(tmp_path, size=1, etcd_quota_bytes=16 << 20) as cluster:
        node = cluster.nodes[0].start()
        value = base64.b64encode(bytes(1 << 20)).decode()
        node.freeze()
        with pytest.raises(urllib.error.HTTPError, match="429") as refusal:  # noqa: PT012
            for _ in range(200):
                ask_etcd(node, "kv/put", key="AA==", value=value)
        refusal.value.close()
        node.thaw()

        node.wait_for_log("Cleared etcd's space alarm")

        assert int(ask_etcd(node, "maintenance/status")["dbSize"]) < 4 << 20
        put(node, "orders", b"taken again")


@pytest.mark.parametrize(
    ("settings", "variables", "cause"),
    [
        ({}, {"PATH": "/nowhere"}, "needs the program etcd, which is not on PATH"),
        ({"etcd": "http://127.0.0.1:1"}, {}, "excludes cluster_seeds"),
        ({"cluster_port": 0}, {}, "etcd takes the next two"),
        ({"cluster_seeds": "http://a:1"}, {}, "a seed in cluster_seeds cannot be"),
    ],
)
def test_a_node_that_cannot_run_etcd_says_why(tmp_path, settings, variables, cause):
    node = SeededCluster(tmp_path, size=1, **settings).nodes[0]
    node.variables = variables
    assert cause in node.refusal()
