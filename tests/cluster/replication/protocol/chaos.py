"""One seed's cluster, workload and faults.

Each seed uses only some kinds of fault, so that those meet each other often. Faults come in bursts,
and often just after etcd has changed, since that is where the races are.
"""

from random import Random

from leveret.cluster.replication.protocol.state import GroupTiming
from tests.cluster.replication.protocol.oracle import require
from tests.cluster.replication.protocol.storage import SUBQUEUES
from tests.cluster.replication.protocol.world import World

# Short, so that a seed spends few ticks.
TIMING = GroupTiming(
    follower_timeout=0.3, resign_timeout=1.2, poll_interval=0.1, resend_interval=0.1
)
SECONDS = 2.0


class Chaos(World):
    """A world whose shape, workload and faults are all drawn from one seed."""

    def __init__(self, seed, build=None, trace=None):
        rng = self._rng = Random(-seed - 1)
        names, replicas = rng.choice(
            [("ab", 2), ("abcd", 3), ("abcde", 5), ("abc", 1)] + [("abc", 3)] * 5
        )
        super().__init__(seed, build, names, replicas, rng.random() < 0.65, TIMING, trace)
        self.chunk_size = rng.choice([1, 1, 2, 5])
        self.clock.hiccups = rng.choice([0, 0.01, 0.05, 0.15])
        self.etcd.timeouts = rng.choice([0, 0.1, 0.4])
        self.network.loss = rng.choice([0.05, 0.5])
        self.network.silence = rng.choice([0.05, 0.6])
        self._faults = rng.sample(_FAULTS, rng.randint(2, 9))
        self._follow_up_share = rng.choice([0.1, 0.5])
        self._healed_at = None
        self._undoings = {}

    def play(self):
        rng = self._rng
        for _ in range(rng.randint(3, 16)):
            self.clock.after(rng.random() * SECONDS, None, self._burst)
        for _ in range(8):
            self.clock.after(rng.random() * SECONDS, None, self._work)
        self.clock.after(0.03, None, self._work)
        self.run(SECONDS)
        self._heal()
        if not self._is_any_in_sync_replica_left():
            self.run(0.5)
        if not self._is_any_in_sync_replica_left() and not self._promote_what_is_left():
            return
        self.check_recovery()

    def on_swap(self, old, new):
        super().on_swap(old, new)
        if self._healed_at is not None:
            is_late = self.clock.now > self._healed_at + 1.5 * TIMING.resign_timeout
            require(new.leader or not is_late, "commits were stuck with no fault left")
        elif self._rng.random() < self._follow_up_share:
            self.clock.after(self._rng.random() * 0.012, None, self._burst)

    def _burst(self):
        self._work()
        for _ in range(self._rng.choice([1, 1, 2])):
            self.clock.after(self._rng.random() * 0.004, None, self._inject_fault)
        self.clock.after(self._rng.random() * 0.08, None, self._work)

    def _work(self):
        rng = self._rng
        for process in self.serving():
            roll, places = rng.random(), self.oracle.committed_places(process.served)
            if roll < 0.55 or not places:
                for _ in range(rng.choice([1, 1, 3])):
                    self.publish(process, rng.choice(SUBQUEUES))
            elif roll < 0.75:
                self.settle(process, [rng.choice(places)])
            elif roll < 0.98:
                self.move(process, rng.choice(places))
            else:
                self.settle(process, list(process.served.state.live))
        if self._healed_at is None and rng.random() < 0.3:
            self.clock.after(rng.random() * 0.003, None, self._work)

    def _inject_fault(self):
        if self._healed_at is None:
            rng, leader = self._rng, self.etcd.group.leader
            node = leader if leader and rng.random() < 0.4 else rng.choice(self.names)
            fault = rng.choice(self._faults)
            self.log("FAULT", fault.__name__, node)
            fault(self, node)

    def _later(self, undo, *arguments, at_least=0):
        number = next(self.ids)
        self._undoings[number] = undo, arguments
        seconds = at_least + self._rng.choice([0.01, 0.1, 0.5, 0.5, 2]) * self._rng.random()
        self.clock.after(seconds, None, self._undo, number)

    def _undo(self, number):
        if number in self._undoings:
            undo, arguments = self._undoings.pop(number)
            self.log("UNDO", undo.__name__, *arguments)
            undo(*arguments)

    def _heal(self):
        self._healed_at = self.clock.now
        self.clock.hiccups = self.etcd.timeouts = 0
        for number in list(self._undoings):
            self._undo(number)
        self.run(1)  # Until the last delayed write has landed.

    def _is_any_in_sync_replica_left(self):
        return bool(self.etcd.group.in_sync.keys() - self.oracle.destroyed)

    def _promote_what_is_left(self):
        require(not self.serving(), "a stale replica was promoted without an order")
        for process in self.processes.values():
            for replica in process.member.replicas if process.member else []:
                live = replica.state.live
                is_whole = not replica.is_damaged and len(set(live.values())) == len(live)
                if is_whole and replica.id in process.disk.durable:
                    self.reached["a forced promotion"] += 1
                    self.force_promote(process, replica)
                    return True
        return False

    def _other(self, node):
        return self._rng.choice([name for name in self.names if name != node])

    # The faults

    def _crash(self, node):
        self.crash(node, self._rng.choice([0, self._rng.random()]))
        self._later(self.restart, node, self._rng.choice([0, 0, 1, 2, 5]))

    def _crash_all(self, _):
        for node in self.names:
            self._crash(node)

    def _crash_with_late_messages(self, node):
        self._hold(node)
        self.clock.after(self._rng.random() * 0.01, None, self._crash_unless_healed, node)

    def _crash_unless_healed(self, node):
        if self._healed_at is None:
            self._crash(node)

    def _freeze(self, node):
        self.freeze(node)
        self._later(self.thaw, node)

    def _wipe(self, node):
        self.wipe(node)
        self._later(self.restart, node, self._rng.choice([0, 2]))

    def _damage(self, node):
        self.damage(node)

    def _hang_disk(self, node):
        self.disks[node].is_hung = True
        self._later(self.disks[node].resume)

    def _overload(self, node):
        self.overloaded.add(node)
        self._later(self.overloaded.discard, node)

    def _reset(self, node):
        self.network.reset(node, self._other(node))

    def _hold(self, node):
        for pipe in self.network.pipes.values():
            if pipe.sender.node == node and self._rng.random() < 0.7:
                pipe.is_held = True
                self._later(pipe.release)

    def _reset_with_late_messages(self, node):
        self._hold(node)
        self.clock.after(self._rng.random() * 0.01, None, self._reset, node)

    def _block(self, a, b):
        self.network.block(a, b)
        self._later(self.network.unblock, a, b)

    def _cut_one_link(self, node):
        self._block(*self._rng.sample([node, self._other(node)], 2))

    def _isolate(self, node):
        is_noticed_by_others_first = self._rng.random() < 0.5
        for other in self.names:
            if other != node:
                self._block(node, other)
                if is_noticed_by_others_first:
                    self.network.reset(node, other)

    def _stall_watch(self, node):
        self.etcd.unwatched.add(node)
        self._later(self.rewatch, node)

    def _cut_from_etcd(self, node):
        self.cut_from_etcd(node)
        self._later(self.restore_etcd, node)

    def _lose_lease(self, node):
        self.end_lease(node)
        self._later(self.renew_lease, node)

    def _depose(self, node):
        """Isolate a node, and relink it long before etcd tells it what the others have done."""
        self.isolate(node)
        self._later(self.relink, node)
        self._later(self.restore_etcd, node, at_least=0.7)

    def _crash_into_the_past(self, node):
        self.crash(node)
        self._stall_watch(node)
        self.restart(node, self._rng.randint(1, 4))

    def _fill_disk(self, node):
        self.disks[node].is_full = True
        self._later(self.disks[node].make_room)

    def _claim(self, node):
        """Have a node claim the lead out of turn, which must be safe at any moment."""
        process = self.processes[node]
        member = process.member
        if process.is_running and member and not member.leader and not member.proposal:
            replica = member.in_sync_replica()
            if replica is not None:
                member.propose_epoch(node, replica, member.group.in_sync)

    def _hand_over(self, _):
        for process in self.serving():
            process.member.leader.hand_over(self._other(process.node))

    def _drain(self, node):
        self.drained.add(node)
        self._later(self._undrain, node)

    def _undrain(self, node):
        self.drained.discard(node)
        self.reconcile_all()

    def _retarget(self, node):
        """Add, remove or move a replica. Rarely, switch between quorum and mirrored."""
        nodes = set(self.target.nodes) ^ {node}
        if self._rng.random() < 0.4:
            nodes ^= {self._other(node)}
        if nodes:
            self.retarget(sorted(nodes), self.target.by_majority ^ (self._rng.random() < 0.05))


_FAULTS = [
    Chaos._crash,
    Chaos._crash,
    Chaos._crash_all,
    Chaos._crash_with_late_messages,
    Chaos._freeze,
    Chaos._wipe,
    Chaos._damage,
    Chaos._hang_disk,
    Chaos._overload,
    Chaos._reset,
    Chaos._reset_with_late_messages,
    Chaos._cut_one_link,
    Chaos._isolate,
    Chaos._stall_watch,
    Chaos._stall_watch,
    Chaos._cut_from_etcd,
    Chaos._lose_lease,
    Chaos._depose,
    Chaos._depose,
    Chaos._crash_into_the_past,
    Chaos._fill_disk,
    Chaos._claim,
    Chaos._hand_over,
    Chaos._drain,
    Chaos._retarget,
    Chaos._retarget,
]
