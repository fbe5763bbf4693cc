"""MQTT 3.1.1 workloads.

All packets to one client have the same size, so it counts bytes and copies ids with slices.
"""

import itertools
import socket
import uuid

from benchmarks.speed.flows import Flow, Peer, dial
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBACK, V311

BODY = b"x" * 256
_ACK = packets.ack(PUBACK, 1)


class Client(Peer):
    def __init__(self, port, name, clean=True, packet=_ACK):
        super().__init__(dial(port))
        self._size, self._first_byte = len(packet), packet[:1]
        self._cut = b""
        opening = packets.connect(V311, name, clean, user="guest", password="guest")
        assert self.request(opening, 4)[-1] == 0, "the login was refused"

    def request(self, packet, answer_bytes):
        self.socket.sendall(packet)
        self.socket.settimeout(None)
        return self.socket.recv(answer_bytes, socket.MSG_WAITALL)

    def take(self, data):
        """Returns the packets that are now whole."""
        data = self._cut + data
        count = len(data) // self._size
        end = count * self._size
        assert data[: end : self._size] == self._first_byte * count, "an unexpected packet came"
        self._cut = data[end:]
        self.count += count
        return data, count


class Subscriber(Client):
    def __init__(self, port, name, topic, qos, clean):
        expected = packets.publish(V311, topic, BODY, qos)
        super().__init__(port, name, clean, expected)
        self._id_at = len(expected) - len(BODY) - 2 if qos else None
        topic_filter = topic.rpartition("/")[0] + "/+"
        assert self.request(packets.subscribe(V311, {topic_filter: qos}), 5)[-1] == qos

    def take(self, data):
        data, count = super().take(data)
        if self._id_at is not None:
            acks, end = bytearray(_ACK * count), count * self._size
            for offset in (0, 1):
                acks[2 + offset :: 4] = data[self._id_at + offset : end : self._size]
            self.unsent += acks


def flow(port, qos=0, subscribers=1, topics=1, clean=True, batch=500, window=10_000):
    root = uuid.uuid4().hex[:8]
    names = [f"{root}/sensors/{number:04}" for number in range(topics)]
    consumers = [Subscriber(port, f"{root}-{n}", names[0], qos, clean) for n in range(subscribers)]
    # An id comes round again only after its answer, since the window is smaller.
    sent = [packets.publish(V311, names[n % topics], BODY, qos, n + 1) for n in range(2 * window)]
    batches = [b"".join(sent[at : at + batch]) for at in range(0, len(sent), batch)]
    next_batch = itertools.cycle(batches).__next__
    return Flow(Client(port, root), consumers, next_batch, batch, window, qos > 0)
