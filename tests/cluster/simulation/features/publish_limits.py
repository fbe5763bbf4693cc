"""A limit on publishes a second: it only delays them, so every other promise still holds."""

from tests.cluster.simulation.feature import Feature


class PublishLimits(Feature):
    chance = 0.06

    async def run(self):
        world, random = self.world, self.random
        while world.is_busy:
            node, rate = random.choice(list(world.nodes.values())), random.choice([40, 150, 1000])
            world.trace("operator", f"limits publishes to {rate} a second through {node}")
            await node.limit_vhost(publish_rate_max=rate, stored_bytes_max=1 << 40)
            await world.pause(random, 1.0)
