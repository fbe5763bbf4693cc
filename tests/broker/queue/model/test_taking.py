"""What a removal may take: by a time within a run of arrivals, and by a handle after a restart."""

from contextlib import closing

import pytest

from leveret.broker.inspection.browse import Browse
from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.test_features import declare
from tests.broker.queue.model.test_tenants import publish, queue_of, remove
from tests.support.manual import ManualNode


@pytest.fixture
def node():
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        yield node


def test_a_removal_takes_no_message_that_may_have_arrived_after_until(node):
    client = declare(node, None)
    publish(client, "a0")
    first_ms = node.broker.scheduler.wall_ms()
    node.host.advance(10)
    publish(client, "a1")
    assert remove(node, {"until": first_ms + 5}) == 0
    assert remove(node, {"until": first_ms + 10}) == 2


@pytest.mark.parametrize(("delivery_mode", "removed"), [(1, 0), (2, 1)])
def test_a_handle_outlives_a_restart_only_with_its_message(node, delivery_mode, removed):
    frames = message_frames(1, "q", b"same", delivery_mode=delivery_mode)
    declare(node, None).send(frames)
    browse = Browse(queue_of(node), 0, 1, 0)
    node.host.settle()
    node.restart(downtime_ms=1000)
    Client(node).send(frames)
    assert queue_of(node).ready() == 1 + removed
    assert remove(node, {"handle": str(browse.found[0].handle)}) == removed
