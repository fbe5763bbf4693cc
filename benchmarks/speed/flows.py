"""The load for STOMP and MQTT, which `leveret perf` does not speak."""

import selectors
import socket
import time
from contextlib import closing, suppress

from leveret.cli.perf.meter import BrokerGauge

_SILENCE_SECONDS = 60
_READ_BYTES = 1 << 18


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


def measure(flow, pid, warmup_seconds, seconds):
    """With the names that `leveret perf --json` gives the same figures."""
    gauge = BrokerGauge(pid)
    with closing(flow):
        flow.run(warmup_seconds)
        gauge.read()
        broker_cpu, own_cpu, began = gauge.cpu_s, time.process_time(), time.monotonic()
        count = flow.run(seconds)
        elapsed = time.monotonic() - began
        gauge.read()
        return {
            "rate": count / elapsed,
            "broker_cpu_us": (gauge.cpu_s - broker_cpu) / count * 1e6,
            "tool_cpu_share": (time.process_time() - own_cpu) / elapsed,
        }
