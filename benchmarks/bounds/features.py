"""Delays, de-duplication and ordered groups at their stated sizes."""

import operator
import random
import struct
import time

from pika import spec

from benchmarks.bounds.footprints import HOUR_MS
from benchmarks.gauges import (
    MB,
    Reading,
    arrivals,
    bystander,
    fresh_broker,
    memory,
    peak_memory,
    punctuality,
)
from benchmarks.load import BODY, Load
from tests.management.client import Api
from tests.support.wire import publish_frames, table

WAITING = 5_000_000
TIMED = 10_000
MILLION = 1_000_000
FLOWING = 100_000

QUEUE = "q"
SMALL_BODY = bytes(32)
_BURST = 10_000


def _persistent_with(header, value):
    return b"\x30\x00" + table({header: b"l" + struct.pack(">q", value)}) + b"\x02"


def fill(client, header, values, body=SMALL_BODY, exchange=""):
    """One persistent message for each value of the header."""
    marker = 0x7A7A7A7A7A7A7A7A
    frames = publish_frames(QUEUE, body, _persistent_with(header, marker), exchange)
    head, tail = frames.split(struct.pack(">q", marker))
    burst = []
    for value in values:
        burst.append(head + struct.pack(">q", value) + tail)
        if len(burst) == _BURST:
            client.send(*burst)
            burst.clear()
    client.send(*burst)
    client.wait_until_durable(QUEUE)


def restart(what, broker):
    broker.kill()
    began = time.monotonic()
    Load(broker.start().url).ready(QUEUE)
    return Reading(f"{what}: ready after kill -9", time.monotonic() - began, "s", 3)


def _punctuality(what, broker):
    """Of delays of up to 5 s, as a consumer sees them. None is so short as to be late already."""
    chance = random.Random(1)

    def publish(client, stamp):
        due_ms = int(time.time() * 1000) + chance.randrange(500, 5000)
        client.publish(QUEUE, stamp(due_ms), _persistent_with(b"x-deliver-at", due_ms))

    due_times, lateness = arrivals(broker.url, QUEUE, TIMED, publish)
    overtaken = sum(map(operator.gt, due_times, due_times[1:]))
    yield Reading(f"{what}: came out of order", overtaken, "", 1)
    yield from punctuality(what, lateness)


def _far_waits():
    chance = random.Random(1)
    return (chance.randrange(HOUR_MS, 365 * 24 * HOUR_MS) for _ in range(WAITING))


def exact_delays():
    with fresh_broker() as broker:
        Load(broker.url).declare([QUEUE])
        yield from _punctuality("10,000 random delays", broker)


def waiting_in_a_queue():
    what = "5M waiting in a queue"
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare([QUEUE])
        with bystander(broker) as longest_ms:
            fill(client, b"x-deliver-after", _far_waits())
        yield Reading(f"{what}: longest stall while filling", longest_ms.value, "ms", 50)
        yield from _punctuality(f"{what}, and 10,000 sooner", broker)
        yield Reading(f"{what}: peak memory", peak_memory(broker) / MB, "MB", 300)
        yield restart(what, broker)
        yield from _punctuality(f"{what}, after kill -9, and 10,000 sooner", broker)
        assert Api(broker.http_url).get(f"queues/%2F/{QUEUE}")["messages_delayed"] == WAITING
        yield Reading(f"{what}: peak memory after kill -9", peak_memory(broker) / MB, "MB", 300)


def waiting_in_an_exchange():
    what = "5M waiting in an exchange"
    with fresh_broker() as broker:
        client, api = Load(broker.url), Api(broker.http_url)
        client.declare([QUEUE])
        inner_type = {"x-delayed-type": "direct"}
        api.put("exchanges/%2F/later", type="x-delayed-message", durable=True, arguments=inner_type)
        fill(client, b"x-delay", _far_waits(), exchange="later")
        yield Reading(f"{what}: peak memory", peak_memory(broker) / MB, "MB", 300)
        yield restart(what, broker)
        api = Api(broker.http_url)
        assert api.get("exchanges/%2F/later")["messages_delayed"] == WAITING
        with bystander(broker) as longest_ms:
            assert len(api.get("exchanges/%2F/later/delayed")) == 10
        yield Reading(f"{what}: longest stall while listing", longest_ms.value, "ms", 50)
        yield Reading(f"{what}: peak memory after kill -9", peak_memory(broker) / MB, "MB", 300)


def remembered_keys():
    what = "1M remembered keys"
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare([QUEUE], message_deduplication=True, cache_ttl=HOUR_MS)
        empty = memory(broker)
        for first in range(0, MILLION, FLOWING):  # Purged in between, so that only keys add up.
            fill(client, b"x-deduplication-header", range(first, first + FLOWING))
            assert client.call(1, spec.Queue.Purge(queue=QUEUE)).message_count == FLOWING
        yield Reading(f"{what}: memory grew", (peak_memory(broker) - empty) / MB, "MB", 100)
        yield restart(what, broker)
        client = Load(broker.url)
        fill(client, b"x-deduplication-header", range(MILLION))
        yield Reading(f"{what}: forgotten after kill -9", client.ready(QUEUE), "", 1)
        grew = (peak_memory(broker) - empty) / MB
        yield Reading(f"{what}: memory grew, after kill -9", grew, "MB", 100)


def _flow_past_a_stuck_group(what, broker):
    publisher, holder = Load(broker.url), Load(broker.url)
    holder.call(1, spec.Basic.Get(queue=QUEUE))
    holder.read_content()
    for phase, count in (("first message of another group", 1), ("100,000 more", FLOWING)):
        fill(publisher, b"x-group-id", (1 + number % 1000 for number in range(count)), BODY)
        consumer = Load(broker.url)
        with bystander(broker) as longest_ms:
            began = time.monotonic()
            consumer.consume([QUEUE], prefetch=1000)
            consumer.receive(count)
            consumer.cast(1, spec.Basic.Ack(0, multiple=True))
            assert consumer.ready(QUEUE) == MILLION - 1
            seconds = time.monotonic() - began
        consumer.call(1, spec.Basic.Cancel(QUEUE))
        yield Reading(f"{what}: {phase}", seconds, "s", None)
        yield Reading(f"{what}: {phase}, longest stall", longest_ms.value, "ms", 50)
    publisher.wait_until_durable(QUEUE)  # The acks too.
    yield Reading(f"{what}: peak memory", peak_memory(broker) / MB, "MB", 200)


def stuck_group():
    what = "a stuck group of 1M"
    with fresh_broker() as broker:
        client = Load(broker.url)
        client.declare([QUEUE], message_groups=True)
        fill(client, b"x-group-id", [0] * MILLION, BODY)
        yield from _flow_past_a_stuck_group(what, broker)
        yield restart(what, broker)
        yield from _flow_past_a_stuck_group(f"{what}, after kill -9", broker)


SCENARIOS = [exact_delays, waiting_in_a_queue, waiting_in_an_exchange, remembered_keys, stuck_group]
