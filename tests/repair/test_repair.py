"""`leveret check --repair`: what it keeps, what it says, and that it destroys nothing."""

import os
import re
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from leveret.broker.records import QueueRecord, encode_record
from leveret.repair import operations
from leveret.repair.definitions import Definitions
from leveret.repair.report import Report
from leveret.storage.blocks import LABEL_BYTES
from leveret.storage.layout import FOLDERS
from leveret.storage.rows import decode_segment
from tests.support.files import (
    CATALOG,
    cut,
    file_with,
    fingerprint,
    flip,
    flip_bit,
    remove,
    spoil_row,
)
from tests.support.messaging import (
    QUORUM,
    depth,
    drain,
    get,
    is_routed,
    numbered,
    queue_exists,
    reject_next,
    take,
)
from tests.support.running import (
    KIB,
    MIB,
    bodies_in,
    consume_all,
    fill,
    leveret,
    padded,
    refusal,
    store,
)

pytestmark = pytest.mark.leveret_only


def stored_digests(data_dir):
    names = (CATALOG, *(f"{folder}/" for folder in FOLDERS))
    return {value for name, value in fingerprint(data_dir).items() if name.startswith(names)}


def repair(data_dir):
    """Returns what it said. Every byte that was there must still be somewhere."""
    before = stored_digests(data_dir)
    assert not operations.check(data_dir).is_sound
    result = leveret("check", "--repair", "--data-dir", data_dir)
    assert (result.returncode, result.stderr) == (0, "")
    assert before <= set(fingerprint(data_dir).values())
    assert operations.check(data_dir).is_sound
    (report,) = data_dir.glob("damaged/*/report.txt")
    assert result.stdout.startswith(report.read_text())
    return result.stdout


def lose_segment_rows(data_dir, only=None):
    with closing(sqlite3.connect(data_dir / CATALOG)) as database, database:
        rows = database.execute("SELECT key, value FROM catalog WHERE key LIKE 'segment/%'")
        for key, value in rows.fetchall():
            if only is None or decode_segment(value).file_id == int(only.name, 16):
                database.execute("DELETE FROM catalog WHERE key = ?", [key])


def recovered_queue(told):
    (name,) = re.findall(r"queue '(leveret\.recovered\.\w+)' takes", told)
    return name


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


def test_one_flipped_bit_in_the_journal_loses_one_batch(broker, data_dir):
    bodies = padded(10, 100)
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    store(channel, "q", *bodies)
    broker.kill()
    flip(data_dir / "journal", bodies[3])
    flip(data_dir / "journal", bodies[6])

    told = repair(data_dir)

    assert told.count("it seems to have held 1 message for queue 'q'") == 2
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


def test_messages_outlive_the_definition_of_their_queue(broker, data_dir, ending):
    arguments = {"x-max-priority": 5, "x-dead-letter-exchange": "missing", "x-note": "flip here"}
    channel = broker.channel()
    channel.queue_declare(
        "lost", durable=True, arguments=arguments | {"x-dead-letter-strategy": "at-least-once"}
    )
    channel.queue_declare("kept", durable=True)
    for queue in ("lost", "kept"):
        channel.queue_bind(queue, "amq.direct", queue)
    store(channel, "lost", b"held dead letter")
    reject_next(channel, "lost")
    store(channel, "lost", b"low")
    store(channel, "lost", b"high", priority=4, expiration="1000")
    getattr(broker, ending)()
    if ending == "kill":
        flip(data_dir / "journal", b"flip here")
    else:
        spoil_row(data_dir, "definition/", b"flip here")
    time.sleep(1)

    told = repair(data_dir)

    assert "the binding of queue 'lost' to exchange 'amq.direct' with key 'lost' has lost" in told
    channel = broker.start().channel()
    assert sorted(drain(channel, recovered_queue(told))) == [b"held dead letter", b"high", b"low"]
    assert not queue_exists(channel.connection, "lost")
    assert is_routed(channel, "kept", "amq.direct")


def test_bindings_of_a_lost_exchange_are_dropped(broker, data_dir):
    channel = broker.channel()
    channel.exchange_declare("lost", durable=True, arguments={"note": "flip here"})
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "lost")
    channel.exchange_bind("lost", "amq.fanout")
    broker.kill()
    flip(data_dir / "journal", b"flip here")

    told = repair(data_dir)

    assert "it seems to have declared exchange 'lost'" in told
    assert told.count("the binding is dropped") == 2
    assert not is_routed(broker.start().channel(), "", "amq.fanout")


def test_a_queue_whose_deletion_is_lost_does_not_displace_its_successor(broker, data_dir):
    fill(broker, "q", [b"old"])
    (journal,) = (data_dir / "journal").iterdir()
    broker.restart("kill")
    deletion_at = journal.stat().st_size
    broker.channel().queue_delete("q")
    fill(broker, "q", [b"new"])
    broker.kill()
    flip_bit(journal, deletion_at + 40)

    told = repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"new"]
    assert bodies_in(broker, recovered_queue(told)) == [b"old"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data_dir: spoil_row(data_dir, "state"),
        lambda data_dir: spoil_row(data_dir, "lane/"),
        lambda data_dir: spoil_row(data_dir, "digest"),
        lambda data_dir: flip_bit(data_dir / CATALOG, 3),
        lambda data_dir: shutil.rmtree(data_dir / "bodies"),
    ],
    ids=["state", "lane", "digest", "header", "folder"],
)
def test_some_damage_loses_nothing(broker, data_dir, damage):
    fill(broker, "q", numbered(5))
    channel = broker.restart("stop").channel()
    channel.basic_ack(get(channel, "q").tag)
    store(channel, "q", b"5")
    broker.kill()
    damage(data_dir)

    assert "Lost: no message.\n" in repair(data_dir)

    assert bodies_in(broker.start(), "q") == numbered(6)[1:]


def test_a_lost_lane_row_does_not_double_what_its_checkpoint_took_in(broker, data_dir, tmp_path):
    fill(broker, "q", numbered(5))
    broker.kill()
    shutil.copytree(data_dir / "journal", tmp_path / "journal")
    broker.start().stop()
    # Replay then meets entries that the segments already hold, as after a busy checkpoint.
    shutil.copytree(tmp_path / "journal", data_dir / "journal", dirs_exist_ok=True)
    spoil_row(data_dir, "state")
    spoil_row(data_dir, "lane/")

    assert "Readable: 5 messages in 1 queue." in repair(data_dir)

    assert bodies_in(broker.start(), "q") == numbered(5)


@pytest.mark.parametrize("offset", [0, 15, LABEL_BYTES - 1], ids=["queue", "lane", "checksum"])
def test_a_damaged_label_loses_nothing(broker, data_dir, offset):
    fill(broker, "q", numbered(5))
    broker.stop()
    flip_bit(*(data_dir / "segments").iterdir(), offset)
    assert get(broker.start().channel(), "q").body == b"0"
    broker.stop()

    told = repair(data_dir)

    assert "its label fails its checksum" in told
    assert "Lost: no message.\n" in told
    assert bodies_in(broker.start(), "q") == numbered(5)


def test_segments_that_lose_both_row_and_label_share_a_queue(broker, data_dir):
    fill(broker, "a", [b"of a"])
    fill(broker, "b", [b"of b"])
    broker.stop()
    for segment in (data_dir / "segments").iterdir():
        flip_bit(segment, 0)
    lose_segment_rows(data_dir)

    told = repair(data_dir)

    assert sorted(bodies_in(broker.start(), recovered_queue(told))) == [b"of a", b"of b"]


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


def test_each_lane_gets_its_own_segments_back(broker, data_dir):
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


def test_what_was_spilled_after_the_checkpoint_is_not_doubled(start, data_dir):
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
    operations.repair(data_dir)  # It copies the live messages, as compaction does.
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

    told = repair(data_dir)

    broker.start()
    for queue in ("a", "b"):
        (name,) = re.findall(rf"of queue '{queue}'.*\n  queue '(\S+)' takes", told)
        assert bodies_in(broker, name) == [settled, queue.encode()]
        assert bodies_in(broker, queue) == []


def test_a_recovered_queue_is_in_the_vhost_of_its_original():
    stored = [encode_record(QueueRecord(id_, "shop", "q", False, b"")) for id_ in (1, 2)]
    definitions = Definitions(stored, Report())
    definitions.share_vhost(3, 2)
    for queue_id, vhost in [(1, "shop"), (3, "shop"), (4, "/")]:
        definitions.add_recovered_queue(queue_id)
        assert definitions.queues[queue_id].vhost == vhost


@pytest.mark.parametrize("page", [1, 2, 3], ids=["header", "root", "leaf"])
def test_a_bad_page_of_the_catalog_loses_only_its_own_rows(broker, data_dir, page):
    names = [f"q{number}" for number in range(60)]
    channel = broker.channel()
    for name in names:
        channel.queue_declare(name, durable=True, arguments={"note": "." * 300})
        store(channel, name, name.encode())
    broker.stop()
    with (data_dir / CATALOG).open("r+b") as catalog:
        catalog.seek((page - 1) * 4096)
        catalog.write(bytes(4096))

    told = repair(data_dir)

    channel = broker.start().channel()
    kept = [name for name in names if queue_exists(channel.connection, name)]
    recovered = re.findall(r"queue '(\S+)' takes", told)
    received = [body.decode() for queue in kept + recovered for body in drain(channel, queue)]
    assert sorted(received) == sorted(names)
    assert len(kept) >= 45


def test_every_message_outlives_the_whole_catalog(broker, data_dir):
    first, second = padded(300, 40 * KIB), [*padded(50, KIB, 1000), bytes(2 * MIB)]
    fill(broker, "first", first)
    fill(broker, "second", second)
    fill(broker.restart("stop"), "declared later", numbered(3))
    broker.kill()
    (data_dir / CATALOG).unlink()

    told = repair(data_dir)

    assert bodies_in(broker.start(), "declared later") == numbered(3)
    recovered = [bodies_in(broker, name) for name in re.findall(r"queue '(\S+)' takes", told)]
    assert sorted(recovered, key=len) == [second, first]
    assert not list(data_dir.glob("damaged/*/segments/*"))  # None had to be copied.


def test_a_repair_can_be_killed_at_any_step_and_run_again(broker, data_dir, tmp_path, monkeypatch):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies)
    channel = broker.restart("stop").channel()
    store(channel, "q", b"lost with its batch", b"in the journal")
    broker.kill()
    for left_behind in ("reserve", "control.sock"):
        (data_dir / left_behind).unlink(missing_ok=True)
    flip(data_dir / "segments", bodies[0])
    flip(data_dir / "journal", b"lost with its batch")
    before, moments = stored_digests(data_dir), []

    def after_a_copy(change):
        def copy_and_change(*arguments, **options):
            moments.append(shutil.copytree(data_dir, tmp_path / f"moment-{len(moments)}"))
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "fsync", "fdatasync"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        operations.repair(data_dir)

    halfway = [moment for moment in moments if "interrupted" in operations.check(moment).text]
    refused = refusal(leveret("serve", "--data-dir", halfway[-1], "--amqp-port", 0))
    assert refused.endswith("see 'leveret check --repair'")
    for moment in moments:
        assert operations.repair(moment).is_sound
        assert operations.check(moment).text == f"{moment} is sound: 85 messages in 1 queue."
        assert before <= set(fingerprint(moment).values())
        assert not (moment / "repairing").exists()
    shutil.rmtree(data_dir)
    halfway[len(halfway) // 2].rename(data_dir)
    assert bodies_in(broker.start(), "q") == [*bodies[16:], b"in the journal"]
