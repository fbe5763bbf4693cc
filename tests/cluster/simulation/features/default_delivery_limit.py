"""A quorum queue with a dead-letter exchange allows 21 failed deliveries, and any nacks."""

from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require

_LIMIT = 20


class DefaultDeliveryLimit(Feature):
    chance = 0.05

    def __init__(self, world, random):
        super().__init__(world, random)
        self._queue = queue = world.add_queue("poison", random, "quorum")
        self._target = target = world.add_queue("poison.dead", random)
        queue.arguments["x-dead-letter-exchange"] = "poison"
        queue.dead_letter_targets, target.takes_dead_letters = [target], True
        queue.consumer_count = 0
        queue.features.append(self)

    def suits(self, queue):
        return False

    async def set_up(self):
        await self.world.declare(
            spec.Exchange.Declare(0, "poison", "fanout", durable=True),
            spec.Queue.Bind(0, self._target.name, "poison", ""),
        )

    async def run(self):
        world, queue, nodes = self.world, self._queue, list(self.world.nodes.values())
        publisher = Publisher(world, "poison/publisher", self.random.choice(nodes))
        with suppress(ClosedError), await publisher.connect():
            await publisher.send([publisher.new_message("", queue.name, [queue], 0)])
        for _ in range(3):
            consumer = Consumer(world, "poison/worker", self.random.choice(nodes), queue)
            await consumer.requeue(count=_LIMIT)

    def explains_death(self, dead_letter):
        copy, died_by = dead_letter.source, dead_letter.deliveries[0].at
        unseen = len(self.history.disruptions_of(copy.queue, copy.message.sent_at, died_by))
        return dead_letter.death_reason == "delivery_limit" and _failures(copy) + unseen > _LIMIT

    def check(self, queue):
        for copy in queue.delivered_copies():
            if not self.history.disruptions_of(queue, copy.message.sent_at, NEVER):
                require(_failures(copy) <= _LIMIT + 1, "{} was delivered past its limit", copy)


def _failures(copy):
    """Count the deliveries that ended in a `basic.reject`, or with their channel."""
    return sum(not (delivery.is_nacked or delivery.is_final) for delivery in copy.deliveries)
