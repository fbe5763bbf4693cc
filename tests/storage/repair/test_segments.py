"""Damage to segments and body files."""

import pytest

from leveret.storage.segments.blocks import LABEL_BYTES
from tests.storage.repair.steps import repair
from tests.support.files import cut, file_with, flip, flip_bit, remove
from tests.support.messaging import QUORUM, depth, get, numbered, take
from tests.support.running import KIB, MIB, bodies_in, consume_all, fill, padded, store

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize("offset", [1, 5, 500], ids=["length", "checksum", "body"])
def test_one_flipped_bit_in_a_segment_loses_one_block(broker, data_dir, offset):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies)
    broker.stop()
    flip_bit(file_with(data_dir / "segments", bodies[0]), LABEL_BYTES + offset)

    assert "Lost: 16 messages of queue 'q'.\n" in repair(data_dir)

    messages = consume_all(broker.start(), "q")
    assert [message.body for message in messages] == bodies[16:]
    assert not any(message.redelivered for message in messages)


def test_the_journal_and_the_counts_still_apply_to_a_repaired_segment(broker, data_dir):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies, QUORUM | {"x-max-length-bytes": 100 * KIB})
    channel = broker.restart("stop").channel()
    channel.basic_ack(take(channel, "q", 21)[19].tag, multiple=True)
    store(channel, "q", *padded(1, KIB, 100))
    broker.kill()
    flip(data_dir / "segments", bodies[0])  # In a block that is all settled.
    cut(data_dir / "segments", bodies[90])

    assert "Lost: 20 messages of queue 'q'.\n" in repair(data_dir)

    channel = broker.start().channel()
    store(channel, "q", *padded(39, KIB, 101))  # Exactly the room that is left.
    assert depth(channel, "q") == 100
    assert get(channel, "q").headers["x-delivery-count"] == 1
    assert bodies_in(broker, "q") == bodies[21:80] + padded(40, KIB, 100)


@pytest.mark.parametrize("damage", [flip, cut, remove])
def test_a_damaged_body_loses_one_message_in_each_queue(broker, data_dir, ending, damage):
    kept = [b"before", bytes(2 * MIB), b"after"]
    channel = broker.channel()
    for queue in ("a", "b"):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, "amq.fanout")
    store(channel, "", kept[0], bytes(2 * MIB) + b"the end", *kept[1:], exchange="amq.fanout")
    getattr(broker, ending)()
    damage(data_dir / "bodies", b"the end")

    assert "Lost: 1 message of queue 'a'; 1 message of queue 'b'.\n" in repair(data_dir)

    assert bodies_in(broker.start(), "a") == bodies_in(broker, "b") == kept


@pytest.mark.parametrize("offset", [0, 15, LABEL_BYTES - 1], ids=["queue", "subqueue", "checksum"])
def test_a_damaged_label_loses_nothing(broker, data_dir, offset):
    fill(broker, "q", numbered(5))
    broker.stop()
    flip_bit(*(data_dir / "segments").iterdir(), offset)
    assert get(broker.start().channel(), "q").body == b"0"
    broker.stop()

    output = repair(data_dir)

    assert "its label fails its checksum" in output
    assert "Lost: no message.\n" in output
    assert bodies_in(broker.start(), "q") == numbered(5)
