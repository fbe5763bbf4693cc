"""A queue that is declared and bound during the faults, and must get every later publish."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER


class LateBinding(Feature):
    chance = 0.2

    async def run(self):
        world, random = self.world, self.random
        await world.pause(random, 1.0)
        await world.pause(random, 0.5)
        queue = world.add_queue("late", random)
        queue.bound_at = NEVER
        for feature in world.features:
            if feature.is_on_every_queue:
                queue.features.append(feature)
                feature.configure(queue)
        world.fanout_queues.append(queue)
        await world.declare_queue(queue)
        queue.bound_at = world.clock.now
        world.stir()
