"""Reads a stream with RabbitMQ's own Python client of AMQP 1.0, without its endless loop."""

from rabbitmq_amqp_python_client import AMQPMessagingHandler

from tests.support.waiting import DEADLINE_S


class OfficialReader(AMQPMessagingHandler):
    """A consumer that accepts and keeps its messages."""

    def __init__(self, connection, address, options):
        super().__init__()
        self._messages = []
        self._consumer = connection.consumer(address, self, options)

    def on_amqp_message(self, event):
        self._messages.append(event.message)
        self.delivery_context.accept(event)

    def take(self, count):
        self._consumer._conn.wait(lambda: len(self._messages) >= count, DEADLINE_S)
        taken, self._messages = self._messages, []
        return taken
