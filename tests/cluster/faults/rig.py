"""A cluster under load, and the checks that every fault ends with."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.cluster.faults.clients import Consumer, Publisher
from tests.cluster.faults.clusters import LoopbackCluster, NamespaceCluster
from tests.cluster.faults.directories import replicas_in
from tests.cluster.faults.history import History
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.support.messaging import QUORUM, depth
from tests.support.restarting import Faults
from tests.support.waiting import DEADLINE_S

# By name, the class of a cluster, and what it offers to the faults.
SETUPS = {
    "proxies": (partial(Cluster, proxied=True, etcd_size=3), {"network"}),
    "builtin": (LoopbackCluster, {"builtin"}),
    "namespaces": (NamespaceCluster, {"builtin", "network"}),
}
_TYPES = {"quorum": QUORUM, "mirrored": {}}
_KEPT = "kept"  # These have no consumer until the end, so replicas have something to compare.


def expect(what, obstacle, pause=0.02):
    """Wait until `obstacle()` names nothing more."""
    deadline = time.monotonic() + DEADLINE_S
    while found := obstacle():
        assert time.monotonic() < deadline, f"{what} within {DEADLINE_S} s: {found}"
        time.sleep(pause)


class Rig:
    """Three nodes, each with publishers to every queue, and each the first leader of some."""

    def __init__(self, folder, random, lease, setup="proxies"):
        self.random = random
        self.lease = lease
        self.history = History()
        make_cluster, features = SETUPS[setup]
        self.is_etcd_builtin = "builtin" in features
        # Little memory, so that messages reach segment files.
        self.cluster = make_cluster(folder, 3, lease, message_memory_bytes=1 << 20)
        self.nodes = self.cluster.nodes
        self.disks = _give_faulty_disks(folder, self.nodes)
        self.queues, self.publishers, self.consumers = [], [], []
        self.outage = 0  # The longest of this fault, in seconds.
        self._fault_at = 0
        self._spared = set()
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.cluster)
            self._stack = stack
            self._begin_load()
            self.expect_recovery()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def others(self, *nodes):
        return [node for node in self.nodes if node not in nodes]

    def leader(self):
        """Return the leader of a random queue."""
        return self.cluster.node(self.cluster.groups()[self.random.choice(self.queues)].leader)

    def follower(self):
        """Return the node that leads the fewest queues."""
        leaders = [group.leader for group in self.cluster.groups().values()]
        return min(self.random.sample(self.nodes, 3), key=lambda node: leaders.count(node.name))

    def mirror(self, node, pattern):
        definition = {"ha-mode": "all"}
        Api(node.http_url).put(f"policies/%2F/{pattern}", pattern=pattern, definition=definition)

    def before_fault(self, *victims):
        """Raise the load just before a fault, so that the fault meets messages in flight.

        The clients of the other nodes must keep their connections and consumers.
        """
        self._spared -= set(victims)
        self._hurry()
        time.sleep(self.random.uniform(0, 0.01))
        self._fault_at = time.monotonic()

    def expect_service(self, nodes):
        """Wait until every queue confirms to these nodes' publishers, and delivers."""
        since = time.monotonic()
        self._hurry()
        self._expect_confirms(nodes, since)
        self.outage = max(self.outage, time.monotonic() - self._fault_at)
        self._expect_deliveries(nodes, since)

    def expect_no_nacks(self, change, nodes):
        """Require that these nodes' publishers get no nack. The outage is their longest wait."""
        publishers = [publisher for publisher in self.publishers if publisher.node in nodes]
        for publisher in publishers:
            publisher.nacks = publisher.longest_wait = 0
        self.before_fault(*self.others(*nodes))
        with ThreadPoolExecutor() as threads:
            changing = threads.submit(change)
            while not changing.done():
                self._hurry()
                time.sleep(0.03)
        changing.result()
        self.expect_service(nodes)
        self.outage = max(publisher.longest_wait for publisher in publishers)
        nacked = [
            (publisher.node.name, publisher.queues) for publisher in publishers if publisher.nacks
        ]
        assert not nacked, f"publishes were nacked: {nacked}"

    def expect_in_sync(self, queues):
        def unprotected():
            groups = self.cluster.groups()
            return {
                queue: group
                for queue in queues
                if not (group := groups.get(queue)) or len(group.in_sync) < 3 or not group.leader
            }

        expect("replicas did not catch up", unprotected, 0.1)

    def expect_recovery(self):
        """Wait after a fault until all clients are served, and all replicas are in sync."""
        while True:
            self.expect_in_sync(self.queues)
            before, since = self.cluster.groups(), time.monotonic()
            self._hurry()
            self._expect_confirms(self.nodes, since)
            self._expect_deliveries(self.nodes, since)
            groups = self.cluster.groups()  # A dead in-sync replica would be dropped by now.
            if all(groups[q] == before[q] and len(groups[q].in_sync) == 3 for q in self.queues):
                break
        if self.is_etcd_builtin:
            expect("etcd's members did not return", self._nodes_without_voter)
        for client in self.publishers + self.consumers:
            assert client.node not in self._spared or not client.losses, (
                f"a client of {client.queues} on {client.node.name} was cut off: {client.losses}"
            )
            client.losses.clear()
        self._spared = set(self.nodes)

    def compare_replicas(self):
        """With the load stopped, kill every node, read its directory, and start it again."""
        self._quiesce([queue for queue in self.queues if not queue.endswith(_KEPT)])
        groups = self.cluster.groups()
        self._spared = set()
        for node in self.nodes:
            node.kill()
        stored = {node.name: replicas_in(node) for node in self.nodes}
        for queue in self.queues:
            found = {node: stored[node][replica] for replica, node in groups[queue].in_sync.items()}
            assert len(set(found.values())) == 1, f"the replicas of {queue} differ: {found}"
            confirmed = sum(message[0] == queue for message in self.history.missing())
            assert min(found.values())[0] >= confirmed, f"{queue} lacks messages: {found}"
        self.cluster.start(*self.nodes)
        for publisher in self.publishers:
            publisher.is_paused = False
        self.expect_recovery()

    def drain_and_check(self):
        for node, kind in zip(self.nodes, _TYPES, strict=False):
            self._start_worker(self.consumers, Consumer(self.history, node, f"{kind}-{_KEPT}"))
        try:
            self._quiesce(self.queues)
        finally:
            violations = list(self.history.violations())
            assert not violations, "; ".join(violations)

    def _begin_load(self):
        self.mirror(self.nodes[0], "mirrored")
        for kind, arguments in _TYPES.items():
            first_leaders = {f"{kind}-{node.name}": node for node in self.nodes}
            first_leaders[f"{kind}-{_KEPT}"] = self.random.choice(self.nodes)
            for queue, node in first_leaders.items():
                with node.connect() as connection:
                    connection.channel().queue_declare(queue, durable=True, arguments=arguments)
            self.queues += first_leaders
            for node in self.nodes:
                self._start_worker(
                    self.publishers, Publisher(self.history, node, list(first_leaders))
                )
                self._start_worker(
                    self.consumers, Consumer(self.history, node, f"{kind}-{node.name}")
                )

    def _nodes_without_voter(self):
        nodes = Api(self.nodes[0].http_url).get("nodes?columns=name,etcd_role")
        return [node for node in nodes if node["etcd_role"] not in ("leader", "follower")]

    def _start_worker(self, clients, client):
        clients.append(client.start())
        self._stack.callback(client.stop)

    def _hurry(self):
        for publisher in self.publishers:
            publisher.hurry()

    def _expect_confirms(self, nodes, since):
        def unserved():
            publishers = [publisher for publisher in self.publishers if publisher.node in nodes]
            return [(p.node.name, q) for p in publishers for q in p.queues if p.served[q] < since]

        expect("confirms did not resume", unserved)

    def _expect_deliveries(self, nodes, since):
        consumers = [consumer for consumer in self.consumers if consumer.node in nodes]
        expect(
            "deliveries did not resume",
            lambda: [consumer.queues for consumer in consumers if consumer.served_at < since],
        )

    def _quiesce(self, queues):
        """Stop publishing, and wait until these are empty and nothing changes any more."""
        for publisher in self.publishers:
            publisher.is_paused = True
        expect("publishes got no answer", lambda: [*filter(None, map(_owed, self.publishers))])
        with self.nodes[0].connect() as connection:
            channel = connection.channel()
            expect("queues were not drained", lambda: [q for q in queues if depth(channel, q)])
        expect(
            "confirmed messages did not arrive",
            lambda: [message for message in self.history.missing() if message[0] in queues][:5],
        )
        time.sleep(self.lease / 4)  # No client is told when its last ack is on every disk.


def _owed(publisher):
    return list(publisher.unconfirmed.values())[:1]


def _give_faulty_disks(folder, nodes):
    library, disks = folder / "faults.so", {}
    source = Path(__file__).parents[2] / "support/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    for node in nodes:
        switches = folder / f"{node.name}.faults"
        switches.mkdir()
        node.variables |= {"LD_PRELOAD": str(library), "FAULTS_DIR": str(switches)}
        disks[node] = Faults(switches)
    return disks
