"""What a fan-out puts on the link, and into a follower's memory, on two simulated nodes."""

import os
from dataclasses import replace
from functools import partial

import pytest

from leveret.cluster.replica_group import EPOCH_GAP
from leveret.cluster.replication.link import ReplicationLink
from leveret.cluster.replication.protocol.messages import Ack, AppendEntry
from leveret.cluster.replication.queue_replica import QueueReplica
from leveret.message.message import Message, make_address
from leveret.runtime.scheduler import NEVER
from tests.cluster.pair import USUAL_LIMITS, link, two_nodes
from tests.storage.simulation.replicated.contents import contents_of

pytestmark = pytest.mark.leveret_only

QUEUES = range(1, 41)
SIZE = 20_000
ACK = Ack(1, 1, 1, 1)


class FanOut:
    """A leader and a follower of many queues, joined by one replication link."""

    def __init__(self, **limits):
        self.leader, self.follower = two_nodes(replace(USUAL_LIMITS, **limits))
        self.host = self.leader.host
        self.led, self.replicas = (
            {number: QueueReplica.create(node.broker, number, 0) for number in QUEUES}
            for node in (self.leader, self.follower)
        )
        self.events, self.memory_used = [], 0
        ends = [partial(self._connect, node) for node in (self.leader, self.follower)]
        self.pipe, _ = link(self.host, *ends)
        for number, replica in self.led.items():
            replica.begin_epoch(EPOCH_GAP, partial(self._ship, number))
        self.host.run_for(10)
        self.events.clear()

    def publish(self, *messages):
        for message in messages:
            for replica in self.led.values():
                replica.backlog.subqueue(0).push(message, NEVER, durable=True, deliveries=0)

    def large(self):
        writer, message = self.leader.store.bodies.create(SIZE), inline(0)
        writer.write(os.urandom(SIZE))
        message.file = writer.file
        return message

    def assert_replicas_are_equal(self, count):
        self.host.run_for(1000)
        for number in QUEUES:
            wanted = contents_of(self.led[number].backlog, self.leader.disk)
            assert len(wanted) == count
            assert contents_of(self.replicas[number].backlog, self.follower.disk) == wanted

    def _connect(self, node, pipe):
        return ReplicationLink(node.broker, pipe, self._receive, lambda: None)

    def _ship(self, number, index, operations):
        self.pipe.sender.send(number, AppendEntry(1, 1, 0, index, 0, operations), None)

    def _receive(self, number, message):
        self.events.append(type(message))
        if isinstance(message, AppendEntry):
            self.replicas[number].append(message.index, message.operations)
            self.memory_used = max(self.memory_used, self.follower.store.memory.used)


def inline(size=SIZE):
    return Message(make_address("", ""), bytes(2), os.urandom(size))


def test_a_message_crosses_a_few_times_and_a_body_file_once():
    scene = FanOut()

    scene.publish(inline(), inline(10), scene.large(), inline())

    scene.assert_replicas_are_equal(4)
    assert scene.pipe.written_bytes < 8 * SIZE
    (file,) = scene.follower.store.bodies.files.values()
    assert file.references == len(QUEUES)


def test_a_follower_stores_at_the_pace_of_its_disk_and_still_hears_acks():
    scene = FanOut(message_memory_bytes=4 * SIZE)

    scene.publish(inline(), scene.large())
    scene.host.run_until(lambda: scene.events, "the first entry")
    scene.pipe.sender.send(1, ACK, None)
    scene.host.run_until(lambda: Ack in scene.events, "the ack")

    assert len(scene.events) < len(QUEUES) // 2
    scene.assert_replicas_are_equal(2)
    assert scene.memory_used < 12 * SIZE
    (file,) = scene.follower.store.bodies.files.values()
    assert file.references == len(QUEUES)
