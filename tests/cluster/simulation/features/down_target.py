"""Dead letters for two nodes, of which one is down for a while. It must not hold up the other."""

import asyncio
from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_EXCHANGE = "both"
_ARRIVAL_SECONDS = 0.3


class DownTarget(Feature):
    chance = 0.05

    def __init__(self, world, random):
        super().__init__(world, random)
        names = ("source", "up", "down")
        queues = [world.add_queue(name, random, "classic") for name in names]
        for queue, node in zip(queues, random.sample(list(world.nodes), 3), strict=True):
            queue.node, queue.consumer_count = node, 0
        self._source, self._up, self._down = queues
        self._source.arguments |= {"x-message-ttl": 0, "x-dead-letter-exchange": _EXCHANGE}
        self._source.dead_letter_targets = [self._up, self._down]
        self._source.features.append(self)
        self._outage = None

    def suits(self, queue):
        return False

    async def set_up(self):
        await self.world.declare(
            spec.Exchange.Declare(0, _EXCHANGE, "fanout", durable=True),
            *(spec.Queue.Bind(0, queue.name, _EXCHANGE, "") for queue in (self._up, self._down)),
        )

    async def run(self):
        world = self.world
        world.spawn(Consumer(world, "up/prompt", world.nodes[self._up.node], self._up).drain())
        publisher = Publisher(world, "source/publisher", world.nodes[self._source.node])
        node = world.nodes[self._down.node]
        async with Fault(world, "crash", self.random).of(node) as self._outage:
            node.kill()
            await self._publish(publisher, pauses=[0.1, 2 * _ARRIVAL_SECONDS])
            node.start()
        await self._publish(publisher, pauses=[0.03, 0.03, 0.05, 0.1])

    def explains_death(self, dead_letter):
        return dead_letter.death_reason == "expired"

    def check(self, queue):
        other_faults = [fault for fault in self.history.faults if fault is not self._outage]
        for copy in list(queue.copies.values()):
            due_at = copy.message.confirmed_at + _ARRIVAL_SECONDS
            if copy.message.is_confirmed and all(fault.start > due_at for fault in other_faults):
                deliveries = self._up.copy_of(copy.message, copy).deliveries
                is_prompt = deliveries and deliveries[0].at < due_at
                require(is_prompt, "{} was held up by a target that was down", copy)

    async def _publish(self, publisher, pauses):
        with suppress(ClosedError), await publisher.connect():
            for seconds in pauses:
                route = "", self._source.name, [self._source]
                await publisher.send([publisher.new_message(*route, body_bytes=0)])
                await asyncio.sleep(seconds)
            await publisher.answered()
