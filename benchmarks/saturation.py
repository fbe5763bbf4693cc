"""Count changes of leader in a saturated cluster: python -m benchmarks.saturation [--minutes N]

Three nodes, their built-in etcd and all the clients share this machine. Every node gets small
messages for quorum queues without a rate limit, while one client sends large bodies and another
declares and deletes queues. It exits with 1 if a queue or etcd changes its leader.
"""

import argparse
import base64
import json
import subprocess
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.gaps import builtin_cluster
from benchmarks.gauges import Reading, report
from tests.cluster.builtin_etcd.harness import ask_etcd
from tests.support.running import LEVERET

_GROUPS = b"/leveret/default/state/"
_SAFE = ["--quorum", "--persistent"]
_SMALL = [*_SAFE, "--queues=10", "--producers=2", "--confirm=2000", "--ack=100"]
_LARGE = [*_SAFE, f"--size={8 << 20}", "--confirm=2", "--ack=each", "--prefetch=2"]
_CHURN = ["--churn=durable-queues"]
_FINISH_SECONDS = 120


def _etcd_term(node):
    return int(ask_etcd(node, "maintenance/status")["raftTerm"])


def _later_epochs(node):
    """Return how many epochs each queue has had beyond its first."""
    span = {"key": _GROUPS, "range_end": _GROUPS + b"\xff"}
    found = ask_etcd(node, "kv/range", **{k: base64.b64encode(v).decode() for k, v in span.items()})
    return {
        kv["key"]: json.loads(base64.b64decode(kv["value"]))["epoch"] - 1
        for kv in found.get("kvs", [])
    }


def _start_load(nodes, seconds, stack):
    loads = [(node, _SMALL) for node in nodes] + [(nodes[0], _LARGE), (nodes[1], _CHURN)]
    processes = []
    for node, options in loads:
        if options is not _CHURN:  # Its messages cross the links, as most clients' do.
            options = [*options, f"--consumer-url={nodes[nodes.index(node) - 1].url}"]
        command = [*LEVERET, "perf", node.url, "--quiet", *options]
        command += [f"--duration={seconds}", f"--timeout={_FINISH_SECONDS}"]
        processes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)))
        stack.callback(processes[-1].kill)
    return processes


def saturation(minutes):
    with builtin_cluster() as cluster, ExitStack() as stack:
        nodes, seconds = cluster.nodes, round(60 * minutes)
        first_term, elections, busy = _etcd_term(nodes[0]), {}, []
        processes = _start_load(nodes, seconds, stack)
        for _ in range(seconds):  # Each load deletes its queues when it ends.
            busy.append(psutil.cpu_percent(interval=1))
            elections |= _later_epochs(nodes[0])
        failed = sum(process.wait(2 * _FINISH_SECONDS) != 0 for process in processes)
        logs = "".join(node.log() for node in nodes)
        yield Reading(f"Use of all cores over {minutes:g} minutes", sum(busy) / seconds, "%", None)
        yield Reading("Quorum queues", len(elections), "", None)
        yield Reading("Changes of a queue's leader", sum(elections.values()), "", 1)
        yield Reading("Elections in etcd", _etcd_term(nodes[0]) - first_term, "", 1)
        yield Reading("Times that a node was found silent", logs.count("been silent"), "", 1)
        yield Reading("Loads that failed, or lost a message", failed, "", 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saturation", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    report({"saturation": partial(saturation, parser.parse_args().minutes)}, [])


if __name__ == "__main__":
    main()
