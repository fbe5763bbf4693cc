"""A data directory that an earlier release wrote opens with everything in it."""

from contextlib import closing

import pytest

from leveret.storage.layout import FORMAT_VERSION
from tests.management.client import Api
from tests.protocols.mqtt.clients import Raw, dial
from tests.storage.releases.archives import unpack, version_of
from tests.storage.releases.format_1 import LARGE, NOW_INVALID, ORDERS
from tests.storage.releases.format_2 import FOR_EVER
from tests.storage.repair.steps import repair
from tests.support.files import flip
from tests.support.messaging import drain, get, try_get
from tests.support.running import bodies_in, leveret, store

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize("then", [None, "kill", "stop"])
def test_format_1_opens_whole(start, data_dir, then):
    unpack(1, data_dir)
    broker = start()
    assert_has_all_of_format_1(broker.restart(then) if then else broker)


@pytest.mark.parametrize("then", [None, "stop"])
def test_format_2_opens_whole(start, data_dir, then):
    unpack(2, data_dir)
    broker = start(mqtt_port=0)
    assert_has_all_of_format_1(broker.restart(then) if then else broker)
    api, channel = Api(broker.http_url), broker.channel()
    holders = ("queues/%2F/delayed", "queues/%2F/retried", "exchanges/%2F/later")
    views = [api.get(path) for path in holders]  # One day they will all be due.
    assert sum(view["messages_delayed"] + view.get("messages", 0) for view in views) == 6
    for name in ("early", "late"):
        store(channel, "unique", b"again", headers={"x-deduplication-header": name})
        with closing(Raw(dial(broker)).connect(name, **FOR_EVER)) as client:
            assert client.receive().topic == f"for/{name}"
            client.subscribe(f"state/{name}")
            assert client.receive().payload == name.encode()
    assert drain(channel, "unique") == [b"early", b"late"]
    assert (get(channel, "grouped").body, try_get(channel, "grouped")) == (b"early", None)


def assert_has_all_of_format_1(broker):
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


def test_an_argument_that_has_since_become_invalid_is_ignored(start, data_dir):
    unpack(1, data_dir)
    broker = start()
    channel = broker.channel()
    channel.basic_nack(get(channel, "odd").tag)
    assert drain(channel, "odd") == [b"kept"]
    arguments = Api(broker.http_url).get("queues/%2F/odd")["arguments"]
    assert arguments["x-max-length"] == NOW_INVALID["x-max-length"]


def test_a_check_leaves_the_version_and_a_start_raises_it_at_once(start, data_dir):
    """An earlier release must refuse a journal that it would misread."""
    unpack(1, data_dir)
    result = leveret("check", "--data-dir", data_dir)
    assert result.returncode == 0
    assert f"{len(ORDERS[5:]) + 6} messages in 9 queues" in result.stdout
    assert version_of(data_dir) == 1
    start().kill()
    assert version_of(data_dir) == FORMAT_VERSION


def test_format_1_can_be_repaired(start, data_dir):
    unpack(1, data_dir)
    flip(data_dir / "segments", b"low")
    assert "Lost: 1 message of queue 'ranked'." in repair(data_dir)
    assert bodies_in(start(), "orders") == ORDERS[5:]
