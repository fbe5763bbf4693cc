"""Model replicas of a queue, on a disk that loses some of its unsynced tail at a crash."""

from typing import NamedTuple

from leveret.cluster.replication.protocol.messages import Operations, SnapshotTail

SUBQUEUES = (0, 1)


class State(NamedTuple):
    """A replica's immutable contents. A message is one bit, so a set of them is a bit mask."""

    fence_epoch: int
    index: int
    live: dict  # By (subqueue, position): the message.
    ends: tuple  # By subqueue: the next position.

    def changed(self, index, enqueued, settled=()):
        live, ends = dict(self.live), list(self.ends)
        for (subqueue, position), message in enqueued:
            assert position >= ends[subqueue], "a subqueue grew elsewhere than at its end"
            live[subqueue, position], ends[subqueue] = message, position + 1
        for place in settled:
            live.pop(place, None)
        return State(self.fence_epoch, index, live, tuple(ends))


EMPTY = State(0, 0, {}, (0, 0))


class Disk:
    """One node's disk, which outlasts its processes."""

    def __init__(self, world):
        self._world = world
        self.durable = {}  # By the id of a replica, oldest first: its state.
        self.damaged_ids = set()
        self.is_hung = self.is_full = False
        self.sync_seconds = 0.002
        self._unsynced = []
        self._waiting = []
        self._is_syncing = False
        self._held = None

    def write(self, replica_id, state):
        """Write a replica's state, or delete the replica if `state` is None."""
        self._unsynced.append((replica_id, state))

    def sync(self, process, done):
        self._waiting.append(done)
        if not self._is_syncing:
            self._begin_sync(process)

    def resume(self):
        self.is_hung = False
        held, self._held = self._held, None
        if held is not None:
            self._world.clock.after(0, held[0], self._end_sync, *held)

    def make_room(self):
        self.is_full = False

    def crash(self, share_kept):
        self._persist(int(share_kept * (len(self._unsynced) + 1)))
        self._unsynced, self._waiting, self._is_syncing, self._held = [], [], False, None

    def _begin_sync(self, process):
        clock, waiting = self._world.clock, self._waiting
        self._is_syncing, self._waiting = True, []
        delay = clock.delay(self.sync_seconds)
        clock.after(delay, process, self._end_sync, process, len(self._unsynced), waiting)

    def _end_sync(self, process, writes, waiting):
        if self.is_hung:
            self._held = process, writes, waiting
            return
        self._persist(writes)
        for done in waiting:
            done()
        self._is_syncing = False
        if self._waiting:
            self._begin_sync(process)

    def _persist(self, writes):
        for replica_id, state in self._unsynced[:writes]:
            if state is None:
                self.durable.pop(replica_id, None)
            else:
                self.durable[replica_id] = state
            self._world.oracle.on_durable(replica_id, state)
        del self._unsynced[:writes]


class ModelReplica:
    """Implements `Replica` in memory, and reports each change to the oracle."""

    def __init__(self, process, replica_id, state):
        self._process = process
        self._world = process.world
        self._disk = process.disk
        self.id = replica_id
        self.is_damaged = replica_id in process.disk.damaged_ids
        self.is_restored = False
        self.committed = -1
        self.serves_readers = False
        self._set(state)
        self._deferred = []
        self._appended = None
        self._turn = None  # What it has enqueued and settled since its last entry.
        self._after_turn = []

    def highest_position(self):
        return max(self.index, *self.state.ends)

    def raise_fence(self, epoch):
        if epoch > self.fence_epoch:
            self._write(State(epoch, *self.state[1:]))

    def sync(self, done):
        self._disk.sync(self._process, done)

    def discard(self):
        self._world.oracle.on_discard(self.id)
        self._disk.write(self.id, None)

    # While it leads

    def begin_epoch(self, epoch_start, appended):
        assert epoch_start > self.highest_position(), "an epoch reuses positions"
        self._appended, self.committed = appended, -1
        self._set(
            State(self.fence_epoch, epoch_start - 1, self.state.live, (epoch_start, epoch_start))
        )
        self.change()

    def change(self, enqueue=(), settle=()):
        """Change the replica as a queue does: in memory now, and as an entry after the turn."""
        if self._turn is None:
            self._turn = [], []
            self._world.clock.after(0.0002, self._process, self._end_turn)
        enqueued = [
            ((subqueue, self.state.ends[subqueue]), message) for subqueue, message in enqueue
        ]
        self._world.oracle.on_enqueue(enqueued)
        self._set(self.state.changed(self.index, enqueued, settle))
        self._turn[0].extend(enqueued)
        self._turn[1].extend(settle)

    def commit(self, index):
        assert self.committed < index <= self.index, "the commit went back, or past the end"
        self.committed = index
        self._world.oracle.on_commit(self._process, index)

    def end_epoch(self):
        self._appended = None
        self._end_turn()

    def between_log_entries(self, call):
        if self._turn is None:
            call()
        else:
            self._after_turn.append(call)

    def snapshot_tail(self, cursors):
        assert self._turn is None
        missing = self._beyond(cursors)
        if len(missing) > self._world.chunk_size:
            return None
        return SnapshotTail(self.index, Operations(missing), frozenset(self.state.live))

    def read_chunk(self, cursors, use):
        clock = self._world.clock
        clock.after(clock.delay(0.002), self._process, self._read, cursors, use)

    # While it follows

    def cursors(self):
        return dict(enumerate(self.state.ends))

    def add_chunk(self, operations, *, is_deferred):
        if is_deferred:
            self._deferred += operations.data
        else:
            self._write(self.state.changed(self.index, operations.data))

    def drop_deferred_chunks(self):
        self._deferred = []

    def finish_snapshot(self, tail):
        state = self.state.changed(tail.index, self._deferred + tail.operations.data)
        if self.has_diverged(state, tail.live):
            self._world.reached["a diverged replica"] += 1
            return False
        self._deferred = []
        self._write(state.changed(state.index, (), self.extra(state, tail.live)))
        return True

    def has_diverged(self, state, live):
        return not live <= state.live.keys()

    def extra(self, state, live):
        return state.live.keys() - live

    def append(self, index, operations):
        assert self._appended is None, "a leader's replica follows"
        self._write(self.state.changed(index, *operations.data))

    def _set(self, state):
        self.state, self.fence_epoch, self.index = state, state.fence_epoch, state.index

    def _write(self, state):
        self._set(state)
        self._disk.write(self.id, state)

    def _end_turn(self):
        turn, self._turn = self._turn, None
        if turn is None:
            return
        self._write(State(self.fence_epoch, self.index + 1, *self.state[2:]))
        self._world.oracle.on_entry(self.state)
        if self._appended is not None:
            self._appended(self.index, Operations(turn))
        calls, self._after_turn = self._after_turn, []
        for call in calls:
            call()

    def _beyond(self, cursors):
        return sorted(
            ((subqueue, position), message)
            for (subqueue, position), message in self.state.live.items()
            if position >= cursors[subqueue]
        )

    def _read(self, cursors, use):
        chunk = self._beyond(cursors)[: self._world.chunk_size]
        for (subqueue, position), _ in chunk:
            cursors[subqueue] = position + 1
        self._world.reached["a chunk"] += 1
        use(Operations(chunk))
