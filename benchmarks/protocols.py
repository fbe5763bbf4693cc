"""Compare Leveret with a running RabbitMQ over STOMP or MQTT, one after the other.

`benchmarks/PROTOCOL_flows.py` has `WORKLOADS`: by name, functions from a port to a `Flow`.
"""

import argparse
import importlib
import selectors
import socket
import statistics
import tempfile
import time
from collections import namedtuple
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.process import BrokerProcess

_SILENCE_SECONDS = 60
_READ_BYTES = 1 << 18

# Per message published. `client_load` is the share of one core that the client took.
Result = namedtuple("Result", "rate cpu_us client_load")


def dial(port):
    connected = socket.create_connection(("127.0.0.1", port), _SILENCE_SECONDS)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connected


class Peer:
    """A connection that is ready for the flow. It should count what it reads, not parse it."""

    def __init__(self, connected):
        self.socket = connected
        self.count = 0  # Messages that it has been sent, or has had confirmed.
        self.unsent = bytearray()

    def take(self, data):
        """Advance `count`, and add any answer to `unsent`."""
        raise NotImplementedError


class Flow:
    """One publisher, and consumers that each get every message.

    `next_batch()` gives the bytes of `batch` messages. At most `window` are on their way, which
    with `confirmed` includes the way back to the publisher.
    """

    def __init__(self, publisher, consumers, next_batch, batch, window, confirmed):
        self._publisher, self._next_batch = publisher, next_batch
        self._batch, self._window = batch, window
        self._peers = [publisher, *consumers]
        self._counting = self._peers if confirmed else consumers
        self._sent = 0
        self._selector = selectors.DefaultSelector()
        for peer in self._peers:
            peer.socket.setblocking(False)
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)

    def run(self, seconds):
        """Publish for that long, wait until all has arrived, and return how many that was."""
        before, stop = self._sent, time.monotonic() + seconds
        while True:
            arrived = min(peer.count for peer in self._counting)
            if time.monotonic() < stop:
                while self._sent + self._batch - arrived <= self._window:
                    self._publisher.unsent += self._next_batch()
                    self._sent += self._batch
            elif arrived >= self._sent:
                assert {peer.count for peer in self._counting} == {self._sent}, "too many arrived"
                return self._sent - before
            self._exchange()

    def close(self):
        self._selector.close()
        for peer in self._peers:
            peer.socket.settimeout(_SILENCE_SECONDS)
            peer.socket.sendall(peer.unsent)
            peer.socket.close()

    def _exchange(self):
        for peer in self._peers:
            if peer.unsent:
                self._write(peer)
        ready = self._selector.select(_SILENCE_SECONDS)
        assert ready, "the broker has stopped answering"
        for key, events in ready:
            if events & selectors.EVENT_READ:
                data = key.data.socket.recv(_READ_BYTES)
                assert data, "the broker hung up"
                key.data.take(data)

    def _write(self, peer):
        with suppress(BlockingIOError):
            del peer.unsent[: peer.socket.send(peer.unsent)]
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.unsent else 0)
        self._selector.modify(peer.socket, events, peer)


def measure(workload, port, process, seconds):
    with closing(workload(port)) as flow:
        flow.run(seconds / 5)
        cpu, client_cpu, began = _cpu_seconds(process), time.process_time(), time.monotonic()
        count = flow.run(seconds)
        elapsed = time.monotonic() - began
        cpu_us = (_cpu_seconds(process) - cpu) / count * 1e6
        return Result(count / elapsed, cpu_us, (time.process_time() - client_cpu) / elapsed)


def _cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def _listening_on(port):
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port and each.pid:
            return each.pid
    raise SystemExit(f"No process that this user can see listens on {port}. Try --rabbitmq-pid.")


def _compare(workload, brokers, options):
    """The brokers take turns, so that a change in the machine's load meets both."""
    rounds = [
        [measure(workload, *broker, options.seconds) for broker in brokers]
        for _ in range(options.rounds)
    ]
    return [
        Result(*map(statistics.median, zip(*results, strict=True)))
        for results in zip(*rounds, strict=True)
    ]


def _row(name, results):
    cells = [f"{r.rate:,.0f} msg/s, {r.cpu_us:.2f} µs, {r.client_load:.0%}" for r in results]
    if len(results) == 2:
        ours, theirs = results
        cells += [f"{ours.rate / theirs.rate:.1f}x", f"{theirs.cpu_us / ours.cpu_us:.1f}x"]
    return f"| {' | '.join([name, *cells])} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocols", description=__doc__)
    parser.add_argument("protocol", choices=["stomp", "mqtt"])
    parser.add_argument("workloads", nargs="*", help="default: all")
    parser.add_argument("--rabbitmq-port", type=int, help="for this protocol, on 127.0.0.1")
    parser.add_argument("--rabbitmq-pid", type=int, help="default: whoever listens on that port")
    parser.add_argument("--seconds", type=float, default=5, help="of each run (default: 5)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (default: 3)")
    options = parser.parse_intermixed_args()
    workloads = importlib.import_module(f"benchmarks.{options.protocol}_flows").WORKLOADS
    if not set(options.workloads) <= set(workloads):
        parser.error(f"the workloads are {', '.join(workloads)}")
    columns, others = ["Workload", "Leveret"], []
    if port := options.rabbitmq_port:
        columns += ["RabbitMQ", "Rate", "Less CPU"]
        others.append((port, psutil.Process(options.rabbitmq_pid or _listening_on(port))))
    print("For each broker: its rate, its CPU time per message, and the client's use of a core.\n")
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess(Path(folder, "data"), **{f"{options.protocol}_port": 0}) as leveret,
    ):
        ours = urlsplit(leveret.listener(options.protocol)).port, psutil.Process(leveret.pid)
        for name in options.workloads or workloads:
            print(_row(name, _compare(workloads[name], [ours, *others], options)), flush=True)


if __name__ == "__main__":
    main()
