"""A data directory that an earlier release wrote opens with everything in it."""

import sqlite3
import tarfile
from contextlib import closing

import pytest

from leveret.storage.layout import CATALOG, FORMAT_VERSION
from tests.management.client import Api
from tests.repair.test_repair import repair
from tests.storage.format_1.make import ARCHIVE, LARGE, NOW_INVALID, ORDERS
from tests.support.files import flip
from tests.support.messaging import drain, get
from tests.support.running import bodies_in, leveret, store

pytestmark = pytest.mark.leveret_only


@pytest.fixture(autouse=True)
def unpacked(data_dir):
    data_dir.mkdir(0o700)
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(data_dir)
    assert version_of(data_dir) == 1


def version_of(data_dir):
    with closing(sqlite3.connect(data_dir / CATALOG)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("then", [None, "kill", "stop"])
def test_format_1_opens_whole(broker, then):
    if then:
        broker.restart(then)
    api, channel = Api(broker.http_url), broker.channel()
    assert bodies_in(broker, "orders") == ORDERS[5:]
    assert drain(channel, "ranked") == [b"high", b"low"]
    assert drain(channel, "large") == [LARGE]
    assert drain(channel, "leveret.parked") == [b"parked"]
    assert get(channel, "counted").properties.headers["x-delivery-count"] == 2
    for name in ("early", "late"):  # In the catalog, and in the journal.
        assert api.as_user(name).get("whoami")["name"] == name
        assert api.get(f"permissions/%2F/{name}")["read"] == ".*"
        assert api.get(f"vhosts/{name}")["name"] == name
        store(channel, "a.b", b"pushed out by the policy", b"bound", exchange=name)
        assert drain(channel, name) == [b"bound"]


def test_an_argument_that_has_since_become_invalid_is_ignored(broker):
    channel = broker.channel()
    channel.basic_nack(get(channel, "odd").tag)
    assert drain(channel, "odd") == [b"kept"]
    arguments = Api(broker.http_url).get("queues/%2F/odd")["arguments"]
    assert arguments["x-max-length"] == NOW_INVALID["x-max-length"]


def test_a_check_leaves_the_version_and_a_start_raises_it_at_once(start, data_dir):
    """An earlier release must refuse a journal that it would misread."""
    result = leveret("check", "--data-dir", data_dir)
    assert result.returncode == 0
    assert f"{len(ORDERS[5:]) + 6} messages in 9 queues" in result.stdout
    assert version_of(data_dir) == 1
    start().kill()
    assert version_of(data_dir) == FORMAT_VERSION


def test_format_1_can_be_repaired(start, data_dir):
    flip(data_dir / "segments", b"low")
    assert "Lost: 1 message of queue 'ranked'." in repair(data_dir)
    assert bodies_in(start(), "orders") == ORDERS[5:]
