"""Four workers share a queue, and still each customer's events are handled in order."""

import asyncio
import os
import random

import aio_pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
QUEUE = "example.orders"
CUSTOMERS = ["Ada", "Bob", "Cyd", "Dev", "Eve", "Fay"]
EVENTS = ["placed", "paid", "packed", "shipped"]


async def start_worker(connection, name, handled):
    async def work(message):
        await asyncio.sleep(random.uniform(0, 0.02))  # Some jobs take longer than others.
        print(f"{name}: {message.headers['x-group-id']} {message.body.decode()}")
        await message.ack()  # Only now can this customer's next event go, to any worker.
        handled.release()

    channel = await connection.channel()
    await channel.set_qos(prefetch_count=1)
    queue = await channel.get_queue(QUEUE)
    await queue.consume(work)


async def main():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue(
            QUEUE, durable=True, arguments={"x-message-groups": True}
        )
        for customer in CUSTOMERS:
            for event in EVENTS:
                headers = {"x-group-id": customer}
                message = aio_pika.Message(event.encode(), headers=headers, delivery_mode=2)
                await channel.default_exchange.publish(message, QUEUE)

        handled = asyncio.Semaphore(0)
        for number in range(1, 5):
            await start_worker(connection, f"worker {number}", handled)
        for _ in range(len(CUSTOMERS) * len(EVENTS)):
            await handled.acquire()

        await queue.delete(if_unused=False, if_empty=False)


if __name__ == "__main__":
    asyncio.run(main())
