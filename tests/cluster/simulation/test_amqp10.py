"""Link credit across nodes, in the situations that random seeds seldom or never make."""

import pytest
from pika import spec

from tests.cluster.simulation.clients.amqp10 import Amqp10Connection, Amqp10Consumer
from tests.cluster.simulation.test_found_failures import Script, play

pytestmark = pytest.mark.leveret_only


def test_an_older_owner_is_sent_no_frame_that_it_does_not_know():
    """Release 0.1 would drop its link. Credit and drain work through its prefetch instead."""

    class OlderOwner(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            self.queue = self.add_queue("remote", "a")

        async def run(self):
            world = self.world
            await self.publish("a", "", "remote", [self.queue], sizes=[0] * 5)
            owner = world.nodes["a"]._process.broker.vhosts["/"].queues["remote"]
            proxy = world.nodes["b"]._process.broker.vhosts["/"].queues["remote"]
            writer = proxy.backend.require_owner().writer
            revision, writer.peer_revision = writer.peer_revision, 0

            async with Amqp10Consumer(world, "script", world.nodes["b"], self.queue).holding_one():
                assert (owner.unacked, owner.ready()) == (1, 4)
                assert not any(consumer.has_link_credit for consumer in owner.consumers.all)
            writer.peer_revision = revision

    play(OlderOwner)


def test_a_drain_outlives_the_leader():
    class LostLeader(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            self.queue = self.add_queue("replicated", "a", "quorum")

        async def run(self):
            world, get = self.world, spec.Basic.Get(0, "replicated")
            with Amqp10Connection(world, world.nodes["b"], "script") as connection:
                assert isinstance(await connection.call(get), spec.Basic.GetEmpty)
                world.nodes["a"].kill()
                assert isinstance(await connection.call(get), spec.Basic.GetEmpty)
                queue = world.nodes["b"]._process.broker.vhosts["/"].queues["replicated"]
                assert queue.owner_node != "a"
            world.nodes["a"].start()

    play(LostLeader)
