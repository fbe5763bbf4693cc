"""Messages on disk that are needed out of order are read many at a time."""

from random import Random

import pytest
from pika import spec

from leveret.storage.limits import KIB, MIB
from tests.broker.queue.model.client import Client, message_frames
from tests.costs.node import CountingNode
from tests.support.wire import method_frame

pytestmark = pytest.mark.leveret_only

COUNT = 4000
BODIES = [b"%d" % number for number in range(COUNT)]
PAGED = {"message_memory_bytes": 256 * KIB, "block_bytes": 512}
IN_MEMORY = {"message_memory_bytes": 40 * MIB}
MESSAGES_PER_READ_MIN = 40


def consume(node, name, auto_ack=True):
    node.cast([spec.Basic.Consume(queue=name, consumer_tag=name, no_ack=auto_ack, nowait=True)])


def bodies(node):
    return [delivery.body for delivery in node.client.take_deliveries()]


def drain_groups(limits, groups, priorities):
    random = Random(0)
    with CountingNode(**limits) as node:
        node.declare("q", message_groups=True, max_priority=priorities)
        node.send(
            [
                message_frames(
                    1,
                    "q",
                    body,
                    priority=random.randint(0, priorities),
                    headers={"x-group-id": random.randrange(groups)},
                )
                for body in BODIES
            ]
        )
        return node.reads_of(lambda: consume(node, "q")), bodies(node)


@pytest.mark.parametrize(("groups", "priorities"), [(400, 9), (100_000, 255)])
def test_groups_with_priorities_keep_their_order_and_share_reads(groups, priorities):
    reads, delivered = drain_groups(PAGED, groups, priorities)
    assert (0, delivered) == drain_groups(IN_MEMORY, groups, priorities)
    assert sorted(delivered) == sorted(BODIES)
    assert 0 < reads < COUNT / MESSAGES_PER_READ_MIN


def take_all(node):
    """Returns the delivery tags in random order."""
    node.send([message_frames(1, "q", body) for body in BODIES])
    consume(node, "q", auto_ack=False)
    assert bodies(node) == BODIES
    return Random(0).sample(range(1, COUNT + 1), COUNT)


def test_messages_requeued_at_random_share_reads():
    with CountingNode(**PAGED) as node:
        node.declare("q")
        some = take_all(node)[: COUNT // 10]
        reads = node.reads_of(lambda: node.cast([spec.Basic.Reject(tag) for tag in some]))
        assert sorted(bodies(node)) == sorted(BODIES[tag - 1] for tag in some)
        assert 0 < reads < len(some) / MESSAGES_PER_READ_MIN


def test_messages_rejected_at_random_are_dead_lettered_in_that_order_and_share_blocks():
    numbers = range(1, 12_001)
    tags = Random(0).sample(numbers, len(numbers))
    sizes = {"segment_bytes": 256 * KIB, "read_ahead_bytes": 16 * KIB}  # In their usual ratio.
    with CountingNode(message_memory_bytes=256 * KIB, **sizes) as node:
        node.declare("dead")
        node.declare("q", dead_letter_exchange="", dead_letter_routing_key="dead")
        node.send([message_frames(1, "q", b"%d" % number) for number in numbers])
        consume(node, "q", auto_ack=False)
        stored = node.bytes_read
        node.send([method_frame(1, spec.Basic.Reject(tag, False)) for tag in tags], len(tags))
        assert 0 < node.bytes_read - stored < 8 * stored
        assert node.ready("dead") == len(tags)
        first = Client(node)
        assert [int(first.get(1, "dead").body) for _ in range(100)] == tags[:100]
