"""stomp.py, with pika at the other end."""

from contextlib import closing, contextmanager
from queue import Queue

import pika
import pytest
import stomp

from tests.protocols.stomp.client import port_of
from tests.support.messaging import drain, numbered, publish
from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

BODIES = [*numbered(20), bytes(range(256))]
DURABLE = {"durable": "true", "auto-delete": "false"}


class Heard(stomp.ConnectionListener):
    def __init__(self):
        self._messages, self._receipts = Queue(), Queue()
        self.on_message, self.on_receipt = self._messages.put, self._receipts.put

    def messages(self, count):
        return [self._messages.get(timeout=DEADLINE_S) for _ in range(count)]

    def receipt(self):
        return self._receipts.get(timeout=DEADLINE_S).headers["receipt-id"]


@contextmanager
def connected(broker, kind=stomp.Connection12, **headers):
    connection, heard = kind([("127.0.0.1", port_of(broker))], auto_decode=False), Heard()
    connection.set_listener("", heard)
    connection.connect("guest", "guest", wait=True, headers=headers)
    try:
        yield connection, heard
    finally:
        connection.transport.disconnect_socket()


@contextmanager
def confirming_channel(broker):
    with closing(pika.BlockingConnection(pika.URLParameters(broker.url))) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


@pytest.mark.parametrize("kind", [stomp.Connection10, stomp.Connection11, stomp.Connection12])
def test_each_version_sends_receives_and_acknowledges(broker, kind):
    queue = kind.__name__
    with connected(broker, kind) as (connection, heard):
        connection.subscribe(f"/queue/{queue}", id="1", ack="client-individual")
        transaction = connection.begin()
        for body in (b"first\0", b"second"):
            connection.send(f"/queue/{queue}", body, transaction=transaction, at="12:30")
        connection.commit(transaction)
        first, _ = heard.messages(2)
        assert (first.body, first.headers["at"]) == (b"first\0", "12:30")
        subscription = ["1"] if kind is stomp.Connection11 else []
        connection.ack(first.headers.get("ack", first.headers["message-id"]), *subscription)
        connection.disconnect(receipt="bye")
        assert heard.receipt() == "bye"
    with confirming_channel(broker) as channel:
        assert drain(channel, queue) == [b"second"]


def test_messages_pass_both_ways_across_a_kill(tmp_path):
    with BrokerProcess(tmp_path / "data", stomp_port=0) as broker:
        with connected(broker) as (connection, heard):
            connection.subscribe("/topic/news.#", id="reader", headers=DURABLE, receipt="made")
            assert heard.receipt() == "made"
        with confirming_channel(broker) as channel:
            publish(channel, "news.x", *BODIES, exchange="amq.topic", delivery_mode=2)
        with connected(broker) as (connection, heard):
            for body in BODIES:
                connection.send("/queue/orders", body, persistent="true", receipt="sent")
            connection.send(
                "/queue/orders", "lost", persistent="true", transaction=connection.begin()
            )
            assert [heard.receipt() for _ in BODIES] == ["sent"] * len(BODIES)
            broker.kill()

        broker.start()
        with confirming_channel(broker) as channel:
            assert drain(channel, "orders") == BODIES
        with connected(broker) as (connection, heard):
            connection.subscribe("/topic/news.#", id="reader", headers=DURABLE)
            assert [message.body for message in heard.messages(len(BODIES))] == BODIES
