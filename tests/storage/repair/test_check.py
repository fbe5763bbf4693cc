"""`leveret check`: it finds and names damage, and changes nothing."""

import re

import pytest

from tests.support.files import CATALOG, cut, fingerprint, flip, remove
from tests.support.messaging import numbered, take
from tests.support.running import KIB, MIB, bodies_in, fill, leveret, padded, refusal, store

pytestmark = pytest.mark.leveret_only

DAMAGED = 3


def check(data_dir, status):
    before = fingerprint(data_dir)
    result = leveret("check", "--data-dir", data_dir)
    assert (result.returncode, result.stderr) == (status, ""), result.stdout
    assert fingerprint(data_dir) == before
    return result.stdout


def test_a_sound_directory_is_counted(start, data_dir, ending):
    broker = start(message_memory_bytes=MIB)
    fill(broker, "drained", [*padded(300, 10 * KIB), bytes(2 * MIB)])
    fill(broker, "kept", [*padded(300, 10 * KIB), bytes(2 * MIB)])
    bodies_in(broker.restart("stop"), "drained")  # Its files go while the catalog names them.
    channel = broker.channel()
    channel.basic_ack(take(channel, "kept", 3)[1].tag)
    store(channel, "kept", b"in the journal", bytes(2 * MIB))
    getattr(broker, ending)()

    assert check(data_dir, 0) == f"{data_dir} is sound: 302 messages in 2 queues.\n"

    before = fingerprint(data_dir)
    assert "is sound" in leveret("check", "--repair", "--data-dir", data_dir).stdout
    assert fingerprint(data_dir) == before


def test_the_unsynced_tail_of_a_crash_is_not_damage(broker, data_dir):
    fill(broker, "q", numbered(3))
    broker.restart("stop")
    fill(broker, "q", [b"3"])
    broker.kill()
    for path in [*(data_dir / "journal").iterdir(), *(data_dir / "segments").iterdir()]:
        path.write_bytes(path.read_bytes() + path.read_bytes()[:40] + bytes(5000))
    for folder in ("segments", "bodies"):
        (data_dir / folder / "00000000000000ff").write_bytes(b"half written")

    assert "is sound: 4 messages in 1 queue." in check(data_dir, 0)


def test_each_damaged_file_is_named_with_its_offset_and_queue(broker, data_dir):
    bodies = padded(100, KIB)
    fill(broker, "flipped", bodies)
    fill(broker, "cut", [b"cut here"])
    fill(broker, "removed", [b"remove this", b"and this"])
    fill(broker, "large", [bytes(2 * MIB) + b"the end"])
    fill(broker, "sound", numbered(5))
    broker.stop()
    flipped = flip(data_dir / "segments", bodies[50])
    shortened = cut(data_dir / "segments", b"cut here")
    removed = remove(data_dir / "segments", b"remove this")
    body = flip(data_dir / "bodies", b"the end")

    output = check(data_dir, DAMAGED)

    for path, problem, effect in [
        (flipped, r"\d{5}: a block fails its checksum", "'flipped': 16 messages"),
        (shortened, "20: it is cut short", "'cut': 1 message"),
        (removed, "0: the file is missing", "'removed': 2 messages"),
        (body, r"\d{7}: a chunk is cut or fails its checksum", "'large': 1 message"),
    ]:
        name = path.relative_to(data_dir)
        assert re.search(f"{name} is damaged at offset {problem}\n  queue {effect} lost\n", output)
    assert "'sound'" not in output
    assert "Readable: 89 messages in 5 queues." in output


def test_a_missing_catalog_is_not_made(broker, data_dir):
    fill(broker, "q", [])
    broker.stop()
    (data_dir / CATALOG).unlink()
    (data_dir / "lock").unlink()
    assert f"{CATALOG} is damaged at offset 0: the file is missing" in check(data_dir, DAMAGED)


@pytest.mark.parametrize("flags", [[], ["--repair"]])
def test_a_directory_that_is_missing_or_not_leverets_is_an_error(data_dir, flags):
    command = ["check", "--data-dir", data_dir, *flags]
    assert refusal(leveret(*command)).endswith(f"{data_dir}: No such file or directory")
    data_dir.mkdir()
    assert refusal(leveret(*command)).endswith("it is not a Leveret data directory")
    assert not any(data_dir.iterdir())


def test_the_directory_may_come_from_the_config_file(broker, data_dir, tmp_path):
    broker.stop()
    config = tmp_path / "leveret.toml"
    config.write_text(f"data_dir = '{data_dir}'")
    assert leveret("check", "--config", config).stdout.startswith(f"{data_dir} is sound")
