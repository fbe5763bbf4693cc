"""A history whose messages are paged out, leave in any order, and do not fit in one window."""

from random import Random

import pytest
from pika import spec

from leveret.broker.inspection.replay import Replay
from leveret.broker.inspection.search.original_order import OriginalOrder
from leveret.broker.inspection.search.where import parse_where
from leveret.broker.records import PolicyRecord
from leveret.broker.session.client import Client as BrokerClient
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.test_features import declare, drain, set_policy
from tests.support.histories import read_history
from tests.support.messaging import numbered
from tests.support.wire import method_frame

BODIES = numbered(200)


@pytest.fixture
def client(node):
    client = Client(node)
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments={"x-history": "1h"}))
    return client


def take_all(client, bodies):
    for body in bodies:
        client.send(message_frames(1, "q", body))
    return [client.get(1, "q", auto_ack=False).method.delivery_tag for _ in bodies]


def windows(node):
    async def read():
        order = OriginalOrder(node.broker.vhosts["/"].queues["q"], where, window_bytes=10_000)
        await order.count_matches()
        found = []
        while window := await order.next_window():
            found.append([match.message.body for match in window])
        return found

    where = parse_where({"state": "acked"}, 0)
    reading = node.broker.scheduler.spawn(read())
    node.host.settle()
    return reading.result()


def test_small_windows_restore_the_order_over_a_restart(node, client):
    for bodies in (BODIES[:100], BODIES[100:]):
        tags = take_all(client, bodies)
        for tag in Random(1).sample(tags, len(tags)):
            client.cast(1, spec.Basic.Ack(tag))
        node.restart()
        client = Client(node)

    found = windows(node)
    assert [body for window in found for body in window] == BODIES
    assert max(map(len, found)) < 20


def test_a_commit_records_acks_of_messages_that_are_only_on_disk(node, client):
    tags = take_all(client, BODIES[:50])
    client.call(1, spec.Tx.Select())
    client.cast(1, spec.Basic.Ack(tags[-1], multiple=True))
    client.call(1, spec.Tx.Commit())

    records = read_history(node.broker.store, node.broker.vhosts["/"].queues["q"].backlog)
    assert [record.body for record in records] == BODIES[:50]


@pytest.mark.parametrize("turns", range(1, 12, 2))
def test_a_stop_during_a_purge_leaves_each_message_in_one_place(node, client, turns):
    for body in BODIES:
        client.send(message_frames(1, "q", body, delivery_mode=2))
    client.feed(method_frame(1, spec.Queue.Purge(0, "q")))
    for _ in range(turns):
        node.host.step()
    node.restart()

    client, queue = Client(node), node.broker.vhosts["/"].queues["q"]
    purged = [record.body for record in read_history(node.broker.store, queue.backlog)]
    left = [content.body for content in iter(lambda: client.get(1, "q"), None)]
    assert left
    assert purged + left == BODIES


@pytest.mark.parametrize("event", ["nothing", "history turned off", "disk short"])
def test_a_message_that_is_published_during_a_purge_survives_it(node, event):
    publisher, purger = declare(node), Client(node)
    set_policy(node, {"history": "1h"})
    for body in BODIES:
        publisher.send(message_frames(1, "q", body, delivery_mode=2))
    queue = node.broker.vhosts["/"].queues["q"]
    purger.feed(method_frame(1, spec.Queue.Purge(0, "q")))
    while queue.ready() == len(BODIES):
        node.host.step()
    publisher.feed(message_frames(1, "q", b"later"))
    if event == "history turned off":
        node.broker.put_definition(PolicyRecord(0, "/", "p", False, "", "all", 0, {"park": True}))
    elif event == "disk short":
        node.broker.store.histories.make_room(0)
    assert queue.ready() > 1
    node.host.settle()

    assert [answer.message_count for answer in purger.answers()] == [len(BODIES)]
    assert drain(purger) == ["later"]


def test_a_replay_that_is_consumed_does_not_push_its_rest_out_of_a_full_history(node):
    client, bodies = Client(node), [b"%050d" % number for number in range(200)]
    arguments = {"x-history": "1h", "x-history-bytes": 40_000}
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))
    for tag in reversed(take_all(client, bodies)):
        client.cast(1, spec.Basic.Ack(tag))
    client.call(1, spec.Basic.Consume(0, "q", "c", no_ack=True))
    vhost, where = node.broker.vhosts["/"], parse_where({"state": "acked"}, 0)
    replay = Replay(BrokerClient(vhost, node.broker.users.local_operator), "q", None, where)
    replay.matches = OriginalOrder(vhost.queues["q"], where, window_bytes=10_000)
    matched = node.broker.scheduler.spawn(replay.count_matches())
    node.host.settle()
    replay.start(matched.result())
    node.host.advance(2000)

    assert 100 < matched.result() < len(bodies)  # The history was full.
    assert [each.body for each in client.take_deliveries()] == bodies[: matched.result()]
    assert node.broker.store.histories.find(vhost.queues["q"].backlog).size_bytes <= 40_000
