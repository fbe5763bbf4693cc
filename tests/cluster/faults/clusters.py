"""Clusters that run etcd themselves, with the interface that the faults expect of `Cluster`."""

import base64
import json
import time
from contextlib import suppress
from itertools import product

import psutil

from tests.cluster.builtin_etcd.harness import SeededCluster, ask_etcd, etcd_of
from tests.cluster.etcd import EtcdProcess
from tests.cluster.harness import ETCD
from tests.cluster.namespaces import Namespaces
from tests.support.waiting import DEADLINE_S, wait_until

_LINK_PORT = 25672
_ETCD_PORTS = (25673, 25674)


class _Member:
    """A node's member of etcd. It is frozen to stop it, since its node would restart a dead one."""

    def __init__(self, node):
        self._node, self._frozen = node, None

    def stop(self):
        if self._node.is_running:
            self._frozen = wait_until(lambda: etcd_of(self._node))
            self._frozen.suspend()

    def start(self):
        if self._frozen is not None:
            with suppress(psutil.NoSuchProcess):
                self._frozen.kill()
        self._frozen = None


class _Etcd(EtcdProcess):
    """Sends each request to whichever member answers."""

    def __init__(self, nodes):
        self.name, self._nodes = ETCD, list(nodes)
        self.members = [_Member(node) for node in nodes]

    def ask(self, path, **body):
        body = json.loads(json.dumps(body, default=lambda data: base64.b64encode(data).decode()))
        deadline = time.monotonic() + DEADLINE_S
        while True:
            try:
                return ask_etcd(self._nodes[0], path, seconds=2, **body)
            except OSError:
                if time.monotonic() > deadline:
                    raise
                self._nodes.append(self._nodes.pop(0))
                time.sleep(0.02)


class LoopbackCluster(SeededCluster):
    """Three nodes on loopback, whose network cannot be cut."""

    network = None

    def __enter__(self):
        self.etcd = _Etcd(self.nodes)
        try:
            self.start(*self.nodes)
        except BaseException:
            self._end()
            raise
        return self

    def start_etcd(self, *members):
        for member in members:
            member.start()


class NamespaceCluster(LoopbackCluster):
    """Three nodes in network namespaces, between which the kernel drops packets."""

    def __enter__(self):
        self._namespaces = Namespaces().__enter__()
        try:
            hosts = {node.name: self._namespaces.add() for node in self.nodes}
        except BaseException:
            self._end()
            raise
        self.network = _PacketFilter(hosts)
        seeds = ",".join(host.address for host in hosts.values())
        for node in self.nodes:
            address, node.launcher = hosts[node.name].address, hosts[node.name].launcher
            node.settings |= {"bind": address, "http_bind": address, "guest_loopback_only": False}
            node.settings |= {"cluster_seeds": seeds, "cluster_port": _LINK_PORT}
        return super().__enter__()

    def _end(self):
        try:
            super()._end()
        finally:
            self._namespaces.__exit__()


class _PacketFilter:
    """Does with nftables what `Network` does with proxies.

    To be cut off from etcd is to be cut off from the other hosts' members, so that the node's own
    member has no quorum.
    """

    def __init__(self, hosts):
        self._hosts, self._blocked = hosts, set()

    def block(self, pairs):
        self._set(self._blocked | set(pairs))

    def unblock(self, pairs):
        self._set(self._blocked - set(pairs))

    def heal(self, hides_closes=False):
        """Drop nothing more. TCP then sends again what was dropped, even after a close."""
        self._set(set())

    def reset(self):
        for host in self._hosts.values():
            host.reset_connections(_LINK_PORT, *_ETCD_PORTS)

    def _set(self, blocked):
        self._blocked = blocked
        for receiver, host in self._hosts.items():
            matches = []
            for sender, side in product(self._hosts, ("sport", "dport")):
                ports = [_LINK_PORT] * ((sender, receiver) in blocked)
                if (sender, ETCD) in blocked or (ETCD, receiver) in blocked:
                    ports += _ETCD_PORTS
                source = f"iifname eth0 ip saddr {self._hosts[sender].address}"
                matches += [f"{source} tcp {side} {port}" for port in ports]
            host.drop(matches)
