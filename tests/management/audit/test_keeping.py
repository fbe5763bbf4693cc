"""Entries outlive kills, floods and a full disk, within their size and their age."""

import json
import re
from contextlib import suppress

import pika

from leveret import Broker
from leveret.embedding import BrokerControl
from tests.cluster.harness import closing_quietly
from tests.management.audit.searching import actions, entries, only
from tests.management.client import Api
from tests.support.restarting import data_dir, faults, faults_library, start  # noqa: F401
from tests.support.waiting import wait_until

DAY_S = 86_400


def connect(broker):
    return closing_quietly(pika.BlockingConnection(pika.URLParameters(broker.url)))


def lose_a_message(channel, queue, **flags):
    channel.queue_declare(queue, **flags)
    channel.basic_publish("", queue, b"")
    channel.queue_delete(queue)


def test_entries_outlive_a_kill_which_is_recorded_too(start, data_dir, tmp_path):  # noqa: F811
    (tmp_path / "users.json").write_text(json.dumps({"vhosts": [{"name": "shop"}]}))
    broker = start(
        default_user="admin",
        default_pass="guest",
        definitions=tmp_path / "users.json",
        log_format="json",
    )
    broker.url = broker.url.replace("guest:", "admin:")
    with connect(broker) as connection:
        lose_a_message(connection.channel(), "orders", durable=True)
        broker.kill()
    logged = [json.loads(line).get("event") for line in broker.log().splitlines()]
    for file in (data_dir / "audit").iterdir():
        with file.open("ab") as opened:
            opened.write(b'{"id":"9999999999999-cut short')

    broker = start()
    Api(broker.http_url).as_user("admin", "guest").put("queues/%2F/passing", durable=False)
    broker.stop()
    api = Api(start().http_url).as_user("admin", "guest")
    deleted = only(api, action="queue.deleted", name="orders")
    assert deleted["messages"] == 1
    assert deleted in logged
    assert "at the start" in only(api, action="vhost.created")["reason"]
    assert "node has stopped" in only(api, action="queue.deleted", name="passing")["reason"]
    assert actions(api, action="node") == [
        f"node.{what}" for what in ("started", "crashed", "started", "stopped", "started")
    ]


def test_floods_neither_fill_the_log_nor_hide_an_act(start, data_dir):  # noqa: F811
    bytes_max = 64 << 10
    broker = start(audit_bytes_max=bytes_max)
    api = Api(broker.http_url)
    api.put("users/alice", password="secret", tags="")
    with connect(broker) as connection:
        channel = connection.channel()
        lose_a_message(channel, "before", durable=True)
        for number in range(400):
            lose_a_message(channel, f"reply-{number}", exclusive=True)
            channel.exchange_declare(f"job-{number}")
        lose_a_message(channel, "during", durable=True)
    api.delete("users/alice")

    assert actions(api, name="alice") == ["user.created", "user.deleted"]
    for name in ("before", "during", "reply-399"):
        assert only(api, action="queue.deleted", name=name)["messages"] == 1
    assert entries(api, name="job-0") == []
    broker.stop()
    assert sum(file.stat().st_size for file in (data_dir / "audit").iterdir()) <= bytes_max
    log = broker.log()
    assert "queue.deleted vhost=/ name=during messages=1" in log
    lines = log.count("queue.deleted vhost=/ name=reply-")
    summaries = re.findall(r"events.summarised messages=(\d+) .* of=queue.deleted count=\1", log)
    assert lines < 100
    assert lines + sum(map(int, summaries)) == 400


def test_a_full_disk_delays_entries_and_stops_nothing(faults, start, data_dir):  # noqa: F811
    broker = start()
    api = Api(broker.http_url)
    faults.set("full")
    api.put("queues/%2F/passing", durable=False)
    assert only(api, name="passing")["action"] == "queue.created"
    assert broker.log().count("Cannot write the audit log: No space left") == 1

    faults.clear("full")
    wait_until(lambda: "The audit log is written again" in broker.log())
    broker.kill()
    assert only(Api(start().http_url), name="passing")["action"] == "queue.created"


def test_old_entries_go():
    with Broker(audit_days_max=10) as broker:
        api, control = Api(broker.http_url), BrokerControl(broker)
        api.put("queues/%2F/old")
        control.advance_clock(9 * DAY_S)
        api.put("queues/%2F/new")
        assert [entry["name"] for entry in entries(api, action="queue")] == ["new", "old"]
        control.advance_clock(2 * DAY_S)
        api.put("queues/%2F/newest")
        assert [entry["name"] for entry in entries(api)] == ["newest", "new"]
        folder = broker.data_dir / "audit"

        def is_on_disk():
            with suppress(FileNotFoundError):
                return any(b'"old"' in file.read_bytes() for file in folder.iterdir())
            return True

        wait_until(lambda: not is_on_disk())


def test_the_drops_of_a_full_parking_queue_are_summed_up():
    with Broker(parked_bytes_max=0) as broker, connect(broker) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare(
            "q", arguments={"x-dead-letter-exchange": "absent", "x-max-length": 0}
        )
        for _ in range(3):
            channel.basic_publish("", "q", b"body")
        api = Api(broker.http_url)
        wait_until(lambda: api.get("discards")["total"]["maxlen"] == 3)
        BrokerControl(broker).advance_clock(120)
        assert sum(entry["messages"] for entry in entries(api, action="parking.dropped")) == 3
