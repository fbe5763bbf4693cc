"""A small memory budget, so that messages are paged out, checkpointed and read back."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_BUDGET_BYTES = 6000
# Publishers wait only once the budget is passed, and reading back takes more on top of it.
_USED_BYTES_MAX = 10 * _BUDGET_BYTES


class Paging(Feature):
    chance = 0.25
    is_on_every_queue = True

    def __init__(self, world, random):
        super().__init__(world, random)
        world.storage_limits |= {
            "message_memory_bytes": _BUDGET_BYTES,
            "checkpoint_bytes": random.choice([10_000, 100_000]),
            "segment_bytes": random.choice([1500, 6000]),
            "segment_span": random.choice([8, 64]),
            "block_bytes": 200,
            "read_ahead_bytes": random.choice([500, 1500]),
            "inline_body_bytes_max": 900,
            "catch_up_read_bytes": random.choice([1000, 10_000]),
        }

    def prepare(self, message):
        message.body_bytes = self.random.choice([200, 500, 800, 800, 1200])

    async def run(self):
        while self.world.is_busy:
            await self.world.pause(self.random, 0.2)
            for node in self.world.nodes.values():
                used = node.message_memory_bytes()
                require(used <= _USED_BYTES_MAX, "{} holds {} bytes of messages", node, used)
