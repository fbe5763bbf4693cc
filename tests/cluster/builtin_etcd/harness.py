"""A real cluster on loopback whose nodes run etcd themselves."""

import json
import os
import signal
import ssl
import urllib.request
from contextlib import suppress

import psutil

from tests.cluster.etcd import free_port
from tests.cluster.harness import SECRET, Cluster, NodeProcess
from tests.support.messaging import QUORUM
from tests.support.waiting import DEADLINE_S, wait_until


class SeededCluster(Cluster):
    """`size` nodes that are each other's seeds. Nodes that are added later have those seeds too."""

    def __init__(self, folder, size=3, lease=10, **settings):
        self.folder, self.nodes = folder, []
        self._ports = [free_port(count=3) for _ in range(size)]
        self._settings = {
            "cluster_seeds": ",".join(f"127.0.0.1:{port}" for port in self._ports),
            "cluster_secret": SECRET,
            "cluster_lease_seconds": lease,
        } | settings
        for _ in range(size):
            self.add()

    def __enter__(self):
        """Start no node, since the order is what many tests are about."""
        return self

    def add(self, name=None, **settings):
        port = self._ports.pop(0) if self._ports else free_port(count=3)
        settings = {"cluster_port": port} | self._settings | settings
        self.nodes.append(NodeProcess(self.folder, name or f"n{len(self.nodes) + 1}", **settings))
        self.nodes[-1].start_seconds = 3 * DEADLINE_S  # It may wait for others to be started.
        return self.nodes[-1]

    def _end(self):
        for node in self.nodes:
            if node.is_running:
                node.kill()


def etcd_of(node):
    """Return the node's running etcd process, if it has one."""
    for child in psutil.Process(node.pid).children():
        with suppress(psutil.Error):
            if child.name() == "etcd" and child.status() != psutil.STATUS_ZOMBIE:
                return child
    return None


def tls_of(node, *, has_certificate=True):
    folder = node.data_dir / "etcd"
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    context.check_hostname = False
    if has_certificate:
        context.load_cert_chain(folder / "node.pem", folder / "node.key")
    return context


def ask_etcd(node, path, tls=None, seconds=10, **body):
    """Send a request to the node's own member of etcd."""
    host, port = node.settings.get("bind", "127.0.0.1"), node.settings["cluster_port"] + 1
    url = f"https://{host}:{port}/v3/{path}"
    handlers = (
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=tls or tls_of(node)),
    )
    opener = urllib.request.build_opener(*handlers)
    with opener.open(url, json.dumps(body).encode(), seconds) as reply:
        return json.load(reply)


def members_seen_by(node):
    """Return the ids of etcd's members by name. A learner's name is None."""
    members = ask_etcd(node, "cluster/member/list")["members"]
    return {None if member.get("isLearner") else member["name"]: member["ID"] for member in members}


def wait_for_members(*nodes):
    """Wait until exactly these nodes have voting members."""

    def are_members():
        with suppress(OSError, KeyError):
            return members_seen_by(nodes[0]).keys() == {node.name for node in nodes}

    wait_until(are_members)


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
    try:
        seen = node.log().count(awaited_log)
    except FileNotFoundError:
        seen = 0
    started = threads.submit(node.start)
    wait_until(lambda: node.is_running)
    node.wait_for_log(awaited_log, times=seen + 1)
    return started


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def stop_waiting(node, started):
    """Stop a node that `launch` has left waiting, and require that it ends cleanly."""
    os.kill(node.pid, signal.SIGTERM)
    assert isinstance(started.exception(), AssertionError)
    assert "Traceback" not in node.log()
