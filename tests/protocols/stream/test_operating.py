"""An operator's view of streams on one node: the HTTP API, metrics and the commands."""

from datetime import UTC, datetime

import pytest

from tests.broker.stream.reading import SINGLE_ACTIVE, Reader
from tests.cli.commands import Ctl
from tests.management.client import Api
from tests.management.prometheus.reading import per_object, values
from tests.protocols.stream.client import OK, Key
from tests.support.messaging import numbered, publish
from tests.support.operator import PASSWORD
from tests.support.running import leveret
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def api(broker):
    return Api.of(broker)


@pytest.fixture
def path(client, operator):
    """The path of the stream "s", which has ten messages, each in a chunk of its own."""
    channel = operator.channel()
    for body in numbered(10):
        publish(channel, "s", body)
    return f"queues/{operator.vhost}/s"


@pytest.fixture
def ctl(broker, operator):
    return Ctl("--data-dir", broker.data_dir, "-p", operator.vhost)


def notes(impact):
    return {note["code"]: note["parameters"] for note in impact["notes"]}


def audited(api, operator, action):
    return api.get(f"audit?vhost={operator.vhost}&action={action}")["items"]


def test_a_truncation_is_rehearsed_bounded_and_audited(api, operator, path):
    api.put(f"{path}/offsets/slow", offset=1)
    impact = api.post(f"dry-run/{path}/truncate", before=4)
    assert impact["totals"]["messages"] == 4
    assert notes(impact) == {"offset_skips": {"name": "slow", "messages": 2}}
    assert api.status("POST", f"{path}/truncate?at_most=messages:3", {"before": 4}) == 409
    for slip in (11, -1, "yesterday", "2026-01-01"):
        assert api.status("POST", f"{path}/truncate", {"before": slip}) == 400
    assert api.get(path)["messages"] == 10

    api.post(f"{path}/truncate", before=4)
    shown = api.get(path)
    fields = ("messages", "first_offset", "committed_offset", "segments")
    assert [shown[name] for name in fields] == [6, 4, 9, 1]
    (found,) = shown["diagnosis"]
    assert (found["code"], found["parameters"]["messages"]) == ("offset_discarded", 2)
    assert [entry["messages"] for entry in audited(api, operator, "stream.truncated")] == [4]


def test_a_mere_reader_can_neither_purge_nor_truncate(api, operator, path):
    for configure, statuses in ("", {401}), (".*", {200, 204}):
        user = api.as_user(operator.add_user(configure, "", ".*", tags="management"), PASSWORD)
        assert api.get(path)["messages"] == 10
        for start in "dry-run/", "":
            assert user.status("POST", f"{start}{path}/truncate", {"before": 4}) in statuses
            assert user.status("DELETE", f"{start}{path}/contents") in statuses
    assert api.get(path)["messages"] == 0


def test_a_stream_is_browsed_by_offset_and_by_time(api, operator, path):
    def offsets(query):
        return [message["stream_offset"] for message in api.get(f"{path}/messages?{query}")]

    assert offsets("start=7&count=2") == [7, 8]
    assert offsets("start=1h&count=1") == [0]
    assert offsets("start=next") == offsets("start=2999-01-01T00:00Z") == []
    written = [message["written_at"] for message in api.get(f"{path}/messages")]
    time = datetime.fromtimestamp(written[5] / 1000, UTC)
    assert offsets(f"start={time:%Y-%m-%dT%H:%M:%S.%f}Z&count=1") == [written.index(written[5])]
    operator.channel().queue_declare("plain", durable=True)
    assert api.status("GET", f"queues/{operator.vhost}/plain/messages?start=1") == 400


def test_stored_offsets_and_publishers_are_set_and_forgotten(api, operator, client, path):
    assert client.declare("s", "writer", publisher=1) == OK
    client.publish(b"x", publisher=1, first_id=7)
    api.put(f"{path}/offsets/a%2Fb", start=3)
    tracking = f"stream/{operator.vhost}/s/tracking"
    assert api.get(tracking) == {"offsets": {"a/b": 2}, "writers": {"writer": 7}}
    assert api.get(f"{tracking}?type=writer") == {"writers": {"writer": 7}}
    assert api.get(f"{path}/offsets") == [
        {"name": "a/b", "offset": 2, "lag": 8, "group_members": 0}
    ]
    rehearsed = api.send("PUT", f"dry-run/{path}/offsets/a%2Fb", {"start": "first"}).json
    assert notes(rehearsed) == {"offset_repeats": {"name": "a/b", "messages": 3}}

    reads = api.as_user(operator.add_user("", "", ".*", tags="management"), PASSWORD)
    writes = api.as_user(operator.add_user("", ".*", "", tags="management"), PASSWORD)
    assert writes.status("GET", tracking) == 401
    for name, may, may_not in (
        ("offsets/a%2Fb", reads, writes),
        ("publishers/writer", writes, reads),
    ):
        assert may.status("DELETE", f"dry-run/{path}/{name}") == 200
        tries = [user.status("DELETE", f"{path}/{name}") for user in (may_not, may, may)]
        assert tries == [401, 204, 404]
    assert api.get(tracking) == {"offsets": {}, "writers": {}}
    for action in ("offset_set", "offset_deleted", "publisher_deleted"):
        assert len(audited(api, operator, f"stream.{action}")) == 1


def test_lag_is_exact_for_every_reader_even_on_standby(api, operator, client, path, ctl):
    active, _standby = (
        Reader(operator.connect().channel(), "s", "first", SINGLE_ACTIVE, prefetch=6) for _ in "ab"
    )
    active.wait_for(6)
    active.ack(0, 1)
    active.wait_for(8)
    assert client.subscribe("s", credit=3, properties={"name": "native"}) == OK
    client.receive(3)

    def readers():
        fields = ("name", "activity_status", "next_offset", "lag")
        return {tuple(each[name] for name in fields) for each in api.get(f"{path}/readers")}

    expected = {("billing", "single_active", 8, 2), ("billing", "waiting", 2, 8)}
    wait_until(lambda: readers() == expected | {("native", "up", 3, 7)})
    scrape, own = per_object(api), {"vhost": operator.vhost, "queue": "s"}
    assert sorted(values(scrape, "leveret_stream_reader_lag", **own)) == [2, 7, 8]
    assert values(scrape, "rabbitmq_stream_consumer_max_offset_lag", **own) == [8]
    assert values(scrape, "leveret_stream_stored_offset_lag", **own) == [8]
    assert values(scrape, "rabbitmq_stream_segments", **own) == [1]
    assert list(api.get(path)["readers"].values()) == [3]

    assert ctl.rows("list_stream_consumer_groups") == [["s", "billing", "-1", "2"]]
    group = ("--stream", "s", "--reference", "billing")
    states = sorted(ctl.rows("list_stream_group_consumers", "state", *group))
    assert states == [["active (connected)"], ["waiting (connected)"]]
    assert ctl.rows("list_stream_consumers", "stream", "offset", "offset_lag") == [["s", "2", "7"]]


def test_the_highest_stored_offset_has_no_lag(api, operator, client, path):
    client.store_offset("far", "s", (1 << 64) - 1)
    assert client.query(Key.QUERY_OFFSET, "far", "s") == (OK, (1 << 64) - 1)
    client.subscribe("s", properties={"single-active-consumer": "true", "name": "far"})
    assert [reader["lag"] for reader in api.get(f"{path}/readers")] == [0]
    assert values(per_object(api), "leveret_stream_stored_offset_lag", vhost=operator.vhost) == [0]


def test_the_diagnosis_names_a_stalled_reader_and_a_stream_without_retention(api, operator, client):
    assert client.create("small", {"stream-max-segment-size-bytes": "100"}) == OK
    channel, path = operator.channel(), f"queues/{operator.vhost}/small"
    for _ in range(3):
        publish(channel, "small", bytes(200))
    Reader(channel, "small", "first", {"x-stream-consumer-name": "slow"}, prefetch=1).wait_for(1)
    stalled, unlimited = api.get(path)["diagnosis"]
    assert stalled["sentence"].startswith("The reader 'slow' is 2 messages behind")
    assert unlimited["code"] == "no_retention"


def test_the_protocols_error_codes_are_counted(api, client):
    def count():
        return values(per_object(api), "rabbitmq_global_stream_error_stream_does_not_exist_total")

    (before,) = count()
    client.subscribe("absent")
    assert count() == [before + 1]


def test_a_super_stream_is_added_and_deleted(api, operator, ctl):
    options = ("--binding-keys", "eu, us", "--max-age", "PT10M30S", "--max-length-bytes", "2kb")
    ctl("add_super_stream", "orders", *options)
    assert api.names(f"queues/{operator.vhost}") == ["orders-eu", "orders-us"]
    arguments = api.get(f"queues/{operator.vhost}/orders-eu")["arguments"]
    assert (arguments["x-max-age"], arguments["x-max-length-bytes"]) == ("630s", 2000)
    path = f"stream/super-streams/{operator.vhost}"
    assert api.status("PUT", f"{path}/orders", {"partitions": 2}) == 400
    for bad in ({}, {"partitions": 0}, {"partitions": 10**12}, {"binding-keys": "a,a"}):
        assert api.status("PUT", f"{path}/other", bad) == 400
    publish(operator.channel(), "orders-eu", b"x")
    assert "would be lost: 1" in ctl("delete_super_stream", "orders", "--dry-run")
    ctl("delete_super_stream", "orders")
    assert api.names(f"queues/{operator.vhost}") == []


def test_leveretctl_resets_and_truncates(api, path, ctl):
    api.put(f"{path}/offsets/billing", offset=5)
    ctl("reset_offset", "--stream", "s", "--reference", "billing")
    assert ctl.rows("list_stream_tracking", "s", "--offset") == [["offset", "billing", "0"]]
    assert "begins at offset 3" in ctl("truncate_stream", "s", "3")
    ((role, _, *figures),) = ctl.rows("stream_status", "s")
    assert (role, figures) == ("writer", ["1", "9", "9", "9", "3", "0", "1"])


def test_consume_begins_at_an_offset_and_resumes_by_name(broker, operator, path):
    def consume(*options):
        url = f"amqp://127.0.0.1:{broker.port}/{operator.vhost}"
        done = leveret("consume", "s", "--url", url, "--count", 2, *options)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert consume("--offset", "2001-01-01T00:00Z") == ["0", "1"]
    assert [consume("--offset", 4, "--name", "n") for _ in "ab"] == [["4", "5"], ["6", "7"]]
