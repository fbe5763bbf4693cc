"""A stream's files, under a real broker: restarts, damage, repair, backup and deletion."""

from shutil import copytree, ignore_patterns, rmtree

import psutil
import pytest

from leveret.storage.repair.streams import SKIPPED_OFFSETS
from tests.broker.stream.reading import STREAM, Reader
from tests.cli.commands import Ctl
from tests.management.health.outputs import expect, expect_end, queues_of
from tests.storage.repair.steps import check_in_process, recovered_queue, repair_in_process
from tests.support.files import CATALOG, cut, fingerprint, flip, flip_bit, remove, spoil_row
from tests.support.messaging import depth, wait_on
from tests.support.running import KIB, MIB, Broker, Publisher, leveret, padded, store
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

BODIES = [*padded(10, 20 * KIB), *padded(1, 2 * MIB, 10), *padded(9, 20 * KIB, 11)]
LARGE = 10


def messages_in(broker, name="log", start="first"):
    """Return the stream's bodies by offset."""
    channel = broker.channel()
    messages = Reader(channel, name, start).wait_for(depth(channel, name))
    return {message.headers["x-stream-offset"]: message.body for message in messages}


def all_but(*offsets):
    return {offset: body for offset, body in enumerate(BODIES) if offset not in offsets}


def repaired(data_dir):
    assert not check_in_process(data_dir).is_sound
    before = set(fingerprint(data_dir / "streams").values())
    text = repair_in_process(data_dir).text
    assert before <= set(fingerprint(data_dir).values())
    assert check_in_process(data_dir).is_sound
    return text


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A directory whose stream has a chunk for each body, the last five only in the journal."""
    path = tmp_path_factory.mktemp("stream") / "data"
    broker = Broker(path).start()
    channel = broker.channel()
    channel.queue_declare("log", durable=True, arguments=STREAM)
    store(channel, "log", *BODIES[:15])
    store(broker.restart("stop").channel(), "log", *BODIES[15:])
    broker.kill()
    return path


@pytest.fixture
def data_dir(original, tmp_path):
    return copytree(original, tmp_path / "data", ignore=ignore_patterns("control.sock", "reserve"))


def test_a_stream_survives_a_kill_and_a_backup(broker, data_dir, tmp_path):
    assert messages_in(broker) == all_but()
    assert leveret("backup", tmp_path / "copy", "--data-dir", data_dir).returncode == 0
    broker.kill()
    assert "sound: 20 messages in 1 queue" in check_in_process(tmp_path / "copy").text
    rmtree(data_dir)
    (tmp_path / "copy").rename(data_dir)
    assert messages_in(broker.start()) == all_but()


def test_a_bad_chunk_stops_only_the_readers_that_reach_it(start, data_dir):
    damaged = flip(data_dir / "streams", BODIES[3])
    broker = start()
    channel, cancels = broker.channel(), []
    channel.add_on_cancel_callback(cancels.append)
    reader = Reader(channel, "log", "first")
    wait_on(channel, lambda: cancels)
    assert reader.bodies == BODIES[:3]
    assert f"{damaged.name} is damaged at offset" in broker.log()
    assert queues_of(expect(broker, "queues_damaged")) == ["log"]

    store(broker.channel(), "log", b"more")
    assert Reader(broker.channel(), "log", 4).wait_for_bodies(17) == [*BODIES[4:], b"more"]
    broker.channel().queue_purge("log")
    expect_end(broker, "queues_damaged")


@pytest.mark.parametrize(
    ("folder", "damage", "target", "lost"),
    [
        ("streams", flip, 3, [3]),
        ("streams", cut, 12, [12, 13, 14]),
        ("streams", remove, 0, range(15)),
        ("bodies", flip, LARGE, [LARGE]),
    ],
)
def test_a_repair_keeps_every_readable_message_at_its_offset(
    start, data_dir, folder, damage, target, lost
):
    damage(data_dir / folder, BODIES[target][:9])
    assert f"Lost: {len(lost)} message" in repaired(data_dir)
    broker = start()
    store(broker.channel(), "log", b"more")
    assert messages_in(broker) == all_but(*lost) | {20: b"more"}


@pytest.mark.parametrize(
    ("folder", "position", "outcome"),
    [
        ("streams", 3, "the label is written anew"),
        ("indexes", 3, "the index is written anew"),
        ("streams", 40, "Lost: 1 message of queue 'log'.\nReadable: 19 messages"),
    ],
)
def test_a_repair_mends_labels_indexes_and_headers(data_dir, folder, position, outcome):
    (path,) = (data_dir / folder).iterdir()
    flip_bit(path, position)
    assert outcome in repaired(data_dir)


def test_no_offset_is_used_again_after_a_batch_of_the_journal_is_lost(start, data_dir):
    flip(data_dir / "journal", BODIES[19])
    assert f"its next offset is {19 + SKIPPED_OFFSETS}" in repaired(data_dir)
    broker = start()
    store(broker.channel(), "log", b"more")
    assert messages_in(broker) == all_but(19) | {19 + SKIPPED_OFFSETS: b"more"}


@pytest.mark.parametrize(("row", "count"), [("stream/", 20), ("stream_segment/", 19)])
def test_a_lost_row_is_made_up_for_from_the_files(data_dir, row, count):
    spoil_row(data_dir, row)
    assert f"Readable: {count} messages" in repaired(data_dir)


def test_without_its_catalog_a_stream_is_recovered_under_a_new_name(start, data_dir):
    (data_dir / CATALOG).unlink()
    name = recovered_queue(repaired(data_dir))
    assert messages_in(start(), name) == all_but(LARGE)


def test_many_streams_hold_no_files_open_and_leave_none_behind(broker, data_dir):
    names = [f"log-{number}" for number in range(100)]
    publisher = Publisher(broker)
    descriptors = psutil.Process(broker.pid).num_fds()
    for name in names:
        publisher.channel.queue_declare(name, durable=True, arguments=STREAM)
        publisher.send(name, padded(1, 200 * KIB))
    publisher.wait_for_confirms()
    wait_until(lambda: len(list(data_dir.glob("streams/*"))) > 50)
    wait_until(lambda: psutil.Process(broker.pid).num_fds() < descriptors + 5)

    publisher.channel.queue_delete("log")
    Ctl("--data-dir", data_dir)("delete_vhost", "/")

    folders = [data_dir / name for name in ("streams", "indexes", "bodies")]
    wait_until(lambda: not any(any(folder.iterdir()) for folder in folders))
    broker.kill()
    assert "sound: 0 messages in 0 queues" in check_in_process(data_dir).text


def test_a_full_disk_blocks_publishers_and_not_readers(faults, start):
    broker = start()
    publisher, more = Publisher(broker), padded(20, 20 * KIB, 20)
    faults.set("full")
    publisher.send("log", more)
    wait_until(lambda: publisher.alarms, publisher.exchange_bytes)
    assert Reader(broker.channel(), "log", "first").wait_for_bodies(20)[:20] == BODIES

    faults.clear("full")
    publisher.wait_for_confirms()
    assert list(messages_in(broker.restart("kill")).values()) == BODIES + more
