"""Exclusive and transient queues, which clients declare and bind during the faults.

Such a queue gets every confirmed publish from any node, in order, for as long as its consumer
lasts. An exclusive queue ends with its connection, and a transient one with its node.
"""

import asyncio
from contextlib import suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import LABEL, NEVER, Queue, require

_QUEUES_MAX = 5
_SETTLE_SECONDS = 1.5  # For a whole cluster to deliver a message, or to delete a queue.


class TemporaryQueues(Feature):
    chance = 0.08

    def __init__(self, world, random):
        super().__init__(world, random)
        self._declared = {}  # By name: the queue, whether it is exclusive, and since when.

    def suits(self, queue):
        return False

    async def run(self):
        world = self.world
        for number in range(_QUEUES_MAX):
            if world.is_busy:
                with suppress(ClosedError):
                    await self._use_queue(f"temporary{number}")
                await world.pause(self.random, 0.5)
        since = world.clock.now
        while not self._has_settled(since):
            await asyncio.sleep(0.1)
        for declared in self._declared.values():
            await self._check_end(*declared)

    async def _use_queue(self, key):
        world, random = self.world, self.random
        node, is_exclusive = self._any_node(), random.random() < 0.6
        name = random.choice([key, ""])  # Without one, the broker names the queue.
        with Connection(world, node, f"{key}/owner") as owner:
            queue = Queue(name, "classic", node.name)
            if name:  # The declare may take effect without an answer.
                self._declared[name] = queue, is_exclusive, NEVER
            reply = await owner.call(spec.Queue.Declare(0, name, exclusive=is_exclusive))
            queue.name = reply.queue
            self._declared[queue.name] = queue, is_exclusive, world.clock.now
            world.trace(owner.name, f"has declared {queue} on {node}, exclusive={is_exclusive}")
            world.reached[f"queue: {'exclusive' if is_exclusive else 'transient'}"] += 1
            await owner.call(spec.Queue.Bind(0, queue.name, "amq.direct", key))
            if is_exclusive:
                await self._exchange_messages(owner, queue, key)
                return
        with Connection(world, self._any_node(), f"{key}/consumer") as connection:
            await self._exchange_messages(connection, queue, key)

    async def _exchange_messages(self, connection, queue, key):
        """Consume without acks, publish through any nodes, and wait for what was confirmed."""
        world, random = self.world, self.random
        received, sent = [], []

        def on_event(method, _properties, body):
            if isinstance(method, spec.Basic.Cancel):
                connection.socket.hang_up()
            else:
                received.append(self.history.messages[int(LABEL.match(body)[1])])
                world.trace(connection.name, f"gets {received[-1]}")

        connection.on_event = on_event
        await connection.call(spec.Basic.Consume(0, queue.name, "tag"))
        world.trace(connection.name, f"consumes on {connection.node}")
        for _ in range(random.choice([1, 2, 4])):
            node = self._any_node()
            publisher = Publisher(world, f"{key}/publisher", node)
            route = random.choice([("amq.direct", key), ("", queue.name)])
            with suppress(ClosedError), await publisher.connect():
                messages = [publisher.new_message(*route, [], 0) for _ in range(2)]
                sent += messages
                await publisher.send(messages)
                await publisher.answered()
            await world.pause(random, 0.3)
        confirmed, since = [message for message in sent if message.is_confirmed], world.clock.now
        while not connection.closed.done() and not set(confirmed) <= set(received):
            require(not self._has_settled(since), "temporary {} lost a message", queue)
            await asyncio.sleep(0.05)
        require(set(received) <= set(sent), "temporary {} got another's message", queue)
        arrived = [message for message in received if message in confirmed]
        is_in_order = arrived == [message for message in confirmed if message in arrived]
        require(is_in_order, "temporary {} repeated or reordered messages", queue)

    async def _check_end(self, queue, is_exclusive, declared_at):
        """Check that no node knows a queue that must be gone, and delete any other."""
        if not is_exclusive and not self.history.went_down(queue, after=declared_at):
            await self.world.declare(spec.Queue.Delete(0, queue.name))
            return
        for node in self.world.nodes.values():
            with suppress(ClosedError), Connection(self.world, node, "operator") as connection:
                await connection.call(spec.Queue.Declare(0, queue.name, passive=True))
                require(False, "temporary {} is still known to {}", queue, node)

    def _has_settled(self, since):
        return self.world.clock.now > max(since, self.history.recovered_at) + _SETTLE_SECONDS

    def _any_node(self):
        return self.random.choice(list(self.world.nodes.values()))
