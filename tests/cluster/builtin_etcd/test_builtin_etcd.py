"""Nodes with seeds form one cluster, and look after its etcd. `make faults-etcd` tries more."""

import base64
import shutil
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.commands import Ctl
from tests.cluster.builtin_etcd.harness import (
    SeededCluster,
    ask_etcd,
    etcd_of,
    has_ended,
    launch,
    members_seen_by,
    put,
    stop_waiting,
    take,
    tls_of,
    wait_for_members,
)
from tests.management.client import Api
from tests.management.health.outputs import conditions, eventually, expect, expect_end
from tests.support.operator import Operator
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

CRITICAL = "health/checks/node-is-quorum-critical"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Three nodes, which each test leaves running. The last to start has brought a user."""
    folder = tmp_path_factory.mktemp("with space")
    with ThreadPoolExecutor() as threads, SeededCluster(folder, lease=4, zone="east") as cluster:
        first, second, last = cluster.nodes
        with BrokerProcess(last.data_dir) as single:
            Operator(single).put("users/kept", {"password": "p", "tags": ""})
            Operator(single).delete("permissions/%2F/guest")  # So it has no more than the others.
        waiting = [launch(threads, node, "needs every seed") for node in (second, first)]
        assert etcd_of(first) is None
        assert etcd_of(second) is None
        last.start()
        for started in waiting:
            started.result()
        Operator(first).put(
            "permissions/%2F/guest", {"configure": ".*", "write": ".*", "read": ".*"}
        )
        yield cluster


def test_the_seed_with_data_founds_the_cluster_though_it_starts_last(cluster):
    first = cluster.nodes[0]
    assert members_seen_by(first).keys() == {"n1", "n2", "n3"}
    assert Operator(first).request("GET", "users/kept")[0] == 200
    with pytest.raises(OSError, match=r"(?i)certificate|EOF|reset|closed|pipe"):
        ask_etcd(first, "cluster/member/list", tls_of(first, has_certificate=False))


def test_a_member_that_hangs_is_reported_and_restarted(cluster):
    first, second, _ = cluster.nodes
    hung = etcd_of(second)

    hung.suspend()

    first.wait_for_log(
        "Nodes whose member of etcd is down, so that etcd survives fewer failures: n2."
    )
    second.wait_for_log("Restarting this node's etcd, because it hangs")
    wait_until(lambda: has_ended(hung))
    expect_end(first, "etcd_members_down")


def test_a_member_dies_with_its_node_and_is_replaced_if_its_disk_is_lost(cluster):
    first, second, third = cluster.nodes
    before, etcd = members_seen_by(second), etcd_of(third)
    put(second, "orders", b"kept")
    api = Api(first.http_url)
    eventually(lambda: api.status("GET", CRITICAL) == 200)

    third.kill()
    wait_until(lambda: has_ended(etcd))
    put(first, "while down", b"too")
    assert expect(first, "etcd_members_down")["parameters"] == {"nodes": "n3"}
    assert "etcd would have no quorum" in api.send("GET", CRITICAL).json["reason"]
    status = Ctl("--data-dir", second.data_dir)("cluster_status")
    assert "Node: n3, role: down" in status
    assert "role: leader, version: 3." in status
    assert "Node: n3, zone: east" in status
    shutil.rmtree(third.data_dir)
    third.start()

    after = members_seen_by(second)
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] != before[name]] == ["n3"]
    expect_end(first, "etcd_members_down")
    crashed = etcd_of(second)
    crashed.kill()
    wait_until(lambda: etcd_of(second) not in (None, crashed))
    assert (take(third, "orders"), take(third, "while down")) == (b"kept", b"too")


def test_a_stopped_cluster_is_not_founded_again_and_takes_a_new_secret(cluster):
    put(cluster.nodes[0], "payments", b"kept")
    for node in cluster.nodes:
        node.kill()
    pair = cluster.nodes[:2]
    disks = [node.data_dir.rename(node.data_dir.with_suffix(".away")) for node in pair]
    with ThreadPoolExecutor() as threads:
        waiting = [launch(threads, node, "needs every seed") for node in pair]
        running = [etcd_of(node) for node in pair]
        for node, started in zip(pair, waiting, strict=True):
            stop_waiting(node, started)
    assert running == [None, None]

    for node, disk in zip(pair, disks, strict=True):
        shutil.rmtree(node.data_dir)
        disk.rename(node.data_dir)
    for node in cluster.nodes:
        node.settings["cluster_secret"] = "another secret that is long enough"
    cluster.start(*cluster.nodes)

    assert take(cluster.nodes[2], "payments") == b"kept"
    assert Operator(cluster.nodes[1]).request("GET", "users/kept")[0] == 200
    assert "wrong secret" in cluster.add().refusal()
    cluster.nodes.pop()


def test_members_follow_the_nodes_and_their_zones_down_to_one(tmp_path):
    with SeededCluster(tmp_path, zone="east") as cluster:
        first, second, third = cluster.nodes
        cluster.start(*cluster.nodes)
        spare = cluster.add().start()
        assert etcd_of(spare) is None

        first.stop()
        Operator(second).delete("nodes/n1")
        assert "n1" not in members_seen_by(second)
        wait_for_members(second, third, spare)

        west = cluster.add(zone="west", cluster_seeds=f"127.0.0.1:{spare.settings['cluster_port']}")
        west.start()
        wait_for_members(second, third, west)
        wait_until(lambda: etcd_of(spare) is None)
        put(spare, "orders", b"still served")
        assert take(west, "orders") == b"still served"

        for node in (spare, second, third):
            node.stop()
            Operator(west).delete(f"nodes/{node.name}")
        assert members_seen_by(west).keys() == {"n5"}
        put(west, "alone", b"served")
        eventually(lambda: not [name for name in conditions(west) if name.startswith("etcd")])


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
