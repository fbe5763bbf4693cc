"""A consumer that has used its prefetch is sent nothing more, even by a new leader."""

import asyncio
from contextlib import suppress

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_ARRIVAL_SECONDS = 0.6  # A new leader first waits out the lease of the last.


class BusyConsumer(Feature):
    chance = 0.03

    def __init__(self, world, random):
        super().__init__(world, random)
        self._queue = world.add_queue("jobs", random, random.choice(["mirrored", "quorum"]))
        self._queue.consumer_count = 0
        self._queue.features.append(self)
        self._nodes = random.choices(list(world.nodes.values()), k=3)

    def suits(self, queue):
        return False

    async def run(self):
        world, queue = self.world, self._queue
        publisher = Publisher(world, "jobs/publisher", self._nodes[0])
        busy = Consumer(world, "jobs/busy", self._nodes[1], queue)
        route = "", queue.name, [queue], 0
        with suppress(ClosedError), await publisher.connect():
            await publisher.send([publisher.new_message(*route)])
            async with busy.holding_one():
                world.spawn(Consumer(world, "jobs/idle", self._nodes[2], queue).drain())
                leader = world.nodes[queue.node]
                async with Fault(world, "hand_over", self.random).of(leader):
                    await leader.drain()
                await asyncio.sleep(0.3)
                await publisher.send([publisher.new_message(*route) for _ in range(2)])
                await asyncio.sleep(_ARRIVAL_SECONDS)

    def check(self, queue):
        if [fault.kind for fault in self.history.faults] == ["hand_over"]:
            for copy in queue.delivered_copies():
                is_prompt = copy.deliveries[-1].at < copy.message.sent_at + _ARRIVAL_SECONDS
                require(is_prompt, "{} waited for a busy consumer, beside an idle one", copy)
