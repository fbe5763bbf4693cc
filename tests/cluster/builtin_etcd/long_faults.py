"""Faults in the life of the built-in etcd that take too long for CI: `make faults-etcd`."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.cluster.builtin_etcd.harness import (
    SeededCluster,
    etcd_of,
    has_ended,
    launch,
    members_seen_by,
    put,
    stop_waiting,
    take,
    wait_for_members,
)
from tests.cluster.etcd import free_port
from tests.cluster.faults.directories import copy_of, damage_etcd
from tests.cluster.harness import SECRET
from tests.management.client import Api
from tests.management.health.outputs import conditions, eventually
from tests.support.running import leveret
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.leveret_only, pytest.mark.timeout(600)]


def expect_one_cluster(*nodes):
    wait_for_members(*nodes)
    put(nodes[0], "across", b"one cluster")
    assert take(nodes[-1], "across") == b"one cluster"


def settled_members(cluster):
    """Return etcd's members, once the founder knows that it is no longer the only one."""
    files = [node.data_dir / "etcd/members" for node in cluster.nodes]
    wait_until(lambda: all(len(file.read_text().split()) == len(files) for file in files))
    return members_seen_by(cluster.nodes[0])


def keep_starting(node):
    """Start a node, and again if it is killed meanwhile. A refusal fails."""
    while True:
        with suppress(AssertionError):
            return node.start()
        assert "Error: " not in node.log(), node.log()


STEPS = {
    "its first member starts": lambda node: "Creating the cluster's etcd" in node.log(),
    "its Raft log exists": lambda node: any(node.data_dir.glob("etcd/data/member/wal/*.wal")),
    "it has found etcd": lambda node: (node.data_dir / "etcd/members").exists(),
    "it has written a key": lambda node: "Founding a cluster" in node.log(),
    "it has a link": lambda node: " is up." in node.log(),
    "its member has a folder": lambda node: (node.data_dir / "etcd/data").exists(),
    "its member votes": lambda node: "runs a member of etcd" in node.log(),
}


@pytest.mark.parametrize(
    ("victim", "step"),
    [(0, step) for step in list(STEPS)[:5]]
    + [(1, step) for step in list(STEPS)[1:3] + list(STEPS)[4:]],
)
def test_a_node_is_killed_while_the_cluster_forms(tmp_path, victim, step):
    with ThreadPoolExecutor() as threads, SeededCluster(tmp_path, lease=4) as cluster:
        starts = [threads.submit(keep_starting, node) for node in cluster.nodes]
        node = cluster.nodes[victim]
        pid = wait_until(lambda: node.is_running and node.pid)
        wait_until(lambda: STEPS[step](node), pause=lambda _: time.sleep(0.001))
        os.kill(pid, signal.SIGKILL)
        for started in starts:
            started.result(120)
        if node.pid == pid:  # It had just become ready.
            node.kill()
            node.start()
        expect_one_cluster(*cluster.nodes)


def test_a_waiting_node_takes_signals_and_says_what_it_lacks(tmp_path):
    with ThreadPoolExecutor() as threads, SeededCluster(tmp_path) as cluster:
        first, second, third = cluster.nodes
        third.settings["node_name"] = "n1"
        waiting = launch(threads, first, "needs every seed")
        os.kill(first.pid, signal.SIGHUP)
        other = launch(threads, second, "needs every seed")
        stop_waiting(third, launch(threads, third, "give each its own node_name"))
        third.settings["node_name"] = "n3"
        third.start()
        waiting.result(), other.result()
        etcd = etcd_of(first)
        os.kill(first.pid, signal.SIGHUP)
        expect_one_cluster(*cluster.nodes)
        assert etcd_of(first) == etcd

        second.kill(), third.kill()
        answer = Api(first.http_url).send("DELETE", "nodes/n3")
        assert answer.status in (400, 503)  # It counts as running for as long as it has a lease.
        first.stop()
        waiting = launch(threads, first, "etcd has no quorum")
        etcd = etcd_of(first)
        stop_waiting(first, waiting)
        wait_until(lambda: has_ended(etcd))


def test_a_lone_seed_without_its_disk_or_with_an_old_one_founds_no_second_cluster(tmp_path):
    with SeededCluster(tmp_path, size=1, lease=3) as cluster:
        seed = cluster.nodes[0].start()
        seed.stop()
        alone = copy_of(seed, tmp_path)
        cluster.start(seed, cluster.add(), cluster.add())
        expect_one_cluster(*cluster.nodes)

        for disk in (alone, None):
            put(cluster.nodes[1], "orders", b"kept")
            seed.kill()
            shutil.rmtree(seed.data_dir)
            if disk is not None:
                disk.rename(seed.data_dir)
            seed.start()
            assert take(seed, "orders") == b"kept"
            expect_one_cluster(*cluster.nodes)


def test_a_damaged_member_is_replaced_and_check_leaves_it_alone(tmp_path):
    with SeededCluster(tmp_path) as cluster:
        cluster.start(*cluster.nodes)
        first, second, _ = cluster.nodes
        before = settled_members(cluster)
        first.stop()
        assert leveret("check", "--repair", "--data-dir", first.data_dir).returncode == 0
        first.start()
        assert members_seen_by(second) == before

        for seed in (0, 1):  # One damages the database, and the other the Raft log.
            first.kill()
            damage_etcd(first, random.Random(seed))
            first.start()
            expect_one_cluster(*cluster.nodes)
            assert members_seen_by(second)["n1"] != before["n1"]
            before = members_seen_by(second)


def test_five_members_and_back_to_three(tmp_path):
    with SeededCluster(tmp_path, size=5, etcd_members=5) as cluster:
        cluster.start(*cluster.nodes)
        wait_for_members(*cluster.nodes)
        for node in cluster.nodes[:2]:
            node.kill()
        put(cluster.nodes[4], "orders", b"with two down")
        for node in cluster.nodes:
            node.settings["etcd_members"] = 3
        cluster.start(*cluster.nodes[:2])
        for node in cluster.nodes[2:]:
            node.stop()
            node.start()

        wait_until(lambda: sum(etcd_of(node) is not None for node in cluster.nodes) == 3)
        wait_for_members(*[node for node in cluster.nodes if etcd_of(node)])
        assert take(cluster.nodes[0], "orders") == b"with two down"


def test_two_nodes_restart_in_turn_or_together(tmp_path):
    with ThreadPoolExecutor() as threads, SeededCluster(tmp_path, size=2) as cluster:
        cluster.start(*cluster.nodes)
        for node, other in (cluster.nodes, cluster.nodes[::-1]):
            assert Api(node.http_url).status("GET", "health/checks/node-is-quorum-critical") == 200
            node.stop()
            Api(other.http_url).put(f"vhosts/without-{node.name}")
            node.start()
            wait_for_members(node, other)
        for _ in range(4):
            list(threads.map(lambda node: node.stop(), cluster.nodes))
            cluster.start(*cluster.nodes)
            wait_for_members(*cluster.nodes)
        expect_one_cluster(*cluster.nodes)


def test_nodes_change_and_swap_their_addresses(tmp_path):
    with SeededCluster(tmp_path, lease=3) as cluster:
        cluster.start(*cluster.nodes)
        first, second, third = cluster.nodes
        before = settled_members(cluster)
        first.stop()
        first.settings["cluster_port"] = free_port(count=3)
        first.start()
        assert members_seen_by(third) == before

        first.stop(), second.stop()
        ports = [node.settings["cluster_port"] for node in (second, first)]
        first.settings["cluster_port"], second.settings["cluster_port"] = ports
        cluster.start(first, second)
        expect_one_cluster(*cluster.nodes)
        second.stop()
        put(first, "orders", b"with the new addresses")


EMBEDDING_PROGRAM = """
import os, sys, time, leveret
port = int(sys.argv[1])
with leveret.Broker(
    data_dir="a relative folder", cluster_seeds=[f"localhost:{port}"], cluster_port=port,
    cluster_secret=sys.argv[2],
) as broker:
    if child := os.fork():
        print(child, flush=True)
    time.sleep(60)
"""


def test_the_etcd_of_an_embedded_node_ends_with_the_program_though_a_fork_lives_on(tmp_path):
    command = [sys.executable, "-c", EMBEDDING_PROGRAM, str(free_port(count=3)), SECRET]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as program:
        try:
            fork = psutil.Process(int(program.stdout.readline()))
            etcd = etcd_of(program)
        finally:
            program.kill()
    try:
        wait_until(lambda: has_ended(etcd))
    finally:
        fork.kill()


@pytest.mark.skipif("NEWER_ETCD" not in os.environ, reason="NEWER_ETCD names no folder")
def test_etcd_is_upgraded_one_node_at_a_time_and_an_older_one_is_named(tmp_path):
    """`NEWER_ETCD` is a folder with the program etcd, one minor version after that on PATH."""
    newer = {"PATH": os.environ["NEWER_ETCD"]}

    def versions():
        return [each["etcd_version"] for each in Api(cluster.nodes[0].http_url).get("nodes")]

    with SeededCluster(tmp_path) as cluster:
        first, _, third = cluster.nodes
        first.variables = newer
        cluster.start(*cluster.nodes)
        eventually(lambda: len(set(versions()) - {""}) == 2)
        before = settled_members(cluster)
        for node in cluster.nodes[1:]:
            node.stop()
            put(first, f"without {node.name}", b"kept")
            node.variables = newer
            node.start()
            assert take(node, f"without {node.name}") == b"kept"
        eventually(lambda: len(set(versions())) == 1)
        assert members_seen_by(first) == before

        time.sleep(10)  # etcd raises the version of its cluster in the background.
        third.stop()
        third.variables = {}
        third.start()
        third.wait_for_log("is older than that of the other nodes")
        eventually(lambda: "etcd_members_missing" in conditions(first))
