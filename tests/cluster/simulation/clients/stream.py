"""Clients of a stream. Each checks what it is told, and `StreamHistory` compares the readers."""

import asyncio
from contextlib import suppress
from itertools import count

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.history import LABEL, NEVER, require

STREAM = "stream"
_FIRST_NUMBER = 1_000_000  # Above those of the queues' messages.
_BURSTS_MAX = 12


class StreamHistory:
    """What has been published to the stream, and what any reader has found at each offset."""

    def __init__(self, world):
        self.world = world
        self.bodies = {}  # By number.
        self.confirmed = set()
        self.named = []  # The numbers of the named publisher's messages, by publishing id.
        self.at_offset = {}
        self.skipped_to = 0  # The highest offset that a reader has got in place of an earlier one.
        self._numbers = count(_FIRST_NUMBER)

    def new_message(self, size):
        number = next(self._numbers)
        self.bodies[number] = b"<message %d>" % number + b"." * size
        return number

    def on_confirmed(self, number):
        self.confirmed.add(number)
        self.world.reached["stream confirms"] += 1
        self._require_on_two_disks(number, "confirmed")

    def on_read(self, offset, body):
        number = int(LABEL.match(body)[1])
        require(body == self.bodies[number], "stream message {} has another body", number)
        earlier = self.at_offset.setdefault(offset, number)
        require(earlier == number, "offset {} names messages {} and {}", offset, earlier, number)
        self._require_on_two_disks(number, "read")

    def _require_on_two_disks(self, number, event):
        times = sorted(node.written_at.get(number, NEVER) for node in self.world.nodes.values())
        require(times[1] < NEVER, "stream message {} was {} from one disk", number, event)


class _Client:
    def __init__(self, history, name):
        self.history = history
        self.world = history.world
        self.name = name
        self.random = self.world.random_for(name)

    def any_node(self):
        return self.random.choice(list(self.world.nodes.values()))

    async def bursts(self):
        for _ in range(_BURSTS_MAX):
            if self.world.is_busy:
                yield
                await self.world.pause(self.random, 0.5)


class AmqpPublisher(_Client):
    """Publishes with confirms or in transactions, through a new node each time."""

    async def run(self):
        await asyncio.gather(*[self.world.spawn(self._burst()) async for _ in self.bursts()])

    async def _burst(self):
        random, history, answered = self.random, self.history, self.world.loop.create_future()
        sizes = [random.choice([0, 30, 300, 1000]) for _ in range(random.choice([1, 2, 5]))]
        unanswered = dict(enumerate(map(history.new_message, sizes), 1))
        is_transactional = random.random() < 0.2

        def on_event(method, *_):
            if isinstance(method, spec.Basic.Return):  # A restore of the store has lost the stream.
                unanswered.clear()
            last = getattr(method, "delivery_tag", 0)
            for tag in [
                tag for tag in unanswered if tag == last or (tag < last and method.multiple)
            ]:
                number = unanswered.pop(tag)
                if isinstance(method, spec.Basic.Ack):
                    history.on_confirmed(number)
            if not unanswered and not answered.done():
                answered.set_result(None)

        with suppress(ClosedError), Connection(self.world, self.any_node(), self.name) as client:
            client.on_event = on_event
            await client.call(spec.Tx.Select() if is_transactional else spec.Confirm.Select())
            for number in unanswered.values():
                client.publish("", STREAM, spec.BasicProperties(), history.bodies[number])
            if is_transactional:
                await client.call(spec.Tx.Commit())
                for number in unanswered.values():
                    history.on_confirmed(number)
            else:
                await asyncio.wait([answered, client.closed], return_when=asyncio.FIRST_COMPLETED)


class NamedPublisher(_Client):
    """Sends all that is unconfirmed again, and sometimes more, as a client that reconnects does."""

    async def run(self):
        history, confirmed_count = self.history, 0
        async for _ in self.bursts():
            history.named += [history.new_message(30) for _ in range(self.random.choice([1, 3]))]
            stream = self.any_node().stream(STREAM)
            with suppress(ConnectionError):
                if self.random.random() < 0.3:
                    highest = await stream.publisher_sequence(self.name)
                    stored_count = 0 if highest is None else highest + 1
                    require(stored_count >= confirmed_count, "a publisher's highest id was lost")
                    confirmed_count = stored_count
                first = max(confirmed_count - self.random.choice([0, 0, 2]), 0)
                unconfirmed = list(enumerate(history.named))[first:]
                if unconfirmed:
                    await stream.append(self.name, {n: history.bodies[m] for n, m in unconfirmed})
                confirmed_count = len(history.named)
            for number in history.named[:confirmed_count]:
                if number not in history.confirmed:
                    history.on_confirmed(number)


class OffsetKeeper(_Client):
    """Stores an offset through one node, and looks it up through another."""

    def __init__(self, history, name):
        super().__init__(history, name)
        self._confirmed, self._in_doubt = None, set()

    async def run(self):
        offsets = count()
        async for _ in self.bursts():
            with suppress(ConnectionError):
                await self.check()
            offset = next(offsets)
            self._in_doubt.add(offset)
            with suppress(ConnectionError):
                await self.any_node().stream(STREAM).store_offset(self.name, offset)
                self._in_doubt.remove(offset)
                self._confirmed = offset

    async def check(self):
        found = await self.any_node().stream(STREAM).stored_offset(self.name)
        is_right = found == self._confirmed or found in self._in_doubt
        require(is_right, "the stored offset is {}, and not {}", found, self._confirmed)


class Reader(_Client):
    """Reads through one node. It subscribes again only if its connection ends."""

    def __init__(self, history, node):
        super().__init__(history, f"stream/{node.name}")
        self._node = node
        self._client = None
        self.next_offset = 0

    async def run(self):
        while True:
            with suppress(ClosedError), Connection(self.world, self._node, self.name) as client:
                self._client, client.on_event = client, self._on_event
                arguments = {"x-stream-offset": self.next_offset}
                await client.call(spec.Basic.Qos(prefetch_count=self.random.choice([1, 5, 100])))
                await client.call(spec.Basic.Consume(0, STREAM, "reader", arguments=arguments))
                await client.closed
            await asyncio.sleep(0.2)

    def _on_event(self, method, properties, body):
        if isinstance(method, spec.Basic.Cancel):
            is_restore = any("store_" in fault.kind for fault in self.world.history.faults)
            require(is_restore, "{} was cancelled", self.name)
            self._client.socket.hang_up()
            return
        offset, history = properties.headers["x-stream-offset"], self.history
        require(offset >= self.next_offset, "{} got offset {} again", self.name, offset)
        if offset > self.next_offset:
            history.skipped_to = max(history.skipped_to, offset)
        self.next_offset = offset + 1
        self.world.trace(self.name, f"reads {body[:17]} at {offset}")
        history.on_read(offset, body)
        self._client.send(spec.Basic.Ack(method.delivery_tag))
