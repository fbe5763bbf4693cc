"""A purge takes the ready and the delayed messages for good, and no message that comes after it."""

from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require


class Purge(Feature):
    chance = 0.06

    def __init__(self, world, random):
        super().__init__(world, random)
        self.queues = self.queues[:1]
        self._sent_at = self._answered_at = NEVER

    def configure(self, queue):
        queue.may_discard = True

    async def run(self):
        world, (queue,) = self.world, self.queues
        await world.pause(self.random, 1.0)
        await world.pause(self.random, 0.1)
        node = self.random.choice(list(world.nodes.values()))
        self._sent_at = world.clock.now
        world.trace("operator", f"purges {queue} through {node}")
        with suppress(ClosedError), Connection(world, node, "operator") as connection:
            await connection.call(spec.Queue.Purge(0, queue.name))
            self._answered_at = world.clock.now
            world.trace("operator", f"has purged {queue}")

    def explains_absence(self, copy):
        is_removed = self.history.removed_by(copy) < self._sent_at
        return copy.message.sent_at < self._answered_at and not is_removed

    def check(self, queue):
        is_unused = all(other.started_at > self._answered_at for other in queue.subscriptions)
        if self._answered_at < NEVER and is_unused:
            for copy in queue.delivered_copies():
                message = copy.message
                is_later = message.is_held_by_exchange or message.confirmed_at > self._sent_at
                require(is_later, "{} outlived a purge", copy)
