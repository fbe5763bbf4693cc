"""`leveret check --repair`: what it keeps, what it says, and that it destroys nothing."""

import os
import re
import shutil
import time

import pytest

from leveret.repair import operations
from leveret.storage.layout import FOLDERS
from tests.server.files import (
    CATALOG,
    cut,
    file_with,
    fingerprint,
    flip,
    flip_bit,
    remove,
    spoil_row,
)
from tests.server.running import (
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


def recovered_queue(told):
    (name,) = re.findall(r"queue '(leveret\.recovered\.\w+)' takes", told)
    return name


@pytest.mark.parametrize("offset", [1, 5, 500], ids=["length", "checksum", "body"])
def test_one_flipped_bit_in_a_segment_loses_one_block(broker, data_dir, offset):
    bodies = padded(100, KIB)
    fill(broker, "q", bodies)
    broker.stop()
    flip_bit(file_with(data_dir / "segments", bodies[0]), offset)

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


def test_the_messages_of_a_lost_segment_row_are_kept(broker, data_dir):
    fill(broker, "q", numbered(5))
    fill(broker.restart("stop"), "q", [b"later"])
    broker.stop()
    spoil_row(data_dir, "segment/")

    told = repair(data_dir)

    assert bodies_in(broker.start(), "q") == [b"later"]
    assert bodies_in(broker, recovered_queue(told)) == numbered(5)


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
    messages = consume_all(broker, recovered_queue(told))
    for key, bodies in [("first", first), ("second", second)]:
        assert [found.body for found in messages if found.method.routing_key == key] == bodies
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
