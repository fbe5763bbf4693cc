"""Every workload, in the groups that are the tables of docs/performance.md."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.speed import flows, mqtt_flows, stomp_flows

WARMUP_SECONDS = 0.5
SIZES = (10, 1000, 100_000)

_STREAM_PROTOCOL = "--protocol stream"
_FIGURES = ("rate", "broker_cpu_us", "tool_cpu_share")


class MeasurementError(Exception):
    pass


@dataclass(frozen=True)
class Perf:
    """One run of `leveret perf`."""

    name: str
    what: str
    options: str
    tls: bool = False
    through_another_node: bool = False
    rounds_max: int | None = None  # Unless a number of rounds is asked for.
    leveret_only: bool = False

    def measure(self, server, seconds):
        """None if that server cannot take it."""
        url = server.tls_url if self.tls else server.url
        url = server.stream_url() if _STREAM_PROTOCOL in self.options else url
        if url is None:
            return None
        words = [url, "--json", "--quiet", "--timeout", 60]
        if "--count" not in self.options:
            words += ["--warmup", min(WARMUP_SECONDS, seconds), "--duration", seconds]
        if server.pid:
            words += ["--broker-pid", server.pid]
        if self.tls:
            words += ["--ca-file", server.ca_file]
        if self.through_another_node:
            words += ["--producer-url", server.other_url, "--consumer-url", server.other_url]
        command = [sys.executable, "-m", "leveret", "perf", *map(str, words), *self.options.split()]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            raise MeasurementError(f"{run.stdout}{run.stderr}".strip())
        summary = json.loads(run.stdout)
        figures = {name: summary[name] for name in _FIGURES}
        if "--rate" in self.options:
            figures["p99_us"] = summary["latency_us"]["p99"]
        return figures


@dataclass(frozen=True)
class Flow:
    """Of STOMP or MQTT, which its name starts with."""

    name: str
    what: str
    connect: Callable
    rounds_max = None
    leveret_only = False

    def measure(self, server, seconds):
        port = server.ports.get(self.name.partition("-")[0])
        return port and flows.measure(self.connect(port), server.pid, seconds / 5, seconds * 0.8)


@dataclass(frozen=True)
class Group:
    """Each gets brokers that have just started."""

    name: str
    rounds: int
    workloads: list
    nodes: int = 1
    protocols: tuple = ()


_SAFE = "--persistent --ack each --changing-headers"
_RELIABLE = f"--size 1024 --confirm 1000 {_SAFE}"
_TEN = "--queues 10 --producers 10 --consumers 10"
_FIFTY = "--queues 50 --producers 50 --consumers 50"
_FEW = "--in-flight 200"  # What is in flight at the end must still be consumed.

# fmt: off
STANDARD = Group("standard", 3, [
    Perf("transient", "16 bytes", "--size 16"),
    Perf("reliable", "1 KiB, persistent, with headers; 1,000 unconfirmed, each acked", _RELIABLE),
    Perf("quorum", "The same through a quorum queue, on one node", f"{_RELIABLE} --quorum"),
    Perf("many-queues", "Persistent, 20 unconfirmed, each acked; 50 queues, producers, consumers",
         f"{_FIFTY} --confirm 20 {_SAFE}"),
    Perf("one-by-one", "Persistent, waiting for each confirm", f"--confirm 1 {_SAFE}"),
    Perf("fanout", "To 10 queues, counting deliveries",
         "--exchange fanout --queues 10 --consumers 10"),
    Perf("topic", "100,000 keys, 10 queues, and 1,000 bindings that never match",
         f"--exchange topic {_TEN} --keys 100000 --idle-bindings 1000"),
    Perf("large", "1,000,000 bytes", "--size 1000000"),
    Perf("latency", "A steady 10,000 a second, each acked", "--rate 10000 --ack each"),
    Perf("backlog", "A million persistent messages in, and then out",
         "--backlog --count 1000000 --persistent --confirm 5000 --ack 100", rounds_max=1),
])

GENERAL = Group("general", 1, [
    Perf("channels", "100 channels on each connection, a queue for each, each acked",
         "--channels 100 --queues 100 --ack each"),
    Perf("changing-key", "A direct exchange, and 1,000 keys in turn",
         "--exchange direct --keys 1000"),
    Perf("headers", "A headers exchange with 100 bindings, and changing headers",
         "--exchange headers --queues 10 --idle-bindings 90 --changing-headers"),
    Perf("prefetch-1", "One consumer with a prefetch of 1", f"--prefetch 1 --ack each {_FEW}"),
    Perf("many-consumers", "100 consumers of one queue, prefetch 10, each acked",
         "--consumers 100 --prefetch 10 --ack each"),
    Perf("shuffled-acks", "Each 100 are acked in a random order", "--ack shuffled"),
    Perf("priority", "Ten priorities, each acked", "--priority 9 --ack each"),
    Perf("ttl", "Each expires in a minute, and is acked before", "--ttl 60000 --ack each"),
    Perf("transactions", "Persistent, 100 to a commit, each acked",
         "--tx 100 --persistent --ack each"),
    Perf("tls", "Over TLS, each acked", "--ack each", tls=True),
    Perf("large-reliable", "1,000,000 bytes, persistent, 10 unconfirmed, each acked",
         "--size 1000000 --persistent --confirm 10 --ack each"),
    Perf("huge", "3,000,000 bytes", "--size 3000000"),
    Perf("get", "`basic.get`, each acked", f"--get --ack each {_FEW}"),
    Perf("connect", "Connections opened with a channel and closed, four at a time",
         "--churn connections --producers 4"),
    Perf("declare", "Exclusive queues declared and deleted, four at a time",
         "--churn queues --producers 4"),
    Perf("declare-durable", "The same with durable queues", "--churn durable-queues --producers 4"),
])

_ours = partial(Perf, leveret_only=True)

def _idle(kind, size, keys):
    options = f"--exchange {kind} --queues 10 --idle-queues {size - 10} --keys {keys}"
    return _ours(f"{kind}-{size}", f"A {kind} exchange; 10 of the queues are busy", options)

SCALE = Group("scale", 1, [
    *[_idle("direct", size, 1) for size in SIZES],
    *[_idle("topic", size, 100_000) for size in SIZES],
    *[_idle("headers", size, 100_000) for size in SIZES],
    *[_ours(f"all-busy-{size}", "A direct exchange; every queue is busy, in turn",
            f"--exchange direct --queues {size}") for size in SIZES],
])

_WAITING = f"{_RELIABLE} --in-flight 1000000"

FEATURES = Group("features", 1, [
    _ours("plain", "No feature", _RELIABLE),
    _ours("retries", "Retries, with no message requeued",
          f"{_RELIABLE} --queue-argument x-delayed-retry-min:=1000"),
    _ours("groups", "Ordered groups, 1,000 of them",
          f"{_RELIABLE} --queue-argument x-message-groups:=true -H x-group-id={{key}}"
          " --keys 1000"),
    _ours("deduplication", "De-duplication, with keys kept for a minute",
          f"{_RELIABLE} --queue-argument x-message-deduplication:=true"
          " --queue-argument x-cache-ttl:=60000 -H x-deduplication-header={number}"),
    _ours("delayed-exchange", "A delayed exchange, 10 ms",
          f"{_RELIABLE} --exchange x-delayed-message -H x-delay:=10"),
    _ours("delay-10ms", "`x-deliver-after` of 10 ms", f"{_RELIABLE} -H x-deliver-after:=10"),
    _ours("delay-100ms", "Of 100 ms, with up to a million in flight",
          f"{_WAITING} -H x-deliver-after:=100"),
    _ours("delay-1s", "Of 1 s, likewise", f"{_WAITING} -H x-deliver-after:=1000 --warmup 1.5"),
])

CLUSTER = Group("cluster", 1, nodes=3, workloads=[
    Perf("same-node", "A classic queue on the clients' node", _RELIABLE),
    Perf("other-node", "A classic queue on another node", _RELIABLE, through_another_node=True),
    Perf("three-copies", "A quorum queue with three replicas", f"{_RELIABLE} --quorum"),
])

def _amqp10(name, what, options):
    return Perf(f"amqp10-{name}", what, f"--protocol amqp10 {options}")

AMQP10 = Group("amqp10", 3, [
    _amqp10("small", "16 bytes, sent and delivered settled", "--size 16"),
    _amqp10("accepted", "16 bytes; 1,000 unsettled, each accepted",
            "--size 16 --confirm 1000 --ack each"),
    _amqp10("durable", "1 KiB, durable; 1,000 unsettled, each accepted",
            "--size 1024 --persistent --confirm 1000 --ack each"),
    _amqp10("properties", "The same, each with an id and properties of its own", _RELIABLE),
    _amqp10("quorum", "The same through a quorum queue, on one node", f"{_RELIABLE} --quorum"),
])

_stomp, _mqtt = partial(partial, stomp_flows.flow), partial(partial, mqtt_flows.flow)
_receipts = partial(_stomp, headers=stomp_flows.PERSISTENT, batch=100, window=1000)
_qos_1 = partial(_mqtt, qos=1, batch=100, window=1000)

PROTOCOLS = Group("protocols", 1, protocols=("stomp", "mqtt"), workloads=[
    Flow("stomp-transient", "Transient", _stomp()),
    Flow("stomp-headers", "With headers that change", _stomp(headers=stomp_flows.VARIED)),
    Flow("stomp-topic", "To 10 subscribers, counting publishes",
         _stomp(topic_subscribers=10, window=2000)),
    Flow("stomp-reliable", "Persistent, with receipts, acked in batches", _receipts(ack=b"client")),
    Flow("stomp-each-acked", "The same, each acked", _receipts(ack=b"client-individual")),
    Flow("stomp-one-by-one", "Waiting for each receipt",
         _receipts(ack=b"client", batch=1, window=1)),
    Flow("mqtt-qos-0", "QoS 0", _mqtt()),
    Flow("mqtt-topics", "QoS 0, 1,000 topics", _mqtt(topics=1000)),
    Flow("mqtt-to-10", "QoS 0 to 10 subscribers, counting publishes",
         _mqtt(subscribers=10, window=2000)),
    Flow("mqtt-qos-1", "QoS 1", _qos_1()),
    Flow("mqtt-lasting", "QoS 1 to a persistent session", _qos_1(clean=False)),
    Flow("mqtt-one-by-one", "The same, waiting for each PUBACK",
         _qos_1(clean=False, batch=1, window=1)),
])

def _streamed(name, what, options, **more):
    return Perf(name, what, f"{_STREAM_PROTOCOL} {options}", **more)

_AS_STREAM = "--queue-argument x-queue-type=stream"

STREAMS = Group("streams", 3, protocols=("stream",), workloads=[
    _streamed("stream-small", "The stream protocol; 16 bytes, 100 to a frame, confirmed and read",
              "--size 16 --in-flight 100000"),
    _streamed("stream-1k", "The same with 1 KiB", "--size 1024"),
    _streamed("stream-one-by-one", "16 bytes, waiting for each confirm", "--size 16 --confirm 1"),
    Perf("stream-amqp", "AMQP 0-9-1; 16 bytes, 1,000 unconfirmed, every 100th acked",
         f"--size 16 --confirm 1000 --ack 100 {_AS_STREAM}"),
    _streamed("stream-replay", "Reading 5 million messages of 100 bytes from the first",
              "--size 100 --count 5000000 --replay", rounds_max=1),
    _streamed("stream-readers", "1,000 consumers of one stream, counting deliveries",
              "--size 16 --consumers 1000", rounds_max=1),
    _streamed("stream-latency", "A steady 10,000 a second", "--size 100 --rate 10000"),
    _streamed("stream-behind", "The same, while another consumer replays 2 million messages",
              "--size 100 --rate 10000 --behind 2000000", rounds_max=1),
])
# fmt: on

GROUPS = [STANDARD, GENERAL, SCALE, FEATURES, CLUSTER, AMQP10, PROTOCOLS, STREAMS]
