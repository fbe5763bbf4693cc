"""A segment's estimate of its dead bytes, by which compaction ranks it."""

from contextlib import closing

import pytest
from pika import spec

from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import ManualNode

pytestmark = pytest.mark.leveret_only


def test_no_more_than_the_whole_file_is_dead_after_a_purge_and_the_ack_of_a_large_message():
    """A purge subtracts mean sizes and an ack the true one. The excess once stopped the broker."""
    with closing(ManualNode(StorageLimits())) as node:
        client, store = Client(node), node.broker.store
        client.call(1, spec.Queue.Declare(queue="q", durable=True))
        for size in (0, 0, 0, 2000):
            client.send(message_frames(1, "q", bytes(size), delivery_mode=2))
        node.broker.scheduler.spawn(store.next_checkpoint())
        node.host.advance(2000)
        (segment,) = node.broker.vhosts["/"].queues["q"].backlog.subqueue(0).segments()
        segment.page_out_all()

        assert segment.remove_paged_out(0, 2, store.bodies) == 2
        segment.remove(3, 2000, store.bodies)

        assert segment.live == 1
        assert 2000 <= segment.dead_bytes() <= segment.length
