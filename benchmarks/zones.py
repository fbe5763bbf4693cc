"""Check that a cluster of five loses a zone and no message: python -m benchmarks.zones [options]

The zone has two nodes, and one of etcd's three members. Clients publish through every node, to
quorum queues that every node leads. It exits with status 1 if a confirmed message is missing.
"""

import argparse
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event

import psutil
from pika import spec

from benchmarks.gauges import MB, Reading, peak_memory, report
from benchmarks.load import Load, properties, queue_names
from tests.cluster.builtin_etcd.harness import SeededCluster
from tests.support.waiting import wait_until
from tests.support.wire import HungUpError, publish_frames

_ZONES = ("east", "east", "west", "west", "north")
_DECLARERS_PER_NODE = 4
_WINDOW = 200
_PATIENCE_SECONDS = 600
_END = b"end"


class Publisher(Load):
    """Publishes messages with unique bodies, and keeps those that are confirmed."""

    def __init__(self, node):
        super().__init__(node.url)
        self.call(1, spec.Confirm.Select())
        self.confirmed = set()
        self._name, self._tags = node.name, count(1)

    def publish(self, names, body=None):
        """Publish once to each queue. Return the queues that did not confirm."""
        refused = []
        for start in range(0, len(names), _WINDOW):
            awaited = {}
            for name in names[start : start + _WINDOW]:
                tag = next(self._tags)
                awaited[tag] = name, body or f"{self._name} {tag}".encode()
            self.send(*[publish_frames(*message, properties(True)) for message in awaited.values()])
            while awaited:
                answer = self.expect((spec.Basic.Ack, spec.Basic.Nack))
                last = answer.delivery_tag
                tags = [tag for tag in awaited if tag <= last] if answer.multiple else [last]
                messages = list(map(awaited.pop, tags))
                if isinstance(answer, spec.Basic.Ack):
                    self.confirmed.update(messages)
                else:
                    refused += [name for name, _ in messages]
        return refused

    def keep_publishing(self, names, stop):
        with suppress(OSError, HungUpError):  # Its node may be in the zone that is lost.
            for start in count(0, _WINDOW):
                if stop.wait(0.1):
                    return
                self.publish(names[start % len(names) :][:_WINDOW])


def kill_machines(nodes):
    processes = [psutil.Process(node.pid) for node in nodes]
    for process in [child for parent in processes for child in (parent, *parent.children())]:
        process.send_signal(signal.SIGKILL)
    for node in nodes:
        node.kill()


def read_to_the_end(node, names):
    """Return each message of these queues that comes before its queue's end mark."""
    consumer, received, unfinished = Load(node.url), set(), set(names)
    consumer.consume(names, auto_ack=True)
    while unfinished:
        name = consumer.expect(spec.Basic.Deliver).routing_key
        _header, body = consumer.read_frame(), consumer.read_frame().payload
        received.add((name, body))
        if body == _END:
            unfinished.discard(name)
    return received


def losing_a_zone(options):
    names = queue_names(options.queues)
    with (
        tempfile.TemporaryDirectory() as folder,
        SeededCluster(Path(folder), size=len(_ZONES)) as cluster,
        ThreadPoolExecutor(len(_ZONES) * _DECLARERS_PER_NODE) as threads,
    ):
        for node, zone in zip(cluster.nodes, _ZONES, strict=True):
            node.settings["zone"] = zone
        cluster.start(*cluster.nodes)
        lost, survivors = cluster.nodes[:2], cluster.nodes[2:]
        declarers = cluster.nodes * _DECLARERS_PER_NODE

        def declare(index):
            Load(declarers[index].url).declare(names[index :: len(declarers)], queue_type="quorum")

        began = time.monotonic()
        list(threads.map(declare, range(len(declarers))))
        yield Reading(
            f"Declaring {len(names):,} quorum queues", time.monotonic() - began, "s", None
        )

        publishers, stop = [Publisher(node) for node in cluster.nodes], Event()
        assert not publishers[0].publish(names)
        busy = [threads.submit(each.keep_publishing, names, stop) for each in publishers]
        try:
            time.sleep(3)
            kill_machines(lost)
            began, last, waiting = time.monotonic(), Publisher(survivors[0]), names
            while waiting := last.publish(waiting):
                assert time.monotonic() < began + _PATIENCE_SECONDS, "queues are still down"
            what = "From the loss of the zone until every queue has confirmed again"
            yield Reading(what, time.monotonic() - began, "s", None)
        finally:
            stop.set()
        for publishing in busy:
            publishing.result()

        wait_until(lambda: not last.publish(names, _END), deadline_s=_PATIENCE_SECONDS)
        confirmed = set().union(*[publisher.confirmed for publisher in (*publishers, last)])
        missing = confirmed - read_to_the_end(survivors[-1], names)
        yield Reading("Messages confirmed", len(confirmed), "", None)
        yield Reading("Of those, missing", len(missing), "", 1)
        yield Reading("Peak memory of a node", max(map(peak_memory, survivors)) / MB, "MB", None)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zones", description=__doc__)
    parser.add_argument("--queues", type=int, default=10_000)
    report({"losing_a_zone": partial(losing_a_zone, parser.parse_args())}, [])


if __name__ == "__main__":
    main()
