"""A dead-letter exchange, whose queues may be on other nodes, be full, or be bound only later.

`checks/accounting.py` follows each dead letter to those queues, or to the parking queue.
"""

from pika import spec

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require

_EXCHANGE = "dead"


class DeadLettering(Feature):
    chance = 0.55

    def __init__(self, world, random):
        super().__init__(world, random)
        count = random.choice([1, 1, 2])
        self._targets = [world.add_queue(f"dead{number}", random) for number in range(count)]
        self._is_bound_late = count == 1 and random.random() < 0.2
        for target in self._targets:
            target.takes_dead_letters = True
            target.features.append(self)
            if random.random() < 0.2:
                target.arguments |= {"x-max-length": 2, "x-overflow": "reject-publish"}

    def configure(self, queue):
        queue.arguments["x-dead-letter-exchange"] = _EXCHANGE
        queue.dead_letter_targets = self._targets
        if self.random.random() < 0.4:
            queue.arguments["x-dead-letter-strategy"] = "at-least-once"

    async def set_up(self):
        bindings = [] if self._is_bound_late else self._bindings()
        await self.world.declare(
            spec.Exchange.Declare(0, _EXCHANGE, "fanout", durable=True), *bindings
        )

    async def run(self):
        if self._is_bound_late:
            await self.world.pause(self.random, 1.0)
            await self.world.declare(*self._bindings())

    def explains_absence(self, copy):
        """Under at-most-once, a full target may refuse a dead letter that another target takes."""
        source = copy.source
        return (
            source is not None
            and "x-max-length" in copy.queue.arguments
            and "x-dead-letter-strategy" not in source.queue.arguments
            and any(
                self._may_have_arrived(target.copy_of(copy.message, source))
                for target in self._targets
                if target is not copy.queue
            )
        )

    def check(self, queue):
        if "x-dead-letter-strategy" not in queue.arguments:
            return
        if min(queue.delete_sent_at, queue.deleted_at) < NEVER or queue.may_delete_itself:
            return
        for copy in queue.copies.values():
            for dead_letter in copy.dead_letters:
                is_parked = dead_letter.queue not in self._targets
                is_promised = not copy.message.is_held_by_exchange
                require(not (is_parked and is_promised), "{} should have waited", dead_letter)

    def _may_have_arrived(self, dead_letter):
        others = [feature for feature in dead_letter.queue.features if feature is not self]
        is_lost = any(feature.explains_absence(dead_letter) for feature in others)
        return dead_letter.deliveries or is_lost or dead_letter.queue.lost_all_replicas

    def _bindings(self):
        return [spec.Queue.Bind(0, target.name, _EXCHANGE, "") for target in self._targets]
