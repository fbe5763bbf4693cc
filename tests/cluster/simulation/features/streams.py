"""A stream on two or three nodes, which is written, read and truncated through all of them.

No confirmed message, stored offset or publisher's id is lost, and no offset names two messages.
Readers skip only what has been discarded, a group has one active member, and the copies end equal.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.stream import (
    STREAM,
    AmqpPublisher,
    NamedPublisher,
    OffsetKeeper,
    Reader,
    StreamHistory,
)
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require
from tests.cluster.simulation.machines.streams import Member

_SETTLE_LEASES = 3
_FREEZING_FAULTS = ("freeze", "deposed_leader", "store_lost")
# With these, chunks are read from files, and the larger bodies have files of their own.
_SMALL_LIMITS = {
    "stream_tail_bytes": 500,
    "stream_chunk_bytes": 400,
    "stream_index_step_bytes": 300,
    "checkpoint_bytes": 10_000,
    "inline_body_bytes_max": 900,
}
_THAW_SECONDS = 0.05  # A thawed process needs a turn to see that its lease has run out.


class Streams(Feature):
    chance = 0.1

    def __init__(self, world, random):
        super().__init__(world, random)
        self._stream = StreamHistory(world)
        self._size = random.choice([2, 3, 3])
        self._has_retention = random.random() < 0.3
        self._truncated_to = self._truncation_asked = 0
        self._partition = random.choice([-1, 1])
        self._members = {}  # With the access to the stream through which each has joined.
        if random.random() < 0.5:
            world.storage_limits |= _SMALL_LIMITS

    def suits(self, queue):
        return False

    async def set_up(self):
        arguments = {"x-queue-type": "stream", "x-initial-cluster-size": self._size}
        arguments["x-stream-max-segment-size-bytes"] = self.random.choice([1000, 1_000_000])
        arguments |= {"x-max-length-bytes": 2000} if self._has_retention else {}
        await self.world.declare(spec.Queue.Declare(0, STREAM, durable=True, arguments=arguments))

    async def run(self):
        world, stream = self.world, self._stream
        readers = [Reader(stream, node) for node in world.nodes.values()]
        keeper = OffsetKeeper(stream, "stream/keeper")
        writers = [AmqpPublisher(stream, "stream/amqp"), NamedPublisher(stream, "stream/named")]
        reading = [world.spawn(reader.run()) for reader in readers]
        work = [client.run() for client in (*writers, keeper)]
        work += [self._truncate(), self._join_and_leave(), self._change_replicas()]
        await asyncio.gather(*map(world.spawn, work))
        while self.history.recovered_at == NEVER:
            await asyncio.sleep(0.1)
        if STREAM not in world.lost_groups:  # Otherwise it waits for an operator.
            await self._check_end(readers, keeper)
        for task in reading:
            task.cancel()

    async def _check_end(self, readers, keeper):
        world = self.world
        deadline = world.clock.now + _SETTLE_LEASES * world.lease
        while problem := self._find_unsettled(readers):
            require(world.clock.now < deadline, "{}", problem)
            await asyncio.sleep(0.1)
        await keeper.check()
        self._check_messages(*self._copies()[0][:2])

    async def _truncate(self):
        world, random = self.world, self.world.random_for("stream/truncation")
        for _ in range(random.choice([0, 1, 3])):
            await world.pause(random, 1.5)
            before = random.randint(0, len(self._stream.at_offset))
            self._truncation_asked = max(self._truncation_asked, before)
            with suppress(ConnectionError):
                await random.choice([*world.nodes.values()]).stream(STREAM).truncate(before)
                self._truncated_to = max(self._truncated_to, before)
                world.reached["stream truncations"] += 1

    async def _change_replicas(self):
        """Add a third replica, and perhaps remove one of the three again."""
        world, random = self.world, self.world.random_for("stream/replicas")
        nodes = [*world.nodes.values()]
        if random.random() < 0.3:
            await world.pause(random, 1.5)
            for node in nodes:
                with suppress(ConnectionError):
                    await random.choice(nodes).stream(STREAM).add_replica(node)
            await world.pause(random, 1.5)
            with suppress(ConnectionError):
                if len(world.metadata.groups().get(STREAM, {}).get("in_sync", ())) == 3:
                    await random.choice(nodes).stream(STREAM).remove_replica(random.choice(nodes))
                    world.reached["stream replicas removed"] += 1

    async def _join_and_leave(self):
        world, random = self.world, self.world.random_for("stream/group")
        while world.is_busy:
            with suppress(ConnectionError):
                if len(self._members) > random.choice([1, 3]):
                    member = random.choice(list(self._members))
                    if member.process.is_serving():
                        member.is_delivering = False
                        await self._members.pop(member).leave(member)
                else:
                    access = random.choice([*world.nodes.values()]).stream(STREAM)
                    stop_ms = random.choice([0, 20])
                    member = Member(access.process, self._partition, stop_ms, self._on_activated)
                    await access.join(member)
                    self._members[member] = access
            self._members = {m: a for m, a in self._members.items() if not m.process.is_halted()}
            await world.pause(random, 0.8)

    def _active_members(self):
        return [member for member in self._members if member.is_delivering and member.is_running()]

    def _on_activated(self, member):
        self.world.trace("stream/group", f"a member on {member.process.loop.name} is active")
        self.world.reached["stream activations"] += 1
        others = set(self._active_members()) - {member}
        self.world.spawn(self._require_stopped(others))

    async def _require_stopped(self, members):
        frozen = [fault for fault in self.history.faults if fault.kind in _FREEZING_FAULTS]
        if members and any(fault.end > self.world.clock.now - _THAW_SECONDS for fault in frozen):
            await asyncio.sleep(_THAW_SECONDS)
            members &= set(self._active_members())
        require(not members, "the stream's group had two active members")

    def _copies(self):
        copies = [node.stream(STREAM).copy() for node in self.world.nodes.values()]
        return list(filter(None, copies))

    def _find_unsettled(self, readers):
        copies = self._copies()
        if len(copies) < 2 or any(copy != copies[0] for copy in copies):
            return f"the copies of the stream differ: {copies}"
        start, committed, end, *_ = copies[0]
        if committed < end:
            return f"the stream is committed up to {committed} of {end}"
        for reader in readers:
            if max(reader.next_offset, start) != end:
                return f"{reader.name} is at offset {reader.next_offset} of {end}"
        if any(m.is_running() for m in self._members) and len(self._active_members()) != 1:
            return "the stream's group has no active member"
        return None

    def _check_messages(self, start, end):
        stream = self._stream
        require(start >= self._truncated_to, "a truncation of the stream was undone")
        is_allowed = self._has_retention or start <= self._truncation_asked
        require(is_allowed, "the stream starts at {} without cause", start)
        require(stream.skipped_to <= start, "a reader skipped to offset {}", stream.skipped_to)
        found = [number for _, number in sorted(stream.at_offset.items())]
        missing = sorted(stream.confirmed - set(found))
        require(len(missing) <= end - len(found), "the stream lost messages of {}", missing)
        named = [number for number in found if number in stream.named]
        repeated = [number for number, times in Counter(named).items() if times > 1]
        require(not repeated, "the named publisher's messages {} are there twice", repeated)
        require(named == sorted(named), "the named publisher's messages are out of order")
