"""A leader fills one follower's replica, over a link that keeps order and takes its time."""

from collections import deque
from functools import partial

from msgspec.structs import replace

from tests.storage.simulation.errors import require


class Session:
    def __init__(self, world, epoch, member, replica):
        self._world, self._epoch = world, epoch
        self.member, self.replica = member, replica
        self.acked = -1
        self._in_flight = deque()
        self._is_streaming = self._has_ended = False
        self._is_deferring = replica.id in world.in_sync
        self._cursors = replica.cursors()
        replica.raise_fence(epoch.number)

    def send_more(self):
        if not self._has_ended:
            self._epoch.replica.between_log_entries(self._send_chunk_or_tail)

    def send_log_entry(self, index, packed, contents):
        if self._is_streaming:
            self._in_flight.append(partial(self._receive_entry, index, packed, contents))

    def deliver(self, count):
        while count and self._in_flight and not self._has_ended:
            self.member.act(self._in_flight.popleft())
            count -= 1

    def end(self):
        self._has_ended = True
        if self.member.node is not None:
            self.replica.drop_deferred_chunks()

    def _send_chunk_or_tail(self):
        if self._has_ended:
            return
        epoch = self._epoch
        tail = epoch.replica.snapshot_tail(self._cursors)
        if tail is None:
            epoch.replica.read_chunk(self._cursors, self._send_chunk)
            return
        require(tail.index == epoch.index, "a tail is not between entries")
        self._is_streaming = True
        packed = epoch.member.pack(tail.operations)
        self._in_flight.append(partial(self._receive_tail, tail, packed, epoch.contents))

    def _send_chunk(self, operations):
        if not self._has_ended:
            epoch = self._epoch
            packed = epoch.member.pack(operations)
            self._in_flight.append(partial(self._receive_chunk, epoch.replica.index, packed))
            self.send_more()

    def _receive_chunk(self, index, packed):
        member, replica = self.member, self.replica
        member.check_untouched(replica)
        member.unpack(
            packed, lambda operations: replica.add_chunk(operations, is_deferred=self._is_deferring)
        )
        self._world.reached["deferred chunks" if self._is_deferring else "chunks"] += 1
        if self._is_deferring:
            member.check_untouched(replica)
        else:
            self._world.seen_indexes[replica.id][self._epoch.number] = index
            member.record_state(replica)

    def _receive_tail(self, tail, packed, contents):
        def reconcile(operations):
            outcomes.append(replica.finish_snapshot(replace(tail, operations=operations)))

        world, member, replica, outcomes = self._world, self.member, self.replica, []
        require(replica.index <= tail.index, "a replica is ahead of its leader")
        before = member.check_untouched(replica)
        member.unpack(packed, reconcile)
        if outcomes[0]:
            world.reached["reconciled"] += 1
            world.seen_indexes[replica.id] = {}
            self._acknowledge(tail.index, contents)
            return
        member.check_untouched(replica)
        is_far = len(before.keys() - contents.keys()) > world.limits.catch_up_removals_max
        has_strayed = not self._epoch.descends_from(world.seen_indexes[replica.id])
        require(is_far or (has_strayed and contents.keys() - before.keys()), "a needless rebuild")
        world.reached["too far behind" if is_far else "diverged"] += 1
        world.on_divergence(self)

    def _receive_entry(self, index, packed, contents):
        self.member.check_untouched(self.replica)
        self.member.unpack(packed, partial(self.replica.append, index))
        self._acknowledge(index, contents)

    def _acknowledge(self, index, expected):
        def on_synced():
            self.acked = index

        found = self.member.record_state(self.replica)
        require(self.replica.index == index, "an index differs", self.replica.index, index)
        require(found.keys() == expected.keys(), "replicas differ", found.keys() ^ expected.keys())
        for location, held in found.items():
            wanted = expected[location]
            require(held[:-1] == wanted[:-1], "a message differs", location, held, wanted)
            # It may know of a delivery by an earlier leader that was never committed.
            most = max(wanted.deliveries, self._world.earlier_deliveries[location])
            require(
                wanted.deliveries <= held.deliveries <= most,
                "a count differs",
                location,
                held.deliveries,
                wanted.deliveries,
            )
        self._world.seen_indexes[self.replica.id][self._epoch.number] = index
        self.member.sync(self.replica, on_synced)
