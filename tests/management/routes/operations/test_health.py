from datetime import UTC, datetime, timedelta

import pytest
import trustme

from tests.management.client import Api, escaped
from tests.management.health.outputs import expect
from tests.management.routes.scraping import scrape
from tests.support.process import BrokerProcess


@pytest.mark.parametrize(
    ("check", "status"),
    [
        ("port-listener/1", 503),
        ("port-listener/x", 400),
        ("protocol-listener/mqtt", 503),
        ("protocol-listener/http", 200),
        ("protocol-listener/AMQP0-9-1,management", 200),
        ("protocol-listener/amqp,mqtts", 503),
        ("metadata-store/initialized", 200),
        ("metadata-store/initialized/with-data", 200),
        ("below-node-connection-limit", 200),
        ("reached-target-cluster-size", 200),
        ("quorum-queues-without-elected-leaders/all-vhosts/", 200),
        ("quorum-queues-without-elected-leaders/vhost/%2F/pattern/a.*", 200),
        ("quorum-queues-without-elected-leaders/all-vhosts/pattern/(", 400),
        ("conditions?severity=dire", 400),
        ("conditions?ignore=node_drained,no_such_thing", 400),
        ("certificate-expiration/1/aeons", 400),
    ],
)
def test_checks_of_a_healthy_broker(api, check, status):
    assert api.status("GET", f"health/checks/{check}") == status


def test_a_check_of_several_protocols_names_those_that_are_missing(api):
    answer = api.send("GET", "health/checks/protocol-listener/amqp091,mqtt311,web_stomp").json
    assert answer["missing"] == ["mqtt", "http/web-stomp"]
    assert {"amqp", "http"} <= set(answer["protocols"])


def test_a_broker_in_trouble_says_so(tmp_path):
    expiry = datetime.now(UTC) + timedelta(days=10)
    certificate = tmp_path / "server.pem"
    issued = trustme.CA().issue_cert("localhost", not_after=expiry)
    issued.private_key_and_cert_chain_pem.write_to_path(certificate)
    tls = {"tls_certificate": certificate, "amqps_port": 0, "https_port": 0}
    with BrokerProcess(tmp_path / "data", memory_alarm_bytes=1, **tls) as broker:
        api = Api.of(broker)
        assert api.status("GET", "health/checks/certificate-expiration/1/weeks") == 200
        soon = api.send("GET", "health/checks/certificate-expiration/2/weeks")
        assert (soon.status, soon.json["expired"][0]["certfile"]) == (503, str(certificate))
        expect(broker, "memory_alarm")
        certificate.write_text("no certificate")
        unreadable = api.send("GET", "health/checks/certificate-expiration/1/weeks")
        assert unreadable.refusal == (503, "The certificate's file cannot be read")
        for check in ("health/checks/alarms", "aliveness-test/%2F"):
            assert api.send("GET", check).refusal == (503, "The broker is low on memory")
        message = {"routing_key": "", "payload": ""}
        assert api.status("POST", "exchanges/%2F/amq.direct/publish", message) == 503
        (node,) = api.get("nodes")
        assert (node["mem_alarm"], node["disk_free_alarm"]) == (True, False)
        assert api.get(f"nodes/{escaped(node['name'])}?memory=true")["memory"]["total"]["rss"] > 0
        assert scrape(api)["rabbitmq_alarms_memory_used_watermark", None] == 1
