"""Memory, seeks and descriptors of streams, under default settings."""

import random
import resource
import threading
import time
from contextlib import ExitStack, closing
from statistics import median

from benchmarks.gauges import MB, Reading, bystander, descriptors, fresh_broker, peak_memory
from tests.protocols.stream.client import (
    FIRST,
    NEXT,
    OK,
    Key,
    StreamClient,
    at_offset,
    at_time,
    entry,
    port_of,
    publish_frame,
)

MESSAGES = 100_000_000
READERS = 1000
STREAMS = 10_000
_PER_FRAME = 2000
_FRAMES_IN_FLIGHT = 20
_SAMPLES = 200
_MESSAGE = b"\x00\x53\x75\xa0\x10" + bytes(16)  # A data section of AMQP 1.0.


def _connect(broker):
    return closing(StreamClient(port_of(broker)).log_in())


def _fill(client):
    frame, began = publish_frame(0, [entry(_MESSAGE)] * _PER_FRAME), time.monotonic()
    assert client.declare("log") == OK
    unconfirmed = 0
    for left in reversed(range(MESSAGES // _PER_FRAME)):
        client.send(frame)
        unconfirmed += _PER_FRAME
        while unconfirmed > (_PER_FRAME * _FRAMES_IN_FLIGHT if left else 0):
            unconfirmed -= client.expect(Key.CONFIRM).take("BI")[1]
    return MESSAGES / (time.monotonic() - began)


def _take_chunk(client):
    """Return the next chunk's timestamp, first offset and end, and leave its entries alone."""
    _, _, _, _, records, timestamp, _, offset = client.expect(Key.DELIVER).take("BBBHIqQQ")
    return timestamp, offset, offset + records


def _seek_ms(client, start):
    began = time.monotonic()
    assert client.subscribe("log", start, credit=1) == OK
    _take_chunk(client)
    elapsed_ms = (time.monotonic() - began) * 1000
    assert client.call(Key.UNSUBSCRIBE, b"\0") == OK
    return elapsed_ms


def _replay(broker):
    with _connect(broker) as client:
        began = time.monotonic()
        assert client.subscribe("log", FIRST, credit=20) == OK
        while _take_chunk(client)[2] < MESSAGES:
            client.credit(1)
        return MESSAGES / (time.monotonic() - began)


def _live_latency_ms(broker, goes_on):
    """Return the median time from a publish to its delivery, to a reader at the end."""
    with _connect(broker) as publisher, _connect(broker) as reader:
        assert (publisher.declare("log"), reader.subscribe("log", NEXT, credit=1)) == (OK, OK)
        times = []
        while len(times) < _SAMPLES or goes_on():
            began = time.monotonic()
            publisher.publish(_MESSAGE)
            _take_chunk(reader)
            times.append((time.monotonic() - began) * 1000)
            reader.credit(1)
        return median(times)


def _read_all_over(broker, chance):
    """Start readers at random offsets. They read a while, and then stop with credit to spare."""
    with ExitStack() as stack:
        readers = [stack.enter_context(_connect(broker)) for _ in range(READERS)]
        for reader in readers:
            start = at_offset(chance.randrange(MESSAGES // 2))
            assert reader.subscribe("log", start, credit=200) == OK
        for _ in range(20):
            for reader in readers:
                _take_chunk(reader)


def long_stream():
    what, chance = f"stream of {MESSAGES:,}", random.Random(1)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with fresh_broker(stream_port=0) as broker:
        with _connect(broker) as client, bystander(broker) as longest_ms:
            assert client.create("log") == OK
            first_ms = int(time.time() * 1000)
            yield Reading(f"{what}: publish rate", _fill(client), "msg/s", None)
            last_ms = int(time.time() * 1000)
        yield Reading(f"{what}: longest stall while filling", longest_ms.value, "ms", 50)
        yield Reading(f"{what}, filled: peak memory", peak_memory(broker) / MB, "MB", 200)

        broker.kill()
        began = time.monotonic()
        with _connect(broker.start()) as client:
            yield Reading(f"{what}: ready after kill -9", time.monotonic() - began, "s", 3)
            for kind, start in (
                ("offset", lambda: at_offset(chance.randrange(MESSAGES))),
                ("time", lambda: at_time(chance.randint(first_ms, (first_ms + last_ms) // 2))),
            ):
                times = sorted(_seek_ms(client, start()) for _ in range(_SAMPLES))
                slow_ms = times[_SAMPLES * 99 // 100 - 1]
                yield Reading(f"{what}: 99% of seeks by {kind} within", slow_ms, "ms", 10)

        yield Reading(f"{what}: replay rate", _replay(broker), "msg/s", None)
        alone_ms = _live_latency_ms(broker, lambda: False)
        replay = threading.Thread(target=_replay, args=[broker])
        replay.start()
        added_ms = _live_latency_ms(broker, replay.is_alive) - alone_ms
        replay.join()
        yield Reading(f"{what}: latency that a replay adds for others", added_ms, "ms", 10)

        _read_all_over(broker, chance)
        peak_mb = peak_memory(broker) / MB
        yield Reading(f"{what}, {READERS:,} readers: peak memory", peak_mb, "MB", 200)


def many_streams():
    what = f"{STREAMS:,} streams"
    with fresh_broker(stream_port=0) as broker, _connect(broker) as client:
        with bystander(broker) as longest_ms:
            for number in range(STREAMS):
                assert (client.create(f"log-{number}"), client.declare(f"log-{number}")) == (OK, OK)
                client.publish(*[_MESSAGE] * 400)
                assert client.call(Key.DELETE_PUBLISHER, b"\0") == OK
        yield Reading(f"{what}: longest stall", longest_ms.value, "ms", 50)
        yield Reading(f"{what}: open descriptors", descriptors(broker), "", 50)
        yield Reading(f"{what}: peak memory", peak_memory(broker) / MB, "MB", 200)


SCENARIOS = [long_stream, many_streams]
