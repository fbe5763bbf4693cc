"""The store is emptied and rebuilt from one node, and nodes are forgotten."""

import asyncio

import pytest
from pika import spec

from tests.cluster.simulation.clients.connection import Connection
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.run import Focus, simulate
from tests.cluster.simulation.test_found_failures import Script, play

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    "focus",
    [
        Focus(faults=("store_lost",)),
        Focus(faults=("store_lost", "crash")),
        Focus(faults=("partition", "store_lost")),
        # Without clock skew, under which a node that missed one rebuild may number the next lower.
        Focus(features=(), faults=("store_lost", "store_lost")),
    ],
)
def test_a_rebuild_loses_no_confirmed_message(focus):
    results = {seed: simulate(seed, focus) for seed in range(8)}

    assert {seed: result.failure for seed, result in results.items() if result.failure} == {}
    assert all(result.reached["fault: store_lost"] for result in results.values())


@pytest.mark.parametrize("before", [(), ("hand_over",)])
def test_forgetting_a_node_loses_only_what_it_alone_had(before):
    focus = Focus(faults=(*before, "forgotten_node"))
    assert [simulate(seed, focus).failure for seed in range(6)] == [""] * 6


class Rebuild(Script):
    """Plays a rebuild of the store on node c, and checks that one published order is kept."""

    async def run(self):
        world = self.world
        async with Fault(world, "store_lost", self.random).of(*world.nodes.values()):
            await self.play(*world.nodes.values())
            names = [name for name in world.metadata.queue_names() if name.startswith("orders")]
            assert sum([await self.count(name) for name in names]) == 1
        world.fail(None)  # The checks of a whole run know nothing of recovered queues.

    async def declare(self):
        arguments = {"x-ha-policy": "all"}
        await self.call("a", spec.Queue.Declare(0, "orders", durable=True, arguments=arguments))

    async def publish(self, node):
        with Connection(self.world, self.world.nodes[node], "script") as connection:
            await connection.call(spec.Tx.Select())
            connection.publish("", "orders", spec.BasicProperties(delivery_mode=2), b"order")
            await connection.call(spec.Tx.Commit())

    async def call(self, node, method):
        with Connection(self.world, self.world.nodes[node], "script") as connection:
            return await connection.call(method)

    async def count(self, name):
        return (await self.call("c", spec.Queue.Declare(0, name, passive=True))).message_count

    async def rebuild(self):
        survivor = self.world.nodes["c"]
        for node in self.world.nodes.values():
            node.kill()
        self.world.wipe_store()
        survivor.must_rebuild = True
        survivor.start()
        await asyncio.sleep(2 * self.world.lease)

    async def freeze_while_joining(self, node, key):
        """Start a node, and freeze it once it has written that key, before it has joined."""
        entries = self.world.metadata.server.entries
        before = entries.get(key)
        node.start()
        while entries.get(key) == before:
            await asyncio.sleep(0.0001)
        node.freeze()


def test_a_queue_that_a_forgotten_node_writes_back_is_not_led_by_its_empty_former_owner():
    class EmptyOwner(Rebuild):
        async def play(self, a, b, c):
            await c.stop()
            await self.declare()
            await self.publish("a")
            await self.rebuild()
            await c.forget(b)
            a.replace_disk()
            self.world.node_without_disk = a
            a.start()
            await asyncio.sleep(2 * self.world.lease)
            await self.freeze_while_joining(b, "q/%2F/orders")
            await asyncio.sleep(1)
            b.thaw()
            await asyncio.sleep(2 * self.world.lease)

    play(EmptyOwner)


def test_a_forgotten_node_keeps_its_messages_if_an_election_ends_while_it_joins():
    class LateElection(Rebuild):
        async def play(self, a, b, c):
            await self.declare()
            await a.stop()
            await c.stop()
            await self.publish("b")
            await self.rebuild()
            await c.forget(b)
            await self.freeze_while_joining(b, "gap")
            await c.forget(a)  # The election has been waiting for it.
            await asyncio.sleep(1)
            b.thaw()
            await asyncio.sleep(2 * self.world.lease)

    play(LateElection)


def test_a_node_that_missed_a_binding_routes_nothing_until_the_others_have_rejoined():
    class StaleFounder(Rebuild):
        async def play(self, a, b, c):
            await c.stop()
            await self.declare()
            await self.rebuild()
            publishing = self.world.spawn(self.publish("c"))
            await asyncio.sleep(1)
            a.start()
            b.start()
            await publishing

    play(StaleFounder)
