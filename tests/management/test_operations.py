"""Health checks, metrics and backups."""

import io
import tarfile
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.management.client import Api, basic, escaped
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

DASHBOARD = """
    identity_info build_info connections channels queues global_consumers global_publishers
    queue_messages_ready queue_messages_unacked connections_opened_total connections_closed_total
    channels_opened_total channels_closed_total queues_declared_total queues_created_total
    queues_deleted_total process_resident_memory_bytes resident_memory_limit_bytes
    disk_space_available_bytes process_open_fds process_max_fds global_messages_received_total
    global_messages_routed_total global_messages_confirmed_total global_messages_delivered_total
    global_messages_redelivered_total global_messages_acknowledged_total
    global_messages_unroutable_dropped_total global_messages_unroutable_returned_total
"""


def scrape(api, path="/metrics"):
    families = list(text_string_to_metric_families(api.send("GET", path).body.decode()))
    assert len({family.name for family in families}) == len(families)
    return {
        (sample.name, sample.labels.get("queue")): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_have_what_the_dashboard_reads_and_name_nothing(api, vhost):
    api.put(f"queues/{vhost}/private")
    before = scrape(api.anonymous())
    api.publish(vhost, "private")
    after = scrape(api.anonymous())
    assert {(f"rabbitmq_{name}", None) for name in DASHBOARD.split()} <= after.keys()
    for name in ("rabbitmq_queue_messages_ready", "rabbitmq_global_messages_received_total"):
        assert after[name, None] == before[name, None] + 1
    text = api.anonymous().send("GET", "/metrics").body.decode()
    assert [word for word in (vhost, "private", "guest") if word in text] == []


def test_series_for_each_queue_on_request(api, vhost, open_channel):
    name = 'a"b\\c'
    open_channel().queue_declare(name)
    api.publish(vhost, name)
    assert scrape(api, "/metrics/per-object")["rabbitmq_queue_messages_ready", name] == 1
    detailed = "/metrics/detailed?family=queue_coarse_metrics&vhost="
    assert {key[0]: value for key, value in scrape(api, detailed + vhost).items() if key[1]} == {
        "rabbitmq_detailed_queue_messages": 1,
        "rabbitmq_detailed_queue_messages_delayed": 0,
        "rabbitmq_detailed_queue_messages_ready": 1,
        "rabbitmq_detailed_queue_messages_unacked": 0,
    }
    assert not any(queue for _, queue in scrape(api, detailed + "absent"))


@pytest.mark.parametrize(
    ("check", "status"),
    [
        ("port-listener/1", 503),
        ("port-listener/x", 400),
        ("protocol-listener/mqtt", 503),
        ("protocol-listener/http", 200),
        ("certificate-expiration/1/aeons", 400),
    ],
)
def test_checks_of_listeners(api, check, status):
    assert api.status("GET", f"health/checks/{check}") == status


def test_a_broker_in_trouble_says_so(tmp_path):
    expiry = datetime.now(UTC) + timedelta(days=10)
    certificate = tmp_path / "server.pem"
    issued = trustme.CA().issue_cert("localhost", not_after=expiry)
    issued.private_key_and_cert_chain_pem.write_to_path(certificate)
    tls = {"tls_certificate": certificate, "amqps_port": 0, "https_port": 0}
    with BrokerProcess(tmp_path / "data", memory_alarm_bytes=1, **tls) as broker:
        api = Api.of(broker)
        assert api.status("GET", "health/checks/certificate-expiration/1/weeks") == 200
        assert api.status("GET", "health/checks/certificate-expiration/2/weeks") == 503
        for check in ("health/checks/alarms", "aliveness-test/%2F"):
            assert api.send("GET", check).refusal == (503, "The broker is low on memory")
        message = {"routing_key": "", "payload": ""}
        assert api.status("POST", "exchanges/%2F/amq.direct/publish", message) == 503
        (node,) = api.get("nodes")
        assert (node["mem_alarm"], node["disk_free_alarm"]) == (True, False)
        assert api.get(f"nodes/{escaped(node['name'])}?memory=true")["memory"]["total"]["rss"] > 0
        assert scrape(api)["rabbitmq_alarms_memory_used_watermark", None] == 1


def test_a_backup_is_a_data_directory(api, vhost, tmp_path):
    api.put(f"queues/{vhost}/q", durable=True)
    bodies = ["small", "large" * 300_000]
    for body in bodies:
        api.publish(vhost, "q", body, delivery_mode=2)
    with tarfile.open(fileobj=io.BytesIO(api.send("GET", "backup").body)) as archive:
        names = archive.getnames()
        for folder in ("journal", "segments", "bodies"):
            (tmp_path / "copy" / folder).mkdir(parents=True)
        for name in names[:-1]:
            (tmp_path / "copy" / name).write_bytes(archive.extractfile(name).read())
    assert (names[0], names[-1]) == ("catalog.sqlite", "complete")
    with BrokerProcess(tmp_path / "copy") as copy:
        assert [each["payload"] for each in Api(copy.http_url).take(vhost, "q")] == bodies


def test_an_abandoned_backup_lets_go_of_its_files(api, managed, vhost, open_channel):
    channel = open_channel()
    channel.queue_declare("q")
    channel.basic_publish("", "q", bytes(20 << 20))
    with closing(api.connect()) as connection:
        connection.request("GET", "/api/backup", None, {"Authorization": basic("guest", "guest")})
        with connection.getresponse():
            channel.queue_purge("q")
    wait_until(lambda: not list((managed.data_dir / "bodies").iterdir()))


def test_publishes_in_confirm_mode_are_counted_apart(api, vhost, open_channel):
    confirming = open_channel()
    plain, before = confirming.connection.channel(), scrape(api)
    plain.basic_publish("", "q", b"")
    plain.queue_declare("q")
    for _ in range(2):
        confirming.basic_publish("", "q", b"")
    api.publish(vhost, "q")
    after = scrape(api)
    keys = [(f"rabbitmq_global_messages_{n}_total", None) for n in ("received", "received_confirm")]
    assert [after[key] - before[key] for key in keys] == [4, 3]
    stats = api.get(f"vhosts/{vhost}")["message_stats"]
    assert (stats["publish"], stats["deliver_get"], "publish_confirm" in stats) == (4, 0, False)
