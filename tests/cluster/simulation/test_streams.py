"""Streams under the faults that matter most to them, and in cases that seeds rarely reach."""

import asyncio
import logging
from contextlib import closing

import pytest
from pika import spec

from leveret.broker.held_buffers import HeldBuffers
from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.stream import STREAM
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.machines.metadata import STORE
from tests.cluster.simulation.run import Focus, simulate
from tests.cluster.simulation.test_found_failures import Script, play

pytestmark = pytest.mark.leveret_only

FROM_FIRST = {"x-stream-offset": "first"}


@pytest.mark.parametrize(
    "faults", [("power_cut", "partition"), ("freeze", "lost_disk"), ("store_lost", "hand_over")]
)
def test_a_stream_keeps_its_promises(faults):
    results = {seed: simulate(seed, Focus(("streams",), faults)) for seed in range(4)}

    assert {seed: result.failure for seed, result in results.items() if result.failure} == {}
    assert all(result.reached["stream confirms"] for result in results.values())


class Scenario(Script):
    """Plays on a stream that node `a` leads at first."""

    arguments = ()

    async def run(self):
        world = self.world
        self.a, self.b, self.c = nodes = world.nodes.values()
        self._next_id = 0
        async with Fault(world, "crash", self.random).of(*nodes, is_exclusive=False):
            await self.play()
        world.fail(None)

    async def declare(self):
        arguments = {"x-queue-type": "stream", **dict(self.arguments)}
        with Connection(self.world, self.a, "script") as client:
            await client.call(spec.Queue.Declare(0, STREAM, durable=True, arguments=arguments))

    async def append(self, node, *bodies):
        first, self._next_id = self._next_id, self._next_id + len(bodies)
        await node.stream(STREAM).append("script", dict(enumerate(bodies, first)))

    async def read(self, node):
        """Return the bodies, by offset, that a node delivers from the start."""
        found = {}

        def on_event(_method, properties, body):
            found[properties.headers["x-stream-offset"]] = body

        with Connection(self.world, node, "script", on_event) as client:
            await client.call(spec.Basic.Qos(prefetch_count=10_000))
            await client.call(spec.Basic.Consume(0, STREAM, arguments=FROM_FIRST))
            await asyncio.sleep(0.3)
        return found

    async def settle(self):
        await asyncio.sleep(2 * self.world.lease)

    def group(self):
        return self.world.metadata.groups()[STREAM]

    def replica_on(self, node):
        return next(key for key, name in self.group()["in_sync"].items() if name == node.name)

    def isolate(self, node):
        others = {"a", "b", "c", STORE} - {node.name}
        pairs = [pair for name in sorted(others) for pair in ((node.name, name), (name, node.name))]
        self.world.network.cut(pairs)
        return lambda: self.world.network.mend(pairs)


def test_a_deposed_leader_cuts_its_tail_and_is_not_rebuilt():
    class DeposedLeader(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"confirmed")
            replica, mend = self.replica_on(self.a), self.isolate(self.a)
            lost = self.world.spawn(self.a.stream(STREAM).try_append("other", {7: b"unconfirmed"}))
            assert await self.read(self.a) == {0: b"confirmed"}
            await self.settle()
            await self.append(self.b, b"later")
            mend()
            await self.settle()

            assert not await lost
            assert await self.read(self.a) == {0: b"confirmed", 1: b"later"}
            assert self.a.stream(STREAM).copy() == (0, 2, 2, {}, {"script": 1})
            assert self.replica_on(self.a) == replica

    play(DeposedLeader)


def test_an_append_that_waits_out_a_hand_over_does_not_overtake_one_that_is_lost():
    class FailedHandOver(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"confirmed")
            stream, mend = self.a.stream(STREAM), self.isolate(self.a)
            appends = [self.world.spawn(stream.try_append("script", {1: b"lost"}))]
            await asyncio.sleep(0.01)
            self.world.spawn(self.a.drain())
            await asyncio.sleep(0.01)
            appends.append(self.world.spawn(stream.try_append("script", {2: b"next"})))
            await asyncio.sleep(0.6 * self.world.lease)
            mend()
            await self.settle()

            assert await asyncio.gather(*appends) == [False, False]
            assert await self.b.stream(STREAM).publisher_sequence("script") == 0

    play(FailedHandOver)


def test_a_replica_catches_up_from_disk_while_retention_moves_the_start():
    class LongAbsence(Scenario):
        arguments = ("x-max-length-bytes", 20 << 20), ("x-stream-max-segment-size-bytes", 1 << 20)

        async def play(self):
            await self.declare()
            await self.append(self.a, b"old")
            await self.a.stream(STREAM).store_offset("reader", 0)
            await self.c.stop()
            for number in range(120):
                await self.append(self.a, bytes([number]) * (400 << 10))
                if number == 70:
                    self.c.start()
            await self.settle()

            start, *_ = copy = self.c.stream(STREAM).copy()
            assert (
                copy
                == self.a.stream(STREAM).copy()
                == (start, 121, 121, {"reader": 0}, {"script": 120})
            )
            assert 60 < start < 80
            found = await self.read(self.c)
            assert {offset: body[0] + 1 for offset, body in found.items()} == {
                offset: offset for offset in range(start, 121)
            }

    play(LongAbsence)


def test_a_restarted_replica_serves_what_was_committed_without_a_majority():
    class Alone(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"confirmed")
            await asyncio.sleep(0.1)
            self.b.freeze()
            self.world.spawn(self.a.stream(STREAM).try_append("other", {0: b"unconfirmed"}))
            await asyncio.sleep(0.1)
            assert self.c.stream(STREAM).copy()[:3] == (0, 1, 2)
            for node in (self.a, self.b, self.c):
                node.kill()
            self.c.start()
            await self.settle()

            assert await self.read(self.c) == {0: b"confirmed"}

    play(Alone)


@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_a_damaged_replica_is_replaced_and_readers_go_on(victim, monkeypatch):
    monkeypatch.setattr(logging.getLogger("leveret.replication"), "disabled", True)

    class Damaged(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"intact")
            await self.append(self.a, b"damaged")
            node = self.a if victim == "leader" else self.b
            await node.stop()
            [(name, size)] = node.disk.sizes("streams").items()
            with closing(node.disk.open(name)) as file:
                file.write(size - 30, b"?")
            node.start()
            await self.settle()
            await self.c.stream(STREAM).hand_over(self.a)
            replica = self.replica_on(node)

            assert await self.read(node) == {0: b"intact", 1: b"damaged"}
            await self.settle()
            assert self.replica_on(node) != replica
            assert len(node._process.broker.store.streams.logs) == 1

    play(Damaged)


def test_replicas_that_are_ahead_of_a_forced_leader_are_rebuilt():
    class Forced(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"kept")
            await self.c.stop()
            await self.append(self.a, b"given up")
            self.a.kill()
            self.b.kill()
            self.c.start()
            await self.settle()
            await self.c.stream(STREAM).force_promote(self.c)
            await self.append(self.c, b"instead")
            self.a.start()
            self.b.start()
            await self.settle()

            assert len(self.group()["in_sync"]) == 3
            assert await self.read(self.a) == {0: b"kept", 1: b"instead"}

    play(Forced)


def test_a_forgotten_node_leaves_a_stream_with_the_others():
    class Forgotten(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.a, b"before")
            self.a.kill()
            await self.settle()
            await self.b.forget(self.a)
            await self.append(self.c, b"after")

            assert sorted(self.group()["nodes"]) == ["b", "c"]
            assert await self.read(self.b) == {0: b"before", 1: b"after"}

    play(Forgotten)


def test_names_that_are_not_utf_8_reach_the_leader_and_come_back():
    class OddNames(Scenario):
        async def play(self):
            await self.declare()
            stream, name = self.b.stream(STREAM), "caf\udce9"
            await stream.append(name, {2**64 - 1: b"body"})
            await stream.store_offset(name, 0)

            tracking = await self.c.stream(STREAM).tracking()
            assert (tracking.offsets, tracking.publishers) == ({name: 0}, {name: 2**64 - 1})

    play(OddNames)


def test_a_reader_that_waits_makes_no_log_entries():
    class Idle(Scenario):
        async def play(self):
            await self.declare()
            with Connection(self.world, self.b, "script") as client:
                await client.call(spec.Basic.Qos(prefetch_count=1))
                await client.call(spec.Basic.Consume(0, STREAM))
                await self.settle()
                before = self.a.stream(STREAM).replica_state()
                await self.settle()
                assert self.a.stream(STREAM).replica_state() == before

    play(Idle)


def test_readers_without_credit_hold_little_on_a_node_with_no_replica():
    class Stalled(Scenario):
        arguments = (("x-initial-cluster-size", 1),)

        async def play(self):
            await self.declare()
            stream, offsets = self.b.stream(STREAM), []
            stream.process.broker.held_chunks = HeldBuffers(1 << 20)
            for _ in range(3):
                await self.append(self.a, bytes(300_000))

            def on_event(_method, properties, _body):
                offsets.append(properties.headers["x-stream-offset"])

            with Connection(self.world, self.b, "script", on_event) as client:
                await client.call(spec.Basic.Qos(prefetch_count=1))
                for _ in range(10):
                    await client.call(spec.Basic.Consume(0, STREAM, arguments=FROM_FIRST))
                await self.settle()
                assert 0 < stream.fetched_bytes() <= 1 << 20
                client.send(spec.Basic.Ack(0, multiple=True))
                await self.settle()
                assert offsets == [0] * 10 + [1] * 10

    play(Stalled)


def test_a_deleted_stream_leaves_nothing_on_any_node():
    class Deleted(Scenario):
        async def play(self):
            await self.declare()
            await self.append(self.b, b"body")
            await self.c.stop()
            with Connection(self.world, self.b, "script") as client:
                assert (await client.call(spec.Queue.Delete(0, STREAM))).message_count == 1
            self.c.start()
            await self.settle()

            for node in (self.a, self.b, self.c):
                assert not node._process.broker.store.streams.logs

    play(Deleted)


def test_no_stream_is_declared_while_an_older_node_is_a_member():
    class OlderMember(Scenario):
        async def play(self):
            self.a._process.broker.scheduler.peer_clocks.may_be_outdated = lambda: True
            with pytest.raises(ClosedError, match=r"406 .* until every node of the cluster runs"):
                await self.declare()

    play(OlderMember)
