"""Two simulated brokers on one clock, and a link between them that a test can stop."""

from random import Random

from leveret.storage.limits import StorageLimits
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.host import Clock, SimulatedHost
from tests.storage.simulation.node import Node

USUAL_LIMITS = StorageLimits(reserve_bytes=1024)


def two_nodes(limits=USUAL_LIMITS, **options):
    clock, random = Clock(), Random(0)
    host = SimulatedHost(clock, lambda: 0.05)
    disks = [SimulatedDisk(clock, random) for _ in range(2)]
    return [
        Node(clock, disk, limits, random, make_host=lambda *_: host, **options) for disk in disks
    ]


class Pipe:
    """One direction of a link. Set `sender` and `receiver` to its two ends."""

    def __init__(self, host):
        self._host = host
        self.sender = self.receiver = None
        self.is_stopped = False
        self.written_bytes = self.largest_write = 0
        self._waiting = []

    def write(self, parts):
        self.written_bytes += sum(map(len, parts))
        self.largest_write = max(self.largest_write, sum(map(len, parts)))
        self._waiting += parts
        if self.is_stopped:
            return sum(map(len, self._waiting))
        self._host.call_later(0, self._deliver)
        return 0

    def set_reading(self, reading):
        pass

    def resume(self):
        self.is_stopped = False
        self._deliver()
        self.sender.drained()

    def _deliver(self):
        parts, self._waiting = self._waiting, []
        for part in parts:
            self.receiver.feed(bytes(part))


def link(host, connect_first, connect_second):
    """Link two nodes, and return the pipe from the first and the pipe to it.

    Each function is given its node's outgoing pipe, and returns that node's end of the link.
    """
    there, back = Pipe(host), Pipe(host)
    there.sender = back.receiver = connect_first(there)
    back.sender = there.receiver = connect_second(back)
    return there, back
