"""One run of one node, from its start to its crash: the surroundings of a real `Replica`."""

from leveret.cluster.replication.protocol.messages import Entry, Final, Part
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle
from tests.cluster.replication.protocol.oracle import Violation, require
from tests.cluster.replication.protocol.storage import EMPTY

TICK = 0.05


class Process:
    def __init__(self, world, node):
        self.world = world
        self._clock = world.clock
        self.node = node
        self.boot_id = f"{node}{next(world.ids)}"
        self.disk = world.disks[node]
        self.is_running, self.is_frozen = True, False
        self.backlog = []
        self.revision = -1
        self.replica = None  # None until etcd has shown that the queue concerns this node.
        self.served = None
        self.throttle = CatchUpThrottle()
        self._copies = self.disk.durable.items()
        self._links = {}
        self._is_ticking = False

    def see(self, group, revision):
        world, self.revision = self.world, revision
        is_concerned = self.node in group.nodes or group.needs_recovery
        if self.replica is not None:
            self.replica.on_group(group, revision)
            if not is_concerned and not self.replica.copies:
                self.replica.end()
                self.replica, self._copies = None, []
        elif is_concerned or self._copies:
            copies = [world.build.copy(self, *each) for each in self._copies]
            self.replica = world.build.replica(
                self, copies, group, revision, self.throttle, world.timing, world.seed
            )
            self.replica.discard_spare_copies()
            self.replica.review()

    def receive(self, node, message):
        if self.world.trace:
            self.world.note(node, "to", self.node, message)
        if self.replica is None:
            return
        if self.disk.is_full and isinstance(message, Entry | Part | Final):
            self.replica.follower.give_up()
        else:
            self.replica.on_message(node, message)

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

    def review(self):
        if self.replica is not None:
            self.replica.review()

    def _on_link(self, node):
        self.world.note(self.node, "has a link to" if node in self._links else "lost", node)
        if self.replica is not None:
            self.replica.on_link(node)

    def _tick(self):
        self._is_ticking = False
        if self.replica is not None and self.replica.tick():
            self.request_ticks()

    # What the replica asks for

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
        self.world.note(self.node, "proposes after", revision, group)
        self.world.etcd.propose(self, group, revision, ended)

    def shape(self, group):
        return self.world.shape

    def may_lead(self, node):
        return node not in self.world.drained

    def create_copy(self):
        self.world.reached["a new copy"] += 1
        copy = self.world.build.copy(self, next(self.world.ids), EMPTY)
        self.disk.write(copy.id, EMPTY)
        return copy

    def serve(self, copy):
        require(not copy.is_retired, "a retired copy is served")
        self.served = copy

    def stop_serving(self):
        self.served = None

    def alarm(self, problem):
        if self.world.alarms is None:
            raise Violation(f"a false alarm: {problem}")
        self.world.alarms.append(problem)
