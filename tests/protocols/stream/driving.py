"""Shorthands for the tests that drive rstream, RabbitMQ's stream client for Python."""

import asyncio

from rstream import AMQPMessage, ConsumerOffsetSpecification, OffsetType, amqp_decoder

from tests.protocols.stream.client import port_of
from tests.support.waiting import DEADLINE_S

FROM_FIRST = ConsumerOffsetSpecification(OffsetType.FIRST)


def address_of(broker, vhost="/"):
    login = {"username": "guest", "password": "guest", "vhost": vhost}
    return {"host": "127.0.0.1", "port": port_of(broker)} | login


def numbered(number):
    """Return a message whose body is its publishing id."""
    message = AMQPMessage(body=b"%d" % number)
    message.publishing_id = number
    return message


class Inbox(list):
    """Collects what a consumer is given, as pairs of an offset and a body."""

    async def subscribe(self, consumer, *stream, **options):
        options.setdefault("offset_specification", FROM_FIRST)
        await consumer.subscribe(*stream, self._add, decoder=amqp_decoder, **options)
        return self

    async def bodies(self, count):
        async with asyncio.timeout(DEADLINE_S):
            while len(self) < count:
                await asyncio.sleep(0.01)
        return [body for _, body in self]

    async def _add(self, message, context):
        self.append((context.offset, bytes(message.body)))
