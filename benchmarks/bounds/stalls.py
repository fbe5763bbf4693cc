"""How long one client's request can keep another client waiting, and how exact expiry is."""

import random
import time

from pika import spec

from benchmarks.gauges import (
    MB,
    Reading,
    arrivals,
    bystander,
    fresh_broker,
    peak_memory,
    punctuality,
)
from benchmarks.load import Load, properties, queue_names
from tests.support.wire import publish_frames

BACKLOG = 10_000_000
MILLION = 1_000_000
NAMES = queue_names(1)
AFTERMATH_SECONDS = 2  # For the work that a request leaves behind.


def _stall(what, broker, action):
    with bystander(broker) as longest_ms:
        action()
        time.sleep(AFTERMATH_SECONDS)
    return Reading(f"{what}: longest stall", longest_ms.value, "ms", 50)


def _wait_for_count(client, name, count):
    while client.ready(name) != count:
        time.sleep(0.1)


def purge_and_delete():
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(NAMES)
        for what, method in (("purge", spec.Queue.Purge), ("delete", spec.Queue.Delete)):
            client.fill(NAMES, BACKLOG, persistent=True)

            def act(method=method):
                assert client.call(1, method(queue=NAMES[0])).message_count == BACKLOG

            yield _stall(f"{what} of 10M", broker, act)


def mass_expiry():
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(NAMES, max_priority=9)
        client.fill(NAMES, BACKLOG, persistent=True, priorities=10, ttl_ms=(40_000, 50_000))
        yield _stall("expiry of 10M", broker, lambda: _wait_for_count(client, NAMES[0], 0))
        yield Reading("expiry of 10M: peak memory", peak_memory(broker) / MB, "MB", 200)
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(["dead"])
        client.declare(
            NAMES, message_ttl=5000, dead_letter_exchange="", dead_letter_routing_key="dead"
        )
        client.fill(NAMES, MILLION, persistent=True)
        yield _stall(
            "dead-lettering of 1M", broker, lambda: _wait_for_count(client, "dead", MILLION)
        )


def requeue():
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(NAMES)
        client.fill(NAMES, MILLION, persistent=True)
        for what, method, count in (
            ("requeue of 1M by nack", spec.Basic.Nack(0, multiple=True, requeue=True), MILLION),
            ("requeue of 1M by close", spec.Channel.Close(200, "", 0, 0), MILLION),
            ("ack of 1M at once", spec.Basic.Ack(0, multiple=True), 0),
        ):
            consumer = Load(broker.url)
            consumer.consume(NAMES)
            consumer.receive(MILLION, acks=False)
            consumer.call(1, spec.Basic.Cancel(NAMES[0]))
            yield _stall(what, broker, lambda c=consumer, m=method: c.cast(1, m))
            _wait_for_count(client, NAMES[0], count)


def floods():
    with fresh_broker() as broker:
        client, wide = Load(broker.url), queue_names(2000)
        client.declare(wide)
        yield _stall(
            "flood of empty messages", broker, lambda: client.fill(NAMES, BACKLOG, body=b"")
        )
        for name in wide:
            client.cast(1, spec.Queue.Bind(queue=name, exchange="amq.fanout", nowait=True))
        burst = publish_frames("", b"x", exchange="amq.fanout") * 2000
        yield _stall(
            "flood to 2,000 queues", broker, lambda: (client.send(burst), client.ready(wide[0]))
        )


def largest_message():
    with fresh_broker() as broker:
        client, body = Load(broker.url), bytes(128 << 20)
        client.declare(NAMES, queue_type="quorum")

        def act():
            client.publish_in_frames(NAMES[0], body)
            client.wait_until_durable(NAMES[0])
            client.call(1, spec.Basic.Get(queue=NAMES[0], no_ack=True))
            assert sum(map(len, client.read_content()[1])) == len(body)

        yield _stall("128 MiB in and out", broker, act)
        yield Reading("128 MiB in and out: peak memory", peak_memory(broker) / MB, "MB", 200)


def largest_transaction():
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(NAMES)
        client.call(1, spec.Tx.Select())

        def act():
            client.fill(NAMES, 100_000, persistent=True)
            client.call(1, spec.Tx.Commit())
            assert client.ready(NAMES[0]) == 100_000

        yield _stall("commit of 100,000 messages", broker, act)


def hundred_hashes():
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare(NAMES)
        for key in ("#." * 100 + "z", "#.a." * 60 + "z"):
            client.call(1, spec.Queue.Bind(queue=NAMES[0], exchange="amq.topic", routing_key=key))
        keys = ["a." * 120 + str(number) for number in range(20_000)]
        burst = b"".join(publish_frames(key, b"", exchange="amq.topic") for key in keys)
        yield _stall("a hundred #", broker, lambda: (client.send(burst), client.ready(NAMES[0])))


def exact_expiry():
    """Of random TTLs, as a consumer of the dead letters sees them."""
    chance = random.Random(1)

    def publish(client, stamp):
        ttl_ms = chance.randrange(5000)
        body = stamp(time.time() * 1000 + ttl_ms)
        client.publish(NAMES[0], body, properties(persistent=True, ttl_ms=ttl_ms))

    for what, behind in (("10,000 random TTLs", 0), ("the same behind 1M on disk", MILLION)):
        with fresh_broker() as broker:
            client = Load(broker.url)
            client.declare(["due"])
            client.declare(NAMES, dead_letter_exchange="", dead_letter_routing_key="due")
            if behind:
                client.fill(NAMES, behind, persistent=True)
            yield from punctuality(what, arrivals(broker.url, "due", 10_000, publish)[1])


SCENARIOS = [
    purge_and_delete,
    mass_expiry,
    requeue,
    floods,
    largest_message,
    largest_transaction,
    hundred_hashes,
    exact_expiry,
]
