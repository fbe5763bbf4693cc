"""Each outage of a cluster shows as a condition. Most tests share a cluster, and heal it."""

import shutil

import pytest

from tests.cli.commands import Ctl
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.health.outputs import (
    condition_gauge,
    conditions,
    eventually,
    expect,
    expect_end,
    failing_checks,
    gauge,
    queues_of,
)
from tests.support.messaging import publish

QUORUM = {"x-queue-type": "quorum"}
HERE = {"x-queue-leader-locator": "client-local"}
ETCD_CHECKS = {"alarms", "metadata-store/initialized"}
LEADERLESS = "quorum-queues-without-elected-leaders"
UNAVAILABLE = "leveret_queues_unavailable"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("health"), lease=3) as cluster:
        Api(cluster.nodes[0].http_url).put("queues/%2F/quorum", durable=True, arguments=QUORUM)
        yield cluster


@pytest.fixture
def cluster(running):
    def is_well():
        return not any(conditions(node, "") for node in running.nodes)

    eventually(is_well)
    yield running
    eventually(is_well)


def declare(node, *names, **arguments):
    for name in names:
        Api(node.http_url).put(f"queues/%2F/{name}", durable=True, arguments=HERE | arguments)


def test_a_full_etcd_is_noticed_although_no_client_declares(cluster):
    n1 = cluster.nodes[0]
    member = cluster.etcd.ask("maintenance/status")["header"]["member_id"]
    cluster.etcd.ask("maintenance/alarm", action="ACTIVATE", memberID=member, alarm="NOSPACE")

    assert "database space exceeded" in expect(n1, "etcd_alarm")["detail"]
    assert failing_checks(n1) == ETCD_CHECKS
    eventually(lambda: conditions(n1, "")["etcd_alarm"]["seen_by"] == ["n1", "n2", "n3"])
    status = Ctl("--data-dir", n1.data_dir)("cluster_status")
    assert status.count("error: etcd_alarm (on n1, n2, n3): etcd refuses writes") == 1
    assert "etcdctl alarm disarm" in status

    cluster.etcd.ask("maintenance/alarm", action="DEACTIVATE", memberID=member, alarm="NOSPACE")
    expect_end(n1, "etcd_alarm")
    assert "probe" not in cluster.etcd.values()


def test_nodes_stay_ready_without_etcd_until_they_must_stop_routing(cluster):
    n1, n2, n3 = cluster.nodes
    declare(n1, "doomed")
    cluster.etcd.stop()

    expect(n1, "etcd_unavailable")
    assert condition_gauge(n1, "etcd_alarm") is None
    assert failing_checks(n1) == ETCD_CHECKS
    assert Api(n1.http_url).publish("%2F", "quorum")
    assert Api(n1.http_url).status("DELETE", "queues/%2F/doomed?if-empty=true") == 503
    assert queues_of(expect(n1, "queues_sealed")) == ["doomed"]

    n3.kill()
    expect(n1, "publishers_held")
    assert queues_of(expect(n1, "queues_without_leader")) == ["quorum"]
    n2.freeze()
    expect(n1, "node_paused")
    assert failing_checks(n1) >= {"ready-to-serve-clients", f"{LEADERLESS}/all-vhosts"}
    check = f"health/checks/{LEADERLESS}/vhost/%2F/pattern"
    api = Api.of(n1)
    assert queues_of(api.send("GET", f"{check}/^quo").json) == ["quorum"]
    assert api.status("GET", f"{check}/other") == 200

    n2.thaw()
    cluster.etcd.start()
    n3.start()
    expect_end(n1, "etcd_unavailable", "queues_sealed", "publishers_held", "node_paused")
    assert n1.log().count("Cannot reach etcd") == 1
    api.send("DELETE", "queues/%2F/doomed")


def test_two_nodes_that_cannot_reach_each_other(tmp_path):
    with Cluster(tmp_path, size=2, lease=3, proxied=True) as cluster:
        n1, n2 = cluster.nodes
        cluster.cut([n1], [n2])
        for node, other in (n1, n2), (n2, n1):
            assert expect(node, "nodes_unreachable")["parameters"] == {"nodes": other.name}
        assert failing_checks(n1) == {"reached-target-cluster-size"}


def test_queues_are_named_before_their_node_stops_and_counted_until_they_serve(cluster):
    n1, n2, n3 = cluster.nodes
    alone = ["a", "b", "single"]
    declare(n3, "a", "b")
    declare(n3, "single", **QUORUM, **{"x-quorum-initial-group-size": 1})
    api, ctl = Api.of(n3), Ctl("--data-dir", n3.data_dir)
    with n3.connect() as connection:
        channel = connection.channel()
        channel.queue_declare("", exclusive=True)
        publish(channel, "a", b"lost", delivery_mode=2)
        check = api.get("health/checks/node-is-quorum-critical")
        assert sorted(queue["name"] for queue in check["unreplicated_queues"]) == alone
        assert "\n  queue 'a' in vhost '/'\n" in ctl("check_if_node_is_quorum_critical")
        assert "\n  the queue 'b' in vhost '/'" in ctl("drain")
        kept = Api.of(n1).post("nodes/n3/drain")
    assert sorted((each["name"], each["is_replicated"]) for each in kept) == [
        (name, False) for name in alone
    ]
    expect(n3, "node_drained")

    n3.stop()
    assert expect(n1, "nodes_down")["parameters"] == {"nodes": "n3"}
    assert queues_of(expect(n1, "queues_down")) == ["a", "b"]
    assert queues_of(expect(n1, "queues_without_leader")) == ["single"]
    assert queues_of(expect(n1, "queues_under_replicated")) == ["quorum"]
    assert gauge(n1, UNAVAILABLE) == 3
    assert failing_checks(n1) == {"reached-target-cluster-size", f"{LEADERLESS}/all-vhosts"}
    declare(n1, "next")
    refusal = Ctl("--data-dir", n1.data_dir).failure(69, "check_if_node_is_quorum_critical")
    assert refusal.endswith("will go down with the node: queue 'next' in vhost '/'")

    shutil.rmtree(n3.data_dir)
    n3.start()
    assert queues_of(expect(n3, "queues_lost")) == ["a", "b"]
    assert "virtual-hosts" in failing_checks(n3)
    eventually(lambda: set(conditions(n2, "")) == {"queues_lost", "queues_without_leader"})
    eventually(lambda: [gauge(node, UNAVAILABLE) for node in cluster.nodes] == [3, 3, 3])
    assert Api(n1.http_url).get("overview")["queue_totals"]["queues_unknown"] >= 2
    assert Api(n1.http_url).get("vhosts/%2F")["queues_unknown"] >= 2

    for name in ("a", "b"):
        Api(n1.http_url).delete(f"queues/%2F/{name}")
    Api(n1.http_url).post("queues/%2F/single/promote", node="n3", force=True)
    expect_end(n3, "queues_lost")
    eventually(lambda: gauge(n1, UNAVAILABLE) == 0)
