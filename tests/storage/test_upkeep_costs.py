"""Checkpoints and compaction cost as much as has changed, not as much as is stored."""

from contextlib import closing

import pytest
from pika import spec

from leveret.storage.catalog.database import Catalog
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import ManualNode
from tests.support.memory_disk import MemoryDisk

pytestmark = pytest.mark.leveret_only


def steps_of_a_small_commit(rows):
    """In SQLite's virtual machine."""
    steps = []
    with closing(MemoryDisk()) as disk:
        catalog = Catalog(disk)
        expected = {f"definition/{number:x}": b"old" for number in range(rows)}
        catalog.commit(dict(expected))
        disk.connect_catalog().set_progress_handler(lambda: steps.append(1), 1)
        catalog.commit({"definition/1": b"new", "definition/2": None, "a": b"new", "b": None})
        disk.connect_catalog().set_progress_handler(None, 1)
        del expected["definition/2"]
        assert catalog.load() == expected | {"definition/1": b"new", "a": b"new"}
    return len(steps)


def test_a_commit_reads_no_row_that_it_does_not_change():
    assert steps_of_a_small_commit(5000) <= steps_of_a_small_commit(500) + 10


def test_a_catalog_can_be_emptied_and_filled_again():
    with closing(MemoryDisk()) as disk:
        catalog = Catalog(disk)
        for changes, rows in [({}, {}), ({"a": b""},) * 2, ({"a": None}, {}), ({"b": b"1"},) * 2]:
            catalog.commit(changes)
            assert catalog.load() == rows


@pytest.fixture
def node():
    with closing(ManualNode()) as node:
        yield node


def publish(client, count):
    for _ in range(count):
        client.send(message_frames(1, "q", bytes(60), delivery_mode=2))


def checkpoint(node):
    node.broker.scheduler.spawn(node.broker.store.next_checkpoint())
    node.host.advance(2000)


@pytest.fixture
def backlog(node):
    """A client, and the segments in the middle of a long queue."""
    client = Client(node)
    client.call(1, spec.Queue.Declare(queue="q", durable=True))
    publish(client, 400)
    checkpoint(node)
    middle = node.broker.vhosts["/"].queues["q"].backlog.subqueue(0).segments()[10:-10]
    assert len(middle) >= 30
    return client, middle


def work_at_both_ends(node, client):
    publish(client, 10)
    assert all(client.get(1, "q") for _ in range(10))
    checkpoint(node)


def test_compaction_measures_no_segment_that_has_not_changed(node, backlog):
    client, middle = backlog
    for segment in middle:
        segment._records = 0  # Compiled code cannot be traced. This makes measuring it raise.

    work_at_both_ends(node, client)

    assert node.broker.vhosts["/"].queues["q"].ready() == 400


def test_a_checkpoint_visits_no_segment_that_has_not_changed(node, backlog):
    client, middle = backlog
    for segment in middle:
        segment.changed = True  # A visit would clear it.

    work_at_both_ends(node, client)

    assert [segment for segment in middle if not segment.changed] == []
