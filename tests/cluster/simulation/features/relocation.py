"""An operator moves classic queues from node to node, and converts some to quorum queues.

Every move must end, finished or undone, and without a fault it must finish. A conversion that was
accepted must hold, and leave the queue with a replica on every node.
"""

import asyncio

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require

_POLL_SECONDS = 0.1
_PATIENCE_LEASES = 7


class Relocation(Feature):
    chance = 0.25

    def __init__(self, world, random):
        super().__init__(world, random)
        self._last_requested = {}  # By queue: the node of the last move that was accepted.
        self._converted = set()

    def suits(self, queue):
        return queue.kind != "quorum"

    def configure(self, queue):
        queue.may_move = True

    async def run(self):
        world, random = self.world, self.random
        chance_of_conversion = random.choice([0, 0, 0.3])
        while world.is_busy and self.queues:
            await world.pause(random, 0.3)
            queue = random.choice(self.queues)
            if random.random() < chance_of_conversion:
                await self._request(queue, None)
            else:
                await self._request(queue, random.choice(list(world.nodes)))
        deadline = world.clock.now + _PATIENCE_LEASES * world.lease + 5
        while problem := next(filter(None, map(self._find_unfinished, self.queues)), None):
            require(world.clock.now < deadline, "{}", problem)
            await asyncio.sleep(_POLL_SECONDS)

    def check(self, queue):
        node, group = self._last_requested.get(queue), self.world.metadata.groups().get(queue.name)
        if node and not self.history.faults and not _is_gone(queue):
            leader = group["leader"] if group else queue.node
            require(leader == node, "{} was moved to {}, and is on {}", queue, node, leader)

    async def _request(self, queue, destination):
        world = self.world
        node = self.random.choice(list(world.nodes.values()))
        what = f"move {queue} to {destination}" if destination else f"convert {queue}"
        world.trace("operator", f"asks {node} to {what}")
        answer = await node.relocate(queue.name, destination)
        world.trace("operator", f"is answered: {answer}")
        if answer == "accepted" and destination:
            self._last_requested[queue] = destination
            world.reached["queue moves"] += 1
        elif answer == "accepted":
            self._converted.add(queue)
            world.reached["queue conversions"] += 1

    def _find_unfinished(self, queue):
        group = self.world.metadata.groups().get(queue.name)
        if _is_gone(queue):
            return None
        if group and group["destination"]:
            return f"the move of {queue} did not end: {group}"
        is_quorum = group and group["minimum"] == 2 and len(group["in_sync"]) == 3
        if queue in self._converted and not is_quorum:
            return f"{queue} did not become a quorum queue: {group}"
        return None


def _is_gone(queue):
    return queue.lost_all_replicas or queue.deleted_at < NEVER
