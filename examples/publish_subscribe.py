"""Publish/subscribe: every subscriber gets its own copy of the events that match its pattern."""

import os

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
EXCHANGE = "example.events"

# In a pattern, * stands for one word and # for any number of words, even none.
SUBSCRIPTIONS = {"audit": "#", "shipping": "order.*", "welcome": "user.created"}
EVENTS = {"order.paid": "order 17", "user.created": "Ada", "user.deleted": "Bob"}


def subscribe(channel, pattern):
    # The broker names this queue, and deletes it when the connection ends.
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(queue, EXCHANGE, pattern)
    return queue


def print_events(channel, subscriber, queue):
    while True:
        method, _properties, body = channel.basic_get(queue, auto_ack=True)
        if method is None:
            return
        print(f"{subscriber} received {method.routing_key}: {body.decode()}")


def main():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.exchange_declare(EXCHANGE, "topic", auto_delete=True)
        queues = {name: subscribe(channel, pattern) for name, pattern in SUBSCRIPTIONS.items()}

        # The publisher names an exchange and a topic, and knows nothing of who listens.
        for topic, body in EVENTS.items():
            channel.basic_publish(EXCHANGE, topic, body)

        for subscriber, queue in queues.items():
            print_events(channel, subscriber, queue)


if __name__ == "__main__":
    main()
