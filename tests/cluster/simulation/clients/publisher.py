"""A publisher, which records when each message was sent and how it was answered."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.history import (
    NEVER,
    Message,
    require,
)

_MESSAGES_MAX = 90  # Of all publishers. A run's cost grows with them.


class Publisher:
    """Publishes through one node, with confirms or in transactions."""

    connection_class = Connection

    def __init__(self, world, name, node, *, is_transactional=False):
        self._world = world
        self._name = name
        self._node = node
        self._random = world.random_for(name)
        self._is_transactional = is_transactional
        self._unconfirmed = {}  # By delivery tag.
        self._last_tag = 0
        self._all_answered = None
        self.connection = None

    async def run(self):
        """Publish bursts along random routes until the workload ends."""
        world, random = self._world, self._random
        while world.is_busy:
            with suppress(ClosedError), await self.connect():
                while world.is_busy and len(world.history.messages) < _MESSAGES_MAX:
                    count = random.choice([1, 1, 2, 3, 6])
                    await self.send([self.random_message() for _ in range(count)])
                    await world.pause(random, 0.7)
                await self.answered()
                return
            await world.pause(random, 1.0)

    async def connect(self):
        self._unconfirmed, self._last_tag = {}, 0
        self.connection = self.connection_class(self._world, self._node, self._name, self._on_event)
        select = spec.Tx.Select() if self._is_transactional else spec.Confirm.Select()
        await self.connection.call(select)
        return self.connection

    def new_message(self, exchange, routing_key, targets, body_bytes):
        messages = self._world.history.messages
        route = exchange, routing_key, targets
        messages.append(Message(len(messages), self.connection, *route, body_bytes))
        return messages[-1]

    def random_message(self, route=None):
        """Return a message with the headers and properties that its queues' features choose."""
        random, world = self._random, self._world
        message = self.new_message(
            *route or random.choice(world.routes), random.choice([0, 30, 300])
        )
        for feature in world.features:
            if any(queue in feature.queues for queue in message.targets):
                feature.prepare(message)
        return message

    def repeat_of(self, original):
        """Return a new message that differs from the original only in its number."""
        messages = self._world.history.messages
        unsent = {"sent_at": NEVER, "answered_at": NEVER, "is_confirmed": False}
        messages.append(replace(original, number=len(messages), **unsent))
        return messages[-1]

    async def send(self, messages):
        """Publish the messages, and end their transaction if there is one."""
        world = self._world
        for message in messages:
            properties = spec.BasicProperties(headers=message.headers, **message.properties)
            self.connection.publish(message.exchange, message.routing_key, properties, message.body)
            if world.is_traced:
                route = f"{message.exchange!r} with key {message.routing_key!r}"
                extras = message.headers | message.properties
                world.trace(self._name, f"publishes {message} to {route}, {extras}")
            if not self._is_transactional:
                self._last_tag += 1
                self._unconfirmed[self._last_tag] = message
                message.sent_at = world.clock.now
        if self._is_transactional:
            await self._end_transaction(messages)

    async def answered(self):
        """Wait until every publish is confirmed or nacked, or the connection ends."""
        if self._unconfirmed:
            self._all_answered = self._world.loop.create_future()
            either = [self._all_answered, self.connection.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)

    async def _end_transaction(self, messages):
        if self._random.random() < 0.15:
            self._world.trace(self._name, "rolls back")
            await self.connection.call(spec.Tx.Rollback())
            return
        committed = self.connection.call(spec.Tx.Commit())
        for message in messages:
            message.sent_at = self._world.clock.now
        await committed
        self._world.reached["transactions"] += 1
        for message in messages:
            self._record_answer(message, is_confirmed=True)

    def _on_event(self, method, _properties, _body):
        if isinstance(method, spec.Basic.Return):
            return  # Its confirm follows, so only the deletion of its queues can account for it.
        last = method.delivery_tag
        require(last in self._unconfirmed, "{} got a second answer for tag {}", self._name, last)
        for tag in [tag for tag in self._unconfirmed if tag <= last] if method.multiple else [last]:
            message = self._unconfirmed.pop(tag)
            self._record_answer(message, is_confirmed=isinstance(method, spec.Basic.Ack))
        if not self._unconfirmed and self._all_answered and not self._all_answered.done():
            self._all_answered.set_result(None)

    def _record_answer(self, message, *, is_confirmed):
        world = self._world
        message.answered_at, message.is_confirmed = world.clock.now, is_confirmed
        world.reached["confirms" if is_confirmed else "nacks"] += 1
        world.trace(self._name, f"{message} is {'confirmed' if is_confirmed else 'nacked'}")
