"""What the model found, each in its shortest form."""

from contextlib import closing
from dataclasses import replace

from pika import spec

from tests.broker.queue.model import plain_queue
from tests.broker.queue.model.client import Client, Content, message_frames
from tests.broker.queue.model.pair import Pair
from tests.broker.queue.model.plain_queue import Options
from tests.support.manual import TINY_STORAGE, ManualNode
from tests.support.wire import method_frame

SMALLER_THAN_A_MESSAGE = replace(TINY_STORAGE, message_memory_bytes=300)


def message(size):
    return size, True, 0, None


def finish(pair):
    with closing(pair.node):
        pair.compare()
        pair.drain()


def test_get_keeps_a_message_whose_read_overflows_memory():
    pair = Pair(Options(), SMALLER_THAN_A_MESSAGE)
    pair.publish(message(10))
    pair.get(auto_ack=True)
    finish(pair)


def test_held_dead_letter_moves_although_its_read_congests_memory():
    options = Options(length_max=0, dead_letters=plain_queue.TO_A_LATE_EXCHANGE)
    pair = Pair(options, SMALLER_THAN_A_MESSAGE)
    pair.publish(message(10))
    pair.declare_late_exchange()
    finish(pair)


def test_refused_message_takes_no_room_from_the_next_in_its_read():
    pair = Pair(
        Options(bytes_max=30, overflow="reject-publish-dlx", dead_letters=plain_queue.TO_A_QUEUE)
    )
    pair.publish(message(40), message(10))
    assert len(pair.plain.ready) == 1
    finish(pair)


def test_publishers_go_on_when_requeued_messages_fill_memory():
    pair = Pair(Options())
    pair.publish(*[message(30)] * 5)
    pair.consume(0, auto_ack=False)
    pair.close_channel()
    pair.publish(*[message(60)] * 2)
    pair.publish(message(60))
    finish(pair)


def test_get_behind_a_nack_finds_a_quorum_message_that_is_on_disk():
    with closing(ManualNode()) as node:
        client = Client(node)
        quorum = {"x-queue-type": "quorum"}
        client.call(1, spec.Queue.Declare(0, "work", durable=True, arguments=quorum))
        client.send(message_frames(1, "work", b"only"))
        node.restart()
        client = Client(node)
        tag = client.get(1, "work", auto_ack=False).method.delivery_tag
        (answer,) = client.send(
            method_frame(1, spec.Basic.Nack(tag, requeue=True)),
            method_frame(1, spec.Basic.Get(0, "work")),
        )
        assert isinstance(answer, Content)
        assert answer.body == b"only"


def test_held_dead_letters_on_disk_stop_being_read_and_hold_up_none_that_has_a_route():
    with closing(ManualNode()) as node:
        client = Client(node)
        holding = {
            "x-message-ttl": 0,
            "x-dead-letter-exchange": "amq.direct",
            "x-dead-letter-strategy": "at-least-once",
        }
        for queue, arguments in [("source", holding), ("target", None)]:
            client.call(1, spec.Queue.Declare(0, queue, durable=True, arguments=arguments))
        for key in ["astray"] * 5 + ["routed later"]:
            frames = message_frames(1, "source", bytes(200), delivery_mode=2, headers={"CC": [key]})
            client.send(frames)
        node.restart()
        client = Client(node)
        client.call(1, spec.Queue.Bind(0, "target", "amq.direct", "routed later"))
        node.host.advance(3000)
        assert client.get(1, "target").properties.headers["CC"] == ["routed later"]
        assert client.get(1, "target") is None
