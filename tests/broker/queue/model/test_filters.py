"""Consumers with filters beside each other, on a backlog that is mostly on disk."""

from dataclasses import replace

import pytest
from pika import spec

from leveret.broker.queue.features.filtering import Filtering
from leveret.broker.queue.local.local_queue import feature_of
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import TINY_STORAGE, ManualNode
from tests.support.wire import method_frame

STORAGE = replace(TINY_STORAGE, message_memory_bytes=16_384, segment_span=256, segment_bytes=32_768)


class Bench:
    """One queue, whose messages have their number as body and as the header `n`."""

    def __init__(self, node):
        self.node = node
        self.client = Client(node)
        self.published = 0
        self.reads = 0
        offload = node.host.offload

        def count_reads(work, finish):
            self.reads += 1
            offload(work, finish)

        node.host.offload = count_reads

    def declare(self, **arguments):
        arguments = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        self.client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))
        self.queue = self.node.broker.vhosts["/"].queues["q"]

    def publish(self, count, **properties):
        for n in range(self.published, self.published + count):
            self.client.send(message_frames(1, "q", b"%d" % n, headers={"n": n}, **properties))
        self.published += count

    def consume(self, tag, sql=None, prefetch=0):
        self.client.call(1, spec.Basic.Qos(prefetch_count=prefetch))
        arguments = {} if sql is None else {"x-sql-filter": sql}
        self.client.call(1, spec.Basic.Consume(0, "q", tag, arguments=arguments))

    def cancel(self, tag):
        self.client.call(1, spec.Basic.Cancel(tag))

    def received(self):
        """Return the numbers that each consumer has been given. A redelivery's is negative."""
        self.deliveries, numbers = self.client.take_deliveries(), {}
        for method, _, body in self.deliveries:
            sign = -1 if method.redelivered else 1
            numbers.setdefault(method.consumer_tag, []).append(sign * int(body))
        return numbers


@pytest.fixture
def bench():
    node = ManualNode(STORAGE)
    yield Bench(node)
    node.close()


def test_each_consumer_gets_its_matches_in_order_and_the_rest_keep_theirs(bench):
    bench.declare()
    bench.publish(300)
    bench.consume("sevens", "n % 7 = 0")
    bench.consume("late", "n > 290 AND n % 7 <> 0")
    bench.publish(10)
    late = [n for n in range(291, 310) if n % 7]
    assert bench.received() == {"sevens": list(range(0, 310, 7)), "late": late}
    bench.client.cast(1, spec.Basic.Nack(2, requeue=True))
    assert bench.received() == {"sevens": [-7]}
    bench.cancel("sevens")
    bench.client.cast(1, spec.Basic.Nack(3, requeue=True))
    bench.consume("all")
    assert bench.received() == {
        "all": [-n if n == 14 else n for n in range(291) if n % 7 or n == 14]
    }


def test_what_another_consumer_requeues_is_found(bench):
    bench.declare()
    bench.publish(300)
    bench.consume("all")
    bench.cancel("all")
    bench.received()
    bench.consume("odd", "n % 2 = 1")
    tags = range(251, 0, -3)  # So scattered that the search must join their ranges.
    bench.client.send(*[method_frame(1, spec.Basic.Nack(tag, requeue=True)) for tag in tags])
    assert bench.received() == {"odd": [-n for n in range(1, 250, 6)]}


def test_consumers_that_match_the_same_messages_take_turns(bench):
    bench.declare()
    bench.consume("a", "n >= 0")
    bench.consume("b")
    bench.consume("c", "n < 100")
    bench.publish(6)
    assert bench.received() == {"a": [0, 3], "b": [1, 4], "c": [2, 5]}


def test_a_backlog_is_read_once_for_a_filter_and_stays_on_disk(bench):
    bench.declare()
    bench.publish(400)
    bench.consume("first", "n % 400 = 0", prefetch=1)
    bench.consume("second", "n % 400 = 0", prefetch=1)
    assert bench.received() == {"first": [0]}
    assert bench.node.broker.store.memory.used <= STORAGE.message_memory_bytes
    reads_of_a_scan, bench.reads = bench.reads, 0
    for _ in range(20):  # As a JMS framework that polls does.
        bench.cancel("second")
        bench.consume("second", "n % 400 = 0")
        bench.client.cast(1, spec.Basic.Nack(0, multiple=True, requeue=True))
    assert sum(map(len, bench.received().values())) == 20
    assert bench.reads < reads_of_a_scan / 2


def test_a_filter_on_the_time_matches_later(bench):
    bench.declare()
    bench.publish(1)
    now_ms = bench.node.broker.scheduler.wall_ms()
    bench.consume("later", f"UTC() > {now_ms + 5000}")
    assert bench.received() == {}
    bench.node.host.advance(7000)
    assert bench.received() == {"later": [0]}


def test_a_queue_forgets_filters_that_are_no_longer_used(bench):
    bench.declare()
    bench.consume("c", "n = 1")
    bench.publish(1)
    assert feature_of(bench.queue, Filtering)
    bench.cancel("c")
    bench.node.host.advance(10_001)
    assert not bench.queue.backend.has_features


def test_a_queue_with_an_admission_filter_takes_only_its_matches(bench):
    bench.declare(admit_jms_selector="n between 2 and 3", max_length=2, overflow="reject-publish")
    bench.publish(6)
    assert bench.queue.ready() == 2
    assert bench.queue.discarded_by_cause() == {}
    bench.consume("c")
    assert bench.received() == {"c": [2, 3]}


def test_the_filters_of_a_connection_have_a_limit(bench):
    bench.declare()
    long_filter = f"n = '{'x' * 4090}'"
    for number in range(256):
        bench.consume(str(number), long_filter)
    bench.cancel("0")
    bench.consume("0", long_filter)
    consume = spec.Basic.Consume(0, "q", arguments={"x-sql-filter": "n = 1"})
    (closed,) = bench.client.send(method_frame(1, consume))
    assert "the filters of a connection may have" in closed.reply_text


@pytest.mark.parametrize(
    ("arguments", "queue", "sql", "problem"),
    [
        ({"message_groups": True}, "q", "n = 1", "cannot apply a filter: it has ordered groups"),
        ({}, "q", "n = ", "invalid filter at character 5"),
        ({}, "amq.rabbitmq.reply-to", "n = 1", "cannot have a filter"),
    ],
)
def test_a_filter_that_cannot_be_applied_is_refused(bench, arguments, queue, sql, problem):
    bench.declare(**arguments)
    consume = spec.Basic.Consume(0, queue, no_ack=True, arguments={"x-sql-filter": sql})
    (closed,) = bench.client.send(method_frame(1, consume))
    assert closed.reply_code == 406
    assert problem in closed.reply_text
