"""A broker never delivers damaged bytes, and damage stops as little as it can."""

import os

import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker

from tests.support.files import CATALOG, cut, fingerprint, flip, remove, spoil_row
from tests.support.messaging import numbered, try_get
from tests.support.running import KIB, MIB, bodies_in, fill, leveret, padded, refusal, store

pytestmark = pytest.mark.leveret_only


def get_until_refused(broker, queue, received):
    channel = broker.channel()
    while message := try_get(channel, queue, auto_ack=True):
        received.append(message.body)


def assert_stopped(broker, queue, damaged, received):
    with pytest.raises(ChannelClosedByBroker) as closed:
        get_until_refused(broker, queue, received)
    assert f"queue '{queue}' in vhost '/' is stopped: " in closed.value.reply_text
    assert f"{damaged.name} is damaged at offset" in closed.value.reply_text


def refusal_to_start(data_dir):
    """Return the error of a start, which must leave every file as it is for the repair."""
    before = fingerprint(data_dir)
    line = refusal(leveret("serve", "--data-dir", data_dir, "--amqp-port", 0))
    assert line.endswith("; see 'leveret check --repair'")
    after = fingerprint(data_dir)
    assert after.items() >= before.items()
    assert after.keys() - before.keys() <= {CATALOG}
    return line


@pytest.mark.parametrize("damage", [flip, cut, remove])
def test_a_damaged_segment_stops_only_its_own_queue(broker, data_dir, damage):
    bodies, received = padded(200, KIB), []
    fill(broker, "damaged", bodies)
    fill(broker, "sound", numbered(50))
    broker.stop()
    segment = damage(data_dir / "segments", bodies[100])

    broker.start()

    assert_stopped(broker, "damaged", segment, received)
    assert received == bodies[: min(len(received), 100)]
    assert "has stopped delivering" in broker.log()
    store(broker.channel(), "sound", b"50")
    assert bodies_in(broker, "sound") == numbered(51)


@pytest.mark.parametrize("damage", [flip, cut, remove])
def test_a_damaged_body_is_never_delivered_whole(broker, data_dir, damage):
    fill(broker, "damaged", [bytes(2 * MIB) + b"the end"])
    fill(broker, "sound", numbered(3))
    broker.stop()
    body = damage(data_dir / "bodies", b"the end")
    received = []

    broker.start()

    with pytest.raises((AMQPConnectionError, ChannelClosedByBroker)):
        get_until_refused(broker, "damaged", received)
    assert_stopped(broker, "damaged", body, received)
    assert received == []
    assert bodies_in(broker, "sound") == numbered(3)


@pytest.fixture
def journaled(broker):
    """Ten messages that are in the journal only, each in a batch of its own."""
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    store(channel, "q", *padded(10, 100))
    broker.kill()
    return padded(10, 100)


@pytest.mark.parametrize("damage", [flip, remove])
def test_a_damaged_journal_stops_the_start(journaled, data_dir, damage):
    journal = damage(data_dir / "journal", journaled[5])
    assert f"journal/{journal.name} is damaged at offset " in refusal_to_start(data_dir)


def test_a_journal_that_is_cut_gives_whole_messages_only(journaled, broker, data_dir):
    cut(data_dir / "journal", journaled[5])
    assert bodies_in(broker.start(), "q") == journaled[:5]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data_dir: spoil_row(data_dir, "definition/"),
        lambda data_dir: os.truncate(data_dir / CATALOG, 5000),
        lambda data_dir: os.truncate(data_dir / CATALOG, 0),
        lambda data_dir: os.remove(data_dir / CATALOG),
    ],
    ids=["flipped", "cut", "emptied", "removed"],
)
@pytest.mark.parametrize("count", [3, 0], ids=["with messages", "definitions only"])
def test_a_damaged_catalog_stops_the_start(broker, data_dir, damage, count):
    fill(broker, "q", numbered(count))
    broker.stop()
    damage(data_dir)
    assert f"{CATALOG} is damaged" in refusal_to_start(data_dir)
