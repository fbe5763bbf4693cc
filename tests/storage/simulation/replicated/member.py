"""One node across its restarts, and what it has promised about its replicas."""

from functools import partial

from pika import spec

from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.replication.protocol.messages import Operations
from leveret.cluster.replication.queue_replica import QueueReplica
from leveret.cluster.replication.serving import ServingSwitch
from leveret.storage.layout import BODIES, SEGMENTS
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.errors import Crash, require
from tests.storage.simulation.host import SimulatedHost
from tests.storage.simulation.node import Node
from tests.storage.simulation.queues import HOUR_MS, KINDS
from tests.storage.simulation.replicated.clients import Clients
from tests.storage.simulation.replicated.contents import (
    check_all_ready,
    check_memory,
    contents_of,
    read_body,
)


class _SharedHost(SimulatedHost):
    """A host whose events share one loop with the other nodes', and end with its process."""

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
        self.node = self.forwarding = self.serving = self.clients = None
        self.replicas = {}
        # By replica: each index and contents that a crash may leave, in order.
        self._possible_states = {}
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
        self.clients = Clients(self.node, world.kind, self._random, world.numbers)
        if not self.lives:
            self._declare()
        self.serving = ServingSwitch(self.forwarding, self.queue)
        records = self.node.broker.replica_records.get(self.queue.id, [])
        self.replicas = {record.id: QueueReplica(self.node.broker, record) for record in records}
        for replica_id, fence_epoch in self._synced_fences.items():
            require(replica_id in self.replicas, "a synced replica is gone")
            require(
                self.replicas[replica_id].fence_epoch >= fence_epoch, "a synced fence has fallen"
            )
        for replica in list(self.replicas.values()):
            self._check_recovered(replica)

    def act(self, call):
        try:
            self.node.host.scheduler.read_clock()
            call()
        except Crash:
            self.die()

    def die(self):
        self.lives += 1
        self.node = self.clients = None
        self._syncs_told = self._syncs_asked
        self._random.choice([self.disk.cut_power, self.disk.cut_power, self.disk.end_process])()
        self._world.on_death(self)

    def create_replica(self, backlog_id=0):
        queue = self.queue
        replica = QueueReplica.create(self.node.broker, queue.id, queue.vhost.record.id, backlog_id)
        self.replicas[replica.id], self._possible_states[replica.id] = replica, []
        self.record_state(replica)
        return replica

    def discard(self, replica):
        del self.replicas[replica.id], self._possible_states[replica.id]
        self._synced_fences.pop(replica.id, None)
        replica.discard()

    def record_state(self, replica):
        contents = contents_of(replica.backlog, self.disk)
        self._possible_states[replica.id].append((replica.index, contents))
        store, reached = self.node.store, self._world.reached
        reached["body files"] |= bool(store.bodies.files)
        reached["checkpoints"] |= not store.checkpointer.running.done
        reached["compaction"] |= store.checkpointer.frees_files()
        return contents

    def check_untouched(self, replica):
        """Check that only its leader has changed a replica, and return what it holds."""
        now = replica.index, contents_of(replica.backlog, self.disk)
        require(
            now == self._possible_states[replica.id][-1], "a replica has changed by itself", self
        )
        check_memory(replica.backlog)
        return now[1]

    def sync(self, replica, done):
        def on_synced():
            self._syncs_told = max(self._syncs_told, number)
            if replica.id in self._possible_states:
                states = self._possible_states[replica.id]
                indexes = [index for index, other in enumerate(states) if other is state]
                require(indexes, "syncs were reported out of order")
                del states[: indexes[0]]
                self._synced_fences[replica.id] = fence_epoch
            done()

        state, fence_epoch = self._possible_states[replica.id][-1], replica.fence_epoch
        number = self._syncs_asked = self._syncs_asked + 1
        replica.sync(on_synced)

    def serve(self, replica, epoch):
        was_open = self.queue.is_local()
        self.serving.begin(replica.backlog, epoch)
        if (
            not was_open and replica.index == self._possible_states[replica.id][-1][0]
        ):  # No held publish came.
            check_all_ready(replica.backlog, contents_of(replica.backlog, self.disk))

    def pack(self, operations):
        files = self.node.store.bodies.files
        return operations.data, {
            file_id: read_body(self.disk, files[file_id]) for file_id in operations.files
        }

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
        self.clients.leave()
        for queue in list(self.node.vhost.queues.values()):
            self.node.vhost.delete_queue(queue)
        for replica in list(self.replicas.values()):
            self.discard(replica)

    def check_nothing_is_left(self):
        store = self.node.store
        require(not store.memory.used, "memory has leaked", store.memory.used)
        require(not store.resources.uncommitted_bytes, "bytes count as uncommitted for ever")
        require(not store.bodies.files and not store.segment_files.count, "a file is held for ever")
        require(not self.disk.sizes(BODIES) and not self.disk.sizes(SEGMENTS), "a file is left")
        require(self._syncs_told == self._syncs_asked, "a sync was never reported")

    def _join(self, broker):
        self.forwarding = Forwarding(broker)
        self.forwarding.limits.leader_timeout_ms = HOUR_MS

    def _declare(self):
        client = self.node.connect()
        channel = client.open_channel()
        for kind in (self._world.kind, KINDS["dead"], KINDS["narrow"]):
            channel.call(kind.declaration())
        channel.call(spec.Channel.Close(200, "", 0, 0))
        client.transmit()
        self._world.loop.run_until(channel.is_answered, "the queues to be declared")
        self.node.disconnect(client)

    def _check_recovered(self, replica):
        require(not replica.is_damaged, "a crash has damaged a replica", replica.backlog.damage)
        if replica.id not in self._possible_states:  # The crash has undone its discarding.
            del self.replicas[replica.id]
            replica.discard()
            return
        found = replica.index, contents_of(replica.backlog, self.disk)
        states = self._possible_states[replica.id]
        require(found in states, "a crash has left half a change, or lost a synced one", self)
        self._world.reached["lost changes"] += found != states[-1]
        self._possible_states[replica.id] = [found]
