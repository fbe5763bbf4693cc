"""One client's work neither holds up another, nor escapes its bounds."""

from contextlib import closing
from dataclasses import replace

import pytest
from pika import spec

from leveret.storage.limits import MIB, StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import TINY_STORAGE, ManualNode
from tests.support.wire import BODY, frame, header_frame, method_frame

TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


@pytest.fixture
def node():
    with closing(ManualNode(replace(StorageLimits(), disk_free_bytes_min=0))) as started:
        yield started


def declare(client, queue, arguments=None, **flags):
    return client.call(1, spec.Queue.Declare(0, queue, arguments=arguments, **flags))


def depth(client, queue):
    return declare(client, queue, passive=True).message_count


def test_a_client_is_answered_while_a_mass_of_dead_letters_moves(node):
    client, bystander = Client(node), Client(node)
    declare(client, "dead")
    declare(client, "q", {"x-message-ttl": 1, **TO_DEAD})
    client.send(message_frames(1, "q", b"") * 3000)
    node.host.jump(10)
    for _ in range(3):
        bystander.feed(method_frame(1, spec.Basic.Qos()))
        node.host.step()
        assert [type(answer) for answer in bystander.answers()] == [spec.Basic.QosOk]
    assert 0 < node.broker.vhosts["/"].queues["dead"].ready() < 3000


@pytest.mark.parametrize("arguments", [{"x-message-ttl": 0}, {"x-max-length": 5}])
def test_a_burst_larger_than_a_turns_output_reaches_a_waiting_consumer(node, arguments):
    publisher, consumer = Client(node), Client(node)
    declare(consumer, "q", arguments)
    consumer.call(1, spec.Basic.Consume(0, "q", no_ack=True))
    for _ in range(30):  # Reads that no turn comes between.
        publisher.feed(message_frames(1, "q", bytes(60_000)))
    node.host.settle()
    assert len(consumer.take_deliveries()) == 30


def test_a_blocked_publisher_holds_no_more_however_often_it_is_woken(node):
    publisher, other = Client(node), Client(node)
    declare(other, "q")
    node.broker.flow_control.set_low_on_memory(True)
    publisher.send(message_frames(1, "q", bytes(100_000)) * 20)
    (channel,) = publisher.connection.channels.values()
    held = len(channel.held)
    for number in range(20):
        declare(other, f"durable {number}", durable=True)
    assert len(channel.held) == held <= 9


def test_tiny_body_frames_give_way_to_the_next_turn(node):
    client = Client(node)
    start = method_frame(1, spec.Basic.Publish(routing_key="q")) + header_frame(1, 2 * MIB)
    client.feed(start + frame(BODY, 1, b"x") * 2000)
    assert not client.is_read()


def test_a_frozen_client_with_unread_replies_misses_its_heartbeats(node):
    client = Client(node, heartbeat=1)
    client.stop_reading()
    returned = spec.Basic.Publish(routing_key="nowhere", mandatory=True)
    frames = method_frame(1, returned) + header_frame(1, 100_000) + frame(BODY, 1, bytes(100_000))
    client.feed(frames * 60)
    node.host.advance(2000)
    assert (client.is_read(), client.was_dropped()) == (False, False)
    node.host.advance(2000)
    assert client.was_dropped()


@pytest.mark.parametrize("free_bytes", [30 * MIB, 0], ids=["low", "full"])
def test_consumers_get_past_expired_messages_during_a_disk_alarm(free_bytes):
    with closing(ManualNode(StorageLimits())) as node:
        client = Client(node)
        declare(client, "dead")
        declare(client, "q", TO_DEAD)
        for _ in range(9):
            client.send(message_frames(1, "q", b"", expiration="5000") * 1000)
        client.send(message_frames(1, "q", b"live"))
        node.disk.free_bytes = lambda: free_bytes
        node.host.advance(6000)
        assert node.broker.flow_control.alarm == "low on disk"
        assert client.get(1, "q").body == b"live"
        assert depth(client, "dead") == (9000 if free_bytes else 0)


@pytest.mark.parametrize(
    "ending", [spec.Queue.Delete(0, "q"), spec.Basic.Cancel("c")], ids=["delete", "auto-delete"]
)
def test_a_deleted_queue_still_sends_the_dead_letters_that_it_had_made(ending):
    with closing(ManualNode(TINY_STORAGE)) as node:
        client = Client(node)
        declare(client, "dead")
        declare(client, "q", TO_DEAD, durable=True, auto_delete=True)
        for _ in range(300):
            client.send(message_frames(1, "q", bytes(100), delivery_mode=2))
        client.call(1, spec.Basic.Consume(0, "q", "c"))
        assert len(client.take_deliveries()) == 300
        client.send(
            method_frame(1, spec.Basic.Nack(300, multiple=True, requeue=False)),
            method_frame(1, ending),
        )
        assert depth(client, "dead") == 300
        assert declare(client, "q", durable=True).message_count == 0


def test_deleting_a_queue_parks_held_dead_letters_and_counts_what_comes_back(node):
    client = Client(node)
    declare(client, "q", {"x-dead-letter-strategy": "at-least-once", **TO_DEAD})
    client.send(message_frames(1, "q", b"held"), message_frames(1, "q", b"out"))
    client.cast(1, spec.Basic.Reject(client.get(1, "q", False).method.delivery_tag, False))
    out = client.get(1, "q", False).method.delivery_tag
    client.call(1, spec.Queue.Delete(0, "q"))
    client.cast(1, spec.Basic.Reject(out, True))
    assert client.get(1, "leveret.parked").body == b"held"
    assert node.broker.discards.by_cause == {"queue_deleted": 1}


def test_a_queue_with_many_bindings_can_be_declared_again_at_once(node):
    client = Client(node)
    declare(client, "q", durable=True)
    for first in range(0, 3000, 100):
        keys = map(str, range(first, first + 100))
        client.send(
            *(method_frame(1, spec.Queue.Bind(0, "q", "amq.direct", key, True)) for key in keys)
        )
    client.send(
        method_frame(1, spec.Queue.Delete(0, "q", nowait=True)),
        method_frame(1, spec.Queue.Declare(0, "q", durable=True)),
    )
    node.restart()
    vhost = node.broker.vhosts["/"]
    assert (list(vhost.queues), vhost.exchanges["amq.direct"].bindings) == (["q"], {})
