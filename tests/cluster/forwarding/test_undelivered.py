"""A delivery that reached a consumer's node, but no client, is neither counted nor flagged."""

from functools import partial

import pytest
from pika import spec

from leveret.broker.definitions.restore import restore_queue
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.records import QueueRecord
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table
from leveret.storage.limits import StorageLimits
from tests.cluster.pair import link, two_nodes

pytestmark = pytest.mark.leveret_only

LIMITED = {"x-delivery-limit": 1}
COUNTING = [
    LIMITED,
    {"x-queue-type": "quorum"},
    {"x-delayed-retry-min": 3_600_000},
    {"x-message-groups": True, "x-delivery-limit": 0},
]
A_WHILE_MS = 5000


class Reader:
    """A consumer that keeps each delivery as its number, its count and its flag."""

    def __init__(self, node, prefetch=0):
        self.node, self.client, self.seen = node, node.connect(), []
        self.channel = self.client.open_channel()
        self.channel.on_delivery = self._keep
        self.call(spec.Basic.Qos(prefetch_count=prefetch))

    def consume(self):
        self.tag = self.channel.consume("q", auto_ack=False)
        self._wait()
        return self

    def call(self, method):
        self.channel.call(method)
        self._wait()

    def stop_reading(self):
        self.client.connection.client.set_writable(False)

    def _wait(self):
        self.node.run_until(self.channel.is_answered, "an answer")
        self.node.host.run_for(100)

    def _keep(self, delivery):
        count = (delivery.properties.headers or {}).get("x-delivery-count", 0)
        self.seen.append((delivery.body[0], count, delivery.redelivered))


class Pair:
    """A queue on its owner node, and a link to another node for its consumers."""

    def __init__(self, arguments):
        limits = StorageLimits(reserve_bytes=1024, message_memory_bytes=64 << 10)
        self.owner, self.client_node = two_nodes(limits, prepare=Forwarding)
        record = partial(QueueRecord, 1, "/", "q", False, encode_table(arguments))
        self.queue = restore_queue(self.owner.vhost, record())
        restore_queue(self.client_node.vhost, record("owner"))
        self.deliveries, self.requests = link(
            self.owner.host,
            partial(self.owner.broker.registry.placement.connect, "client_node"),
            partial(self.client_node.broker.registry.placement.connect, "owner"),
        )

    def fill(self, numbers, size=1):
        for number in numbers:
            message = Message(make_address("", "q"), bytes(2), bytes([number]) * size)
            self.queue.publish(message, PublishOptions(), PublishOutcome())
        self.owner.host.run_for(100)

    def cut(self):
        self.deliveries.sender.lost()
        self.requests.sender.lost()
        self.owner.host.run_for(100)

    def read_at_owner(self):
        return Reader(self.owner).consume().seen


def untouched(numbers):
    return [(number, 0, False) for number in numbers]


@pytest.mark.parametrize("arguments", COUNTING, ids=lambda arguments: next(iter(arguments)))
def test_cancels_leave_no_count_on_paged_out_messages(arguments):
    pair = Pair(arguments)
    pair.fill(range(200), size=2000)
    assert pair.queue.backend.main_subqueue.segment_list.paged_out
    for _ in range(3):
        reader = Reader(pair.client_node)
        pair.deliveries.is_stopped = True
        reader.tag = reader.channel.consume("q", auto_ack=False)
        pair.client_node.transmit()
        pair.owner.host.run_for(100)
        pair.deliveries.resume()
        pair.deliveries.is_stopped = True
        pair.owner.host.run_for(100)
        assert pair.queue.unacked
        reader.channel.call(spec.Basic.Cancel(reader.tag))
        pair.client_node.transmit()
        pair.deliveries.resume()
        pair.owner.host.run_for(100)
        assert (reader.seen, pair.queue.unacked) == ([], 0)
    assert pair.read_at_owner() == untouched(range(200))


def test_what_two_consumers_give_back_is_not_flagged():
    pair = Pair({})
    readers = [Reader(pair.client_node).consume() for _ in range(2)]
    for reader in readers:
        reader.stop_reading()
    pair.fill(range(10))
    for reader in readers:
        reader.call(spec.Basic.Cancel(reader.tag))
    at_owner = Reader(pair.owner).consume()
    assert at_owner.seen == untouched(range(10))
    at_owner.call(spec.Basic.Recover(requeue=True))
    assert at_owner.seen[10:] == [(number, 0, True) for number in range(10)]


def test_a_consumer_that_stops_reading_does_not_keep_messages_from_others():
    pair = Pair(LIMITED)
    stalled = Reader(pair.client_node).consume()
    stalled.stop_reading()
    idle = Reader(pair.owner).consume()
    pair.fill(range(10))
    pair.owner.host.run_for(A_WHILE_MS)
    assert sorted(idle.seen) == untouched(range(10))
    stalled.client.connection.client.set_writable(True)
    pair.owner.host.run_for(100)
    pair.fill([10, 11])
    assert len(stalled.seen) == 1


@pytest.mark.parametrize("arguments", [{"x-message-ttl": 0}, {"x-max-length": 1}])
def test_what_its_queue_would_drop_waits_for_a_consumer_that_stops_reading(arguments):
    pair = Pair(arguments)
    stalled = Reader(pair.client_node).consume()
    stalled.stop_reading()
    pair.fill(range(10))
    pair.owner.host.run_for(A_WHILE_MS)
    stalled.client.connection.client.set_writable(True)
    pair.owner.host.run_for(100)
    assert stalled.seen == untouched(range(10))


@pytest.mark.parametrize("arguments", COUNTING, ids=lambda arguments: next(iter(arguments)))
def test_a_lost_link_flags_what_was_in_flight_and_does_not_count_it(arguments):
    pair = Pair(arguments)
    Reader(pair.client_node).consume()
    pair.deliveries.is_stopped = True
    pair.fill(range(3))
    pair.cut()
    assert pair.read_at_owner() == [(number, 0, True) for number in range(3)]


@pytest.mark.parametrize("by_get", [False, True])
def test_a_lost_link_counts_what_the_client_was_given(by_get):
    pair = Pair(LIMITED)
    pair.fill([0])
    reader = Reader(pair.client_node)
    if by_get:
        reader.call(spec.Basic.Get(queue="q"))
    else:
        reader.consume()
    reader.stop_reading()
    pair.fill([1])
    pair.cut()
    assert pair.read_at_owner() == [(0, 1, True), (1, 0, not by_get)]


def test_a_lost_link_to_a_node_that_reports_nothing_counts_everything():
    pair = Pair(LIMITED)
    pair.owner.host.run_for(100)
    pair.deliveries.sender.writer.peer_revision = 0
    pair.requests.sender.writer.peer_revision = 0
    Reader(pair.client_node).consume()
    written = pair.requests.written_bytes
    pair.fill([0])
    assert pair.requests.written_bytes - written < frames.HEADER_BYTES
    pair.cut()
    assert pair.read_at_owner() == [(0, 1, True)]


def test_a_get_whose_client_has_gone_is_not_counted():
    pair = Pair(LIMITED)
    pair.fill([0])
    reader = Reader(pair.client_node)
    pair.deliveries.is_stopped = True
    reader.channel.call(spec.Basic.Get(queue="q"))
    pair.client_node.transmit()
    pair.owner.host.run_for(100)
    assert pair.queue.unacked == 1
    reader.client.drop()
    pair.owner.host.run_for(100)
    pair.cut()
    assert [count for _, count, _ in pair.read_at_owner()] == [0]


def test_a_shared_prefetch_counts_nothing_that_it_turns_back():
    pair = Pair(LIMITED)
    reader = Reader(pair.client_node)
    reader.call(spec.Basic.Qos(prefetch_count=1, global_qos=True))
    for _ in range(3):
        reader.consume()
    pair.fill(range(50), size=4000)
    for tag in range(1, 50):
        reader.channel.cast(spec.Basic.Ack(tag))
        pair.client_node.run_until(lambda tag=tag: len(reader.seen) > tag, "the next message")
    assert sorted(reader.seen) == untouched(range(50))


@pytest.mark.parametrize("transacted", [False, True])
def test_each_requeue_counts_once(transacted):
    pair = Pair({"x-delivery-limit": 2})
    pair.fill([0])
    reader = Reader(pair.client_node).consume()
    if transacted:
        reader.call(spec.Tx.Select())
    for tag in (1, 2):
        reader.channel.cast(spec.Basic.Nack(tag))
        reader.call(spec.Tx.Commit() if transacted else spec.Basic.Qos())
    assert reader.seen == [(0, 0, False), (0, 1, True), (0, 2, True)]


def test_the_single_active_consumer_is_followed_in_order():
    pair = Pair({"x-single-active-consumer": True})
    active, standby = Reader(pair.client_node, prefetch=2).consume(), Reader(pair.owner).consume()
    pair.fill(range(4))
    active.call(spec.Basic.Cancel(active.tag))
    active.channel.cast(spec.Basic.Ack(1))
    active.call(spec.Basic.Qos())
    assert standby.seen == []
    pair.cut()
    assert standby.seen == [(1, 0, True), *untouched([2, 3])]
