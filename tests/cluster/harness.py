"""A real cluster on loopback: etcd and brokers, each a process, and faults to put them through."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product

import msgspec
import pika

from leveret.broker.records import decode_record
from leveret.cluster.links.handshake import MAGIC
from leveret.cluster.replica_group import ReplicaGroup
from tests.cluster.etcd import EtcdProcess, free_port
from tests.cluster.proxy import Network
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

SECRET = "a secret that is long enough"
ETCD = "etcd"


class NodeProcess(BrokerProcess):
    """Its AMQP port, and so its `url`, stay the same across restarts."""

    def __init__(self, folder, name, **settings):
        ports = {"amqp_port": free_port(), "cluster_port": free_port()}
        super().__init__(folder / name, **({"node_name": name} | ports | settings))
        self.name = name

    @property
    def is_running(self):
        return self._process is not None

    def connect(self):
        return closing_quietly(pika.BlockingConnection(pika.URLParameters(self.url)))

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def wait_for_log(self, text, times=1):
        wait_until(lambda: self.log().count(text) >= times)

    def wait_for_exit(self):
        """Returns its status."""
        wait_until(lambda: self._process.poll() is not None)
        status = self._process.returncode
        self.kill()
        return status

    def refusal(self):
        """Start it, expect it to exit at once, and return its last line."""
        try:
            self.start()
        except AssertionError:
            assert "Traceback" not in self.log(), self.log()
            return self.log().splitlines()[-1]
        self.kill()
        raise AssertionError(f"{self.name} was let in:\n{self.log()}")


class closing_quietly(closing):
    def __exit__(self, *_):
        if self.thing.is_open:
            try:
                self.thing.close()
            except pika.exceptions.AMQPError:
                return


class Cluster:
    """`size` nodes named n1, n2 and so on, which start at once. Keywords are their settings.

    `lease` scales every period of failure detection: a peer is silent after 0.4 of it. With
    `proxied`, all links and all requests to etcd pass through proxies, which `cut` can block.
    `etcd` is the first of `etcd.members`, and stands for them all in a cut.
    """

    def __init__(self, folder, size=3, lease=10, proxied=False, etcd_size=1, **settings):
        self.folder = folder
        self.etcd = EtcdProcess(folder)
        self.etcd.members += [EtcdProcess(folder, f"etcd{n}") for n in range(2, etcd_size + 1)]
        for member in self.etcd.members:
            member.members = self.etcd.members
        self.network = Network() if proxied else None
        self._settings = {"cluster_secret": SECRET, "cluster_lease_seconds": lease} | settings
        self.nodes = []
        for _ in range(size):
            self.add()

    def __enter__(self):
        try:
            self.start_etcd(*self.etcd.members)
            self.start(*self.nodes)
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, error_type, *_):
        self._end()
        logs = [node.log() for node in self.nodes if node.url]
        if error_type is not None:
            print(*logs, sep="\n")
        assert not any("Traceback" in log for log in logs), "\n".join(logs)

    def add(self, name=None, **settings):
        """A further node, which has not been started."""
        name = name or f"n{len(self.nodes) + 1}"
        urls = ",".join(member.url for member in self.etcd.members)
        node = NodeProcess(self.folder, name, **({"etcd": urls} | self._settings | settings))
        if self.network is not None:
            to_etcd = [
                self.network.proxy(ETCD, member.port, lambda _: name)
                for member in self.etcd.members
            ]
            to_node = self.network.proxy(name, node.settings["cluster_port"], dialer)
            node.settings["etcd"] = ",".join(f"http://127.0.0.1:{port}" for port in to_etcd)
            node.settings["cluster_address"] = f"127.0.0.1:{to_node}"
        self.nodes.append(node)
        return node

    def start(self, *nodes):
        with ThreadPoolExecutor(len(nodes) or 1) as threads:
            list(threads.map(NodeProcess.start, nodes))

    def start_etcd(self, *members):
        for member in members:
            member.launch()
        for member in members:
            member.wait_until_ready()

    def cut(self, senders, receivers, both_ways=True):
        """Each side is a list of nodes, and may include `cluster.etcd`."""
        pairs = list(product([each.name for each in senders], [each.name for each in receivers]))
        self.network.block(pairs + [pair[::-1] for pair in pairs if both_ways])

    def isolate(self, node):
        self.cut([node], [*self.nodes, self.etcd])

    def heal(self):
        self.network.heal()

    def live(self):
        """The names of the nodes that have a lease."""
        return sorted(self.etcd.values("/leveret/default/live/"))

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def groups(self):
        """What etcd says of each replicated queue, by the queue's name."""
        states = self.etcd.values("/leveret/default/state/%2F/")
        queues = map(decode_record, self.etcd.values("/leveret/default/q/%2F/").values())
        return {
            queue.name: msgspec.json.decode(states[f"{queue.id:x}"], type=ReplicaGroup)
            for queue in queues
            if f"{queue.id:x}" in states
        }

    def _end(self):
        with ExitStack() as stack:
            for member in self.etcd.members:
                stack.callback(member.stop)
            if self.network is not None:
                stack.callback(self.network.close)
            for node in self.nodes:
                if node.is_running:
                    stack.callback(node.kill)


def dialer(first_bytes):
    """The name in a link's greeting, once that is whole."""
    greeting = first_bytes[len(MAGIC) + 2 :]
    size = int.from_bytes(first_bytes[len(MAGIC) : len(MAGIC) + 2])
    return msgspec.msgpack.decode(greeting[:size])["sender"] if 0 < size <= len(greeting) else None
