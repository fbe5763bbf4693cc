"""Damage to rows and pages of the catalog."""

import re
import shutil

import pytest

from tests.storage.repair.steps import repair
from tests.support.files import CATALOG, flip_bit, spoil_row
from tests.support.messaging import drain, get, numbered, queue_exists
from tests.support.running import bodies_in, fill, store

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    "damage",
    [
        lambda data_dir: spoil_row(data_dir, "state"),
        lambda data_dir: spoil_row(data_dir, "lane/"),
        lambda data_dir: spoil_row(data_dir, "digest"),
        lambda data_dir: flip_bit(data_dir / CATALOG, 3),
        lambda data_dir: shutil.rmtree(data_dir / "bodies"),
    ],
    ids=["state", "subqueue", "digest", "header", "folder"],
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


def test_a_lost_subqueue_row_does_not_double_what_its_checkpoint_took_in(
    broker, data_dir, tmp_path
):
    fill(broker, "q", numbered(5))
    broker.kill()
    shutil.copytree(data_dir / "journal", tmp_path / "journal")
    broker.start().stop()
    # Replay then meets operations that the segments already hold, as after a busy checkpoint.
    shutil.copytree(tmp_path / "journal", data_dir / "journal", dirs_exist_ok=True)
    spoil_row(data_dir, "state")
    spoil_row(data_dir, "lane/")

    assert "Readable: 5 messages in 1 queue." in repair(data_dir)

    assert bodies_in(broker.start(), "q") == numbered(5)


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

    output = repair(data_dir)

    channel = broker.start().channel()
    kept = [name for name in names if queue_exists(channel.connection, name)]
    recovered = re.findall(r"queue '(\S+)' takes", output)
    received = [body.decode() for queue in kept + recovered for body in drain(channel, queue)]
    assert sorted(received) == sorted(names)
    assert len(kept) >= 45
