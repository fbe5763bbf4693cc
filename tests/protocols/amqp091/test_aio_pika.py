"""A second client library, which pipelines where blocking pika waits."""

import asyncio

import aio_pika
import pytest
from aio_pika.exceptions import DeliveryError

from tests.support.messaging import numbered
from tests.support.waiting import DEADLINE_S


@pytest.fixture
def run(broker_url):
    """Runs a coroutine function on a fresh connection and returns its result."""

    async def connected(scenario):
        async with asyncio.timeout(DEADLINE_S), await aio_pika.connect(broker_url) as connection:
            return await scenario(connection)

    return lambda scenario: asyncio.run(connected(scenario))


def test_concurrent_confirmed_publishes_are_all_consumed(run, name):
    bodies = numbered(300)

    async def scenario(connection):
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=20)
        queue = await channel.declare_queue(name, durable=True)
        messages = [aio_pika.Message(body, delivery_mode=2) for body in bodies]
        await asyncio.gather(*(channel.default_exchange.publish(m, name) for m in messages))
        received = []
        async with queue.iterator() as deliveries:
            while len(received) < len(bodies):
                message = await anext(deliveries)
                await message.ack()
                received.append(message.body)
        return received

    assert sorted(run(scenario)) == sorted(bodies)


def test_a_returned_message_fails_its_publish(run, name):
    async def scenario(connection):
        channel = await connection.channel(on_return_raises=True)
        await channel.default_exchange.publish(aio_pika.Message(b"lost"), name)

    with pytest.raises(DeliveryError, match="NO_ROUTE"):
        run(scenario)


def test_channels_work_side_by_side(run, new_name):
    async def echo(connection, key):
        channel = await connection.channel()
        exchange = await channel.declare_exchange(new_name(), "topic", durable=True)
        queue = await channel.declare_queue(new_name(), durable=True)
        await queue.bind(exchange, "*")
        await exchange.publish(aio_pika.Message(b"", delivery_mode=2), key)
        return (await queue.get(no_ack=True)).routing_key

    keys = [f"key{number}" for number in range(10)]
    assert run(lambda connection: asyncio.gather(*(echo(connection, k) for k in keys))) == keys
