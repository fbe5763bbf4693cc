"""`x-delivery-rate` and pauses: over all nodes, a queue hands out no more than they allow."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

BURST_SECONDS = 0.2


class DeliveryRate(Feature):
    chance = 0.1

    def __init__(self, world, random):
        super().__init__(world, random)
        self._rate = random.choice([25, 60, 200])
        self._pauses = []  # Each queue that was certainly paused, from when, and until when.

    def suits(self, queue):
        return not queue.may_delete_itself

    def configure(self, queue):
        queue.arguments["x-delivery-rate"] = self._rate

    async def run(self):
        world = self.world
        while world.is_busy and self.queues:
            await world.pause(self.random, 0.7)
            queue = self.random.choice(self.queues)
            sent_at = world.clock.now
            is_paused = await self._set_paused(queue, True)
            paused_at = world.clock.now
            # An owner that is cut off from the store hears of a pause only when it is back.
            is_paused = is_paused and not self.history.has_fault(sent_at, paused_at)
            await world.pause(self.random, 0.3)
            if is_paused:
                self._pauses.append((queue, paused_at, world.clock.now))
            while not await self._set_paused(queue, False):
                await world.pause(self.random, 0.3)

    async def _set_paused(self, queue, is_paused):
        node = self.random.choice(list(self.world.nodes.values()))
        verb = "pauses" if is_paused else "resumes"
        self.world.trace("operator", f"{verb} {queue} through {node}")
        return await node.set_paused(queue.name, is_paused)

    def check(self, queue):
        history = self.history
        deliveries = [each for consumer in queue.subscriptions for each in consumer.deliveries]
        spans = sorted((each.at, history.left_queue_from(each)) for each in deliveries)
        # Like any definition, a pause may be lost with the store's latest changes.
        is_store_restored = any("store_rollback" in str(fault.kind) for fault in history.faults)
        for paused, start, end in () if is_store_restored else self._pauses:
            for at, left_from in spans if paused is queue else ():
                require(not start < left_from <= at < end, "{} delivered in a pause", queue)
        if history.disruptions_of(queue, 0, spans[-1][0] if spans else 0):
            return  # A new leader whose queue is empty may allow one more burst.
        for first in range(0, len(spans), 5):
            start = spans[first][1]
            for count, (at, left_from) in enumerate(spans[first:], 1):
                start = min(start, left_from)
                allowed = 1 + self._rate * (at - start + BURST_SECONDS)
                require(count <= allowed, "{} delivered {} by {}, past its rate", queue, count, at)
