"""The limits of users and virtual hosts on publishes and bytes, on a clock that the test moves."""

import pytest
from msgspec.structs import replace
from pika import spec

from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.test_features import declare, drain, frames, is_accepted
from tests.support.wire import method_frame


def limit(node, kind, **limits):
    broker = node.broker
    owner = broker.vhosts["/"] if kind == "vhost" else broker.users.by_name["guest"]
    broker.put_definition(replace(owner.record, **limits))
    node.host.settle()


def queue_of(node, name="q"):
    return node.broker.vhosts["/"].queues[name]


def flood(client, count, queue="q", size=10):
    return client.send(message_frames(1, queue, bytes(size)) * count)


@pytest.mark.parametrize("kind", ["user", "vhost"])
@pytest.mark.parametrize("limits", [{"publish_rate_max": 50}, {"byte_rate_max": 500}])
def test_connections_take_turns_at_a_rate_and_lose_nothing(node, kind, limits):
    clients = {name: declare(node, queue=name) for name in "ab"}
    limit(node, kind, **limits)
    for name, client in clients.items():
        flood(client, 80, name)
    before = [queue_of(node, name).ready() for name in clients]
    assert before == [10, 0]
    node.host.advance(2000)
    assert [queue_of(node, name).ready() for name in clients] == [60, 50]
    node.host.advance(2000)
    assert [queue_of(node, name).ready() for name in clients] == [80, 80]


def test_a_limit_outlives_a_restart_and_holds_for_a_transaction(node):
    declare(node)
    limit(node, "user", publish_rate_max=1)
    node.restart()
    client = Client(node)
    client.call(1, spec.Tx.Select())
    assert client.send(frames(0, None) * 3, method_frame(1, spec.Tx.Commit())) == []
    node.host.advance(1900)
    assert queue_of(node).ready() == 0
    node.host.advance(200)
    assert queue_of(node).ready() == 3


def test_settlements_overtake_throttled_publishes_and_nothing_else(node):
    declare(node, queue="out")
    source = declare(node)
    assert all(is_accepted(source, number, None) for number in range(4))
    client = Client(node)
    tags = [client.get(1, "q", auto_ack=False).method.delivery_tag for _ in range(4)]
    limit(node, "user", publish_rate_max=1)
    flood(client, 3000, "out")  # More than a connection that is not throttled may hold.
    client.cast(1, spec.Basic.Ack(tags[0]))
    client.cast(1, spec.Basic.Nack(tags[1], requeue=False))
    client.cast(1, spec.Basic.Reject(tags[2], requeue=False))
    assert (queue_of(node).unacked, queue_of(node, "out").ready()) == (1, 1)
    client.send(method_frame(1, spec.Tx.Select()), method_frame(1, spec.Basic.Ack(tags[3])))
    limit(node, "user", publish_rate_max=-1)
    assert (queue_of(node).unacked, queue_of(node, "out").ready()) == (1, 3000)
    assert node.broker.read_ahead_budget.used == 0


@pytest.mark.parametrize(("is_consumer", "published"), [(False, 30), (True, 11)])
def test_a_lost_connection_goes_on_publishing_unless_it_holds_others_up(
    node, is_consumer, published
):
    declare(node, queue="in")
    client = declare(node)
    if is_consumer:
        client.call(1, spec.Basic.Consume(0, "in", "c"))
    limit(node, "user", publish_rate_max=1)
    flood(client, 30)
    client.hang_up()
    node.host.advance(40_000)
    assert (queue_of(node).ready(), len(node.broker.clients)) == (published, 1)


def test_stored_bytes_count_until_they_are_acknowledged_in_any_queue(node):
    client = declare(node)
    declare(node, {"x-queue-type": "quorum"}, "other")
    assert is_accepted(client, "x" * 40, None)
    limit(node, "vhost", stored_bytes_max=100)
    assert is_accepted(client, "x" * 30, {"x-deliver-after": 10**6}, "other")
    assert [is_accepted(client, "x" * size, None) for size in (31, 30, 0)] == [False, True, False]
    tag = client.get(1, "q", auto_ack=False).method.delivery_tag
    node.host.advance(1000)
    assert not is_accepted(client, "x", None, "other")
    client.cast(1, spec.Basic.Ack(tag))
    node.host.advance(1)
    assert is_accepted(client, "x" * 40, None)
    node.restart()
    assert not is_accepted(declare(node), "x", None)


def test_a_full_virtual_host_refuses_a_commit_and_keeps_its_dead_letters(node):
    declare(node, queue="dead")
    client = declare(node, {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
    limit(node, "vhost", stored_bytes_max=5)
    assert is_accepted(client, "12345", None)
    client.cast(1, spec.Basic.Reject(client.get(1, "q", False).method.delivery_tag, False))
    other = Client(node)
    other.call(1, spec.Tx.Select())
    (answer,) = other.send(frames(1, None), method_frame(1, spec.Tx.Commit()))
    assert isinstance(answer, spec.Channel.Close)
    assert (drain(client), drain(client, "dead")) == ([], ["12345"])


def test_a_full_virtual_host_routes_what_a_delayed_exchange_has_accepted(node):
    client, kind = declare(node), {"x-delayed-type": "fanout"}
    client.call(1, spec.Exchange.Declare(0, "later", "x-delayed-message", arguments=kind))
    client.call(1, spec.Queue.Bind(0, "q", "later"))
    limit(node, "vhost", stored_bytes_max=5)
    client.send(message_frames(1, "", b"x", "later", headers={"x-delay": 500}) * 5)
    node.host.advance(1000)
    assert drain(client) == ["x"] * 5


def test_dead_letters_that_wait_are_stored_bytes_and_leave_a_full_virtual_host(node):
    waits = {"x-dead-letter-exchange": "late", "x-dead-letter-strategy": "at-least-once"}
    client = declare(node, waits | {"x-message-ttl": 0})
    declare(node, queue="dead")
    limit(node, "vhost", stored_bytes_max=5)
    assert is_accepted(client, "12345", None)
    node.host.advance(1000)
    assert not is_accepted(client, "x", None)
    client.call(1, spec.Exchange.Declare(0, "late", "fanout"))
    client.call(1, spec.Queue.Bind(0, "dead", "late"))
    node.host.advance(2000)
    assert drain(client, "dead") == ["12345"]


def test_a_commit_needs_room_for_all_of_its_queues_together(node):
    declare(node)
    declare(node, queue="other")
    limit(node, "vhost", stored_bytes_max=5)
    client = Client(node)
    client.call(1, spec.Tx.Select())
    publishes = frames(1234, None) + frames(1234, None, "other")
    (answer,) = client.send(publishes, method_frame(1, spec.Tx.Commit()))
    assert isinstance(answer, spec.Channel.Close)
    assert queue_of(node).ready() == 0
