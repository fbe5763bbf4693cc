"""Temporary queues and exchanges, which clients declare and bind during the faults.

Such a queue gets every confirmed publish from any node, in order, for as long as its consumer
lasts. An exclusive queue ends with its connection, and a transient one with its node. Of two
clients that want one name, at most one gets a queue of its own. If only the store fails, none of
this is refused with 541, and in the end every node has the definitions that the store has.
"""

import asyncio
from contextlib import suppress

from pika import spec

from leveret.cluster.definitions.local_records import all_definitions
from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import LABEL, NEVER, Queue, require

_QUEUES_MAX = 8
_STORE_FAULTS = {"store_down", "store_frozen", "store_full"}
_FLAGS = {
    "exclusive": {"exclusive": True},
    "transient": {},
    "expiring": {"durable": True, "arguments": {"x-expires": 3_600_000}},
    "auto-delete": {"durable": True, "auto_delete": True},
}
_SETTLE_SECONDS = 1.5  # For a whole cluster to deliver a message, or to delete a queue.


class TemporaryQueues(Feature):
    chance = 0.08

    def __init__(self, world, random):
        super().__init__(world, random)
        self._declared = {}  # By name: the queue, its kind, and since when.

    def suits(self, queue):
        return False

    async def run(self):
        world = self.world
        for number in range(_QUEUES_MAX):
            if world.is_busy:
                use = self._use_queue if self.random.random() < 0.7 else self._contend
                try:
                    await use(f"temporary{number}")
                except ClosedError as error:
                    self._require_cause(error)
                await world.pause(self.random, 0.3)
        since = world.clock.now
        while not self._has_settled(since):
            await asyncio.sleep(0.1)
        for declared in self._declared.values():
            await self._check_end(*declared)
        for name in world.metadata.queue_names():
            if name.startswith("temporary") and ".recovered-" in name:
                await world.declare(spec.Queue.Delete(0, name))
        since = world.clock.now
        while (problem := self._find_disagreement()) is not None:
            require(not self._has_settled(since + world.lease), "{}", problem)
            await asyncio.sleep(0.1)

    def _require_cause(self, error):
        has_cause = {fault.kind for fault in self.history.faults} - _STORE_FAULTS
        require(error.code != 541 or has_cause, "a temporary queue was refused: {}", error)

    async def _contend(self, name):
        """Declare one name through two nodes at once, once exclusive and once in any way."""
        world, random = self.world, self.random
        nodes = random.sample(list(world.nodes.values()), 2)
        flags = [_FLAGS["exclusive"], random.choice([*_FLAGS.values(), {"durable": True}])]
        self._declared[name] = Queue(name, "classic", nodes[1].name), "contended", NEVER
        with (
            Connection(world, nodes[0], f"{name}/rival") as first,
            Connection(world, nodes[1], f"{name}/rival") as second,
        ):
            calls = [second.call(spec.Queue.Declare(0, name, **flags[1]))]
            await asyncio.sleep(random.choice([0, 0, 0.001, 0.3, 0.6]))
            calls.append(first.call(spec.Queue.Declare(0, name, **flags[0])))
            for reply in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(reply, ClosedError) and flags[1] in _FLAGS.values():
                    self._require_cause(reply)
            world.reached["names contended"] += 1
            # A node that has been cut off closes its clients, but perhaps has not noticed yet.
            if {fault.kind for fault in self.history.faults} <= _STORE_FAULTS:
                has_lost = first.closed.done() or second.closed.done()
                require(has_lost, "two clients have a queue named {}", name)

    async def _use_queue(self, key):
        world, random = self.world, self.random
        node, kind = self._any_node(), random.choice(["exclusive", *_FLAGS])
        is_durable = "durable" in _FLAGS[kind]
        name = key if is_durable else random.choice([key, key, ""])  # "" lets the broker name it.
        exchange = random.choice(["amq.direct", "temporary", key])
        with Connection(world, node, f"{key}/owner") as owner:
            queue = Queue(name, "classic", node.name)
            if name:  # The declare may take effect without an answer.
                self._declared[name] = queue, kind, NEVER
            reply = await owner.call(spec.Queue.Declare(0, name, **_FLAGS[kind]))
            queue.name = reply.queue
            self._declared[queue.name] = queue, kind, world.clock.now
            world.trace(owner.name, f"has declared {kind} {queue} on {node}")
            world.reached[f"queue: {kind}"] += 1
            if exchange != "amq.direct":
                await owner.call(spec.Exchange.Declare(0, exchange, "direct", auto_delete=True))
            await owner.call(spec.Queue.Bind(0, queue.name, exchange, key))
            if kind == "exclusive":
                await self._exchange_messages(owner, queue, exchange, key)
                return
        with Connection(world, self._any_node(), f"{key}/consumer") as connection:
            await self._exchange_messages(connection, queue, exchange, key)

    async def _exchange_messages(self, connection, queue, exchange, key):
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
            route = random.choice([(exchange, key), ("", queue.name)])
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

    async def _check_end(self, queue, kind, declared_at):
        """Check that no node knows a queue that must be gone, and delete any other."""
        is_lost = kind == "transient" and self.history.went_down(queue, after=declared_at)
        if kind != "exclusive" and not is_lost:
            await self.world.declare(spec.Queue.Delete(0, queue.name))
            return
        for node in self.world.nodes.values():
            with suppress(ClosedError), Connection(self.world, node, "operator") as connection:
                await connection.call(spec.Queue.Declare(0, queue.name, passive=True))
                require(False, "temporary {} is still known to {}", queue, node)

    def _find_disagreement(self):
        stored = set(filter(_is_temporary, self.world.metadata.server.entries))
        for node in self.world.nodes.values():
            known = {key for key, _ in all_definitions(node._process.broker) if _is_temporary(key)}
            if known != stored:
                return f"{node} and the store differ in {sorted(known ^ stored)}"
        return None

    def _has_settled(self, since):
        return self.world.clock.now > max(since, self.history.recovered_at) + _SETTLE_SECONDS

    def _any_node(self):
        return self.random.choice(list(self.world.nodes.values()))


def _is_temporary(key):
    return key.startswith(("q/%2F/temporary", "ex/%2F/temporary"))
