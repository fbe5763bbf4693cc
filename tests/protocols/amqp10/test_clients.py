"""RabbitMQ's own Python client, Qpid Proton and rhea, on one node and through a cluster."""

import json
import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import rabbitmq_amqp_python_client as official
from rabbitmq_amqp_python_client.qpid.proton.utils import SendException

from tests.support.messaging import publish
from tests.support.operator import unique
from tests.support.proton_client import Proton, Terminus, Transaction, send, take
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only

HERE = Path(__file__).parent
NODE_MODULES = HERE.parent / "stomp/browser/node_modules"


@pytest.fixture(params=["one node", "cluster"])
def urls(request):
    """Provide three URLs, which in the cluster are those of different nodes."""
    if request.param == "cluster":
        return [node.url for node in request.getfixturevalue("spread_cluster").nodes]
    return [request.getfixturevalue("broker_url")] * 3


@pytest.fixture
def connections(urls):
    """Provide a connection of the official client to each URL."""
    with ExitStack() as stack:
        opened = [stack.enter_context(official.Environment(uri=url)).connection() for url in urls]
        for connection in opened:
            connection.dial()
        yield opened


@pytest.fixture
def quorum_queue(connections):
    name, management = unique("queue"), connections[0].management()
    management.declare_queue(official.QuorumQueueSpecification(name))
    yield name
    management.delete_queue(name)


class Collector(official.AMQPMessagingHandler):
    """Requeues the first delivery, and accepts as many as it expects."""

    def __init__(self, count, requeues=False):
        super().__init__()
        self.bodies, self._count, self._requeues = [], count, requeues

    def on_amqp_message(self, event):
        if self._requeues:
            self._requeues = False
            self.delivery_context.requeue(event)
            return
        self.bodies.append(bytes(event.message.body))
        if not event.delivery.settled:
            self.delivery_context.accept(event)

    def wait(self, connection):
        connection._conn.wait(lambda: len(self.bodies) >= self._count, DEADLINE_S)
        return sorted(self.bodies)


def test_the_official_client_declares_publishes_and_consumes(urls, connections, quorum_queue):
    management, exchange = connections[0].management(), unique("exchange")
    management.declare_exchange(official.ExchangeSpecification(exchange))
    binding = management.bind(
        official.ExchangeToQueueBindingSpecification(exchange, quorum_queue, "a key")
    )
    publisher = connections[1].publisher(official.AddressHelper.exchange_address(exchange, "a key"))
    for body in (b"1", b"2", b"3"):
        outcome = publisher.publish(official.Message(body=body)).remote_state
        assert outcome == official.Delivery.ACCEPTED
    described = connections[2].management().queue_info(quorum_queue)
    assert (described.queue_type, described.message_count) == (official.QueueType.quorum, 3)
    assert len(described.members.elements) == len(set(urls))
    assert described.leader in described.members.elements

    collector = Collector(3, requeues=True)
    address = official.AddressHelper.queue_address(quorum_queue)
    consumer = connections[2].consumer(address, message_handler=collector)
    assert collector.wait(connections[2]) == [b"1", b"2", b"3"]
    consumer.close()
    assert management.purge_queue(quorum_queue) == 0

    management.unbind(binding)
    with pytest.raises(SendException) as unroutable:
        publisher.publish(official.Message(body=b"4"))
    assert unroutable.value.state == official.Delivery.RELEASED
    management.delete_exchange(exchange)


def test_the_official_client_gets_direct_replies(connections):
    collector = Collector(1)
    options = official.ConsumerOptions(official.ConsumerSettleStrategy.DirectReplyTo)
    consumer = connections[0].consumer(message_handler=collector, consumer_options=options)
    connections[1].publisher(consumer.address).publish(official.Message(body=b"answer"))
    assert collector.wait(connections[0]) == [b"answer"]


def test_proton_moves_a_message_to_a_topic_in_a_transaction(urls, connections, quorum_queue):
    topic = Terminus("topic")
    with ExitStack() as stack:
        producer, worker, subscriber = (stack.enter_context(closing(Proton(url))) for url in urls)
        results = subscriber.receiver(quorum_queue, topic)
        send(producer.sender(quorum_queue), "job", durable=True)
        jobs, sender = worker.receiver(quorum_queue), worker.sender(quorum_queue, topic)
        for attempt, discharge in enumerate([Transaction.abort, Transaction.commit]):
            transaction = Transaction(worker)
            assert jobs.receive().delivery_count == attempt
            transaction.accept(jobs)
            transaction.send(sender, f"attempt {attempt}")
            assert discharge(transaction) is None
        assert take(results) == "attempt 1"
    management = connections[0].management()
    wait_until(lambda: management.queue_info(quorum_queue).consumer_count == 0)
    assert management.queue_info(quorum_queue).message_count == 0


def test_rhea_is_answered_on_a_dynamic_queue(urls, quorum_queue):
    if not (NODE_MODULES / "rhea").exists():
        pytest.skip("run: npm install --prefix tests/protocols/stomp/browser")
    ports = [str(urlsplit(url).port) for url in urls[1:]]
    printed = subprocess.check_output(
        ["node", HERE / "rhea_round_trip.js", *ports, quorum_queue],
        env=os.environ | {"NODE_PATH": str(NODE_MODULES)},
        timeout=DEADLINE_S,
    )
    assert json.loads(printed) == [[0, True], [1, True], [2, True]]


def test_proton_reads_headers_whose_names_are_not_ascii(broker_url, channel, queue):
    publish(channel, queue, b"m", headers={"x-größe": 1, "x-table": {"é": 2}})
    with closing(Proton(broker_url)) as client:
        received = client.receiver(queue).receive()
    assert (received.properties, received.annotations["x-table"]) == ({"x-größe": 1}, {"é": 2})
