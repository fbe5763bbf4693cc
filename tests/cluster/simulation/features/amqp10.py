"""Clients of AMQP 1.0 keep every promise too. None is sent more than its link credit."""

import asyncio

from tests.cluster.simulation.clients.amqp10 import Amqp10Consumer, Amqp10Publisher
from tests.cluster.simulation.feature import Feature

# The checks of these read a count of all deliveries, or need a `basic.get` to be no consumer.
_ONLY_FOR_0_9_1 = {"x-delivery-limit", "x-delayed-retry-min", "x-consumer-timeout", "x-expires"}


class Amqp10(Feature):
    async def run(self):
        world, nodes = self.world, list(self.world.nodes.values())
        clients = [Amqp10Publisher(world, "publisher-1.0", self.random.choice(nodes))]
        clients += [
            Amqp10Consumer(world, f"{queue.name}/1.0", self.random.choice(nodes), queue)
            for queue in self.queues
            if queue.consumer_count and not _ONLY_FOR_0_9_1 & queue.arguments.keys()
        ]
        await asyncio.gather(*[client.run() for client in clients])
