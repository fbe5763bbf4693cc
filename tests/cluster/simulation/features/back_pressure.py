"""A flood to two queues, of which one is frozen. The other must not lift the back-pressure."""

import asyncio
from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.faults import Fault
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.features import publish_limits
from tests.cluster.simulation.history import NEVER, require

_EXCHANGE = "flood"
_BODY_BYTES = 250_000
_MESSAGE_COUNT = 26
_UNANSWERED_BYTES_MAX = 5 << 20  # A queue on another node has 4 MiB of credit.
_READ_AHEAD_BYTES = 4 << 20  # Past the publishes that wait for a limit on their rate.


class BackPressure(Feature):
    chance = 0.01

    def __init__(self, world, random):
        super().__init__(world, random)
        self._targets = [world.add_queue(f"flooded{n}", random, "classic") for n in range(2)]
        self._node, *others = random.sample(list(world.nodes.values()), 3)
        for queue, node in zip(self._targets, others, strict=True):
            queue.node, queue.consumer_count = node.name, 0

    def suits(self, queue):
        return False

    async def set_up(self):
        await self.world.declare(
            spec.Exchange.Declare(0, _EXCHANGE, "fanout", durable=True),
            *(spec.Queue.Bind(0, queue.name, _EXCHANGE, "") for queue in self._targets),
        )

    async def run(self):
        world = self.world
        publisher = Publisher(world, "flood/publisher", self._node)
        frozen = world.nodes[self.random.choice(self._targets).node]
        route = _EXCHANGE, "", self._targets
        with suppress(ClosedError), await publisher.connect() as connection:
            messages = [publisher.new_message(*route, _BODY_BYTES) for _ in range(_MESSAGE_COUNT)]
            async with Fault(world, "freeze", self.random).of(frozen):
                frozen.freeze()
                with suppress(ClosedError):
                    await publisher.send(messages)
                await asyncio.sleep(0.3)
                frozen.thaw()
            is_answered = any(message.answered_at < NEVER for message in messages)
            taken = 0 if is_answered or connection.closed.done() else connection.socket.bytes_read
            is_limited = any(
                isinstance(each, publish_limits.PublishLimits) for each in world.features
            )
            allowed = _UNANSWERED_BYTES_MAX + _READ_AHEAD_BYTES * is_limited
            require(taken < allowed, "a publisher got {} bytes ahead", taken)
            await publisher.answered()
