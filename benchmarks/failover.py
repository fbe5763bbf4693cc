"""Measure failover and catching up: python -m benchmarks.failover [options] [SCENARIO...]

It needs Linux, etcd, the compiled build, and a machine that is otherwise idle. The nodes have the
default lease. It exits with 1 if a reading is not under its bound.
"""

import argparse
import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

from benchmarks.gaps import gaps
from benchmarks.gauges import MB, Reading, cpu_seconds, peak_memory, report
from benchmarks.load import Confirming, Load, queue_names
from tests.cluster.faults.directories import wipe
from tests.cluster.faults.run import run
from tests.cluster.harness import Cluster

_LEASE_SECONDS = 10
_RESUME_SECONDS = {
    "kill-leader": 1,
    "stop-leader": None,
    "freeze-follower": 2.5,
}
_DECLARERS = 16
_IDLE_SECONDS = 5
_PATIENCE_SECONDS = 300


@contextlib.contextmanager
def fresh_cluster():
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster


def seconds_until_in_sync(cluster, replicas):
    began = time.monotonic()
    while any(len(each.in_sync) != replicas for each in cluster.groups().values()):
        assert time.monotonic() < began + _PATIENCE_SECONDS, "the replicas did not catch up"
        time.sleep(0.25)
    return time.monotonic() - began


def idle_percent(cluster):
    """Of one core, on the busiest node."""
    time.sleep(_IDLE_SECONDS / 2)
    before = [cpu_seconds(node) for node in cluster.nodes]
    time.sleep(_IDLE_SECONDS)
    used = [cpu_seconds(node) - then for node, then in zip(cluster.nodes, before, strict=True)]
    return 100 * max(used) / _IDLE_SECONDS


def resuming(options):
    with tempfile.TemporaryDirectory() as folder:
        faults = list(_RESUME_SECONDS) * options.repeats
        _, outages = run(Path(folder), 1, faults, _LEASE_SECONDS, lambda *_, **__: None)
    for kind, bound in _RESUME_SECONDS.items():
        what = f"Until confirms resume, the worst of {options.repeats}: {kind}"
        yield Reading(what, 1000 * max(outages[kind]), "ms", bound and 1000 * bound)


def many_queues(options):
    names = queue_names(options.queues)
    many = f"{len(names):,} quorum queues"
    with fresh_cluster() as cluster:
        leader, follower, other = cluster.nodes
        yield Reading("CPU of an idle node with no queue", idle_percent(cluster), "%", None)

        def declare(first):
            Load(leader.url).declare(names[first::_DECLARERS], queue_type="quorum")

        began = time.monotonic()
        with ThreadPoolExecutor(_DECLARERS) as threads:
            list(threads.map(declare, range(_DECLARERS)))
        yield Reading(f"Declaring {many}", time.monotonic() - began, "s", None)
        publisher, consumer = Confirming(follower.url), Load(other.url)
        consumer.consume(names, auto_ack=True)
        publisher.publish_to_each(names)
        consumer.receive(len(names), acks=False)
        seconds_until_in_sync(cluster, 3)
        revision = cluster.etcd.revision()
        yield Reading(f"CPU of an idle node with {many}", idle_percent(cluster), "%", 2)
        yield Reading("Writes to etcd meanwhile", cluster.etcd.revision() - revision, "", 1)

        cpu_before, began = cpu_seconds(follower), time.monotonic()
        leader.kill()
        publisher.publish_to_each(names)
        what = f"From the kill of their leader until {many} have all confirmed"
        yield Reading(what, time.monotonic() - began, "s", max(10, len(names) // 100))
        yield Reading(
            "CPU that this took on one node", cpu_seconds(follower) - cpu_before, "s", None
        )
        leader.start()
        what = "From its return until all its replicas are in sync"
        yield Reading(what, seconds_until_in_sync(cluster, 3), "s", None)
        yield Reading("Peak memory", max(map(peak_memory, cluster.nodes)) / MB, "MB", None)


def _longest_wait_for_confirms(url, stop):
    publisher, longest = Confirming(url), 0
    while not stop.wait(0.01):
        began = time.monotonic()
        publisher.publish_to_each(["q"] * 50)
        longest = max(longest, time.monotonic() - began)
    return longest


def catching_up(options):
    with fresh_cluster() as cluster:
        leader, follower, absent = cluster.nodes
        load = Load(leader.url)
        load.declare(["q"], queue_type="quorum")
        absent.kill()
        load.fill(["q"], options.messages, persistent=True)
        for replica in ("returning", "new"):
            if replica == "new":
                absent.kill()
                wipe(absent)
            seconds_until_in_sync(cluster, 2)
            stop = Event()
            with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
                stack.callback(stop.set)
                longest = threads.submit(_longest_wait_for_confirms, follower.url, stop)
                absent.start()
                seconds = seconds_until_in_sync(cluster, 3)
            what = f"A {replica} replica catches up on {options.messages:,} messages, under traffic"
            yield Reading(what, seconds, "s", None)
            yield Reading("The longest wait for a confirm", 1000 * longest.result(), "ms", 2000)
            yield Reading("Its node's peak memory", peak_memory(absent) / MB, "MB", 300)
        yield Reading("The leader's peak memory", peak_memory(leader) / MB, "MB", 300)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--queues", type=int, default=1000)
    parser.add_argument("--messages", type=int, default=1_000_000, help="a multiple of 10,000")
    options = parser.parse_args()
    scenarios = (gaps, resuming, many_queues, catching_up)
    report({each.__name__: partial(each, options) for each in scenarios}, options.scenarios)


if __name__ == "__main__":
    main()
