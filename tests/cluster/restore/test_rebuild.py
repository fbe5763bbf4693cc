"""`leveret rebuild-etcd` makes a new etcd from the nodes, and the old one never serves again."""

import json
import shutil
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest

from leveret.broker.records import decode_record
from tests.cluster.builtin_etcd.harness import (
    SeededCluster,
    ask_etcd,
    members_seen_by,
    wait_for_members,
)
from tests.cluster.etcd import free_port
from tests.cluster.harness import Cluster
from tests.cluster.restore.commands import leveret, put, send, take_all
from tests.support.operator import Operator
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def give_new_addresses(nodes):
    ports = [free_port(count=3) for _ in nodes]
    seeds = ",".join(f"127.0.0.1:{port}" for port in ports)
    for node, port in zip(nodes, ports, strict=True):
        node.settings.pop("etcd", None)
        node.settings |= {"cluster_port": port, "cluster_seeds": seeds}


def queue_names(node):
    return sorted(queue["name"] for queue in Operator(node).request("GET", "queues")[1])


def recovered_records(node):
    start, end = (b64encode(b"/leveret/default/q" + last).decode() for last in (b"/", b"0"))
    stored = ask_etcd(node, "kv/range", key=start, range_end=end)["kvs"]
    return [b64decode(kv["value"]) for kv in stored if b".recovered-" in b64decode(kv["key"])]


def test_one_survivor_goes_on_and_the_lost_majority_forms_no_second_cluster(tmp_path):
    with SeededCluster(tmp_path, lease=3) as cluster:
        survivor, *lost = cluster.nodes
        cluster.start(*cluster.nodes)
        put(lost[0], "orders", b"1")
        put(survivor, "plain", b"own", arguments={})
        survivor.stop()
        assert "etcd has a quorum" in leveret(survivor, "rebuild-etcd", "--yes", status=1)
        send(lost[0], "orders", b"only on the lost nodes")
        for node in lost:
            node.kill()

        assert "nothing was changed" in leveret(survivor, "rebuild-etcd", answer="no\n", status=1)
        leveret(survivor, "rebuild-etcd", answer="yes\n")
        survivor.start()
        for node in lost:
            Operator(survivor).delete(f"nodes/{node.name}")
        send(survivor, "orders", b"2")

        assert take_all(survivor, "plain") == [b"own"]
        audited = Operator(survivor).request("GET", "audit?action=etcd.rebuild_requested")[1]
        assert "command line" in json.dumps(audited)

        cluster.start(*lost)
        wait_for_members(*cluster.nodes)

        assert take_all(lost[1], "orders") == [b"1", b"2"]
        recovered = [name for name in queue_names(survivor) if ".recovered-" in name]
        owners = [decode_record(value).owner_node for value in recovered_records(survivor)]
        assert sorted(owners) == ["n2", "n3"]  # Any other owner could lead with an empty replica.
        assert [take_all(survivor, name) for name in recovered] == [
            [b"1", b"only on the lost nodes"]
        ] * 2


def test_a_cluster_comes_back_from_backups_at_new_addresses_and_the_newest_win(tmp_path):
    with ThreadPoolExecutor() as threads, SeededCluster(tmp_path, size=2, lease=3) as cluster:
        stale, newer = cluster.nodes
        cluster.start(*cluster.nodes)
        put(stale, "orders", b"1")
        Operator(stale).put("users/deleted", {"password": "p", "tags": ""})
        leveret(stale, "backup", tmp_path / "stale")
        put(newer, "later", b"late", arguments={})
        send(newer, "orders", b"2")
        Operator(newer).delete("users/deleted")
        old_members = members_seen_by(newer)
        for node in cluster.nodes:
            node.kill()
        (newer.data_dir / "restored").touch()  # A copy of its files, with its member of etcd.
        shutil.rmtree(stale.data_dir)
        (tmp_path / "stale").rename(stale.data_dir)
        (group,) = json.loads((stale.data_dir / "etcd-snapshot.json").read_text()).values()
        assert sorted(json.loads(group)["nodes"]) == ["n1", "n2"]
        give_new_addresses(cluster.nodes)

        waiting = threads.submit(newer.start)
        newer.wait_for_log("run 'leveret rebuild-etcd'")
        assert not (newer.data_dir / "etcd" / "data").exists()
        leveret(stale, "rebuild-etcd", "--yes")
        stale.start()
        waiting.result()

        assert take_all(stale, "orders") == [b"1", b"2"]
        send(stale, "later", b"routed")
        assert take_all(stale, "later") == [b"late", b"routed"]
        assert Operator(stale).request("GET", "users/deleted")[0] == 404
        assert set(members_seen_by(stale).values()).isdisjoint(old_members.values())
        assert not (stale.data_dir / "etcd-snapshot.json").exists()


def test_an_emptied_etcd_is_rebuilt_and_then_left_for_the_built_in_one(tmp_path):
    with Cluster(tmp_path, size=2, lease=3) as cluster:
        first, second = cluster.nodes
        put(first, "orders", b"1")
        first.stop()
        assert "still holds the cluster" in leveret(first, "rebuild-etcd", "--yes", status=1)
        cluster.etcd.stop()
        cluster.etcd.wipe()
        cluster.etcd.start()
        assert second.wait_for_exit() == 1

        assert "leveret rebuild-etcd" in second.refusal()
        leveret(first, "rebuild-etcd", "--yes")
        cluster.start(first)
        cluster.start(second)
        send(second, "orders", b"2")

        first.stop()
        move = ("rebuild-etcd", "--to-builtin", "--yes")
        assert "stop them all first" in leveret(first, *move, status=1)
        second.stop()
        former_settings = dict(first.settings)
        give_new_addresses(cluster.nodes)
        assert "--to-builtin" in leveret(first, "rebuild-etcd", "--yes", status=1)
        new_settings, first.settings = first.settings, former_settings
        leveret(first, *move)
        assert "has moved to the built-in etcd" in first.refusal()
        first.settings = new_settings
        cluster.start(*cluster.nodes)

        wait_until(lambda: members_seen_by(first).keys() == {"n1", "n2"})
        assert take_all(second, "orders") == [b"1", b"2"]
