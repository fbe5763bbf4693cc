"""Starting and stopping nodes, as an operator does."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pika
import pytest

from leveret.server.cluster_options import cluster_options
from leveret.server.settings import SettingError, load_settings
from tests.cluster.etcd import free_port
from tests.cluster.harness import SECRET, Cluster
from tests.support.messaging import get, publish
from tests.support.running import environment
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

ETCD = "http://127.0.0.1:2379"


def settings(**given):
    return load_settings(None, {f"LEVERET_{k.upper()}": v for k, v in given.items()}, {})


def test_a_node_is_refused_with_the_cause_and_restarts_need_no_lease_to_end(tmp_path):
    with Cluster(tmp_path, size=1, lease=3600) as cluster:
        (first,) = cluster.nodes
        first.kill()
        first.start()
        refused = {
            "wrong secret": cluster.add(cluster_secret="not the cluster's secret"),
            "set LEVERET_CLUSTER_SECRET": cluster.add(cluster_secret=""),
            "name 'n1' is in use": cluster.add(node_name="n1"),
            "choose another with --cluster-port": cluster.add(
                cluster_port=first.settings["cluster_port"]
            ),
            "cannot reach etcd": cluster.add(
                etcd=f"http://127.0.0.1:{free_port()}", etcd_wait_seconds=0
            ),
        }
        with ThreadPoolExecutor() as threads:
            lines = list(threads.map(lambda node: node.refusal(), refused.values()))
        for cause, line in zip(refused, lines, strict=True):
            assert cause in line
        assert list(cluster.etcd.values("/leveret/default/node/")) == cluster.live() == ["n1"]

        first.stop()
        assert cluster.live() == []
        assert not any(SECRET in node.log() for node in cluster.nodes)


def test_a_node_stops_when_etcd_is_emptied_and_does_not_start_again(tmp_path):
    with Cluster(tmp_path, size=1, lease=2) as cluster:
        (node,) = cluster.nodes
        cluster.etcd.stop()
        cluster.etcd.wipe()
        cluster.etcd.start()
        assert node.wait_for_exit() == 1
        assert "etcd has gone back" in node.log().splitlines()[-1]
        assert "but etcd holds none" in node.refusal()
        assert cluster.etcd.values() == {}


def test_an_operator_accepts_a_restored_etcd_once(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        (node,), etcd = cluster.nodes, cluster.etcd
        etcd.freeze()
        shutil.copytree(tmp_path / "etcd", tmp_path / "backup")
        etcd.thaw()
        with node.connect() as connection:
            for number in range(20):
                connection.channel().queue_declare(f"q{number}", durable=True)
        node.stop()
        etcd.stop()
        etcd.wipe()
        (tmp_path / "backup").rename(tmp_path / "etcd")
        etcd.start()
        assert "etcd has gone back" in node.refusal()
        node.variables["LEVERET_ETCD_RESTORED"] = "true"
        node.start().stop()
        node.variables.clear()
        node.start()
        assert cluster.live() == ["n1"]


def test_the_script_behind_make_cluster(tmp_path):
    command = tmp_path / "leveret"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m leveret "$@"\n')
    command.chmod(0o700)
    ports = {"AMQP_PORT": 0, "HTTP_PORT": 0, "CLUSTER_PORT": free_port(count=9)}
    with subprocess.Popen(
        [Path(__file__).parents[3] / "scripts/cluster"],
        env=environment(LEVERET=command, TMPDIR=tmp_path, **ports),
        stdout=subprocess.PIPE,
        text=True,
    ) as script:
        try:
            lines = [script.stdout.readline() for _ in range(3)]
            urls = [re.search(r"amqp://\S+", line)[0] for line in lines]
            channels = [pika.BlockingConnection(pika.URLParameters(url)).channel() for url in urls]
            channels[0].queue_declare("q", durable=True)
            publish(channels[1], "q", b"across")
            assert get(channels[2], "q").body == b"across"
            for channel in channels:
                channel.connection.close()
        finally:
            script.terminate()
        assert script.wait(DEADLINE_S) == 0
    assert os.listdir(tmp_path) == ["leveret"]
    pids = [re.search(r"pid (\d+)", line)[1] for line in lines]
    assert not any(Path("/proc", pid).exists() for pid in pids)


def test_a_single_node_has_its_name_and_imports_nothing_of_the_cluster():
    program = """if True:
        import sys, urllib.request, leveret
        with leveret.Broker(node_name="solo") as broker:
            login = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="}
            request = urllib.request.Request(broker.http_url + "api/nodes/solo", headers=login)
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        unwanted = "leveret.cluster.", "cryptography"
        print([name for name in sys.modules if name.startswith(unwanted)])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("given", "bind", "advertised"),
    [
        ({}, "127.0.0.1", ("127.0.0.1", 0)),
        ({"bind": "192.0.2.7"}, "192.0.2.7", ("192.0.2.7", 0)),
        ({"cluster_bind": "192.0.2.7", "bind": "::"}, "192.0.2.7", ("192.0.2.7", 0)),
        ({"cluster_address": "a.example:9"}, "0.0.0.0", ("a.example", 9)),
        ({"cluster_address": "[2001:db8::1]:9"}, "::", ("2001:db8::1", 9)),
        ({"cluster_address": "2001:db8::1", "bind": "::"}, "::", ("2001:db8::1", 0)),
    ],
)
def test_addresses(given, bind, advertised):
    options = cluster_options(settings(etcd=ETCD, **given))
    assert (options.bind, (options.advertised_host, options.advertised_port)) == (bind, advertised)


@pytest.mark.parametrize(
    ("url", "is_exposed"),
    [("http://127.0.0.1:1", False), ("https://192.0.2.7", False), ("http://192.0.2.7", True)],
)
def test_plain_http_to_another_hosts_etcd_is_pointed_out(url, is_exposed, caplog):
    cluster_options(settings(etcd=url, cluster_bind="127.0.0.1"))
    assert ("unencrypted" in caplog.text) == is_exposed


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"etcd": "127.0.0.1:2379"}, "write it like http://"),
        ({"etcd": f"{ETCD},http://host:port"}, "cannot hold 'http://host:port'"),
        ({"etcd": "http://user:hunter2@host"}, "set etcd_user and etcd_password"),
        ({"etcd": ETCD, "etcd_tls_ca": "ca.pem"}, "is not https"),
        ({"etcd_user": "user"}, "needs etcd_password"),
        ({"cluster_tls_certificate": "node.pem"}, "needs cluster_tls_ca"),
        ({"node_name": "a/b"}, "node_name cannot be"),
        ({"cluster_name": "a/b"}, "cluster_name cannot be"),
        ({"cluster_address": "0.0.0.0"}, "other nodes can reach"),
        ({"cluster_address": "http://host"}, "write HOST or HOST:PORT"),
    ],
)
def test_bad_settings_are_named(given, cause):
    with pytest.raises(SettingError, match=cause) as caught:
        settings(**given)
    assert "hunter2" not in str(caught.value)
