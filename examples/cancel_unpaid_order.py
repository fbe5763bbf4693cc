"""A delayed action: cancel each order that is still unpaid when its time is up.

Each order leaves a reminder in a queue that nobody consumes. When the reminder expires, the broker
dead-letters it to a second queue, whose consumer looks at the order.
"""

import os

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
WAITING = "example.orders.waiting"
DUE = "example.orders.due"
TIME_TO_PAY_MS = 500  # A real shop would allow half an hour.


def declare_queues(channel):
    channel.queue_declare(DUE, durable=True)
    channel.queue_declare(
        WAITING,
        durable=True,
        arguments={
            "x-message-ttl": TIME_TO_PAY_MS,
            "x-dead-letter-exchange": "",  # The default exchange routes by queue name.
            "x-dead-letter-routing-key": DUE,
        },
    )


def place_order(channel, order):
    channel.basic_publish("", WAITING, order, pika.BasicProperties(delivery_mode=2))
    print(f"{order} placed")


def review_orders(channel, count, paid):
    for reviewed, (method, _properties, body) in enumerate(channel.consume(DUE), start=1):
        order = body.decode()
        print(f"{order} is paid: kept" if order in paid else f"{order} is unpaid: cancelled")
        channel.basic_ack(method.delivery_tag)
        if reviewed == count:
            break
    channel.cancel()


def main():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        declare_queues(channel)

        orders = ["order 1", "order 2"]
        for order in orders:
            place_order(channel, order)
        review_orders(channel, len(orders), paid={"order 1"})

        channel.queue_delete(WAITING)
        channel.queue_delete(DUE)


if __name__ == "__main__":
    main()
