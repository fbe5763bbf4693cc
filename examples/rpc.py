"""Request and reply with direct reply-to, which spares the client a reply queue of its own."""

import os
import uuid

import pika

URL = os.environ.get("AMQP_URL", "amqp://guest:guest@localhost:5672/")
QUEUE = "example.square"
REPLY_TO = "amq.rabbitmq.reply-to"


def start_server(channel):
    def answer(channel, method, request, body):
        reply = pika.BasicProperties(correlation_id=request.correlation_id)
        channel.basic_publish("", request.reply_to, str(int(body) ** 2), reply)
        channel.basic_ack(method.delivery_tag)

    channel.queue_declare(QUEUE, exclusive=True)
    channel.basic_consume(QUEUE, answer)


class Client:
    def __init__(self, channel):
        self._channel = channel
        self._replies = {}
        # This must come before the first request, on the same channel, and with auto-ack.
        channel.basic_consume(REPLY_TO, self._keep_reply, auto_ack=True)

    def square(self, number):
        request = pika.BasicProperties(reply_to=REPLY_TO, correlation_id=str(uuid.uuid4()))
        self._channel.basic_publish("", QUEUE, str(number), request)
        while request.correlation_id not in self._replies:
            self._channel.connection.process_data_events(time_limit=None)
        return int(self._replies.pop(request.correlation_id))

    def _keep_reply(self, _channel, _method, properties, body):
        self._replies[properties.correlation_id] = body


def main():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        start_server(connection.channel())  # A real server is a process of its own.
        client = Client(connection.channel())
        for number in (3, 12):
            print(f"{number} squared is {client.square(number)}")


if __name__ == "__main__":
    main()
