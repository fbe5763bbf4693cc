"""The broker blocks publishers while the disk is low, full or stalled, or memory is short."""

import psutil
import pytest

from tests.support.messaging import (
    Inbox,
    consumer_count,
    depth,
    drain,
    get,
    numbered,
    publish,
    queue_exists,
)
from tests.support.running import KIB, MIB, Publisher, bodies_in, fill, padded
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

LOW_ON_DISK, LOW_ON_MEMORY = "low on disk", "low on memory"
NEVER_ENOUGH = {
    LOW_ON_DISK: {"disk_free_bytes_min": 1 << 59},
    LOW_ON_MEMORY: {"memory_alarm_bytes": 1},
}


@pytest.fixture(params=[LOW_ON_DISK, LOW_ON_MEMORY])
def reason(request):
    return request.param


@pytest.fixture
def alarmed(start, reason):
    """A broker with three messages in the queue "q", and an alarm that will not end."""
    broker = start()
    fill(broker, "q", numbered(3))
    broker.stop()
    broker = start(**NEVER_ENOUGH[reason])
    wait_until(lambda: "publishers are blocked, consumers go on" in broker.log())
    return broker


def test_an_alarm_blocks_publishers_and_consumers_go_on(alarmed, reason):
    publisher = Publisher(alarmed)
    publisher.send("q", [b"blocked"])
    publisher.wait_for_alarm(reason)

    consumer = Publisher(alarmed)
    messages = Inbox(consumer.channel, "q").wait_for(3)
    consumer.channel.basic_ack(messages[-1].tag, multiple=True)
    consumer.connection.close()

    assert [message.body for message in messages] == numbered(3)
    assert consumer.alarms == publisher.confirmed == []
    assert depth(alarmed.restart("stop").channel(), "q") == 0


@pytest.mark.parametrize("count", [1, 40], ids=["still read", "no longer read"])
def test_a_blocked_publisher_that_disconnects_is_noticed(alarmed, count):
    wire = alarmed.wire()
    exclusive = wire.declare_queue()
    wire.publish_burst("q", padded(count, 8 * KIB))
    wire.close()

    connection = alarmed.connect()
    wait_until(lambda: not queue_exists(connection, exclusive))
    assert depth(connection.channel(), "q") == 3


def test_a_disk_alarm_ends_by_itself(faults, start):
    broker = start(disk_free_bytes_min=500 * MIB)
    publisher = Publisher(broker)
    publisher.channel.queue_declare("q", durable=True)
    faults.set("free", 600 * MIB)
    publisher.send("q", [b"before"])
    publisher.wait_for_confirms()

    faults.set("free", 400 * MIB)
    publisher.wait_for_alarm(LOW_ON_DISK)
    publisher.send("q", [b"during"])
    assert drain(broker.channel(), "q") == [b"before"]

    faults.set("free", 600 * MIB)
    publisher.wait_for_alarm(None)
    publisher.wait_for_confirms()
    assert bodies_in(broker, "q") == [b"during"]


def test_a_memory_alarm_ends_as_consumers_catch_up(start):
    broker = start()
    idle_bytes = psutil.Process(broker.pid).memory_info().rss
    broker.stop()
    broker = start(memory_alarm_bytes=idle_bytes + 40 * MIB, message_memory_bytes=1024 * MIB)
    publisher = Publisher(broker)
    for queue in ("q", "kept"):
        publisher.channel.queue_declare(queue)
    bodies = padded(600, 100 * KIB)
    for start_at in range(0, len(bodies), 50):
        publisher.send("q", bodies[start_at : start_at + 50])
        publisher.send("kept", padded(1, 100 * KIB))  # The heap cannot shrink past these.
    publisher.wait_for_alarm(LOW_ON_MEMORY)

    inbox = Inbox(broker.channel(), "q", auto_ack=True)

    def listen(seconds):
        inbox.channel.connection.process_data_events(seconds)
        publisher.exchange_bytes()

    wait_until(lambda: len(inbox.messages) == len(bodies) and not publisher.alarms[-1], listen)
    publisher.wait_for_confirms()
    assert inbox.bodies == bodies


@pytest.mark.parametrize("size", [4 * KIB, 2 * MIB], ids=["journal and segments", "body files"])
def test_the_broker_carries_on_after_the_disk_was_filled_at_once(faults, start, size):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(8 * MIB // size, size)
    before, during = bodies[: len(bodies) // 2], bodies[len(bodies) // 2 :]
    fill(broker, "q", before)
    fill(broker, "other", numbered(3))
    publisher = Publisher(broker)

    faults.set("full")
    publisher.send("q", during)
    publisher.wait_for_alarm(LOW_ON_DISK)
    assert bodies_in(broker, "other") == numbered(3)
    assert publisher.confirmed == []

    faults.clear("full")
    publisher.wait_for_confirms()
    publisher.wait_for_alarm(None)
    assert bodies_in(broker.restart("kill"), "q") == bodies


def test_a_kill_on_a_full_disk_loses_nothing_confirmed(faults, start):
    broker = start(message_memory_bytes=MIB)
    bodies = padded(1000, 4 * KIB)
    fill(broker, "q", bodies)
    publisher = Publisher(broker)
    faults.set("full")
    publisher.send("q", padded(500, 4 * KIB, len(bodies)))
    publisher.wait_for_alarm(LOW_ON_DISK)

    broker.restart("kill")

    assert publisher.confirmed == []
    faults.clear("full")
    assert bodies_in(broker, "q") == bodies


def test_a_stalled_sync_delays_confirms_and_nothing_else(faults, start):
    broker = start()
    publisher = Publisher(broker)
    publisher.channel.queue_declare("q", durable=True)

    faults.set("stalled")
    publisher.send("q", [b"persistent"])
    channel = broker.channel()
    assert get(channel, "q").body == b"persistent"
    channel.queue_declare("transient")
    publish(channel, "transient", b"confirmed without the disk")
    assert Inbox(channel, "transient").wait_for_bodies(1) == [b"confirmed without the disk"]
    assert consumer_count(publisher.channel, "transient") == 1
    assert publisher.confirmed == []

    faults.clear("stalled")
    publisher.wait_for_confirms()
