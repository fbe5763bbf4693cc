"""One node, through all its lives, and what it has promised of its copies."""

from functools import partial

from pika import spec

from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.replication.protocol.messages import Operations
from leveret.cluster.replication.serving import Serving
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.storage.layout import BODIES, SEGMENTS
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.errors import Crash, require
from tests.storage.simulation.host import SimulatedHost
from tests.storage.simulation.node import Node
from tests.storage.simulation.queues import HOUR_MS, KINDS
from tests.storage.simulation.replicated.contents import (
    check_all_ready,
    check_weights,
    contents_of,
    read_body,
)
from tests.storage.simulation.replicated.users import Users


class _SharedHost(SimulatedHost):
    """Its events take their turns with those of the other nodes, and end with its process."""

    def __init__(self, member, loop, clock, thread_delay_ms):
        self._member, self._loop, self._life = member, loop, member.lives
        super().__init__(clock, thread_delay_ms)

    def _call_at(self, when_ms, call):
        self._loop.call_later(when_ms - self._clock.ms, partial(self._run, call))

    def _run(self, call):
        if self._member.lives == self._life:
            self._member.act(call)


class Member:
    def __init__(self, world, name):
        self._world, self._random = world, world.random
        self.name = name
        self.disk = SimulatedDisk(world.clock, world.random)
        self.lives = 0
        self.node = self.traffic = self.serving = self.users = None
        self.copies = {}
        self._fates = {}  # By copy: each index and contents that a crash may leave, in order.
        self._synced_fences = {}
        self._syncs_asked = self._syncs_told = 0

    def __repr__(self):
        return self.name

    @property
    def queue(self):
        return self.node.vhost.queues[self._world.kind.name]

    def start(self):
        world = self._world
        self.node = Node(
            world.clock,
            self.disk,
            world.limits,
            self._random,
            partial(self._random.choice, [0.05, 0.05, 1, 8]),
            make_host=partial(_SharedHost, self, world.loop),
            prepare=self._join,
        )
        self.users = Users(self.node, world.kind, self._random, world.numbers)
        if not self.lives:
            self._declare()
        self.serving = Serving(self.traffic, self.queue)
        records = self.node.broker.replica_records.get(self.queue.id, [])
        self.copies = {record.id: StoredReplica(self.node.broker, record) for record in records}
        for copy_id, fence in self._synced_fences.items():
            require(copy_id in self.copies, "a synced copy is gone")
            require(self.copies[copy_id].fence >= fence, "a synced fence has fallen")
        for copy in list(self.copies.values()):
            self._check_recovered(copy)

    def act(self, call):
        try:
            self.node.host.scheduler.read_clock()
            call()
        except Crash:
            self.die()

    def die(self):
        self.lives += 1
        self.node = self.users = None
        self._syncs_told = self._syncs_asked
        self._random.choice([self.disk.cut_power, self.disk.cut_power, self.disk.end_process])()
        self._world.note_death(self)

    def create_copy(self, backlog_id=0):
        queue = self.queue
        copy = StoredReplica.create(self.node.broker, queue.id, queue.vhost.record.id, backlog_id)
        self.copies[copy.id], self._fates[copy.id] = copy, []
        self.note_change(copy)
        return copy

    def discard(self, copy):
        del self.copies[copy.id], self._fates[copy.id]
        self._synced_fences.pop(copy.id, None)
        copy.discard()

    def note_change(self, copy):
        contents = contents_of(copy.backlog, self.disk)
        self._fates[copy.id].append((copy.index, contents))
        store, reached = self.node.store, self._world.reached
        reached["body files"] |= bool(store.bodies.files)
        reached["checkpoints"] |= not store.checkpointer.running.done
        reached["compaction"] |= store.checkpointer.frees_files()
        return contents

    def check_untouched(self, copy):
        """Only its leader may change a copy. Returns what it holds."""
        now = copy.index, contents_of(copy.backlog, self.disk)
        require(now == self._fates[copy.id][-1], "a copy has changed by itself", self)
        check_weights(copy.backlog)
        return now[1]

    def sync(self, copy, done):
        def on_synced():
            self._syncs_told = max(self._syncs_told, number)
            if copy.id in self._fates:
                fates = self._fates[copy.id]
                places = [place for place, each in enumerate(fates) if each is fate]
                require(places, "syncs were reported out of order")
                del fates[: places[0]]
                self._synced_fences[copy.id] = fence
            done()

        fate, fence = self._fates[copy.id][-1], copy.fence
        number = self._syncs_asked = self._syncs_asked + 1
        copy.sync(on_synced)

    def serve(self, copy, epoch):
        was_open = self.queue.remote is None
        self.serving.begin(copy.backlog, epoch)
        if not was_open and copy.index == self._fates[copy.id][-1][0]:  # No held publish came.
            check_all_ready(copy.backlog, contents_of(copy.backlog, self.disk))

    def pack(self, operations):
        files = self.node.store.bodies.files
        return operations.data, {id: read_body(self.disk, files[id]) for id in operations.files}

    def unpack(self, packed, use):
        bodies, files = self.node.store.bodies, {}
        for file_id, body in packed[1].items():
            writer = bodies.create(len(body))
            writer.write(body)
            files[file_id] = writer.file
        use(Operations(packed[0], {there: file.id for there, file in files.items()}))
        for file in files.values():
            bodies.release(file)

    def delete_everything(self):
        self.users.leave()
        for queue in list(self.node.vhost.queues.values()):
            self.node.vhost.delete_queue(queue)
        for copy in list(self.copies.values()):
            self.discard(copy)

    def check_nothing_is_left(self):
        store = self.node.store
        require(not store.memory.used, "memory has leaked", store.memory.used)
        require(not store.resources.uncommitted_bytes, "bytes count as uncommitted for ever")
        require(not store.bodies.files and not store.segment_files.count, "a file is held for ever")
        require(not self.disk.sizes(BODIES) and not self.disk.sizes(SEGMENTS), "a file is left")
        require(self._syncs_told == self._syncs_asked, "a sync was never reported")

    def _join(self, broker):
        self.traffic = Forwarding(broker)
        self.traffic.limits.leader_timeout_ms = HOUR_MS

    def _declare(self):
        client = self.node.connect()
        channel = client.open_channel()
        for kind in (self._world.kind, KINDS["dead"], KINDS["narrow"]):
            channel.call(kind.declaration())
        channel.call(spec.Channel.Close(200, "", 0, 0))
        client.transmit()
        self._world.loop.run_until(channel.is_answered, "the queues to be declared")
        self.node.disconnect(client)

    def _check_recovered(self, copy):
        require(not copy.is_retired, "a crash has retired a copy", copy.backlog.damage)
        if copy.id not in self._fates:  # The crash has undone its discarding.
            del self.copies[copy.id]
            copy.discard()
            return
        found = copy.index, contents_of(copy.backlog, self.disk)
        fates = self._fates[copy.id]
        require(found in fates, "a crash has left half a change, or lost a synced one", self)
        self._world.reached["lost changes"] += found != fates[-1]
        self._fates[copy.id] = [found]
