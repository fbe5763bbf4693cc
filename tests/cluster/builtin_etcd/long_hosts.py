"""Clusters on hosts that are network namespaces. `make faults-etcd` runs this, as root."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.builtin_etcd.harness import SeededCluster
from tests.cluster.namespaces import Namespaces
from tests.support.running import environment
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = [pytest.mark.leveret_only, pytest.mark.timeout(600)]

_MANUAL = Path(__file__).parents[3] / "docs/cluster.md"


def run_on(launcher, script, **variables):
    """Run a shell script on a host, and return its output."""
    command = [*launcher, "bash", "-ec", script]
    result = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def expect_three_members(node):
    def roles():
        status = run_on(node.launcher, "leveretctl cluster_status", LEVERET_DATA_DIR=node.data_dir)
        return sorted(re.findall(r"role: (\w+)", status)) == ["follower", "follower", "leader"]

    wait_until(roles)


def with_hosts_file(launcher, path):
    """`ip netns exec` gives each command mounts of its own."""
    return [*launcher, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', path]


@pytest.mark.parametrize("seeds", ["a,b,c", "[fd00::1],[fd00::2],[fd00::3]"])
@pytest.mark.parametrize("bind", ["127.0.0.1", "0.0.0.0", "its own"])
def test_seeds_are_host_names_or_ipv6(tmp_path, seeds, bind):
    with Namespaces() as namespaces, SeededCluster(tmp_path, cluster_seeds=seeds) as cluster:
        for node, name in zip(cluster.nodes, "abc", strict=True):
            host, hosts_file = namespaces.add(), tmp_path / f"{name}.hosts"
            others = [f"10.0.0.{n} {each}\n" for n, each in enumerate("abc", 1) if each != name]
            hosts_file.write_text(f"127.0.1.1 {name}\n{''.join(others)}")  # As Debian writes it.
            node.launcher = with_hosts_file(host.launcher, hosts_file)
            node.settings |= {"cluster_port": 25672, "bind": bind.replace("its own", host.address)}
            if bind == "its own" and "::" in seeds:
                node.settings |= {"bind": "127.0.0.1", "cluster_bind": host.address6}
        cluster.start(*cluster.nodes)
        expect_three_members(cluster.nodes[0])


def test_the_manuals_way_from_one_node_to_three(tmp_path):
    section = _MANUAL.read_text().partition("## From one node to three")[2].partition("\n## ")[0]
    _install, settings, serve, status = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    secret = run_on([], re.search(r"`(openssl .*?)`", section)[1]).strip()
    ports = {"LEVERET_HTTP_PORT": 15672, "LEVERET_METRICS_PORT": 15692}

    def on(number, script):
        return run_on(hosts[number].launcher, script, LEVERET_DATA_DIR=tmp_path / "abc"[number])

    def start(number, script):
        process = subprocess.Popen(
            [
                *hosts[number].launcher,
                "bash",
                "-ec",
                script.replace("leveret serve", "exec leveret serve"),
            ],
            env=environment(LEVERET_DATA_DIR=tmp_path / "abc"[number], **ports),
            stdout=subprocess.PIPE,
            stderr=sys.stderr,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with Namespaces() as namespaces, ExitStack() as stack:
        hosts = [namespaces.add() for _ in range(3)]
        single = start(0, "leveret serve")
        assert b"is ready" in single.stdout.readline()
        on(0, "leveretctl add_user shop 'a long password'; leveretctl add_vhost kept")
        on(0, _DECLARE)
        on(0, f"leveret backup {tmp_path}/backup")
        single.terminate()
        assert single.wait(DEADLINE_S) == 0

        settings = settings.replace("=...", f"={secret}")
        nodes = [start(n, settings.replace("NAME=a", f"NAME={'abc'[n]}") + serve) for n in range(3)]
        assert all(b"is ready" in node.stdout.readline() for node in nodes)

        shown = on(1, status)
        assert re.search(r"Running Nodes\s+a\s+b\s+c\s", shown), shown
        assert len(re.findall("role: (leader|follower)", shown)) == 3, shown
        assert "shop" in on(2, "leveretctl list_users")
        wait_until(lambda: on(2, "leveretctl quorum_status orders").count("\n") > 4)
        wait_until(lambda: "No quorum" in on(0, "leveretctl await_online_quorum_plus_one"))
        nodes[0].kill()
        assert on(2, "leveret consume orders --count 1").strip() == "paid"


_DECLARE = """
curl -fsS -u guest:guest -X PUT -H 'content-type: application/json' --noproxy '*' \\
  -d '{"durable": true, "arguments": {"x-queue-type": "quorum"}}' \\
  http://127.0.0.1:15672/api/queues/%2F/orders
echo paid | leveret publish orders
"""
