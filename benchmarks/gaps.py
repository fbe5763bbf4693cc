"""How long clients on the other nodes wait when the node that leads their quorum queue fails.

Each measurement gets a new cluster with the default settings. A machine's silent death is played by
SIGSTOP for both its node and its member of etcd, which closes no connection.
"""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path

from pika import spec

from benchmarks.gauges import Reading
from benchmarks.load import Confirming, Load
from tests.cluster.builtin_etcd.harness import SeededCluster, ask_etcd, etcd_of, wait_for_members
from tests.cluster.harness import Cluster

_CALM_SECONDS = 4
_WATCHED_SECONDS = 12  # The failed node's links close within this time, and its lease ends.
_PAUSE_SECONDS = 0.01
_ETCD_DEFAULTS = ["--heartbeat-interval=100", "--election-timeout=1000"]


@contextlib.contextmanager
def builtin_cluster():
    with tempfile.TemporaryDirectory() as folder, SeededCluster(Path(folder)) as cluster:
        cluster.start(*cluster.nodes)
        wait_for_members(*cluster.nodes)
        yield cluster


@contextlib.contextmanager
def _with_builtin_etcd(leads_etcd):
    """Yield a cluster, the node that is to fail, and a function that stops its member of etcd."""

    def is_leader(node):
        status = ask_etcd(node, "maintenance/status")
        return status["leader"] == status["header"]["member_id"]

    with builtin_cluster() as cluster:
        victim = next(node for node in cluster.nodes if is_leader(node) == leads_etcd)
        yield cluster, victim, etcd_of(victim).suspend


@contextlib.contextmanager
def _with_own_etcd(leads_etcd, proxied=False):
    """Yield the same with an etcd on its own defaults. All nodes use the member that stops."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), size=0, proxied=proxied, etcd_size=3)
        members = cluster.etcd.members
        for member in members:
            member.arguments += _ETCD_DEFAULTS
        with cluster:
            members.sort(key=lambda member: member.is_leader() != leads_etcd)
            cluster.start(*[cluster.add() for _ in range(3)])
            yield cluster, cluster.nodes[0], members[0].freeze


def _freeze(cluster, victim, stop_member):
    victim.freeze()


def _isolate(cluster, victim, stop_member):
    cluster.isolate(victim)


def _cut_from_peers(cluster, victim, stop_member):
    cluster.cut([victim], cluster.nodes)


def _lose_machine(cluster, victim, stop_member):
    stop_member()
    victim.freeze()


_BEHIND_PROXIES = partial(_with_own_etcd, False, proxied=True)
_CASES = {  # The cluster, the fault, and the bound in ms.
    "it freezes": (partial(_with_builtin_etcd, False), _freeze, 2500),
    "it is cut off": (_BEHIND_PROXIES, _isolate, 2500),
    "it reaches only etcd": (_BEHIND_PROXIES, _cut_from_peers, 2500),
    "it dies with a built-in follower": (partial(_with_builtin_etcd, False), _lose_machine, 3000),
    "it dies with the built-in leader": (partial(_with_builtin_etcd, True), _lose_machine, 3000),
    "it dies with your etcd's follower": (partial(_with_own_etcd, False), _lose_machine, 3000),
    "it dies with your etcd's leader": (partial(_with_own_etcd, True), _lose_machine, 3000),
}


def _confirms(client):
    while True:
        client.publish_to_each(["q"])
        yield
        time.sleep(_PAUSE_SECONDS)


def _deliveries(client):
    client.consume(["q"], auto_ack=True)
    while True:
        client.expect(spec.Basic.Deliver)
        client.read_content()
        yield


def _changes(client):
    """Declare a quorum queue and an exclusive one, and bind and delete each, again and again."""
    quorum = {"durable": True, "arguments": {"x-queue-type": "quorum"}}
    for number in count():
        name, options = f"new{number}", quorum if number % 2 else {"exclusive": True}
        for method, reply in (
            (spec.Queue.Declare(queue=name, **options), spec.Queue.DeclareOk),
            (spec.Queue.Bind(queue=name, exchange="amq.fanout"), spec.Queue.BindOk),
            (spec.Queue.Delete(queue=name), spec.Queue.DeleteOk),
        ):
            client.cast(1, method)
            client.expect(reply)
            yield
            time.sleep(_PAUSE_SECONDS)


def _longest_gap_ms(events, until):
    times = []
    for _ in events:
        times.append(time.monotonic())
        if times[-1] > until:
            break
    return 1000 * max(later - earlier for earlier, later in pairwise(times))


def _measure(new_cluster, fault):
    """Return the longest gap in confirms, in deliveries and in changes of definitions."""
    with ThreadPoolExecutor() as threads, new_cluster() as (cluster, victim, stop_member):
        one, other = (node for node in cluster.nodes if node is not victim)
        Load(victim.url).declare(["q"], queue_type="quorum")
        until = time.monotonic() + _CALM_SECONDS + _WATCHED_SECONDS
        gaps = [
            threads.submit(_longest_gap_ms, _confirms(Confirming(one.url)), until + 1),
            threads.submit(_longest_gap_ms, _deliveries(Load(other.url)), until),
            threads.submit(_longest_gap_ms, _changes(Load(one.url)), until),
        ]
        time.sleep(_CALM_SECONDS)
        fault(cluster, victim, stop_member)
        return [gap.result() for gap in gaps]


def gaps(options):
    for case, (new_cluster, fault, bound) in _CASES.items():
        runs = [_measure(new_cluster, fault) for _ in range(options.repeats)]
        worst = map(max, zip(*runs, strict=True))
        for kind, gap in zip(("confirms", "deliveries", "changes"), worst, strict=True):
            yield Reading(f"Longest gap in {kind} when {case}", gap, "ms", bound)
