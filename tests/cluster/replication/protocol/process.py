"""One run of one node, from its start to its crash: the environment of a real `GroupMember`."""

from leveret.cluster.replication.protocol.messages import AppendEntry, SnapshotChunk, SnapshotEnd
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle
from tests.cluster.replication.protocol.oracle import Violation, require
from tests.cluster.replication.protocol.storage import EMPTY

TICK = 0.05


class Process:
    """Implements `Environment` on the model disk, network and etcd."""

    def __init__(self, world, node):
        self.world = world
        self._clock = world.clock
        self.node = node
        self.boot_id = f"{node}{next(world.ids)}"
        self.disk = world.disks[node]
        self.is_running, self.is_frozen = True, False
        self.backlog = []
        self.revision = -1
        self.member = None  # None until etcd has shown that the queue concerns this node.
        self.served = None
        self.throttle = CatchUpThrottle()
        self._replicas = self.disk.durable.items()
        self._links = {}
        self._is_ticking = False

    def on_group(self, group, revision):
        world, self.revision = self.world, revision
        is_concerned = self.node in group.nodes or group.needs_recovery
        if self.member is not None:
            self.member.on_group(group, revision)
            if not is_concerned and not self.member.replicas:
                self.member.close()
                self.member, self._replicas = None, []
        elif is_concerned or self._replicas:
            replicas = [world.build.replica(self, *stored) for stored in self._replicas]
            self.member = world.build.member(
                self, replicas, group, revision, self.throttle, world.timing, world.seed
            )
            self.member.discard_spare_replicas()
            self.member.reconcile()

    def receive(self, node, message):
        if self.world.trace:
            self.world.log(node, "to", self.node, message)
        if self.member is None:
            return
        if self.disk.is_full and isinstance(message, AppendEntry | SnapshotChunk | SnapshotEnd):
            self.member.follower.abort_session()
        else:
            self.member.on_message(node, message)

    def on_connected(self, pipe):
        node = pipe.receiver.node
        if not pipe.is_reset:
            if node in self._links:
                self.on_reset(self._links[node])
            self._links[node] = pipe
            self._on_link(node)

    def on_reset(self, pipe):
        node = pipe.receiver.node
        if self._links.get(node) is pipe:
            del self._links[node]
            self._on_link(node)

    def reconcile(self):
        if self.member is not None:
            self.member.reconcile()

    def _on_link(self, node):
        self.world.log(self.node, "has a link to" if node in self._links else "lost", node)
        if self.member is not None:
            self.member.on_link(node)

    def _tick(self):
        self._is_ticking = False
        if self.member is not None and self.member.tick():
            self.request_ticks()

    # The `Environment` interface

    def now(self):
        return self._clock.now

    def request_ticks(self):
        if not self._is_ticking:
            self._is_ticking = True
            self._clock.after(TICK, self, self._tick)

    def all_nodes(self):
        return list(self.world.names)

    def is_up(self, node):
        return node in self._links or node == self.node

    def boot_id_of(self, node):
        if node == self.node:
            return self.boot_id
        is_live = node in self._links and node not in self.world.leaseless
        return self._links[node].receiver.boot_id if is_live else ""

    def send(self, node, message):
        if node in self._links:
            self._links[node].send(message)

    def is_overloaded(self, node):
        return node in self.world.overloaded

    def propose(self, group, revision, ended):
        self.world.log(self.node, "proposes after", revision, group)
        self.world.etcd.propose(self, group, revision, ended)

    def target_placement(self, group):
        return self.world.target

    def may_lead(self, node):
        return node not in self.world.drained

    def create_replica(self):
        self.world.reached["a new replica"] += 1
        replica = self.world.build.replica(self, next(self.world.ids), EMPTY)
        self.disk.write(replica.id, EMPTY)
        return replica

    def serve(self, replica):
        require(not replica.is_damaged, "a damaged replica is served")
        self.served = replica

    def stop_serving(self):
        self.served = None

    def warn_operator(self, problem):
        if self.world.alarms is None:
            raise Violation(f"a false alarm: {problem}")
        self.world.alarms.append(problem)
