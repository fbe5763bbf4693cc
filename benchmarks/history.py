"""Measure what a history costs: python -m benchmarks.history [--count N]

Each workload runs on a queue without and with `x-history`. It exits 1 if one of them keeps less
than 60% of its speed. It also times the purge of a backlog, and the replay that undoes it.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from pika import spec

from benchmarks.load import Load
from leveret.server.build import version_line
from tests.management.client import Api
from tests.support.process import BrokerProcess

_SHARE_MIN = 0.6
_ROUNDS = 3
_QUEUE = "q"
_HISTORY = {"history": "1h"}
# The type of queue, whether messages are persistent, and whether they wait for the consumer.
_WORKLOADS = {
    "transient": ("classic", False, False),
    "persistent": ("classic", True, False),
    "quorum": ("quorum", True, False),
    "backlog, in and then out": ("classic", True, True),
}


@contextmanager
def _broker_with_queue(**arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess(Path(folder, "data")) as broker,
        closing(Load(broker.url)) as client,
    ):
        client.declare([_QUEUE], **arguments)
        yield broker, client


def _rate(count, queue_type, persistent, is_backlog, **arguments):
    """Return how many messages a second pass through the queue, with acks."""
    with (
        _broker_with_queue(queue_type=queue_type, **arguments) as (broker, publisher),
        closing(Load(broker.url)) as consumer,
        ThreadPoolExecutor(1) as pool,
    ):
        began = time.monotonic()
        filling = pool.submit(publisher.fill, [_QUEUE], count, persistent)
        if is_backlog:
            filling.result()
        consumer.drain([_QUEUE], count)
        filling.result()
        return count / (time.monotonic() - began)


def _time_purge_and_replay(count):
    with (
        _broker_with_queue(**_HISTORY) as (broker, client),
        closing(Load(broker.url)) as bystander,
        ThreadPoolExecutor(1) as pool,
    ):
        client.fill([_QUEUE], count, persistent=True)
        began, longest_wait = time.monotonic(), 0.0
        purging = pool.submit(client.call, 1, spec.Queue.Purge(queue=_QUEUE))
        while not purging.done():
            asked = time.monotonic()
            bystander.ready(_QUEUE)
            longest_wait = max(longest_wait, time.monotonic() - asked)
        rate = purging.result().message_count / (time.monotonic() - began)
        print(f"Purge: {rate:,.0f} a second. Another client waited {longest_wait:.3f} s at most.")
        began, api = time.monotonic(), Api(broker.http_url)
        body = {"where": {"state": "purged"}, "count": 100_000}
        replayed = api.post(f"queues/%2F/{_QUEUE}/replay", **body)["replayed"]
        print(f"Replay of the first {replayed:,}: {time.monotonic() - began:.1f} s.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.history", description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="a multiple of 10,000")
    count = parser.parse_args().count
    print(version_line())
    shares = []
    for name, workload in _WORKLOADS.items():
        rounds = [
            (_rate(count, *workload), _rate(count, *workload, **_HISTORY)) for _ in range(_ROUNDS)
        ]
        plain, kept = map(max, zip(*rounds, strict=True))
        shares.append(kept / plain)
        print(f"{name}: {plain:,.0f} a second, and {kept:,.0f} with a history ({kept / plain:.0%})")
    _time_purge_and_replay(count)
    return 0 if min(shares) >= _SHARE_MIN else 1


if __name__ == "__main__":
    sys.exit(main())
