"""The work of a publish or an ack does not grow with the number of consumers."""

import pytest

from leveret.broker.definitions.restore import restore_queue
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.records import QueueRecord
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, DeliverySink
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table
from tests.cluster.pair import two_nodes

pytestmark = pytest.mark.leveret_only

MANY = 300


class CountingSink(DeliverySink):
    def __init__(self):
        self.served, self.spare_bytes, self.spare_bytes_calls = [], 0, 0

    def deliver(self, to, tag, message, redelivered):
        self.served.append(to.tag)

    def spare_buffer_bytes(self):
        self.spare_bytes_calls += 1
        return self.spare_bytes

    def return_unroutable(self, message):
        raise AssertionError

    def on_consumer_cancelled(self, subscription):
        raise AssertionError

    def fail(self, refusal):
        raise refusal


class Rig:
    def __init__(self):
        self.node, _ = two_nodes()
        self.sink = CountingSink()
        self.client = Client(self.node.vhost, self.node.broker.users.local_operator)
        self.session = Session(self.client, self.sink, 1)

    def queue(self, name, arguments=None):
        number = len(self.node.vhost.queues) + 1
        record = QueueRecord(number, "/", name, False, encode_table(arguments or {}))
        return restore_queue(self.node.vhost, record, durable=False)

    def consume(self, queue, tag, priority=0):
        table = encode_table({"x-priority": priority})
        subscribing = self.session.subscribe(queue.name, str(tag), arguments=table)
        return queue.scheduler.spawn(subscribing).result()

    def publish(self, queue, count):
        for _ in range(count):
            queue.publish(
                Message(make_address("", queue.name), bytes(2), b""),
                PublishOptions(),
                PublishOutcome(),
            )
        self.node.host.run_for(10)


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("obstacle", ["prefetch", "socket"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"x-max-length": 1},
        {"x-max-length": 1, "x-overflow": "reject-publish"},
        {"x-message-ttl": 0},
    ],
)
def test_a_publish_to_a_full_queue_asks_few_consumers(rig, arguments, obstacle):
    queue = rig.queue("q", arguments)
    rig.session.set_prefetch(1)
    for number in range(MANY):
        rig.consume(queue, number)
    rig.client.set_writable(obstacle != "socket")
    rig.publish(queue, 2 * MANY)
    assert len(rig.sink.served) == (MANY if obstacle == "prefetch" else 0)
    assert rig.sink.spare_bytes_calls <= 4 * MANY


def test_spare_bytes_that_return_are_found_again(rig):
    queue = rig.queue("q", {"x-message-ttl": 0})
    rig.consume(queue, "stalled")
    rig.client.set_writable(False)
    rig.publish(queue, 2)
    rig.sink.spare_bytes = 1000
    rig.publish(queue, 3)
    assert rig.sink.served == ["stalled"] * 3


def test_an_ack_under_a_shared_prefetch_resumes_few_consumers(rig):
    rig.session.set_shared_prefetch(1)
    queues = [rig.queue(str(number)) for number in range(MANY)]
    consumers = [rig.consume(queue, queue.name) for queue in queues]
    for queue in queues:
        rig.publish(queue, 1)
    rig.session.settle(1, ACK)
    assert sum(consumer.next is not None for consumer in consumers) <= 2
    for queue in queues[1:-1]:  # The credit must pass to the only one that can use it.
        queue.backend.purge_now()
    rig.node.host.run_for(10)
    assert rig.sink.served == ["0", str(MANY - 1)]


def test_each_of_many_priorities_is_served_in_its_turn(rig):
    queue, priorities = rig.queue("q"), [number * 7 % MANY for number in range(MANY)]
    rig.session.set_prefetch(1)
    for priority in priorities:
        rig.consume(queue, priority, priority)
    for priority in [number for number in priorities if number % 3]:
        rig.session.cancel(str(priority))
    rig.publish(queue, MANY)
    expected = [str(priority) for priority in reversed(range(0, MANY, 3))]
    assert rig.sink.served == expected
    for tag in (50, 20):
        rig.session.settle(tag, ACK)
    rig.node.host.run_for(10)
    assert rig.sink.served == [*expected, expected[19], expected[49]]


def test_counting_credit_for_a_commit_stops_early_and_keeps_the_rotation(rig):
    queue = rig.queue("q")
    rig.session.set_prefetch(2)
    for number in range(MANY):
        rig.consume(queue, number)
    assert [queue.consumers.credit(wanted) for wanted in (5, 3 * MANY)] == [5, 2 * MANY]
    rig.publish(queue, MANY)
    assert rig.sink.served == [str(number) for number in range(MANY)]
