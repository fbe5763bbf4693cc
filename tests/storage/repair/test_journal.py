"""Damage to the journal."""

import pytest

from tests.storage.repair.steps import repair
from tests.support.files import cut, flip, remove
from tests.support.running import MIB, bodies_in, padded, store

pytestmark = pytest.mark.leveret_only


def test_one_flipped_bit_in_the_journal_loses_one_batch(broker, data_dir):
    bodies = padded(10, 100)
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    store(channel, "q", *bodies)
    broker.kill()
    flip(data_dir / "journal", bodies[3])
    flip(data_dir / "journal", bodies[6])

    output = repair(data_dir)

    assert output.count("it seems to have held 1 message for queue 'q'") == 2
    assert bodies_in(broker.start(), "q") == bodies[:3] + bodies[4:6] + bodies[7:]


def test_the_body_of_a_message_in_a_lost_batch_is_set_aside(broker, data_dir):
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    store(channel, "q", bytes(2 * MIB), message_id="flip here")
    store(channel, "q", b"kept")
    broker.kill()
    flip(data_dir / "journal", b"flip here")

    repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"kept"]
    assert len(list(data_dir.glob("damaged/*/bodies/*"))) == 1


@pytest.mark.parametrize("damage", [cut, remove])
def test_an_earlier_journal_file_that_is_cut_or_missing(broker, data_dir, damage):
    bodies = padded(6, 100)
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    broker.restart("stop")
    store(broker.channel(), "q", *bodies)
    broker.kill()
    (journal,) = (data_dir / "journal").iterdir()
    # As a crash in the middle of a checkpoint leaves it.
    journal.with_name(f"{int(journal.name, 16) + journal.stat().st_size:016x}").touch()
    damage(data_dir / "journal", bodies[4])

    assert "which cannot be counted" in repair(data_dir)

    assert bodies_in(broker.start(), "q") == (bodies[:4] if damage is cut else [])
