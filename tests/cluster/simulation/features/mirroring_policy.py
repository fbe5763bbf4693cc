"""A policy that mirrors a classic queue with its backlog, and is perhaps removed again."""

from tests.cluster.simulation.feature import Feature


class MirroringPolicy(Feature):
    chance = 0.2

    def suits(self, queue):
        return queue.kind == "classic"

    def configure(self, queue):
        queue.may_move = True

    async def run(self):
        world, random = self.world, self.random
        pattern = "|".join(queue.name for queue in self.queues)
        while world.is_busy and self.queues:
            await world.pause(random, 0.7)
            node = random.choice(list(world.nodes.values()))
            policy = {"ha-mode": "exactly", "ha-params": random.choice([1, 2, 3, 3])}
            policy = random.choice([policy, policy, {"max-length": 1_000_000}])
            world.trace("operator", f"sets the policy {policy} through {node}")
            await node.set_policy(pattern, policy)
            await world.pause(random, 2.0)
