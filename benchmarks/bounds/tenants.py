"""Fair delivery at its stated sizes."""

import time
from itertools import chain, repeat

from pika import spec

from benchmarks.bounds.features import MILLION, QUEUE, fill, restart
from benchmarks.gauges import MB, Reading, bystander, fresh_broker, memory, peak_memory
from benchmarks.load import Load
from tests.management.client import Api

FLOOD = 10 * MILLION
TENANTS = 100_000

_HEADER = b"tenant"
_SMALL_TENANT = b"small"


def _wait_for_small_tenant(what, broker):
    """The flood has the first turn at most."""
    client = Load(broker.url)
    with bystander(broker) as longest_ms:
        began, ahead = time.monotonic(), 0
        while ahead < 1000:
            client.call(1, spec.Basic.Get(queue=QUEUE, no_ack=True))
            if client.read_content()[1] == [_SMALL_TENANT]:
                break
            ahead += 1
        seconds = time.monotonic() - began
    client.wait_until_durable(QUEUE)
    yield Reading(f"{what}: messages ahead of a small tenant's", ahead, "", 2)
    yield Reading(f"{what}: its wait", seconds, "s", 1)
    yield Reading(f"{what}: longest stall", longest_ms.value, "ms", 50)
    yield Reading(f"{what}: peak memory", peak_memory(broker) / MB, "MB", 200)


def flood():
    what = "a tenant's flood of 10M"
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare([QUEUE], fair_by=_HEADER.decode())
        fill(client, _HEADER, repeat(0, FLOOD // 2))
        fill(client, _HEADER, [1, 1], _SMALL_TENANT)
        fill(client, _HEADER, repeat(0, FLOOD // 2))
        yield from _wait_for_small_tenant(what, broker)
        yield restart(what, broker)
        yield from _wait_for_small_tenant(f"{what}, after kill -9", broker)


def many_tenants():
    what = "100,000 tenants of 10 messages"
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare([QUEUE], fair_by=_HEADER.decode())
        empty = memory(broker)
        fill(client, _HEADER, chain.from_iterable(repeat(range(TENANTS), 10)))
        yield Reading(f"{what}: memory grew", (peak_memory(broker) - empty) / MB, "MB", 150)
        yield restart(what, broker)
        consumer = Load(broker.url)
        with bystander(broker) as longest_ms:
            began = time.monotonic()
            consumer.consume([QUEUE], prefetch=1000)
            consumer.receive(5 * TENANTS)
            seconds = time.monotonic() - began
            assert Api(broker.http_url).get(f"queues/%2F/{QUEUE}/tenants")["count"] == TENANTS
        yield Reading(f"{what}: half delivered after kill -9", seconds, "s", None)
        yield Reading(f"{what}: longest stall", longest_ms.value, "ms", 50)
        grew = (peak_memory(broker) - empty) / MB
        yield Reading(f"{what}: memory grew, after kill -9", grew, "MB", 150)


SCENARIOS = [flood, many_tenants]
