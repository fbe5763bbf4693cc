"""An `x-delayed-message` exchange, which routes each message once it is due and never earlier."""

from pika import spec

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_EXCHANGE = "later"
_ROUNDING = 0.002


class DelayedExchange(Feature):
    async def set_up(self):
        arguments = {"x-delayed-type": "direct"}
        await self.world.declare(
            spec.Exchange.Declare(
                0, _EXCHANGE, "x-delayed-message", durable=True, arguments=arguments
            ),
            *(spec.Queue.Bind(0, queue.name, _EXCHANGE, "key") for queue in self.queues),
        )
        self.world.routes += [(_EXCHANGE, "key", self.queues)] * 2

    def prepare(self, message):
        if message.exchange == _EXCHANGE:
            delay_ms = message.headers["x-delay"] = self.random.choice([10, 150, 400, 900])
            message.delay, message.is_held_by_exchange = delay_ms / 1000, True

    def check(self, queue):
        for copy in queue.delivered_copies():
            early = copy.ready_from - copy.deliveries[0].at
            require(early < _ROUNDING, "{} came {:.3f} s early", copy, early)
