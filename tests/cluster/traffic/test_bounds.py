"""What a node holds for a link, for clients that do not read, and for a leader."""

from functools import partial

import pytest

from leveret.broker import intake
from leveret.broker.receipt import Receipt
from leveret.broker.records import QueueRecord
from leveret.broker.restoring import restore_queue
from leveret.cluster.traffic.traffic import Traffic
from leveret.message.message import Message, make_address
from tests.cluster.pair import link, two_nodes

pytestmark = pytest.mark.leveret_only

KIB, MIB = 1 << 10, 1 << 20


class Remote:
    """A queue at its home, and consumers on another node."""

    def __init__(self):
        home, self.ingress = two_nodes(prepare=Traffic)
        self.queue = restore_queue(home.vhost, QueueRecord(1, "/", "q", False, b""), False, None)
        restore_queue(self.ingress.vhost, QueueRecord(1, "/", "q", False, b"", "home"), False, None)
        self.traffic = self.ingress.broker.peers
        ends = partial(home.broker.peers.connect, "ingress"), partial(self.traffic.connect, "home")
        self.deliveries, _ = link(home.host, *ends)
        self.received = []

    def connect(self, consumers):
        client = self.ingress.connect()
        channel = client.open_channel()
        channel.on_delivery = lambda delivery: self.received.append(delivery.body[0])
        for _ in range(consumers):
            channel.consume("q", auto_ack=True)
        self.ingress.run_until(channel.is_answered, "the consumers")
        self.ingress.host.run_for(10)
        return client

    def fill(self, count, size):
        for number in range(count):
            message = Message(make_address("", "q"), bytes(2), bytes([number]) * size)
            intake.enqueue(self.queue, message, Receipt())
        self.ingress.host.run_for(2000)

    def assert_all_arrive(self, count):
        self.ingress.run_until(lambda: len(self.received) >= count, "every message")
        assert sorted(self.received) == list(range(count))


def test_a_link_that_is_not_read_leaves_the_backlog_at_home():
    remote = Remote()
    remote.connect(consumers=80)  # The credit of each is good for one message of any size.
    remote.deliveries.is_stopped = True

    remote.fill(80, MIB)

    assert remote.queue.ready() == 16
    remote.deliveries.resume()
    remote.assert_all_arrive(80)


def test_the_inboxes_of_all_clients_that_do_not_read_share_one_limit():
    remote = Remote()
    inboxes = remote.traffic.inboxes
    inboxes.limit = 256 * KIB
    clients = [remote.connect(consumers=10) for _ in range(4)]
    for client in clients:
        client.connection.client.set_writable(False)

    remote.fill(200, 16 * KIB)

    assert 0 < inboxes.used <= inboxes.limit + len(clients) * 17 * KIB
    assert remote.queue.ready() >= 180
    for client in clients:
        client.connection.client.set_writable(True)
    remote.assert_all_arrive(200)
    assert inboxes.used == 0


def test_what_many_queues_have_held_is_sent_to_their_leader_a_little_at_a_time():
    home, ingress = two_nodes(prepare=Traffic)
    traffic, receipt, queues = ingress.broker.peers, Receipt(), []
    messages = [Message(make_address("", ""), bytes(2), bytes(size)) for size in (1, MIB)]
    for number in range(1, 21):
        record = QueueRecord(number, "/", str(number), False, b"")
        queues.append(restore_queue(home.vhost, record, False, None))
        traffic.follow(restore_queue(ingress.vhost, record, False, None), "home", 0, True)
    for message in messages:
        for queue in ingress.vhost.queues.values():
            intake.offer(queue, message, receipt)

    ends = partial(traffic.connect, "home"), partial(home.broker.peers.connect, "ingress")
    offers, _ = link(home.host, *ends)

    home.host.run_until(lambda: all(queue.ready() == 2 for queue in queues), "the messages")
    assert offers.largest_write < 10 * MIB
