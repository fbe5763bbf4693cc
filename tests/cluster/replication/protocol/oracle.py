"""Checks replication's promises, each at every step that could break it."""

from leveret.cluster.replica_group import EPOCH_GAP


class Violation(AssertionError):
    """A broken promise."""

    pass


def require(condition, problem):
    if not condition:
        raise Violation(problem)


class Oracle:
    """Is told of every change in the world, and raises `Violation` at the first wrong one."""

    def __init__(self, world):
        self._world = world
        self.confirmed = 0  # This and `settled` are sets of messages, as bit masks.
        self.settled = 0  # By a client, whether or not that was committed.
        self.destroyed = set()  # The replicas that a fault has taken.
        self._discarded = set()
        self._durable = {}  # By the id of a replica: its state, and its messages.
        self._entries = {0: {}}  # By index: what was live on its leader.
        self._stored_indexes = set()
        self._enqueued = {}  # By place: the message, and its number in the order of enqueues.
        self._commit = 0
        self._forced_floor = 0
        self._leaders = {}  # By epoch, of those that have committed: the process.
        self._is_recovering = False  # From a restore of etcd, until enough replicas are in sync.
        self._is_half_built = False  # An operator has promoted a replica in mid-snapshot.

    def on_enqueue(self, enqueued):
        for place, message in enqueued:
            require(place not in self._enqueued, "one position names two messages")
            self._enqueued[place] = message, len(self._enqueued)

    def on_entry(self, state):
        # A restore of etcd forgets an epoch whose marker reached no disk, and so no other node.
        is_forgotten = self._world.etcd.compacted and state.index not in self._stored_indexes
        require(state.index not in self._entries or is_forgotten, "one index names two entries")
        self._entries[state.index] = state.live

    def on_durable(self, replica_id, state):
        if state is not None:
            self._stored_indexes.add(state.index)
            self._durable[replica_id] = state, sum(set(state.live.values()))
            if replica_id in self._world.etcd.group.in_sync:
                self._check(replica_id)

    def on_discard(self, replica_id):
        self._discarded.add(replica_id)
        self._check_in_sync()

    def on_crash(self, disk):
        self._discarded -= disk.durable.keys()

    def on_commit(self, process, index):
        if index < self._forced_floor:
            return  # The operator has accepted its loss.
        epoch = process.member.leader.epoch
        require(self._leaders.setdefault(epoch, process) is process, "an epoch has two leaders")
        self.confirmed |= sum(self._entries[index].values())
        self._commit = max(self._commit, index)
        self._check_in_sync()
        group = process.member.group
        nodes = {
            node
            for replica, node in group.in_sync.items()
            if self._durable[replica][0].index >= index
        }
        require(len(nodes) >= group.minimum, "a commit is on fewer nodes than the minimum")

    def on_swap(self, old, new):
        nodes = set(new.in_sync.values())
        self._is_recovering = self._is_recovering and len(nodes) < new.minimum
        require(len(nodes) == len(new.in_sync), "a node is in sync twice")
        require(len(nodes) >= new.minimum or self._is_recovering, "too few nodes are in sync")
        is_recovered = old.needs_recovery and new.in_sync
        require(not is_recovered or new.epoch > max(self._leaders, default=0), "an epoch is reused")
        require(nodes <= set(new.nodes), "an in-sync replica is outside the group")
        require(not new.leader or new.leader in nodes, "the leader is not in sync")
        majority = min(old.minimum, len(new.nodes) // 2 + 1)
        require(new.minimum >= majority or self._world.has_been_mirrored, "the minimum fell")
        self._check_in_sync()

    def on_restore(self):
        self._is_recovering = True

    def on_forced(self, state, epoch_start):
        self.confirmed, self._forced_floor, self._commit = 0, epoch_start, 0
        self._is_half_built = self._entries[state.index] != state.live
        self._entries[state.index] = None

    def committed_places(self, replica):
        live = replica.state.live
        return [place for place in self._entries[replica.committed] if place in live]

    def check_contents(self, live):
        for place, message in live.items():
            require(self._enqueued[place][0] == message, "a message was invented")
        # A half-built replica that was promoted can hold what a deposed leader took and never
        # confirmed, ahead of what its successor took earlier. Then only each epoch has an order.
        span = EPOCH_GAP if self._is_half_built else 1 << 64
        order = [
            (subqueue, at // span, self._enqueued[subqueue, at][1]) for subqueue, at in sorted(live)
        ]
        require(order == sorted(order), "a subqueue is out of order")
        require(len(set(live.values())) == len(live), "a message is there twice")

    def _check_in_sync(self):
        for replica_id in self._world.etcd.group.in_sync:
            self._check(replica_id)

    def _check(self, replica_id):
        if replica_id in self.destroyed:
            return
        require(replica_id not in self._discarded, "an in-sync replica was discarded")
        require(replica_id in self._durable, "an in-sync replica is not on disk")
        state, messages = self._durable[replica_id]
        lost = self.confirmed & ~self.settled & ~messages
        require(not lost, "an in-sync replica lacks a confirmed message")
        require(state.index >= self._commit, "an in-sync replica lacks a committed entry")
        entry = self._entries[state.index]
        require(
            entry in (state.live, None), "an in-sync replica is in a state that no leader was in"
        )
