"""Temporary definitions while the store is down, frozen or full, and what follows its return."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.run import Focus, simulate
from tests.cluster.simulation.test_found_failures import Script, play

pytestmark = pytest.mark.leveret_only

_NAME = "temporary"
_QUEUE_KEY = "q/%2F/temporary"
_EXPIRING = {"durable": True, "arguments": {"x-expires": 3_600_000}}


class Outage(Script):
    @asynccontextmanager
    async def frozen_store(self):
        """Freeze the store. At the end, every write that timed out lands."""
        world = self.world
        async with Fault(world, "store_frozen", self.random).of(*world.nodes.values()):
            world.metadata.freeze()
            yield
            world.metadata.thaw(self.random)
            await asyncio.sleep(3 * world.lease)

    async def call(self, node, *methods):
        with Connection(self.world, self.world.nodes[node], "script/rival") as connection:
            return [await connection.call(method) for method in methods][-1]

    async def send(self, node, exchange, routing_key):
        with Connection(self.world, self.world.nodes[node], "script") as connection:
            await connection.call(spec.Tx.Select())
            connection.publish(exchange, routing_key, spec.BasicProperties(delivery_mode=2), b"x")
            await connection.call(spec.Tx.Commit())

    async def count(self, node):
        return (await self.call(node, spec.Queue.Declare(0, _NAME, passive=True))).message_count

    def stored_keys(self):
        return [key for key in self.world.metadata.server.entries if _NAME in key]


@pytest.mark.parametrize("fault", ["store_down", "store_frozen", "store_full"])
def test_temporary_queues_keep_their_promises(fault):
    for seed in range(3):
        assert simulate(seed, Focus(("temporary_queues",), (fault, fault))).failure == ""


def test_a_late_write_does_not_replace_the_namesake_of_a_deleted_queue():
    """Celery declares and deletes a reply queue of the same name for each call."""

    class Redeclared(Outage):
        async def run(self):
            declare = spec.Queue.Declare(0, _NAME, **_EXPIRING)
            async with self.frozen_store():
                await self.call("a", declare, spec.Queue.Delete(0, _NAME))
                await self.call("b", declare, spec.Queue.Bind(0, _NAME, "amq.direct", "key"))
                await self.send("c", "amq.direct", "key")
            await self.send("a", "amq.direct", "key")
            assert await self.count("c") == 2
            assert self.stored_keys() == [_QUEUE_KEY]
            await self.call("a", spec.Queue.Delete(0, _NAME))

    play(Redeclared)


def test_a_queue_that_the_store_has_is_deleted_without_it():
    class Deleted(Outage):
        async def run(self):
            await self.call("a", spec.Queue.Declare(0, _NAME, **_EXPIRING))
            await self.send("b", "", _NAME)
            async with self.frozen_store():
                await self.call("b", spec.Queue.Delete(0, _NAME))
                with pytest.raises(ClosedError, match="404"):
                    await self.count("c")
            assert self.stored_keys() == []

    play(Deleted)


def test_a_durable_declare_that_lands_late_loses_to_the_queue_that_was_confirmed():
    class LateDurable(Outage):
        async def run(self):
            async with self.frozen_store():
                with pytest.raises(ClosedError, match="541"):
                    await self.call("a", spec.Queue.Declare(0, _NAME, durable=True))
                await self.call("b", spec.Queue.Declare(0, _NAME))
                await self.send("c", "", _NAME)
            assert [await self.count(node) for node in "abc"] == [1, 1, 1]
            assert self.stored_keys() == ["name/%2F/temporary"]

    play(LateDurable)


def test_a_name_stays_blocked_while_a_quorum_queue_may_still_get_it():
    class LateQuorum(Outage):
        async def run(self):
            quorum = {"durable": True, "arguments": {"x-queue-type": "quorum"}}
            async with self.frozen_store():
                for node, flags in (("a", quorum), ("b", {"exclusive": True})):
                    with pytest.raises(ClosedError, match="541"):
                        await self.call(node, spec.Queue.Declare(0, _NAME, **flags))
            await self.call("a", spec.Queue.Delete(0, _NAME))

    play(LateQuorum)


def test_a_queue_made_without_the_store_outlives_its_node():
    class OwnerCrashes(Outage):
        async def run(self):
            owner = self.world.nodes["a"]
            async with self.frozen_store():
                await self.call(
                    "a",
                    spec.Exchange.Declare(0, _NAME, "fanout", durable=True, auto_delete=True),
                    spec.Queue.Declare(0, _NAME, **_EXPIRING),
                    spec.Queue.Bind(0, _NAME, _NAME),
                )
                await self.send("b", _NAME, "")
                owner.cut_power()
            async with Fault(self.world, "power_cut", self.random).of(owner):
                owner.start()
                while not owner.is_linked_with_all:
                    await asyncio.sleep(0.1)
            await self.send("c", _NAME, "")
            assert await self.count("b") == 2
            await self.call("a", spec.Queue.Delete(0, _NAME))

    play(OwnerCrashes)


def test_a_node_of_the_earlier_release_leaves_names_to_the_store():
    """Release 0.1 knows no reservation, so it could give the name to a client of its own."""

    class OlderPeer(Outage):
        async def run(self):
            members = self.world.nodes["c"]._process.cluster.members
            del members._link_context.topics["provisional.reserve"]
            async with self.frozen_store():
                with pytest.raises(ClosedError, match="541"):
                    await self.call("a", spec.Queue.Declare(0, _NAME, exclusive=True))
            await self.call("b", spec.Queue.Declare(0, _NAME, exclusive=True))

    play(OlderPeer)


@pytest.mark.parametrize("head_start", [-0.3, -0.1, 0, 0.2])
def test_a_queue_that_was_declared_again_keeps_its_name_if_its_node_restarts(head_start):
    class Restart(Outage):
        async def set_up(self):
            world, owner = self.world, self.world.nodes["a"]
            declare = spec.Queue.Declare(0, _NAME, **_EXPIRING)
            await self.call("a", declare)
            world.metadata.stop()
            bind = spec.Queue.Bind(0, _NAME, "amq.direct", "key")
            await self.call("a", spec.Queue.Delete(0, _NAME), declare, bind)
            await self.send("b", "amq.direct", "key")
            owner.kill()

            first, second = owner.start, world.metadata.start
            (first if head_start > 0 else second)()
            await asyncio.sleep(abs(head_start))
            (second if head_start > 0 else first)()
            await asyncio.sleep(5 * world.lease)

            await self.send("b", "amq.direct", "key")
            assert [name for name in world.metadata.queue_names() if _NAME in name] == [_NAME]
            for node in world.nodes.values():
                names = node._process.broker.vhosts["/"].queues
                assert [name for name in names if _NAME in name] == [_NAME]
            assert (await self.call("c", spec.Queue.Delete(0, _NAME))).message_count == 2

    play(Restart)
