"""rstream against one node."""

import asyncio

import pytest
from rstream import (
    AMQPMessage,
    CompressionType,
    Consumer,
    FilterConfiguration,
    OffsetSpecification,
    OffsetType,
    Producer,
    SuperStreamConsumer,
    SuperStreamCreationOption,
    SuperStreamProducer,
)

from tests.protocols.stream.driving import Inbox, address_of, numbered

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def address(broker, operator):
    return address_of(broker, operator.vhost)


def test_batches_duplicates_and_a_group_that_resumes_from_its_stored_offset(address, operator):
    async def resume(is_active, context):
        stored = await context.consumer.query_offset(context.stream, "app")
        return OffsetSpecification(OffsetType.OFFSET, stored + 1)

    async def run():
        async with Producer(**address) as producer, Consumer(**address) as consumer:
            await producer.create_stream("s", {"max-age": "1D"})
            for number in (1, 2, 2, 1):
                await producer.send_wait("s", numbered(number), publisher_name="till")
            batch = [AMQPMessage(body=b"packed"), AMQPMessage(body=b"too")]
            async with Producer(**address, default_batch_publishing_delay=0.01) as unnamed:
                await unnamed.send_sub_entry("s", batch, CompressionType.Gzip)
            everything = await Inbox().subscribe(consumer, "s")
            assert await everything.bodies(4) == [b"1", b"2", b"packed", b"too"]
            await consumer.store_offset("s", "app", 0)
            assert await consumer.query_offset("s", "app") == 0
        async with Consumer(**address) as consumer:
            group = {"single-active-consumer": "true", "name": "app"}
            rest = await Inbox().subscribe(
                consumer, "s", properties=group, consumer_update_listener=resume
            )
            assert await rest.bodies(3) == [b"2", b"packed", b"too"]

    asyncio.run(run())
    channel = operator.channel()
    channel.basic_qos(prefetch_count=10)
    deliveries = channel.consume("s", arguments={"x-stream-offset": 2})
    assert [next(deliveries)[2] for _ in "12"] == [b"packed", b"too"]


def test_a_filter_is_applied_by_the_broker(address):
    async def colour(message):
        return message.body.decode()

    async def run():
        async with (
            Producer(**address, filter_value_extractor=colour) as producer,
            Consumer(**address) as consumer,
        ):
            await producer.create_stream("s")
            for body in (b"red", b"green", b"red"):
                await producer.send_wait("s", AMQPMessage(body=body))
            only_red = FilterConfiguration(["red"], predicate=lambda _: True)
            inbox = await Inbox().subscribe(consumer, "s", filter_input=only_red)
            await inbox.bodies(2)
            assert inbox == [(0, b"red"), (2, b"red")]

    asyncio.run(run())


def test_a_super_stream_spreads_its_messages_and_loses_none(address):
    async def key(message):
        return message.body.decode()

    async def run():
        shape = {
            "super_stream": "orders",
            "super_stream_creation_option": SuperStreamCreationOption(3),
        }
        bodies = [b"%02d" % number for number in range(30)]
        async with (
            SuperStreamProducer(**address, **shape, routing_extractor=key) as producer,
            SuperStreamConsumer(**address, super_stream="orders") as consumer,
        ):
            for body in bodies:
                await producer.send(AMQPMessage(body=body))
            inbox = await Inbox().subscribe(consumer)
            assert sorted(await inbox.bodies(30)) == bodies
            assert [offset for offset, _ in inbox].count(0) == 3

    asyncio.run(run())
