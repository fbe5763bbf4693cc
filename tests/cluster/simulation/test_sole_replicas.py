"""A moved queue, which has one replica and no policy, meets rebuilds, backups and forgetting."""

import asyncio

import pytest
from pika import spec

from leveret.cluster.metadata.operations import Delete
from leveret.storage.layout import RESTORED_MARK
from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.test_found_failures import play
from tests.cluster.simulation.test_rebuilds import Rebuild

pytestmark = pytest.mark.leveret_only


class MovedQueue(Rebuild):
    """Has moved a queue with one order from node a to node b, after a backup of each node."""

    orders = 1  # How many must be left, under any name.

    async def run(self):
        world = self.world
        async with Fault(world, "store_lost", self.random).of(*world.nodes.values()):
            await self.call("a", spec.Queue.Declare(0, "orders", durable=True))
            await self.publish("a")
            self.backups = {node: node.copy_disk() for node in world.nodes.values()}
            assert await world.nodes["a"].relocate("orders", "b") == "accepted"
            await self.settle()
            await self.play(*world.nodes.values())
            await self.settle()
            names = [name for name in world.metadata.queue_names() if name.startswith("orders")]
            assert sum([await self.count(name) for name in names]) == self.orders
        world.fail(None)

    def settle(self):
        return asyncio.sleep(2 * self.world.lease)

    def restore(self, node):
        node.kill()
        node.disk = self.backups[node]
        node.disk.open(RESTORED_MARK, create=True).close()

    async def require_down(self):
        with pytest.raises(ClosedError, match="404"):
            await self.count("orders")


def test_a_forgotten_node_is_refused_while_joining_would_delete_a_moved_queue():
    class Forgotten(MovedQueue):
        async def play(self, a, b, c):
            await b.stop()
            await c.forget(b)
            b.start()
            await self.settle()
            assert not b.is_serving
            self.world.metadata.server.txn([], [Delete("drop/b/", prefix=True)])
            b.start()

    play(Forgotten)


def test_the_name_of_a_moved_queue_is_free_once_its_node_is_forgotten_after_a_rebuild():
    class LostOwner(MovedQueue):
        async def play(self, a, b, c):
            await self.rebuild()
            a.start()
            await c.forget(b)
            await self.settle()
            await self.call("c", spec.Queue.Declare(0, "orders", durable=True))
            await self.publish("a")

    play(LostOwner)


def test_a_moved_queue_that_returns_does_not_overwrite_the_one_from_a_backup():
    class BothServed(MovedQueue):
        orders = 4  # The first is in both queues.

        async def play(self, a, b, c):
            await self.publish("b")
            self.restore(a)
            self.restore(c)
            await self.rebuild()
            a.start()
            await c.forget(b)
            await self.settle()
            await self.publish("a")
            b.start()

    play(BothServed)


def test_a_backup_from_before_a_move_can_be_promoted():
    class BothRestored(MovedQueue):
        async def play(self, a, b, c):
            for node in (a, b):
                self.restore(node)
                node.start()
            await self.settle()
            await a.stop()
            a.start()
            await self.settle()
            await self.require_down()
            await c.force_promote("orders", a)

    play(BothRestored)


def test_a_backup_from_before_a_move_is_discarded_once_the_queue_has_a_leader():
    class OldNodeRestored(MovedQueue):
        orders = 2

        async def play(self, a, b, c):
            await self.publish("b")
            self.restore(a)
            a.start()
            await self.settle()
            assert not a.has_replica("orders")

    play(OldNodeRestored)


def test_forgetting_stops_when_the_node_returns():
    class Returning(MovedQueue):
        async def play(self, a, b, c):
            await b.stop()
            await self.settle()
            self.world.metadata.stalled_watchers.append(c.machine)
            await self.freeze_while_joining(b, "live/b")
            b.thaw()
            forgetting = self.world.spawn(c.forget(b))
            await asyncio.sleep(0.05)
            self.world.metadata.stalled_watchers.remove(c.machine)
            await forgetting
            assert "node/b" in self.world.metadata.server.entries

    play(Returning)
