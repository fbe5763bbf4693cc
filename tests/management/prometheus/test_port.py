"""The metrics port: what it serves, where it listens, and what happens if it is taken."""

import socket
from contextlib import closing

import pytest

import leveret
from tests.management.client import Api
from tests.management.prometheus.reading import get, metrics_url, totals, values
from tests.protocols.mqtt.clients import Raw, dial
from tests.server.network.test_tls import Authority
from tests.support.running import Broker
from tests.support.running import leveret as run_leveret
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("metrics") / "data", metrics_port=0, mqtt_port=0) as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


def test_it_needs_no_login_and_names_nothing(broker):
    api = Api(broker.http_url)
    api.put("vhosts/secret-vhost")
    api.put("users/secret-user", password="secret", tags="")
    api.put("queues/secret-vhost/secret-queue", arguments={"x-dead-letter-exchange": "secret"})
    api.publish("secret-vhost", "secret-queue")
    status, text = get(broker, headers={"Host": "broker.internal:15692"})
    assert (status, "secret" in text, "guest" in text) == (200, False, False)
    assert values(text, "rabbitmq_identity_info", rabbitmq_endpoint="aggregated") == [1]
    assert values(text, "leveret_queue_finding", code="no_consumer") == [1]
    assert values(text, "leveret_queue_state", state="running") == [1]
    assert get(broker, "/livez") == get(broker, "/readyz") == (200, "ok\n")
    for path in ("/", "/metrics/per-object", "/metrics/detailed", "/api/overview"):
        assert get(broker, path, headers={"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q="})[0] == 404
    assert get(broker, method="DELETE")[0] == 405
    assert get(broker, headers={"Origin": "http://page.example"})[0] == 403
    assert metrics_url(broker).startswith("http://127.0.0.1:")


def test_sizes_are_counted_once_and_by_protocol(broker):
    def buckets(protocol):
        return values(totals(broker), "rabbitmq_message_size_bytes_bucket", protocol=protocol)

    before, channel = totals(broker), broker.channel()
    earlier = buckets("amqp091")
    for size in (0, 100, 101, 1000, 10_000, 10_001, 1_000_001):
        channel.basic_publish("amq.fanout", "", bytes(size))
    transactional = channel.connection.channel()
    transactional.tx_select()
    for end in (transactional.tx_rollback, transactional.tx_commit):
        transactional.basic_publish("amq.fanout", "", bytes(7))
        end()
    channel.connection.close()
    added = [now - then for now, then in zip(buckets("amqp091"), earlier, strict=True)]
    assert added == [3, 5, 6, 7, 7, 8, 8, 8, 8]

    with closing(Raw(dial(broker)).connect("sensor")) as client:
        client.publish("topic", bytes(500))
        wait_until(lambda: buckets("mqtt50") == [0, 1, 1, 1, 1, 1, 1, 1, 1])
    after = totals(broker)
    for name, count in {
        "rabbitmq_message_size_bytes_sum": 1_021_210,
        "rabbitmq_message_size_bytes_count": 8,
        "rabbitmq_global_messages_received_total": 8,
    }.items():
        (now,), (then,) = (values(text, name, protocol="amqp091") for text in (after, before))
        assert now - then == count
    assert values(after, "rabbitmq_global_messages_received_total", protocol="mqtt50") == [1]
    for bound in ("100.0", "100000.0", "1e+06", "5e+07", "+Inf"):  # As RabbitMQ's dashboard asks.
        assert values(after, "rabbitmq_message_size_bytes_bucket", le=bound)


def test_a_port_that_was_set_must_be_free(broker, data_dir):
    port = metrics_url(broker).rpartition(":")[2]
    result = run_leveret("serve", "--data-dir", data_dir, "--amqp-port", 0, "--metrics-port", port)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == (
        f"Error: cannot listen on 127.0.0.1:{port}: the port is already in use; choose another with"
        " --metrics-port"
    )


def test_the_default_port_is_used_only_if_it_is_free(start):
    address = "127.0.15.69"  # No other test listens there.
    with socket.create_server((address, 15692)):
        broker = start(metrics_port="", metrics_bind=address)
        assert f"No metrics port: cannot listen on {address}:15692" in broker.log()
        assert Api(broker.http_url).status("GET", "/metrics") == 200
    assert metrics_url(broker.restart("kill")) == f"http://{address}:15692"
    broker.settings |= {"http_bind": address, "http_port": 15692}
    assert broker.restart("kill").http_url == f"http://{address}:15692/"


def test_an_embedded_broker_opens_it_only_on_request():
    with leveret.Broker() as plain, leveret.Broker(metrics_port=0) as asked:
        assert asked.ports.keys() - plain.ports.keys() == {"http/prometheus"}


def test_where_tls_is_required_it_stays_on_loopback(start, tmp_path):
    certificate = Authority(tmp_path).install().certificate
    settings = {"tls_certificate": certificate, "https_port": 0, "amqps_port": 0}
    broker = start(metrics_port=0, http_bind="127.0.0.2", tls_only=True, **settings)
    assert metrics_url(broker).startswith("http://127.0.0.1:")
    assert get(broker, "/readyz") == (200, "ok\n")
