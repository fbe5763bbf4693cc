"""A leader fills one follower's copy, over a link that keeps order and takes its time."""

from collections import deque
from functools import partial

from msgspec.structs import replace

from tests.storage.simulation.errors import require


class Session:
    def __init__(self, world, epoch, member, copy):
        self._world, self._epoch = world, epoch
        self.member, self.copy = member, copy
        self.acked = -1
        self._in_flight = deque()
        self._is_streaming = self._has_ended = False
        self._is_deferring = copy.id in world.listed
        self._cursors = copy.cursors()
        copy.raise_fence(epoch.number)

    def send_more(self):
        if not self._has_ended:
            self._epoch.copy.between_entries(self._send_part_or_remainder)

    def send_entry(self, index, packed, contents):
        if self._is_streaming:
            self._in_flight.append(partial(self._take_entry, index, packed, contents))

    def deliver(self, count):
        while count and self._in_flight and not self._has_ended:
            self.member.act(self._in_flight.popleft())
            count -= 1

    def end(self):
        self._has_ended = True
        if self.member.node is not None:
            self.copy.drop_deferred_chunks()

    def _send_part_or_remainder(self):
        if self._has_ended:
            return
        epoch = self._epoch
        remainder = epoch.copy.snapshot_tail(self._cursors)
        if remainder is None:
            epoch.copy.read_chunk(self._cursors, self._send_part)
            return
        require(remainder.index == epoch.index, "a remainder is not between entries")
        self._is_streaming = True
        packed = epoch.member.pack(remainder.operations)
        self._in_flight.append(partial(self._take_remainder, remainder, packed, epoch.contents))

    def _send_part(self, operations):
        if not self._has_ended:
            epoch = self._epoch
            packed = epoch.member.pack(operations)
            self._in_flight.append(partial(self._take_part, epoch.copy.index, packed))
            self.send_more()

    def _take_part(self, index, packed):
        member, copy = self.member, self.copy
        member.check_untouched(copy)
        member.unpack(
            packed, lambda operations: copy.add_chunk(operations, is_deferred=self._is_deferring)
        )
        self._world.reached["deferred parts" if self._is_deferring else "parts"] += 1
        if self._is_deferring:
            member.check_untouched(copy)
        else:
            self._world.influences[copy.id][self._epoch.number] = index
            member.note_change(copy)

    def _take_remainder(self, remainder, packed, contents):
        def reconcile(operations):
            outcomes.append(copy.finish_snapshot(replace(remainder, operations=operations)))

        world, member, copy, outcomes = self._world, self.member, self.copy, []
        require(copy.index <= remainder.index, "a copy is ahead of its leader")
        before = member.check_untouched(copy)
        member.unpack(packed, reconcile)
        if outcomes[0]:
            world.reached["reconciled"] += 1
            world.influences[copy.id] = {}
            self._acknowledge(remainder.index, contents)
            return
        member.check_untouched(copy)
        is_far = len(before.keys() - contents.keys()) > world.limits.catch_up_settles_max
        has_strayed = not self._epoch.descends_from(world.influences[copy.id])
        require(is_far or (has_strayed and contents.keys() - before.keys()), "a needless rebuild")
        world.reached["too far behind" if is_far else "diverged"] += 1
        world.note_divergence(self)

    def _take_entry(self, index, packed, contents):
        self.member.check_untouched(self.copy)
        self.member.unpack(packed, partial(self.copy.append, index))
        self._acknowledge(index, contents)

    def _acknowledge(self, index, expected):
        def on_synced():
            self.acked = index

        found = self.member.note_change(self.copy)
        require(self.copy.index == index, "an index differs", self.copy.index, index)
        require(found.keys() == expected.keys(), "copies differ", found.keys() ^ expected.keys())
        for place, held in found.items():
            wanted = expected[place]
            require(held[:-1] == wanted[:-1], "a message differs", place, held, wanted)
            # It may know of a delivery by an earlier leader that was never committed.
            most = max(wanted.deliveries, self._world.earlier_deliveries[place])
            require(
                wanted.deliveries <= held.deliveries <= most,
                "a count differs",
                place,
                held.deliveries,
                wanted.deliveries,
            )
        self._world.influences[self.copy.id][self._epoch.number] = index
        self.member.sync(self.copy, on_synced)
