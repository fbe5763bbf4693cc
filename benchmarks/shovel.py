"""Drain another broker through a shovel: python -m benchmarks.shovel URL [options]

It fills a new queue at URL, moves it into a Leveret of its own, and checks what arrived. It exits 1
if a message is lost or out of order, or if a restart came too late to interrupt anything.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pika

from leveret.server.build import version_line
from tests.management.client import Api
from tests.support.messaging import depth, publish
from tests.support.process import BrokerProcess

_BODY_BYTES = 256
_BATCH = 1000
_PATIENCE_SECONDS = 300


@contextmanager
def channel_at(url):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        yield connection.channel()


def fill(url, queue, count):
    with channel_at(url) as channel:
        channel.queue_declare(queue, durable=True)
        channel.tx_select()
        for first in range(0, count, _BATCH):
            numbers = range(first, min(first + _BATCH, count))
            publish(channel, queue, *[b"%*d" % (_BODY_BYTES, n) for n in numbers], delivery_mode=2)
            channel.tx_commit()


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The shovel did not get on in {_PATIENCE_SECONDS} s.")
        time.sleep(0.01)


def move(broker, queue, options):
    """Returns how many had arrived after each restart."""

    def arrived():
        return Api(broker.http_url).get(f"queues/%2F/{queue}")["messages"]

    Api(broker.http_url).put(f"queues/%2F/{queue}", durable=True)
    value = {"src-uri": options.url, "dest-uri": "amqp://", "src-delete-after": "queue-length"}
    ends = {"src-queue": queue, "dest-queue": queue}
    Api(broker.http_url).put("parameters/shovel/%2F/drain", value=value | ends)
    at_restarts = {}
    if options.kill:
        wait_for(lambda: arrived() >= options.count // 5)
        broker.kill()
        broker.start()
        at_restarts["kill -9 of Leveret"] = arrived()
    if options.restart_source:
        wait_for(lambda: arrived() >= options.count // 3)
        subprocess.run(options.restart_source, shell=True, check=True, timeout=_PATIENCE_SECONDS)
        at_restarts["restart of the source"] = arrived()
    wait_for(lambda: not Api(broker.http_url).get("shovels"))
    return at_restarts


def read_numbers(url, queue):
    with channel_at(url) as channel:
        count, deliveries = depth(channel, queue), channel.consume(queue, auto_ack=True)
        return [int(next(deliveries)[2]) for _ in range(count)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shovel", description=__doc__)
    parser.add_argument("url", help="of the source, such as amqp://guest:guest@localhost:5672")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--kill", action="store_true", help="kill -9 Leveret on the way")
    parser.add_argument("--restart-source", metavar="COMMAND", help="run this on the way")
    options = parser.parse_args()
    print(version_line())
    queue = f"shovel-{uuid.uuid4().hex[:8]}"
    fill(options.url, queue, options.count)
    with tempfile.TemporaryDirectory() as folder, BrokerProcess(Path(folder, "data")) as broker:
        began = time.monotonic()
        at_restarts = move(broker, queue, options)
        seconds = time.monotonic() - began
        numbers = read_numbers(broker.url, queue)
    with channel_at(options.url) as channel:
        left = channel.queue_delete(queue).method.message_count
    for event, count in at_restarts.items():
        print(f"After the {event}, {count:,} had arrived.")
    firsts = list(dict.fromkeys(numbers))
    print(
        f"{len(firsts):,} of {options.count:,} arrived in {seconds:.1f} s"
        f" ({len(firsts) / seconds:,.0f} a second), {len(numbers) - len(firsts):,} of them twice,"
        f" {'in' if firsts == sorted(firsts) else 'OUT OF'} order. {left:,} stayed in the source."
    )
    was_interrupted = all(count < options.count for count in at_restarts.values())
    return 0 if firsts == list(range(options.count)) and was_interrupted else 1


if __name__ == "__main__":
    sys.exit(main())
