"""A `consumer-timeout` policy frees a consumer that already hangs, on any node, and never early."""

import asyncio
from contextlib import suppress

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, SLACK, require

_TIMEOUT_SECONDS = 0.4


class ConsumerTimeout(Feature):
    chance = 0.08

    def __init__(self, world, random):
        super().__init__(world, random)
        self._queue = world.add_queue("hung", random)
        self._queue.consumer_count = 0
        self._queue.features.append(self)
        if random.random() < 0.3:
            self._queue.arguments["x-single-active-consumer"] = True
        self._nodes = random.choices(list(world.nodes.values()), k=4)
        self._due_by = NEVER

    def suits(self, queue):
        return False

    async def run(self):
        world, queue = self.world, self._queue
        publisher = Publisher(world, "hung/publisher", self._nodes[0])
        route = "", queue.name, [queue], 0
        with suppress(ClosedError), await publisher.connect():
            await publisher.send([publisher.new_message(*route) for _ in range(2)])
            async with Consumer(world, "hung/worker", self._nodes[1], queue).holding_one():
                (hung,) = queue.subscriptions
                await asyncio.sleep(self.random.choice([0, 2 * _TIMEOUT_SECONDS]))
                # From now on the queue may take the delivery back, before the client hears of it.
                hung.closing_at = hung.left_at = min(hung.closing_at, world.clock.now)
                world.spawn(Consumer(world, "hung/healthy", self._nodes[2], queue).drain())
                policy = {"consumer-timeout": round(_TIMEOUT_SECONDS * 1000)}
                await self._nodes[3].set_policy(queue.name, policy, is_operator=True)
                if hung.deliveries:
                    due = max(world.clock.now, hung.deliveries[0].at + _TIMEOUT_SECONDS)
                    self._due_by = due + 0.33  # The healthy consumer may have to reconnect.
                await asyncio.sleep(2 * _TIMEOUT_SECONDS)

    def check(self, queue):
        if not self.history.faults and self._due_by < NEVER:
            # There is a third if the healthy consumer reconnects before its ack.
            first, second, *_ = queue.subscriptions[0].deliveries[0].copy.deliveries
            require(second.at < self._due_by, "{} stayed with a hung consumer", first.copy)
            is_due = second.at > first.at + _TIMEOUT_SECONDS - SLACK
            require(is_due, "{} timed out early", first)
            self.world.reached["consumer timeouts"] += 1
