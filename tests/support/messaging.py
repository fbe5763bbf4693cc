"""Short words for what tests do with a pika channel."""

from contextlib import contextmanager
from dataclasses import dataclass

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker, UnroutableError

from tests.support.waiting import wait_until

QUORUM = {"x-queue-type": "quorum"}
HOUR_MS = 3_600_000


@dataclass
class Message:
    method: pika.amqp_object.Method
    properties: pika.BasicProperties
    body: bytes

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def redelivered(self):
        return self.method.redelivered

    @property
    def headers(self):
        return self.properties.headers or {}


class Inbox:
    """A consumer that keeps what it is sent."""

    def __init__(self, channel, queue, **options):
        self.channel = channel
        self.messages = []
        self.tag = channel.basic_consume(queue, self._keep, **options)

    @property
    def bodies(self):
        return [message.body for message in self.messages]

    def wait_for(self, count):
        wait_on(self.channel, lambda: len(self.messages) >= count)
        return list(self.messages)

    def wait_for_bodies(self, count):
        return [message.body for message in self.wait_for(count)]

    def cancel(self):
        self.channel.basic_cancel(self.tag)

    def _keep(self, _channel, method, properties, body):
        self.messages.append(Message(method, properties, body))


def wait_on(channel, condition):
    """Wait for a condition that the callbacks of this channel's connection bring about."""
    return wait_until(condition, pause=channel.connection.process_data_events)


def round_trip(channel):
    """Return once the broker has read all that was sent on this channel."""
    channel.exchange_declare("amq.direct", passive=True)
    channel.connection.process_data_events(0)


def numbered(count):
    return [b"%d" % number for number in range(count)]


def publish(channel, key, *bodies, exchange="", mandatory=False, **properties):
    for body in bodies:
        channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties), mandatory)


def is_routed(channel, key, exchange="", **properties):
    """Tell whether a publish reaches any queue. The channel must be in confirm mode."""
    try:
        publish(channel, key, b"probe", exchange=exchange, mandatory=True, **properties)
    except UnroutableError:
        return False
    return True


def collect_returns(channel):
    returned = []
    channel.add_on_return_callback(lambda _channel, *parts: returned.append(Message(*parts)))
    return returned


def try_get(channel, queue, auto_ack=False):
    method, properties, body = channel.basic_get(queue, auto_ack)
    return None if method is None else Message(method, properties, body)


def get(channel, queue, auto_ack=False):
    """Fetch one message, waiting for it if need be."""
    return wait_until(lambda: try_get(channel, queue, auto_ack))


def take(channel, queue, count):
    """Fetch so many messages and leave them unacknowledged."""
    return [get(channel, queue) for _ in range(count)]


def reject_next(channel, queue):
    channel.basic_reject(get(channel, queue).tag, requeue=False)


def drain_messages(channel, queue):
    return list(iter(lambda: try_get(channel, queue, auto_ack=True), None))


def drain(channel, queue):
    return [message.body for message in drain_messages(channel, queue)]


def depth(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def wait_for_depth(channel, queue, count):
    wait_until(lambda: depth(channel, queue) == count)


def consumer_count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.consumer_count


def queue_exists(connection, name):
    return _exists(connection, lambda channel: channel.queue_declare(name, passive=True))


def exchange_exists(connection, name):
    return _exists(connection, lambda channel: channel.exchange_declare(name, passive=True))


def _exists(connection, declare_passively):
    channel = connection.channel()
    try:
        declare_passively(channel)
    except ChannelClosedByBroker as closed:
        return closed.reply_code != 404
    channel.close()
    return True


def the_queue(name):
    return f"queue '{name}' in vhost '/'"


def the_exchange(name):
    return f"exchange '{name}' in vhost '/'"


REPLY_NAMES = {
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
    503: "COMMAND_INVALID",
    530: "NOT_ALLOWED",
    540: "NOT_IMPLEMENTED",
}


def closes_channel(channel, code, detail):
    """Expect the block to make the broker close the channel with exactly this reply."""
    return _closes(ChannelClosedByBroker, channel, code, detail)


def closes_connection(channel, code, detail):
    """Expect the block to make the broker close the connection with exactly this reply."""
    return _closes(ConnectionClosedByBroker, channel, code, detail)


@contextmanager
def _closes(error_type, channel, code, detail):
    with pytest.raises(error_type) as closed:  # noqa: PT012
        yield
        # A method with no reply, such as an ack, only fails at the next one that has a reply.
        channel.exchange_declare("amq.direct", passive=True)
    reply = (closed.value.reply_code, closed.value.reply_text)
    assert reply == (code, f"{REPLY_NAMES[code]} - {detail}")
