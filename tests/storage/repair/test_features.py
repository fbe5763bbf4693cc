"""`leveret check` with delayed messages, keys, delayed exchanges and plugin state."""

import sqlite3
from contextlib import closing

import pytest

from leveret.broker.records import StateRecord, decode_record, encode_record
from leveret.storage.catalog.database import Catalog
from leveret.storage.catalog.rows import decode_segment
from leveret.storage.disk import LocalDisk
from leveret.storage.subqueue_keys import DEDUPLICATION_SUBQUEUES
from tests.management.client import Api
from tests.storage.repair.steps import lose_segment_rows, recovered_queue, repair
from tests.support.files import CATALOG, flip, flip_bit, spoil_row
from tests.support.messaging import drain, get, publish, round_trip, wait_for_depth
from tests.support.running import leveret, store

pytestmark = pytest.mark.leveret_only

HOUR_MS = 3_600_000
ALL_FEATURES = {
    "x-delayed-retry-min": HOUR_MS,
    "x-message-groups": True,
    "x-message-deduplication": True,
    "x-cache-ttl": HOUR_MS,
}


def store_keyed(channel, body, headers=()):
    store(channel, "payments", body, headers={"x-deduplication-header": body, **dict(headers)})


@pytest.fixture
def filled(broker):
    channel = broker.channel()
    channel.queue_declare("payments", durable=True, arguments=ALL_FEATURES)
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("postponing", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind("payments", "postponing")
    store_keyed(channel, b"<retried>", {"x-group-id": "a"})
    channel.basic_nack(get(channel, "payments").tag)
    round_trip(channel)
    store_keyed(channel, b"<behind>", {"x-group-id": "a"})
    store_keyed(channel, b"<delayed>", {"x-deliver-after": HOUR_MS})
    store(channel, "", b"<postponed>", exchange="postponing", headers={"x-delay": HOUR_MS})
    channel.queue_declare("other", durable=True)
    store(channel, "other", b"<unrelated>")
    return broker


def delayed_in(broker, path):
    return Api(broker.http_url).get(path)["messages_delayed"]


def accepts_key(channel, body):
    store_keyed(channel, body)
    return drain(channel, "payments") == [body]


def require_all_but_the_keys(broker):
    assert delayed_in(broker, "queues/%2F/payments") == 2
    assert delayed_in(broker, "exchanges/%2F/postponing") == 1
    assert drain(broker.channel(), "payments") == []  # The retry still holds its group.


def test_a_check_counts_delayed_messages_and_no_record_of_keys(filled, data_dir, ending):
    getattr(filled, ending)()
    result = leveret("check", "--data-dir", data_dir)
    assert result.returncode == 0
    assert "5 messages in 2 queues" in result.stdout


def test_a_lost_batch_tells_of_the_delayed_message_that_it_held(filled, data_dir):
    filled.kill()
    flip(data_dir / "journal", b"<delayed>")
    assert "it seems to have held 1 message for queue 'payments'" in repair(data_dir)
    assert accepts_key(filled.start().channel(), b"<delayed>")


def test_damage_elsewhere_leaves_delays_groups_and_keys_as_they_were(filled, data_dir):
    store_keyed(filled.restart("stop").channel(), b"<journaled>", {"x-group-id": "a"})
    filled.kill()
    flip(data_dir / "segments", b"<unrelated>")
    assert "Lost: 1 message of queue 'other'.\n" in repair(data_dir)
    require_all_but_the_keys(filled.start())
    assert not accepts_key(filled.channel(), b"<behind>")
    assert not accepts_key(filled.channel(), b"<journaled>")


def test_a_lost_message_can_be_published_again(filled, data_dir):
    filled.stop()
    flip(data_dir / "segments", b"<delayed>")
    output = repair(data_dir)
    assert "Lost: 1 message of queue 'payments'.\n" in output
    assert "its keys are dropped" in output
    assert accepts_key(filled.start().channel(), b"<delayed>")


def test_damaged_keys_are_forgotten_and_are_not_taken_for_lost_messages(filled, data_dir):
    filled.stop()
    with closing(sqlite3.connect(data_dir / CATALOG)) as database:
        rows = database.execute("SELECT value FROM catalog WHERE key LIKE 'segment/%'").fetchall()
    (row,) = [
        row
        for row in (decode_segment(value) for (value,) in rows)
        if row.subqueue in DEDUPLICATION_SUBQUEUES
    ]
    flip_bit(data_dir / "segments" / f"{row.file_id:016x}", row.length - 1)
    output = repair(data_dir)
    assert "Lost: no message.\n" in output
    assert "queue 'payments' forgets some de-duplication keys" in output
    require_all_but_the_keys(filled.start())
    assert accepts_key(filled.channel(), b"<behind>")


def test_no_key_outlives_a_subqueue_whose_positions_will_be_used_again(broker, data_dir):
    channel = broker.channel()
    channel.queue_declare("payments", durable=True, arguments={"x-message-deduplication": True})
    store_keyed(channel, b"settled")
    store_keyed(channel, b"waiting", {"x-deliver-after": HOUR_MS})
    assert drain(channel, "payments") == [b"settled"]
    broker.stop()
    spoil_row(data_dir, "lane/", b"\xa4lane\x00")
    repair(data_dir)
    store(broker.start().channel(), "payments", b"in its old position")
    channel = broker.restart("stop").channel()
    store_keyed(channel, b"settled")
    assert drain(channel, "payments") == [b"in its old position", b"settled"]


def test_a_loss_in_a_delayed_exchange_names_it(filled, data_dir):
    filled.stop()
    flip(data_dir / "segments", b"<postponed>")
    assert "Lost: 1 message of queue 'amq.delayed.postponing'.\n" in repair(data_dir)
    assert delayed_in(filled.start(), "exchanges/%2F/postponing") == 0


def test_delayed_messages_that_have_lost_their_rows_go_on_waiting(filled, data_dir):
    filled.stop()
    lose_segment_rows(data_dir)
    assert "leveret.recovered" not in repair(data_dir)
    require_all_but_the_keys(filled.start())


@pytest.mark.parametrize(
    ("definition", "ready", "delayed"),
    [(b"x-message-groups", [b"<behind>"], 2), (b"x-delayed-type", [], 1)],
    ids=["queue", "exchange"],
)
def test_messages_whose_owner_is_lost_wait_in_a_recovered_queue(
    filled, data_dir, definition, ready, delayed
):
    filled.stop()
    spoil_row(data_dir, "definition/", definition)
    name = recovered_queue(repair(data_dir))
    assert drain(filled.start().channel(), name) == ready
    assert delayed_in(filled, f"queues/%2F/{name}") == delayed


def test_a_repair_keeps_the_state_of_a_plugin_that_is_not_installed(filled, data_dir):
    filled.stop()
    record = StateRecord(7, "/", "absent", b"key", b"value")
    with closing(LocalDisk(data_dir)) as disk, closing(Catalog(disk)) as catalog:
        catalog.load()
        catalog.commit({"definition/7": encode_record(record)})
    flip(data_dir / "segments", b"<unrelated>")
    repair(data_dir)
    filled.start().stop()
    with closing(LocalDisk(data_dir)) as disk, closing(Catalog(disk)) as catalog:
        assert decode_record(catalog.load()["definition/7"]) == record


def test_damaged_tenant_records_lose_no_message_and_no_turn(broker, data_dir):
    channel = broker.channel()
    channel.queue_declare("jobs", durable=True, arguments={"x-fair-by": "tenant"})
    for tenant, size in [("<flood>", 1 << 20)] * 5 + [("small", 1)]:
        publish(channel, "jobs", bytes(size), delivery_mode=2, headers={"tenant": tenant})
    wait_for_depth(channel, "jobs", 6)
    broker.stop()
    flip(data_dir / "segments", b"\x00\x01\x07<flood>")
    assert "Lost: no message.\n" in repair(data_dir)
    sizes = [len(body) for body in drain(broker.start().channel(), "jobs")]
    assert sizes == [1 << 20, 1, *[1 << 20] * 4]
