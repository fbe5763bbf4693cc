"""An operator moves messages out of a queue, to a destination or back to where they died.

The targets may be replicated, on another node, or full. Nothing but a move enters a target once the
clients have started, so a target that drops a message has broken a promise.
"""

from contextlib import suppress

from tests.cluster.simulation.checks.accounting import is_accounted_for
from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import SLACK, Period, require

_LIMITS = [{}, {}, {"x-max-length": 2}, {"x-max-length": 5}, {"x-max-length-bytes": 1500}]
_MESSAGES_MAX = 24


class OperatorMove(Feature):
    chance = 0.12

    def __init__(self, world, random):
        super().__init__(world, random)
        kind = "classic" if random.random() < 0.3 else None
        self._source = world.add_queue("inbox", random, kind)
        self._source.consumer_count = int(random.random() < 0.2)
        self._source.features.append(self)
        self._is_sending_back = random.random() < 0.3
        count = 2 if self._is_sending_back else 1
        self._targets = [self._add_target(f"outbox{number}") for number in range(count)]
        self._target_of = {}  # For each message of the source.
        self._moved = 0

    def suits(self, queue):
        return False

    async def set_up(self):
        publisher = Publisher(self.world, "inbox/publisher", self.world.nodes[self._source.node])
        with await publisher.connect():
            for target in self._targets:
                route, count = ("", target.name, [target]), self.random.choice([0, 1, 2])
                await publisher.send([publisher.new_message(*route, 0) for _ in range(count)])
            await self._refill(publisher)

    async def run(self):
        world, random = self.world, self.random
        while world.is_busy:
            await world.pause(random, 0.4)
            await self._move(random.choice([1, 2, 4, None]))
            if len(self._target_of) < _MESSAGES_MAX and random.random() < 0.6:
                node = random.choice(list(world.nodes.values()))
                publisher = Publisher(world, "inbox/publisher", node)
                with suppress(ClosedError), await publisher.connect():
                    await self._refill(publisher)

    def explains_absence(self, copy):
        return copy.queue is self._source and is_accounted_for(self.history, self._arrival(copy))

    def keeps_order(self, first, second):
        """A move holds messages back from the source's consumers, and they from the move."""
        return not self._source.consumer_count and not self.history.may_be_doubled(first)

    def check(self, queue):
        if queue is not self._source:
            return
        history, arrived = self.history, 0
        for message, target in self._target_of.items():
            copy, arrival = queue.copy_of(message), target.copy_of(message)
            arrived += bool(arrival.deliveries)
            if arrival.deliveries and any(delivery.is_final for delivery in copy.deliveries):
                is_in_doubt = queue.consumer_count and copy.deliveries[0].at < history.recovered_at
                may_repeat = is_in_doubt or history.may_be_doubled(arrival)
                require(may_repeat, "{} was moved, and stayed too", copy)
            for other in self._targets:
                is_stray = other is not target and other.copy_of(message).deliveries
                require(not is_stray, "{} was moved to {}", copy, other)
        is_exact = history.faults or arrived == self._moved
        require(is_exact, "{} messages were moved, and {} reported", arrived, self._moved)

    def _add_target(self, name):
        random, source = self.random, self._source
        is_beside = random.random() < 0.25
        target = self.world.add_queue(name, random, "classic" if is_beside else None)
        target.node = source.node if is_beside else target.node
        target.moved_from = source
        target.features.append(self)
        if limit := random.choice(_LIMITS):
            overflow = random.choice(["drop-head", "drop-head", "reject-publish"])
            target.arguments |= limit | {"x-overflow": overflow}
            if overflow == "drop-head":
                target.consumer_count = 0  # A requeue may push a message out.
        return target

    def _arrival(self, copy):
        return self._target_of[copy.message].copy_of(copy.message)

    async def _refill(self, publisher):
        random, source, messages = self.random, self._source, []
        for _ in range(random.choice([2, 4, 6])):
            message = publisher.new_message("", source.name, [source], random.choice([0, 0, 1000]))
            target = self._target_of[message] = random.choice(self._targets)
            death = {"queue": target.name, "exchange": "", "routing-keys": [target.name]}
            message.headers["x-death"] = [death]
            messages.append(message)
        await publisher.send(messages)
        await publisher.answered()

    async def _move(self, count):
        """Ask each node in turn, since only one that takes itself for the owner can move."""
        world, source = self.world, self._source
        destination = None if self._is_sending_back else self._targets[0].name
        for node in self.random.sample(list(world.nodes.values()), len(world.nodes)):
            source.moves.append(Period("move", world.clock.now))
            answer = await node.move(source.name, destination, count)
            source.moves[-1].end = world.clock.now + SLACK
            if answer:
                moved, problem = answer
                world.trace("operator", f"has moved {moved} of {count} on {node}: {problem}")
                world.reached["moved messages"] += moved
                world.reached[f"moves: {problem or 'complete'}"] += 1
                require(count is None or moved <= count, "{} moved, of {}", moved, count)
                self._moved += moved
                return
