"""QoS 1 and 2 between persistent sessions, while connections drop and the power fails."""

from collections import deque
from random import Random

import pytest

from leveret.storage.limits import StorageLimits
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.manual import open_link, serve
from tests.protocols.mqtt.packets import (
    CONNACK,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    SUBACK,
    V311,
)
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.host import Clock
from tests.storage.simulation.node import Node

pytestmark = pytest.mark.leveret_only

LIMITS = StorageLimits(reserve_bytes=1024, checkpoint_bytes=8000, message_memory_bytes=4000)
COUNT = 60


class Device:
    """A client that follows the specification and keeps its state, but loses packets in transit."""

    def __init__(self, name):
        self._name = name
        self._link = None
        self.unsent = deque()

    def connect(self, state):
        self._link = open_link(state)
        self.unsent = deque([packets.connect(V311, self._name, clean=False)])

    def drop(self):
        self._link.connection.lost()

    def step(self, random):
        for _ in range(random.randrange(4)):
            if self.unsent and self._link.reading:
                self._link.connection.feed(self.unsent.popleft())
        for _ in range(random.randrange(4)):
            if packet := packets.take(V311, self._link.output):
                self.take(packet)
        assert not self._link.closed


class Sender(Device):
    def __init__(self, qos):
        super().__init__("sender")
        self._qos = qos
        self._payloads = deque(range(COUNT))
        self._repeats = {}  # By id: the packet to send again after a reconnect.

    def is_done(self):
        return not self._payloads and not self._repeats

    def take(self, packet):
        if packet.kind == CONNACK:
            self.unsent.extend(self._repeats.values())
        else:
            del self._repeats[packet.packet_id]
        if packet.kind == PUBREC:
            self._repeats[packet.packet_id] = packets.ack(PUBREL, packet.packet_id)
            self.unsent.append(self._repeats[packet.packet_id])
        for packet_id in range(1, 5):  # So few that each is soon used again.
            if packet_id not in self._repeats and self._payloads:
                message = V311, "t", b"%d" % self._payloads.popleft(), self._qos, packet_id
                self.unsent.append(packets.publish(*message))
                self._repeats[packet_id] = packets.publish(*message, dup=True)


class Receiver(Device):
    def __init__(self):
        super().__init__("receiver")
        self.is_subscribed = False
        self.numbers = []
        self._unreleased = set()

    def take(self, packet):
        if packet.kind == CONNACK and self.is_subscribed:
            assert packet.session_present
        elif packet.kind == CONNACK:
            self.unsent.append(packets.subscribe(V311, {"t": 2}))
        elif packet.kind == SUBACK:
            self.is_subscribed = True
        elif packet.kind == PUBLISH:
            if packet.packet_id not in self._unreleased:
                self.numbers.append(int(packet.payload))
            if packet.qos == 2:
                self._unreleased.add(packet.packet_id)
            self.unsent.append(packets.ack(PUBREC if packet.qos == 2 else PUBACK, packet.packet_id))
        else:
            self._unreleased.discard(packet.packet_id)
            self.unsent.append(packets.ack(PUBCOMP, packet.packet_id))


def received_in_a_storm(seed, qos):
    random, clock = Random(seed), Clock()
    disk = SimulatedDisk(clock, random)
    disk.sync_ms = lambda: random.choice([0.1, 2, 8])
    sender, receiver, node = Sender(qos), Receiver(), None
    for step in range(20_000):
        is_stormy = step < 600 and not sender.is_done()
        if node is None or (is_stormy and random.random() < 0.03):
            disk.cut_power()
            node = Node(clock, disk, LIMITS, random)
            state = serve(node.broker)
            for device in (sender, receiver):
                device.connect(state)
        for device in (sender, receiver) if receiver.is_subscribed else (receiver,):
            if is_stormy and random.random() < 0.02:
                device.drop()
                device.connect(state)
            device.step(random)
        node.host.run_for(1)
        queues = node.vhost.queues.values()
        if sender.is_done() and not any(queue.ready() or queue.unacked for queue in queues):
            return receiver.numbers
    raise AssertionError(f"only {receiver.numbers} arrived")


@pytest.mark.parametrize("seed", range(12))
def test_qos_2_arrives_exactly_once_and_in_order(seed):
    assert received_in_a_storm(seed, 2) == list(range(COUNT))


@pytest.mark.parametrize("seed", range(6))
def test_qos_1_arrives_at_least_once_and_first_in_order(seed):
    assert list(dict.fromkeys(received_in_a_storm(seed, 1))) == list(range(COUNT))
