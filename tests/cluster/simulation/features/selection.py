"""An operator removes or moves the messages that match a `where`, and no other is touched."""

from contextlib import suppress

from tests.cluster.simulation.checks.accounting import is_accounted_for
from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import SLACK, Period, require

_MESSAGES_MAX = 24


class Selection(Feature):
    chance = 0.1

    def __init__(self, world, random):
        super().__init__(world, random)
        self._source = world.add_queue("mixed", random, None)
        self._source.consumer_count = int(random.random() < 0.2)
        self._target = world.add_queue("picked", random, None)
        self._target.moved_from = self._source
        self._source.features.append(self)
        self._target.features.append(self)
        self._messages = []
        self._taken = dict.fromkeys(("remove", "move"), 0)
        self._removed_at = {}  # The messages that were confirmed before a removal that completed.

    def suits(self, queue):
        return False

    async def run(self):
        world, random = self.world, self.random
        while world.is_busy:
            if len(self._messages) < _MESSAGES_MAX:
                node = random.choice(list(world.nodes.values()))
                publisher = Publisher(world, "mixed/publisher", node)
                with suppress(ClosedError), await publisher.connect():
                    await self._refill(publisher)
            await world.pause(random, 0.4)
            await self._select(random.choice(["remove", "move"]))

    def explains_absence(self, copy):
        if copy.queue is self._target:
            return False
        fate = copy.message.headers["fate"]
        moved = fate == "move" and is_accounted_for(
            self.history, self._target.copy_of(copy.message)
        )
        return fate == "remove" or moved

    def keeps_order(self, first, second):
        """A move holds its messages back from the source's consumers, and they from the move."""
        if first.queue is self._target:
            return not self._source.consumer_count and not self.history.may_be_doubled(first)
        return "move" not in (first.message.headers["fate"], second.message.headers["fate"])

    def check(self, queue):
        if queue is self._target:
            return
        arrived = 0
        for message in self._messages:
            copy, arrival = queue.copy_of(message), self._target.copy_of(message)
            arrived += bool(arrival.deliveries)
            is_stray = arrival.deliveries and message.headers["fate"] != "move"
            require(not is_stray, "{} was moved, and does not match", copy)
            if message in self._removed_at and not queue.consumer_count:
                is_back = any(each.at > self._removed_at[message] for each in copy.deliveries)
                require(not is_back, "{} outlived its removal", copy)
        is_exact = self.history.faults or arrived == self._taken["move"]
        require(is_exact, "{} were moved, and {} reported", arrived, self._taken["move"])

    async def _refill(self, publisher):
        random, source = self.random, self._source
        sizes = [random.choice([0, 0, 1000]) for _ in range(6)]
        messages = [publisher.new_message("", source.name, [source], size) for size in sizes]
        for message in messages:
            message.headers["fate"] = random.choice(["stay", "remove", "move"])
        self._messages += messages
        await publisher.send(messages)
        await publisher.answered()

    async def _select(self, fate):
        """Ask each node in turn, since only one that takes itself for the owner can act."""
        world, source = self.world, self._source
        destination = self._target.name if fate == "move" else None
        for node in self.random.sample(list(world.nodes.values()), len(world.nodes)):
            began = world.clock.now
            source.moves.append(period := Period("move", began))
            answer = await node.select(source.name, destination, {"header.fate": fate})
            period.end = world.clock.now + SLACK
            if answer:
                count, problem = answer
                world.trace("operator", f"{fate}s {count} on {node}: {problem}")
                world.reached[f"{fate}d by where"] += count
                self._taken[fate] += count
                for message in self._messages if fate == "remove" and not problem else []:
                    if message.headers["fate"] == fate and message.confirmed_at < began:
                        self._removed_at.setdefault(message, world.clock.now)
                return
