"""Running the `leveret` command, and talking to a broker that a test may kill."""

import os
import subprocess
import sys
from contextlib import suppress
from threading import Thread

import pika
from pika.exceptions import AMQPError

from tests.support.messaging import Inbox, depth, publish
from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S, wait_until
from tests.support.wire import Wire

KIB, MIB = 1 << 10, 1 << 20
LEVERET = [sys.executable, "-m", "leveret"]


def _listen_until_closed(connections):
    for connection in connections:
        with suppress(AMQPError):
            while connection.is_open:
                connection.process_data_events(0.01)


class Broker(BrokerProcess):
    def __init__(self, data_dir, **settings):
        super().__init__(data_dir, **settings)
        self.is_running = False
        self._connections = []
        self._wires = []

    def start(self):
        super().start()
        self.is_running = True
        return self

    def stop(self):
        # The broker waits a while for its clients to answer its goodbye.
        connections, self._connections = self._connections, []
        clients = Thread(target=_listen_until_closed, args=[connections])
        clients.start()
        super().stop()
        clients.join()

    def kill(self):
        super().kill()
        self.is_running = False
        while self._wires:
            self._wires.pop().close()
        connections, self._connections = self._connections, []
        _listen_until_closed(connections)

    def restart(self, ending):
        getattr(self, ending)()
        return self.start()

    def connect(self):
        self._connections.append(pika.BlockingConnection(pika.URLParameters(self.url)))
        return self._connections[-1]

    def channel(self):
        """In confirm mode, on a connection of its own."""
        channel = self.connect().channel()
        channel.confirm_delivery()
        return channel

    def socket(self):
        self._wires.append(Wire(self.url))
        return self._wires[-1]

    def wire(self):
        return self.socket().handshake().open_channel()


class Publisher:
    """Publishes persistent messages without waiting, and notes what the broker says."""

    def __init__(self, broker):
        self.connection = broker.connect()
        self.channel = self.connection.channel()
        self.confirmed = []  # Bodies.
        self.alarms = []  # The reason of each `connection.blocked`, and None for `unblocked`.
        self._unconfirmed = {}
        self._last_tag = 0
        self._properties = pika.BasicProperties(delivery_mode=2)
        # pika's blocking classes wait for each confirm and each write. Those beneath do not.
        self._beneath, selected = self.channel._impl, []
        self._beneath.confirm_delivery(self._note_confirm, selected.append)
        self._beneath.connection.add_on_connection_blocked_callback(self._note_alarm)
        self._beneath.connection.add_on_connection_unblocked_callback(self._note_alarm)
        wait_until(lambda: selected, self.exchange_bytes)

    def exchange_bytes(self, seconds=0):
        loop = self._beneath.connection.ioloop
        timer = loop.call_later(seconds, lambda: None)
        loop.poll()
        loop.process_timeouts()
        loop.remove_timeout(timer)

    def send(self, queue, bodies):
        for body in bodies:
            self._last_tag += 1
            self._unconfirmed[self._last_tag] = body
            self._beneath.basic_publish("", queue, body, self._properties)
        self.exchange_bytes()

    def wait_for_confirms(self, unconfirmed_max=0):
        wait_until(lambda: len(self._unconfirmed) <= unconfirmed_max, self.exchange_bytes)

    def wait_for_alarm(self, reason):
        wait_until(lambda: self.alarms[-1:] == [reason], self.exchange_bytes)

    def _note_confirm(self, frame):
        method = frame.method
        assert isinstance(method, pika.spec.Basic.Ack)
        first = next(iter(self._unconfirmed)) if method.multiple else method.delivery_tag
        for tag in range(first, method.delivery_tag + 1):
            if tag in self._unconfirmed:
                self.confirmed.append(self._unconfirmed.pop(tag))

    def _note_alarm(self, _connection, frame):
        self.alarms.append(getattr(frame.method, "reason", None))


def padded(count, size, first=0):
    """Bodies that differ, and that are easy to find in a file."""
    return [(b"<%07d>" % number).ljust(size, b".") for number in range(first, first + count)]


def store(channel, queue, *bodies, **properties):
    publish(channel, queue, *bodies, delivery_mode=2, **properties)


def fill(broker, queue, bodies, arguments=None):
    """Declare a durable queue, and return once these persistent messages are confirmed."""
    publisher = Publisher(broker)
    publisher.channel.queue_declare(queue, durable=True, arguments=arguments)
    publisher.send(queue, bodies)
    publisher.wait_for_confirms()
    publisher.connection.close()


def consume_all(broker, queue):
    channel = broker.channel()
    count = depth(channel, queue)
    messages = Inbox(channel, queue, auto_ack=True).wait_for(count)
    assert depth(channel, queue) == 0
    channel.connection.close()
    return messages


def bodies_in(broker, queue):
    return [message.body for message in consume_all(broker, queue)]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if "LEVERET_" not in name}
    variables = {"LEVERET_HTTP_PORT": 0, "LEVERET_METRICS_PORT": "off"} | variables
    return inherited | {name: str(value) for name, value in variables.items()}


def leveret(*arguments, variables=None, **options):
    return subprocess.run(
        [*LEVERET, *map(str, arguments)],
        env=environment(**(variables or {})),
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
        check=False,
        **options,
    )


def refusal(result):
    """The one line with which the command gave up."""
    assert (result.returncode, result.stdout) == (1, ""), result
    (line,) = result.stderr.splitlines()
    return line.removeprefix("Error: ")
