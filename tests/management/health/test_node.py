"""Each fault of a single node shows as a condition, and ends with the fault."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme
from pika.exceptions import ChannelClosedByBroker, NackError

from leveret.management.health.conditions import CONDITIONS, Observations
from leveret.management.health.log import ConditionLog
from tests.cli.commands import Ctl
from tests.management.client import Api
from tests.management.health.outputs import (
    condition_gauge,
    conditions,
    expect,
    expect_end,
    failing_checks,
    gauge,
    metrics,
    queues_of,
)
from tests.support.files import flip
from tests.support.messaging import numbered, publish, try_get
from tests.support.restarting import data_dir, faults, faults_library, start  # noqa: F401
from tests.support.running import KIB, Publisher, fill, padded

FULL = {"x-max-length": 1, "x-overflow": "reject-publish"}


def test_a_disk_that_is_low_full_or_stalled(faults, start):  # noqa: F811
    broker = start()
    assert conditions(broker) == {}
    assert Api.of(broker).get("health/checks/conditions") == {"status": "ok"}
    assert condition_gauge(broker, "etcd_unavailable") is None
    fill(broker, "q", numbered(1))

    faults.set("stalled")
    publisher = Publisher(broker)
    publisher.send("q", [b"waits"])
    expect(broker, "disk_stalled")
    faults.clear("stalled")
    publisher.wait_for_confirms()

    faults.set("free", 40_000_000)
    expect(broker, "disk_alarm")
    assert failing_checks(broker) == {"alarms", "local-alarms"}
    faults.set("free", 0)
    expect(broker, "disk_full")
    status = Ctl("--data-dir", broker.data_dir)("status")
    assert "error: disk_full (on " in status
    assert "  What to do: Free some space" in status
    faults.clear("free")
    expect_end(broker, "disk_stalled", "disk_alarm", "disk_full")
    assert broker.log().count("publishers are blocked") == 1


def test_limits_that_refuse_clients_or_drop_messages(start):  # noqa: F811
    broker = start(deduplication_keys_max=1, unacked_max=2, parked_bytes_max=10 * KIB)
    api, channel = Api.of(broker), broker.channel()
    forged = "secret\x1b[2K\u2028forged"
    channel.queue_declare(forged, arguments=FULL)
    publish(channel, forged, b"fills it")
    with pytest.raises(NackError):
        publish(channel, forged, b"refused")
    to_full = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": forged}
    strictly = {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once"}
    strictly |= {"x-overflow": "reject-publish", "x-message-ttl": 0}
    channel.queue_declare("holds", durable=True, arguments=to_full | strictly)
    publish(channel, "holds", b"dead")
    channel.queue_declare("parks", arguments={"x-message-ttl": 0, "x-dead-letter-exchange": "none"})
    publish(channel, "parks", *padded(20, KIB))
    channel.queue_declare("unique", arguments={"x-message-deduplication": True})
    publish(channel, "unique", b"first", headers={"x-deduplication-header": "1"})
    channel.queue_declare("busy")
    publish(channel, "busy", *numbered(2))
    assert try_get(channel, "busy")
    assert try_get(channel, "busy")
    api.put("vhost-limits/%2F/max-connections", value=1)

    assert queues_of(expect(broker, "queues_full")) == [forged]
    assert queues_of(expect(broker, "dead_letters_held")) == ["holds"]
    assert queues_of(expect(broker, "parking_full")) == ["leveret.parked"]
    assert expect(broker, "quota_reached")["detail"] == "vhost '/'"
    expect(broker, "deduplication_full")
    expect(broker, "unacked_limit")
    assert failing_checks(broker) == set()
    assert "secret" not in metrics(broker)
    assert r"secret\x1b[2K\u2028forged" in broker.log()

    errors = "health/checks/conditions?severity=error&ignore=parking_full"
    assert [each["name"] for each in api.send("GET", errors).json["conditions"]] == [
        "deduplication_full"
    ]
    assert api.status("GET", f"{errors},deduplication_full") == 200
    api.put("users/stranger", password="secret", tags="management")
    seen = api.as_user("stranger").get("health/conditions")
    assert "queues_full" not in [each["name"] for each in seen]
    assert [(each["queues"], each["detail"]) for each in seen] == [([], "")] * len(seen)

    raised = conditions(broker)
    for queue in ("holds", "leveret.parked", "unique", forged):
        channel.queue_delete(queue)
    channel.connection.close()
    expect_end(broker, *raised)
    assert conditions(broker) == {}


def test_damage_a_missing_plugin_and_an_expired_certificate(start, tmp_path):  # noqa: F811
    broker = start()
    bodies = padded(200, KIB)
    fill(broker, "damaged", bodies)
    broker.channel().exchange_declare("hashed", "x-consistent-hash", durable=True)
    broker.stop()
    flip(broker.data_dir / "segments", bodies[0])
    certificate, now = tmp_path / "server.pem", datetime.now(UTC)

    def issue(not_after):
        issued = trustme.CA().issue_cert("localhost", not_after=not_after)
        issued.private_key_and_cert_chain_pem.write_to_path(certificate)

    issue(now - timedelta(days=1))
    broker = start(plugins="shovel", tls_certificate=certificate, amqps_port=0, https_port=0)
    with pytest.raises(ChannelClosedByBroker):
        try_get(broker.channel(), "damaged")

    assert queues_of(expect(broker, "queues_damaged")) == ["damaged"]
    assert gauge(broker, "leveret_queues_unavailable") == 1
    assert failing_checks(broker) == {"virtual-hosts"}
    assert expect(broker, "exchanges_unavailable")["detail"] == "exchange 'hashed' in vhost '/'"
    expect(broker, "certificate_expired")
    status = json.loads(Ctl("--data-dir", broker.data_dir)("cluster_status", "--formatter", "json"))
    assert len(status["conditions"]) == 3
    issue(now + timedelta(days=1))
    expect_end(broker, "certificate_expired")


def test_the_manual_lists_every_condition_with_its_severity():
    page = (Path(__file__).parents[3] / "docs/health.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \| (error|warning) \|", page, re.MULTILINE))
    assert listed == {name: condition.severity for name, condition in CONDITIONS.items()}


def test_a_condition_that_comes_and_goes_for_an_hour_logs_a_few_lines(caplog):
    caplog.set_level("INFO", "leveret.health")
    log, found = ConditionLog(), Observations("n1")
    found.add("memory_alarm", True)
    for second in range(4000):
        log.update(found if second < 3600 and second % 10 == 0 else {}, second)
    lines = [line.split()[0:2] for line in caplog.messages]
    assert lines == [["memory_alarm:", "Memory"], ["memory_alarm", "has"]] * 4
