"""A node: a machine and its disk, which outlive the broker processes that run on them."""

import asyncio
from functools import partial

from tests.cluster.simulation.history import LABEL, Disruption
from tests.cluster.simulation.machines.history_copy import history_copy
from tests.cluster.simulation.machines.process import (
    Process,
    is_refusal_to_join,
    is_storage_failure,
)
from tests.cluster.simulation.machines.streams import StreamAccess
from tests.storage.simulation.disk import SimulatedDisk

_RESTART_SECONDS = 0.3
# The zones of nodes a, b and c. Two that share one make a policy's two mirrors move.
_ZONE_LAYOUTS = [("", "", "")] * 3 + ["xxy", "xyx", "yxx", "xyz", ("x", "x", "")]


class Node:
    """A machine with its disk, and the broker that runs on it, if one does."""

    def __init__(self, world, name):
        self.name = name
        self.world = world
        self.random = world.random_for(f"node {name}")
        self.machine = world.network.add_machine(name)
        self.zone = world.random_for("zones").choice(_ZONE_LAYOUTS)["abc".index(name)]
        self.clock_ahead = 0  # By how many seconds its time of day is ahead.
        self.is_told_of_restore = False  # The setting `etcd_restored`, for its next start.
        self.must_rebuild = False  # Whether to run `leveret rebuild-etcd` before its next start.
        self.lock = asyncio.Lock()  # Held by the fault that stops or freezes it.
        self.written_at = {}  # When the disk first got each message, by its number.
        self.sync_seconds = self.random.choice([0.0001, 0.001, 0.004])
        self.disk = Disk(self)
        self.boots = 0
        self._process = None

    def __repr__(self):
        return f"node {self.name}"

    @property
    def is_serving(self):
        return self._process is not None and self._process.is_serving()

    @property
    def is_linked_with_all(self):
        return self.is_serving and self._process.is_linked_with_all()

    def start(self):
        if not self.machine.has_power:
            self.machine.has_power = True
            self.world.network.retransmit()
        self._process = Process(self)
        self.world.processes.append(self._process)

    def kill(self):
        """End the process at once. What it has written stays in the page cache."""
        process, self._process = self._process, None
        if process is not None:
            self.world.record_disruption(Disruption.NODE_DOWN, nodes=(self.name,))
            process.kill()
            self.machine.end_process()
            self.disk.end_process()

    def cut_power(self):
        self.machine.has_power = False
        self.boots += 1
        self.kill()
        self.disk.cut_power()

    def replace_disk(self):
        self.disk = Disk(self)

    def copy_disk(self):
        """Return a disk with all that this node's seems to hold, as a backup does."""
        disk = Disk(self)
        disk._folders = self.disk.copy(disk, self.random)._folders
        return disk

    def has_replica(self, name):
        broker = self._process.broker
        return broker.vhosts["/"].queues[name].id in broker.replica_records

    async def stop(self):
        """Stop as on SIGTERM."""
        if self._process is not None and self._process.has_joined:
            await self._process.run(self._process.stop)
        self.kill()

    def freeze(self):
        if self._process is not None:
            self._process.loop.freeze()

    def thaw(self):
        if self._process is not None and self._process.loop.is_frozen:
            self._process.loop.thaw(self.random)

    async def drain(self):
        """Hand over all queues that this node leads, and then be willing to lead again."""
        if self.is_serving:
            await self._process.run(self._process.drain)

    async def forget(self, other):
        """Try to remove another node from the cluster."""
        if self.is_serving:
            await self._process.run(partial(self._process.forget, other.name))

    async def force_promote(self, name, leader):
        await self._process.run(partial(self._process.force_promote, name, leader.name))

    async def relocate(self, name, node):
        """Ask to move a queue to a node, or with None to convert it. Return the answer, if any."""
        if self.is_serving:
            return await self._process.run(partial(self._process.relocate, name, node))
        return None

    async def set_policy(self, pattern, definition, is_operator=False):
        """Try to set the one policy of its kind, which may fail or take effect only later."""
        if self.is_serving:
            set_policy = partial(self._process.set_policy, pattern, definition, is_operator)
            await self._process.run(set_policy)

    async def set_paused(self, queue, is_paused):
        """Pause or resume a queue. Return True if that is certain, or the queue is gone."""
        if self.is_serving:
            return await self._process.run(partial(self._process.set_paused, queue, is_paused))
        return None

    async def limit_vhost(self, **limits):
        """Try to set limits of the virtual host, by the fields of its record."""
        if self.is_serving:
            await self._process.run(partial(self._process.limit_vhost, limits))

    async def move(self, source, destination, count):
        """Return how many messages moved and what stopped the rest, or None without an answer."""
        if self.is_serving:
            return await self._process.run(partial(self._process.move, source, destination, count))
        return None

    def history_of(self, name):
        return history_copy(self._process.broker, name) if self.is_serving else None

    async def select(self, source, destination, keys):
        """Move the matches or, with no destination, remove them. It answers as `move` does."""
        if self.is_serving:
            return await self._process.run(partial(self._process.select, source, destination, keys))
        return None

    def stream(self, name):
        return StreamAccess(self._process, name)

    def accept_client(self, socket, protocol="amqp"):
        if self._process is not None and self._process.has_joined:
            self._process.accept_client(socket, protocol)
        else:
            socket.close()

    def message_memory_bytes(self):
        return self._process.message_memory_bytes() if self.is_serving else 0

    def on_exit(self, process, error):
        """Start again after an exit that the manual describes, as a service manager would."""
        if process is not self._process:
            return
        kinds = [fault.kind for fault in self.world.history.faults]
        has_cause = any(
            kind.startswith(("store_full", "store_rollback", "store_lost")) for kind in kinds
        )
        is_refused = is_refusal_to_join(error) and has_cause
        has_no_room = is_storage_failure(error) and self.disk.is_full_at_start()
        if not is_refused and not has_no_room:
            self.world.fail(error)
            return
        self.world.trace(self.name, f"exits: {error}")
        self.world.reached["exits that the manual describes"] += 1
        self.kill()
        self.world.spawn(self._restart())

    async def _restart(self):
        await asyncio.sleep(_RESTART_SECONDS)
        async with self.lock:
            if self._process is None:
                self.start()


class Disk(SimulatedDisk):
    """The disk of the storage simulation. It also notes when each message first reaches it."""

    def __init__(self, node):
        super().__init__(self, node.random)
        self._node = node
        self.sync_ms = lambda: node.sync_seconds * 1000
        self.job_ms = None  # While a thread works, for how long syncs have blocked it.

    def is_full_at_start(self):
        return self.recovering and self.room_bytes is not None

    def block(self, duration_ms):
        if self.job_ms is not None:
            self.job_ms += duration_ms

    def time(self, work):
        """Do a thread's work, and return how many seconds it would have taken."""
        self.job_ms = 0.0
        work()
        seconds, self.job_ms = self.job_ms / 1000, None
        return seconds

    def open(self, name, create=False):
        return _WatchedFile(super().open(name, create), self._node)


class _WatchedFile:
    """A file that looks for messages in all that is written to it."""

    def __init__(self, file, node):
        self._file = file
        self._node = node

    def __getattr__(self, name):
        return getattr(self._file, name)

    def write(self, offset, data):
        self._file.write(offset, data)
        for number in LABEL.findall(data):
            self._node.written_at.setdefault(int(number), self._node.world.clock.now)
