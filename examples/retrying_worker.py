"""A worker whose failed jobs come back after a growing wait, until the queue gives up on them."""

import os

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
QUEUE = "example.webhooks"
FAILED = "example.webhooks.failed"
FAILURES = {"flaky.example": 2, "gone.example": 1000, "sound.example": 0}


def call(site, earlier_attempts):
    if earlier_attempts < FAILURES[site]:
        raise ConnectionError(site)


def work(channel, method, properties, body):
    site, earlier_attempts = body.decode(), properties.headers["x-delivery-count"]
    try:
        call(site, earlier_attempts)
    except ConnectionError:
        print(f"{site} failed on attempt {earlier_attempts + 1}")
        channel.basic_nack(method.delivery_tag)  # The broker holds it back, and others go on.
    else:
        print(f"{site} answered on attempt {earlier_attempts + 1}")
        channel.basic_ack(method.delivery_tag)


def main():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.queue_declare(FAILED, durable=True)
        arguments = {
            "x-delayed-retry-min": 50,  # Waits of 50, 100 and 200 ms.
            "x-delayed-retry-multiplier": 2,
            "x-delivery-limit": 3,  # Retries, after which the job goes to FAILED.
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": FAILED,
        }
        channel.queue_declare(QUEUE, durable=True, arguments=arguments)
        for site in FAILURES:
            channel.basic_publish("", QUEUE, site, pika.BasicProperties(delivery_mode=2))

        channel.basic_qos(prefetch_count=1)
        channel.basic_consume(QUEUE, work)
        _method, _properties, site = next(channel.consume(FAILED, auto_ack=True))
        print(f"{site.decode()} was given up")

        channel.queue_delete(QUEUE)
        channel.queue_delete(FAILED)


if __name__ == "__main__":
    main()
