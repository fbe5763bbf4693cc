"""A large backlog loses no message, keeps its order, and takes no more disk than it needs."""

import pytest

from tests.support.files import stored_bytes
from tests.support.messaging import Inbox, publish, round_trip, wait_for_depth
from tests.support.running import KIB, MIB, Publisher, bodies_in, fill, padded
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def test_100_000_confirmed_messages_outlive_three_kills(broker):
    broker.channel().queue_declare("q", durable=True)
    confirmed, sent = [], 0
    for _ in range(3):
        publisher = Publisher(broker)
        while len(publisher.confirmed) < 33_334:
            publisher.send("q", padded(1000, 16, sent))
            sent += 1000
            publisher.wait_for_confirms(unconfirmed_max=1500)
        publisher.send("q", padded(1000, 16, sent))
        sent += 1000
        broker.restart("kill")  # With messages on their way.
        confirmed += publisher.confirmed

    received = bodies_in(broker, "q")

    assert len(confirmed) >= 100_000
    assert set(confirmed) <= set(received) <= set(padded(sent, 16))
    assert received == sorted(set(received))


def test_a_persistent_backlog_beyond_memory_keeps_its_order(start, data_dir, ending):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(3000, 4 * KIB)
    fill(broker, "q", bodies[:2000])
    assert any((data_dir / "segments").iterdir())
    fill(broker.restart(ending), "q", bodies[2000:])

    assert bodies_in(broker, "q") == bodies


def test_a_transient_backlog_beyond_memory_keeps_its_order_when_requeued(start, data_dir):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(2000, 4 * KIB)
    channel = broker.connect().channel()
    channel.queue_declare("q")
    publish(channel, "q", *bodies)
    wait_for_depth(channel, "q", len(bodies))
    assert any((data_dir / "segments").iterdir())
    channel.basic_qos(prefetch_count=700)
    assert Inbox(channel, "q").wait_for_bodies(700) == bodies[:700]
    channel.close()

    assert bodies_in(broker, "q") == bodies


def test_disk_space_comes_back_as_messages_are_settled(start, data_dir):
    broker = start(message_memory_bytes=MIB)
    bodies = [*padded(300, 64 * KIB), *padded(2, 2 * MIB)]
    fill(broker, "q", bodies)
    assert stored_bytes(data_dir) > 20 * MIB

    assert bodies_in(broker, "q") == bodies

    wait_until(lambda: stored_bytes(data_dir) < MIB)


def test_one_old_unacked_message_in_every_segment_pins_little(start, data_dir):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(1280, 64 * KIB)
    fill(broker, "q", bodies)
    broker.restart("stop")
    assert stored_bytes(data_dir) > 80 * MIB
    channel = broker.channel()
    messages = Inbox(channel, "q").wait_for(len(bodies))
    for number, message in enumerate(messages):
        if number % 64:
            channel.basic_ack(message.tag)
    round_trip(channel)

    # Twice the live data, and the 16 MiB of dead bytes that are not worth a rewrite.
    wait_until(lambda: stored_bytes(data_dir) < 19 * MIB)

    channel.queue_declare("after-the-acks", durable=True)
    assert bodies_in(broker.restart("kill"), "q") == bodies[::64]
