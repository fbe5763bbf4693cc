"""Segment files that no catalog row names."""

import re
import shutil

import pytest

from tests.storage.repair.steps import lose_segment_rows, recovered_queue, repair, repair_in_process
from tests.support.files import CATALOG, file_with, flip_bit
from tests.support.messaging import QUORUM, depth, get, numbered, take
from tests.support.running import KIB, MIB, bodies_in, fill, padded, store

pytestmark = pytest.mark.leveret_only


def test_segments_that_lose_both_row_and_label_share_a_queue(broker, data_dir):
    fill(broker, "a", [b"of a"])
    fill(broker, "b", [b"of b"])
    broker.stop()
    for segment in (data_dir / "segments").iterdir():
        flip_bit(segment, 0)
    lose_segment_rows(data_dir)

    output = repair(data_dir)

    assert sorted(bodies_in(broker.start(), recovered_queue(output))) == [b"of a", b"of b"]


def test_a_segment_that_lost_its_row_goes_back_to_its_place(broker, data_dir):
    for bodies in ([b"first"], [b"second", bytes(2 * MIB)], [b"third"]):
        fill(broker, "q", bodies)
        broker.restart("stop")
    fill(broker, "q", [b"in the journal"])
    broker.kill()
    lose_segment_rows(data_dir, file_with(data_dir / "segments", b"second"))

    assert "queue 'q' gets back 2 messages, in order" in repair(data_dir)

    expected = [b"first", b"second", bytes(2 * MIB), b"third", b"in the journal"]
    assert bodies_in(broker.start(), "q") == expected
    assert not list(data_dir.glob("damaged/*/segments/*"))


def test_each_subqueue_gets_its_own_segments_back(broker, data_dir):
    channel = broker.channel()
    channel.queue_declare("q", durable=True, arguments={"x-max-priority": 5})
    store(channel, "q", b"low")
    store(channel, "q", b"high", priority=4)
    broker.stop()
    lose_segment_rows(data_dir)

    repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"high", b"low"]


def test_the_journal_applies_to_a_segment_that_lost_its_row(broker, data_dir):
    fill(broker, "q", numbered(5), QUORUM)
    fill(broker, "deleted", [b"gone"])
    broker.restart("stop")
    gone = file_with(data_dir / "segments", b"gone")
    content = gone.read_bytes()
    channel = broker.channel()
    channel.basic_ack(take(channel, "q", 3)[1].tag, multiple=True)
    channel.queue_delete("deleted")
    store(channel, "q", b"5")
    broker.kill()
    gone.write_bytes(content)  # As if the crash had come before its removal.
    lose_segment_rows(data_dir)

    assert "Readable: 4 messages in 1 queue." in repair(data_dir)

    assert get(broker.start().channel(), "q").headers["x-delivery-count"] == 1
    assert bodies_in(broker, "q") == numbered(6)[3:]


@pytest.mark.parametrize("arguments", [None, QUORUM], ids=["classic", "quorum"])
def test_transient_messages_come_back_only_to_a_quorum_queue(broker, data_dir, arguments):
    channel = broker.channel()
    channel.queue_declare("q", durable=True, arguments=arguments)
    channel.basic_publish("", "q", b"transient")
    store(channel, "q", b"persistent")
    broker.stop()
    lose_segment_rows(data_dir, file_with(data_dir / "segments", b"transient"))

    repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"transient"] * bool(arguments) + [b"persistent"]


def test_what_was_paged_out_after_the_checkpoint_is_not_doubled(start, data_dir):
    broker, bodies = start(message_memory_bytes=MIB), padded(300, 10 * KIB)
    fill(broker, "q", bodies[:5])
    fill(broker.restart("stop"), "q", bodies[5:])
    broker.kill()
    lose_segment_rows(data_dir)

    assert "Readable: 300 messages in 1 queue." in repair(data_dir)

    assert bodies_in(broker.start(), "q") == bodies


@pytest.mark.parametrize("rows_lost", ["its own", "another's"])
def test_the_file_that_compaction_replaced_brings_nothing_back(
    broker, data_dir, tmp_path, rows_lost
):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies)
    fill(broker, "other", [b"other"])
    channel = broker.restart("stop").channel()
    channel.basic_ack(take(channel, "q", 90)[-1].tag, multiple=True)
    depth(channel, "q")
    broker.stop()
    original = file_with(data_dir / "segments", bodies[0])
    shutil.copy(original, tmp_path / "original")
    flip_bit(original, 0)
    repair_in_process(data_dir)  # It copies the live messages, as compaction does.
    shutil.rmtree(data_dir / "damaged")
    lost = file_with(data_dir / "segments", bodies[-1] if rows_lost == "its own" else b"other")
    shutil.copy(tmp_path / "original", original)
    lose_segment_rows(data_dir, lost)

    assert "Readable: 11 messages in 2 queues." in repair(data_dir)

    assert bodies_in(broker.start(), "q") == bodies[90:]


@pytest.mark.parametrize("settled", [b"settled", b""])
def test_what_may_be_settled_goes_to_a_queue_beside_its_own(broker, data_dir, settled):
    for queue in ("a", "b"):
        fill(broker, queue, [settled, queue.encode()])
    channel = broker.restart("stop").channel()
    for queue in ("a", "b"):
        channel.basic_ack(get(channel, queue).tag)
        depth(channel, queue)
    broker.stop()
    lose_segment_rows(data_dir)

    output = repair(data_dir)

    broker.start()
    for queue in ("a", "b"):
        (name,) = re.findall(rf"of queue '{queue}'.*\n  queue '(\S+)' takes", output)
        assert bodies_in(broker, name) == [settled, queue.encode()]
        assert bodies_in(broker, queue) == []


def test_every_message_outlives_the_whole_catalog(broker, data_dir):
    first, second = padded(300, 40 * KIB), [*padded(50, KIB, 1000), bytes(2 * MIB)]
    fill(broker, "first", first)
    fill(broker, "second", second)
    fill(broker.restart("stop"), "declared later", numbered(3))
    broker.kill()
    (data_dir / CATALOG).unlink()

    output = repair(data_dir)

    assert "no user is left" in output
    assert bodies_in(broker.start(), "declared later") == numbered(3)
    recovered = [bodies_in(broker, name) for name in re.findall(r"queue '(\S+)' takes", output)]
    assert sorted(recovered, key=len) == [second, first]
    assert not list(data_dir.glob("damaged/*/segments/*"))  # None had to be copied.
