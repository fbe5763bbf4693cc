"""What an operator sees of replicated queues, and can do with them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.commands import LEVERET, Ctl, run
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.cluster.test_api import (
    DELAYING,
    NODES,
    fill,
    payloads,
    scrape,
    wait_for_replicas,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

QUORUM = {"x-queue-type": "quorum"}
ROOT = "%2F"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("replicas")) as cluster:
        yield cluster


@pytest.fixture
def api(cluster):
    """The HTTP API of the node that no test stops. Afterwards all queues are deleted."""
    api = Api.of(cluster.nodes[0])
    yield api
    for name in api.names("queues"):
        api.delete(f"queues/{ROOT}/{name}")


@pytest.fixture
def ctl(cluster):
    return Ctl("--data-dir", cluster.nodes[0].data_dir)


def wait_for_queue(api, queue, **expected):
    """Wait until a queue has these fields, and return it."""

    def shown():
        view = api.get(f"queues/{ROOT}/{queue}")
        return view.items() >= expected.items() and view

    return wait_until(shown)


def codes(queue):
    return [note["code"] for note in queue["diagnosis"] if note["code"] != "no_consumer"]


def mirror(api, pattern, **definition):
    keys = {f"ha-{key}": value for key, value in definition.items()}
    return api.status("PUT", f"policies/{ROOT}/mirror", {"pattern": pattern, "definition": keys})


def test_leaders_and_replicas_are_shown_from_every_node(cluster, api, ctl):
    fill(api, ROOT, "quorum", "n2", 2, arguments=QUORUM)
    fill(api, ROOT, "mirrored", "n3", 1)
    assert mirror(api, "^mirrored$", mode="nodes", params=["n1", "n3"]) == 201
    for node_api in map(Api.of, cluster.nodes):
        quorum = wait_for_queue(
            node_api, "quorum", leader="n2", members=NODES, online=NODES, in_sync=NODES
        )
        mirrored = wait_for_queue(node_api, "mirrored", node="n3", synchronised_slave_nodes=["n1"])
        assert (quorum["slave_nodes"], mirrored["slave_nodes"]) == ([], ["n1"])
        assert codes(quorum) == codes(mirrored) == []
        assert [(queue["name"], queue["messages"]) for queue in node_api.get("queues")] == [
            ("mirrored", 1),
            ("quorum", 2),
        ]
        assert node_api.get("overview")["queue_totals"]["messages"] == 3
    assert scrape(api, "/metrics/per-object")["leveret_queue_copies_in_sync", "n2", "quorum"] == 3
    roles = [["n1", "follower"], ["n2", "leader"], ["n3", "follower"]]
    assert ctl.rows("quorum_status", "quorum") == roles
    assert ctl.rows("list_queues", "members", "slave_pids")[0] == ["[n1, n3]", "[<n1>]"]
    assert "follow its policy" in ctl.failure(69, "delete_member", "mirrored", "n3")
    assert api.post(f"queues/{ROOT}/quorum/move", destination="mirrored")["moved"] == 2
    assert payloads(api.get(f"queues/{ROOT}/mirrored/messages")) == ["0", "0", "1"]
    api.delete(f"policies/{ROOT}/mirror")
    assert codes(wait_for_queue(api, "mirrored", members=["n3"], messages=3)) == []


@pytest.mark.parametrize(
    "definition",
    [
        {"mode": "some"},
        {"mode": ["all"]},
        {"params": 2},
        {"mode": "all", "params": 2},
        {"mode": "exactly"},
        {"mode": "exactly", "params": "2"},
        {"mode": "nodes", "params": []},
        {"mode": "nodes", "params": [1]},
    ],
)
def test_a_policy_that_would_mirror_nothing_is_refused(api, definition):
    assert mirror(api, "", **definition) == 400


def test_members_are_added_and_removed_and_the_messages_stay(api, ctl):
    for name in ("a", "b"):
        fill(api, ROOT, name, "n2", 3, arguments=QUORUM | {"x-quorum-initial-group-size": 1})
    assert codes(wait_for_queue(api, "a", members=["n2"])) == []
    ctl("add_member", "a", "n1")
    assert codes(wait_for_queue(api, "a", in_sync=["n1", "n2"])) == ["unprotected"]
    assert ctl.rows("grow", "n3", "even") == [["/", "a", "3", "ok"]]
    assert ctl.rows("grow", "n3", "all", "--queue-pattern", "^b") == [["/", "b", "2", "ok"]]
    wait_for_queue(api, "a", in_sync=NODES)
    wait_for_queue(api, "b", in_sync=["n2", "n3"])
    assert ctl.rows("shrink", "n2") == [["/", "a", "2", "ok"], ["/", "b", "1", "ok"]]
    ctl("delete_member", "a", "n3")
    assert "no other node" in ctl.failure(69, "delete_member", "a", "n1")
    for name, node in (("a", "n1"), ("b", "n3")):
        wait_for_queue(api, name, leader=node, members=[node])
        assert payloads(api.take(ROOT, name)) == ["0", "1", "2"]
    grown = ctl.rows("grow_to_count", "3", "all", "--queue-pattern", "^b")
    assert grown == [["/", "b", "3", "ok"]]
    wait_for_queue(api, "b", in_sync=NODES)
    ctl("transfer_leadership", "b", "n1")
    wait_for_queue(api, "b", leader="n1")
    path = f"queues/quorum/{ROOT}/a/replicas"
    assert api.status("POST", f"{path}/add", {"node": "n4"}) == 404
    assert api.status("DELETE", f"{path}/delete", {"node": "n2"}) == 400


def test_leaders_are_rebalanced_and_drained(cluster, api, ctl):
    def leaders():
        return sorted(queue["leader"] for queue in api.get("queues") if queue["type"] == "quorum")

    for number in range(6):
        fill(api, ROOT, f"q{number}", "n3", 1, arguments=QUORUM)
    ctl("rebalance", "quorum")
    wait_until(lambda: leaders() == sorted(NODES * 2))
    drained = Api.of(cluster.nodes[2])
    ctl("drain", "n3")
    wait_until(lambda: len(leaders()) == 6 and set(leaders()) == {"n1", "n2"})
    assert [node["being_drained"] for node in api.get("nodes")] == [False, False, True]
    assert drained.status("GET", "health/checks/ready-to-serve-clients") == 503
    Ctl("--data-dir", cluster.nodes[2].data_dir)("revive")
    assert drained.status("GET", "health/checks/ready-to-serve-clients") == 200
    api.post(f"queues/{ROOT}/q0/promote", node="n3")
    wait_for_queue(api, "q0", leader="n3", messages=1)
    assert "enough replicas" in ctl.attempt("force_promote", "q0", "n1", "--yes").stderr


def test_a_rolling_restart_nacks_nothing(cluster, api, ctl):
    fill(api, ROOT, "q", "n2", arguments=QUORUM)
    is_over = threading.Event()

    def publish():
        with cluster.nodes[0].connect() as connection:
            channel, count = connection.channel(), 0
            channel.confirm_delivery()
            while not is_over.wait(0.005):
                channel.basic_publish("", "q", b"%d" % count)  # A nack raises.
                count += 1
            return count

    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(publish)
        try:
            for node in cluster.nodes[1:]:
                api.post(f"queues/{ROOT}/q/promote", node=node.name)
                if node.name == "n2":  # The other is drained by its signal alone.
                    ctl("drain", "n2")
                node.stop()
                node.start()
                wait_for_queue(api, "q", in_sync=NODES)
        finally:
            is_over.set()
    taken = payloads(api.take(ROOT, "q", 50_000))
    assert list(dict.fromkeys(taken)) == [str(number) for number in range(publishing.result())]


def test_a_node_that_is_restored_from_a_backup_catches_up(cluster, api, tmp_path):
    node, backup = cluster.nodes[2], tmp_path / "copy"
    fill(api, ROOT, "q", "n3", 2, arguments=QUORUM)
    assert run(*LEVERET, "backup", backup, "--data-dir", node.data_dir).returncode == 0
    assert run(*LEVERET, "check", "--data-dir", backup).returncode == 0
    assert payloads(api.take(ROOT, "q", 1)) == ["0"]
    api.publish(ROOT, "q", "later")
    node.kill()
    assert codes(wait_for_queue(api, "q", state="running", in_sync=["n1", "n2"])) == ["unprotected"]
    assert sum(scrape(api, "/metrics")["leveret_queues_unprotected", n, None] for n in NODES[:2])
    check = api.send("GET", "health/checks/node-is-quorum-critical")
    assert (check.status, check.json["queues"][0]["name"]) == (503, "q")
    assert api.status("GET", "health/checks/node-is-mirror-sync-critical") == 200
    shutil.rmtree(node.data_dir)
    backup.rename(node.data_dir)
    node.start()
    wait_for_queue(api, "q", in_sync=NODES)
    assert api.status("GET", "health/checks/node-is-quorum-critical") == 200
    api.post(f"queues/{ROOT}/q/promote", node="n3")
    assert payloads(api.take(ROOT, "q")) == ["1", "later"]


def test_a_replica_from_a_backup_waits_for_the_one_that_is_newer(cluster, api, tmp_path):
    _, newer, node = cluster.nodes
    mirror(api, "^(awaited|forced)$", mode="nodes", params=["n2", "n3"])
    for queue in ("awaited", "forced"):
        fill(api, ROOT, queue, "n2", 1)
    fill(api, ROOT, "alone", "n3", 1, arguments=QUORUM | {"x-quorum-initial-group-size": 1})
    assert run(*LEVERET, "backup", tmp_path / "copy", "--data-dir", node.data_dir).returncode == 0
    api.publish(ROOT, "awaited", "later")
    node.freeze()  # Both go at once, so both stay in sync.
    newer.kill()
    node.kill()
    shutil.rmtree(node.data_dir)
    (tmp_path / "copy").rename(node.data_dir)
    node.start()
    wait_until(lambda: not (node.data_dir / "restored").exists())

    wait_for_queue(api, "alone", state="running", messages=1)
    api.post(f"queues/{ROOT}/forced/promote", node="n3", force=True)
    assert payloads(api.take(ROOT, "forced")) == ["0"]
    assert cluster.groups()["awaited"].epoch == 1
    restored = set(cluster.groups()["awaited"].in_sync)
    newer.start()
    wait_until(lambda: set(cluster.groups()["awaited"].in_sync) - restored)  # It is built anew.
    wait_for_queue(api, "awaited", state="running", leader="n2", in_sync=["n2", "n3"])
    assert payloads(api.take(ROOT, "awaited")) == ["0", "later"]
    api.delete(f"policies/{ROOT}/mirror")


def test_a_queue_without_enough_replicas_waits_for_an_operators_order(tmp_path):
    with Cluster(tmp_path, lease=4) as cluster:
        first, second, third = cluster.nodes
        api, ctl = Api.of(first), Ctl("--data-dir", first.data_dir)
        mirror(api, "^mirrored$", mode="nodes", params=["n2", "n3"])
        fill(api, ROOT, "quorum", "n2", 2, arguments=QUORUM)
        fill(api, ROOT, "mirrored", "n2", 1)
        Api.of(second).put(f"exchanges/{ROOT}/later", durable=True, **DELAYING)
        api.publish(ROOT, "key", "", "later", headers={"x-delay": 600_000})
        wait_for_queue(api, "mirrored", in_sync=["n2", "n3"])
        wait_for_replicas(api, "n2", "later")
        third.stop()
        api.publish(ROOT, "mirrored", "only on n2")
        assert Api.of(second).status("GET", "health/checks/node-is-mirror-sync-critical") == 503
        wait_for_queue(api, "quorum", in_sync=["n1", "n2"])
        api.publish(ROOT, "quorum", "2")
        second.kill()
        assert codes(wait_for_queue(api, "quorum", state="minority")) == ["minority"]
        assert ctl.rows("list_queues", "--offline", "name") == [["mirrored"], ["quorum"]]
        assert "queue 'quorum'" in ctl.failure(69, "check_if_node_is_quorum_critical")
        assert ctl.attempt("force_promote", "quorum", "n1").returncode == 64
        assert ctl.attempt("force_promote", "quorum", "n1", stdin="yes\n").returncode == 0
        assert payloads(api.take(ROOT, "quorum")) == ["0", "1", "2"]

        third.start()
        assert codes(wait_for_queue(api, "mirrored", state="down", online=["n3"])) == ["no_leader"]
        # The delayed exchange counts too, until n3 has caught up and given it a majority.
        wait_until(lambda: scrape(api, "/metrics")["leveret_queues_unavailable", "n1", None] == 1)
        assert api.status("GET", f"queues/{ROOT}/mirrored/messages") == 503
        forgetting = ctl.attempt("forget_cluster_node", "n2", "--yes")
        assert forgetting.returncode == 0
        assert "queue 'mirrored' in vhost '/', but for a stale replica" in forgetting.stderr
        assert "'quorum'" not in forgetting.stderr
        forcing = ctl.attempt("force_promote", "mirrored", "n3", "--yes")
        assert (forcing.returncode, "lost for good" in forcing.stderr) == (0, True)
        assert payloads(api.take(ROOT, "mirrored")) == ["0"]
        wait_for_queue(api, "quorum", members=["n1", "n3"], in_sync=["n1", "n3"])
        assert api.get(f"exchanges/{ROOT}/later")["messages_delayed"] == 1


def test_a_node_that_is_no_member_can_be_forced_to_lead_an_empty_replica(tmp_path):
    with Cluster(tmp_path, size=2) as cluster:
        api = Api.of(cluster.nodes[0])
        fill(api, ROOT, "q", "n2", 1, arguments=QUORUM | {"x-quorum-initial-group-size": 1})
        fill(api, ROOT, "gone", "n2", 1, arguments=QUORUM | {"x-quorum-initial-group-size": 1})
        cluster.nodes[1].kill()
        wait_for_queue(api, "q", state="down")
        assert api.status("DELETE", f"queues/{ROOT}/gone?if-empty=true") >= 400
        api.delete(f"queues/{ROOT}/gone")
        assert api.names("queues") == ["q"]
        api.post(f"queues/{ROOT}/q/promote", node="n1", force=True)
        wait_for_queue(api, "q", state="running", leader="n1", messages=0)
        api.publish(ROOT, "q", "anew")
        assert payloads(api.take(ROOT, "q")) == ["anew"]
