"""A cluster with one replicated queue, and all that can be done to it."""

from collections import Counter
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.member import GroupMember
from leveret.cluster.replication.protocol.state import GroupTiming
from tests.cluster.replication.protocol.clock import Clock
from tests.cluster.replication.protocol.etcd import Etcd
from tests.cluster.replication.protocol.network import Network
from tests.cluster.replication.protocol.oracle import Oracle, require
from tests.cluster.replication.protocol.process import Process
from tests.cluster.replication.protocol.storage import EMPTY, Disk, ModelReplica


class Build(NamedTuple):
    """The classes under test, which `broken.py` replaces."""

    member: type = GroupMember
    replica: type = ModelReplica


class World:
    """A cluster with no fault yet, and the product's own timing. The first node leads."""

    def __init__(
        self, seed=0, build=None, names="abc", replicas=3, by_majority=True, timing=None, trace=None
    ):
        self.seed, self.names, self.trace = seed, names, trace
        self.build, self.timing = build or Build(), timing or GroupTiming()
        self.clock = Clock(seed)
        self.ids = count(1)
        self.reached = Counter()
        self.target = TargetPlacement(tuple(names[:replicas]), by_majority)
        self.has_been_mirrored = not by_majority
        self.chunk_size = 2
        self.overloaded, self.drained, self.leaseless = set(), set(), set()
        self.alarms = None  # A list, if some are expected.
        self.oracle = Oracle(self)
        self.network = Network(self, silence=2 * self.timing.follower_timeout)
        self.disks = {name: Disk(self) for name in names}
        self.processes = {name: Process(self, name) for name in names}
        self._messages = count()
        nodes, first = self.target.nodes, self.processes[names[0]]
        in_sync = {next(self.ids): node for node in nodes}
        minimum = self.target.minimum_for(replicas)
        epoch = min(1, replicas - 1)  # A queue that is converted begins alone, at 0.
        group = ReplicaGroup(epoch, first.node, first.boot_id, nodes, in_sync, minimum, EPOCH_GAP)
        self.etcd = Etcd(self, group)
        for replica_id, node in in_sync.items():
            self.disks[node].durable[replica_id] = EMPTY
            self.oracle.on_durable(replica_id, EMPTY)
        for name, process in self.processes.items():
            for other in names[: names.index(name)]:
                self.network.connect(name, other)
            self.clock.after(0.002, process, self.etcd.notify, process)

    def log(self, *words):
        if self.trace:
            self.trace(f"{self.clock.now:.4f}", *words)

    def on_swap(self, old, new):
        if new.epoch > old.epoch:
            self.reached["a new epoch"] += 1
        elif not new.leader:
            self.reached["a resignation"] += 1

    def run(self, seconds):
        self.clock.after(seconds, None, int)  # So that the time passes even at rest.
        self.clock.run(seconds)

    def serving(self):
        """Return the processes that serve. All but one are deposed, and do not know it yet."""
        return [
            process for process in self.processes.values() if process.served and process.is_running
        ]

    # Clients

    def publish(self, process, subqueue=0):
        message = 1 << next(self._messages)
        process.served.change(enqueue=[(subqueue, message)])
        return message

    def settle(self, process, places):
        for place in places:
            self.oracle.settled |= process.served.state.live[place]
        process.served.change(settle=places)

    def move(self, process, place):
        message = process.served.state.live[place]
        process.served.change(enqueue=[(1 - place[0], message)], settle=[place])

    # Operators

    def retarget(self, nodes, by_majority=True):
        self.target = TargetPlacement(tuple(nodes), by_majority)
        self.has_been_mirrored |= not by_majority
        self.reconcile_all()

    def reconcile_all(self):
        for process in self.processes.values():
            self.clock.after(self.clock.delay(0.002), process, process.reconcile)

    def force_promote(self, process, replica):
        group = self.etcd.group
        epoch, epoch_start = group.epoch + 1, group.epoch_start + 2 * EPOCH_GAP
        self.oracle.on_forced(replica.state, epoch_start)
        self.etcd.put(
            replace(
                group,
                epoch=epoch,
                leader=process.node,
                boot_id=process.boot_id,
                nodes=tuple(sorted({*group.nodes, process.node})),
                in_sync={replica.id: process.node},
                minimum=1,
                epoch_start=epoch_start,
                forced_epoch=epoch,
            )
        )

    def restore_snapshot(self, revision):
        self.reached["a restored etcd"] += 1
        self.oracle.on_restore()
        self.etcd.restore(revision)

    # Faults

    def crash(self, node, share_kept=0.0):
        process = self.processes[node]
        process.is_running = process.is_frozen = False
        self.disks[node].crash(share_kept)
        self.oracle.on_crash(self.disks[node])
        for other in self.names:
            self.network.reset(node, other)

    def restart(self, node, revisions_behind=0):
        old = self.processes[node]
        if not old.is_running and not old.is_frozen:
            process = self.processes[node] = Process(self, node)
            revision = max(self.etcd.compacted, self.etcd.revision - revisions_behind)
            process.on_group(self.etcd.history[revision], revision)
            self.etcd.notify(process)
            self.network.connect_soon(node)

    def freeze(self, node):
        process = self.processes[node]
        if process.is_running:
            process.is_running, process.is_frozen = False, True
            for other in self.names:
                self.network.fall_silent(node, other)

    def thaw(self, node):
        process = self.processes[node]
        if process.is_frozen:
            process.is_running, process.is_frozen = True, False
            backlog, process.backlog = process.backlog, []
            for call, arguments in backlog:
                self.clock.after(0, process, call, *arguments)
            self.network.connect_soon(node)

    def wipe(self, node):
        self.crash(node)
        self.oracle.destroyed.update(self.disks[node].durable)
        self.disks[node].durable.clear()

    def damage(self, node):
        process = self.processes[node]
        if process.is_running and process.member is not None and process.member.replicas:
            replica = self.clock.rng.choice(process.member.replicas)
            replica.is_damaged = True
            process.disk.damaged_ids.add(replica.id)
            self.oracle.destroyed.add(replica.id)
            process.member.on_replica_damaged()

    def isolate(self, node):
        """Cut a node off from etcd and from the other nodes, which notice at once."""
        self.cut_from_etcd(node)
        for other in self.names.replace(node, ""):
            self.network.block(node, other)
            self.network.reset(node, other)

    def relink(self, node):
        for other in self.names.replace(node, ""):
            self.network.unblock(node, other)

    def cut_from_etcd(self, node):
        self.etcd.unwatched.add(node)
        self.etcd.unreachable.add(node)

    def restore_etcd(self, node):
        self.etcd.unreachable.discard(node)
        self.rewatch(node)

    def end_lease(self, node):
        self.leaseless.add(node)
        self.reconcile_all()

    def renew_lease(self, node):
        self.leaseless.discard(node)
        self.reconcile_all()

    def rewatch(self, node):
        self.etcd.unwatched.discard(node)
        self.etcd.notify(self.processes[node])

    # The end

    def check_recovery(self):
        """Require that, with no fault left, all replicas agree and all activity stops."""
        require(self.clock.run(3 * self.timing.resign_timeout), "it does not come to rest")
        require(len(self.serving()) == 1, "there is not exactly one leader that serves")
        [leader], revision = self.serving(), self.etcd.revision
        message = self.publish(leader)
        require(self.clock.run(self.timing.resign_timeout), "it does not come to rest")
        require(self.oracle.confirmed & message, "a publish is not confirmed")
        require(self.etcd.revision == revision, "a publish changed the group")
        group, target = self.etcd.group, self.target
        require(set(group.nodes) == set(target.nodes), "the group is not in the target asked for")
        require(set(group.in_sync.values()) == set(target.nodes), "a node is not in sync")
        require(group.minimum == target.minimum_for(len(target.nodes)), "the minimum is wrong")
        live = leader.served.state.live
        self.oracle.check_contents(live)
        for node, process in self.processes.items():
            replicas = process.member.replicas if process.member else []
            in_sync = [replica for replica, where in group.in_sync.items() if where == node]
            require([replica.id for replica in replicas] == in_sync, "a spare replica is left")
            require(all(process.disk.durable[id].live == live for id in in_sync), "replicas differ")
            require(not any(process.throttle.in_flight_bytes.values()), "the throttle has leaked")
