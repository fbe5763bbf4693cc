"""What the tests of a whole cluster do as its clients."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from pika import spec
from pika.exceptions import AMQPError, ChannelClosedByBroker

from tests.management.client import Api
from tests.support.messaging import Inbox, depth
from tests.support.waiting import wait_until
from tests.support.wire import Wire, publish_frames

PERSISTENT = b"\x10\x00\x02"
DELAYED = {"exchange_type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}


def fresh():
    return f"test-{uuid.uuid4().hex[:12]}"


def api_of(node):
    return Api(node.http_url)


def durable(channel, arguments=None, **flags):
    """The channel's node owns the new queue."""
    return channel.queue_declare(fresh(), durable=True, arguments=arguments, **flags).method.queue


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def code_of(call):
    """That the channel is closed with, or None."""
    try:
        call()
    except ChannelClosedByBroker as closed:
        return closed.reply_code
    return None


@contextmanager
def refused(code, text=""):
    with pytest.raises(AMQPError) as closed:
        yield
    assert closed.value.reply_code == code, closed.value
    assert text in closed.value.reply_text


def consume_all(channel, queue):
    """Faster than getting each."""
    count, inbox = depth(channel, queue), Inbox(channel, queue, auto_ack=True)
    bodies = inbox.wait_for_bodies(count)
    inbox.cancel()
    return bodies


class Clients:
    """Called with a node, it gives a channel of a new connection, in confirm mode."""

    def __init__(self):
        self.resources = ExitStack()

    def __call__(self, node, confirms=True):
        channel = self.resources.enter_context(node.connect()).channel()
        if confirms:
            channel.confirm_delivery()
        return channel

    def wire(self, node, url=None):
        wire = self.resources.enter_context(closing(Wire(url or node.url)))
        return wire.handshake().open_channel()

    def flood(self, node, queue):
        flood = Flood(self.wire(node), queue)
        self.resources.callback(flood.stop)
        return flood

    def when_reached(self, node, queue):
        """A channel, as soon as that node serves and has a link to the queue's node."""

        def attempt():
            with suppress(AMQPError), node.connect() as connection:
                return depth(connection.channel(), queue) >= 0

        wait_until(attempt)
        return self(node)


class Flood:
    """Publishes numbered, persistent messages from a thread, and notes the answer to each."""

    def __init__(self, wire, queue, window=20):
        self.confirmed, self.nacked, self.sent = [], [], 0
        self._wire, self._queue, self._window = wire, queue, window
        self._stopped = threading.Event()
        wire.call(1, spec.Confirm.Select())
        self._thread = ThreadPoolExecutor(1)
        self._ended = self._thread.submit(self._run)

    def wait_for(self, answers, more=100):
        """`answers` is `confirmed` or `nacked`."""
        count = len(answers) + more
        wait_until(lambda: len(answers) >= count or (self._ended.done() and self._ended.result()))

    def stop(self):
        """Every publish has had its answer by then."""
        self._stopped.set()
        self._thread.shutdown()
        self._ended.result()

    def assert_kept_in(self, bodies):
        numbers = [int(body) for body in bodies]
        assert numbers == sorted(set(numbers))
        assert set(self.confirmed) <= set(numbers) <= set(range(1, self.sent + 1))

    def _run(self):
        while not self._stopped.wait(0.005):
            owed = set(range(self.sent + 1, self.sent + 1 + self._window))
            self.sent += self._window
            self._wire.send(
                *[publish_frames(self._queue, b"%d" % tag, PERSISTENT) for tag in sorted(owed)]
            )
            while owed:
                answer = self._wire.read_method()
                last = answer.delivery_tag
                tags = {tag for tag in owed if tag <= last} if answer.multiple else {last}
                (self.confirmed if isinstance(answer, spec.Basic.Ack) else self.nacked).extend(tags)
                owed -= tags
