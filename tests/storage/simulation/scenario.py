"""The simulated broker under a script, for tests that stage one situation."""

from random import Random

from pika import spec

from leveret.storage.limits import StorageLimits
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.drain import drain
from tests.storage.simulation.host import Clock
from tests.storage.simulation.node import Node
from tests.storage.simulation.queues import KINDS

LIMITS = StorageLimits(
    reserve_bytes=1024,
    checkpoint_bytes=20_000,
    unpadded_bytes=4000,
    inline_body_bytes_max=1000,
    catch_up_read_bytes=1000,
)
LARGE_BODY = bytes(2 * LIMITS.inline_body_bytes_max)


class Scenario:
    def __init__(self, seed=0):
        self._random = Random(seed)
        self.clock = Clock()
        self.disk = SimulatedDisk(self.clock, self._random)

    def start(self, *queues, **options):
        self.node = Node(self.clock, self.disk, LIMITS, self._random, **options)
        self._client = self.node.connect()
        self.deliveries = []
        self.channel = self.open_channel()
        self.channel.select_confirms()
        for name in queues:
            self.call(KINDS[name].declaration())
        return self

    def open_channel(self):
        channel = self._client.open_channel()
        channel.on_delivery = self.deliveries.append
        return channel

    def call(self, method):
        self.channel.call(method)
        self.node.run_until(self.channel.is_answered, method.NAME)

    def send(self, channel, queue, body=b"", persistent=True, exchange="", headers=None):
        """Publish without waiting. Return a list that will hold the confirm."""
        confirms = []
        properties = spec.BasicProperties(delivery_mode=2 if persistent else 1, headers=headers)
        channel.publish(exchange, queue, properties, body, confirms.append)
        self.node.transmit()
        return confirms

    def publish(self, queue, body=b"", **options):
        confirms = self.send(self.channel, queue, body, **options)
        self.node.run_until(lambda: confirms, "a confirm")

    def checkpoint(self):
        """Run a checkpoint, which also pages out every stored message."""
        ended = self.node.store.checkpointer.start()
        self.node.run_until(lambda: ended.done, "a checkpoint")

    def wait(self, duration_ms):
        self.node.transmit()
        self.node.host.run_for(duration_ms)

    def ms_until(self, done):
        began_ms = self.clock.ms
        self.node.run_until(done, "the end of what is timed")
        return self.clock.ms - began_ms

    def survivors_of_power_cut(self):
        self.disk.cut_power()
        return drain(self.start().node)
