"""Persistent sessions whose node is lost. The third node has no MQTT port."""

import shutil
from contextlib import closing

import pytest

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.health.outputs import expect, expect_end
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Paho, Raw, dial, port_of
from tests.protocols.mqtt.packets import PUBCOMP, PUBLISH, PUBREC, PUBREL, RETAIN_AS_PUBLISHED, V5
from tests.support.messaging import numbered
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("failover"), size=2, lease=4, mqtt_port=0)
    del cluster.add().settings["mqtt_port"]
    with cluster:
        yield cluster


def connected(node, name="", **options):
    return closing(Raw(dial(node)).connect(name, **options))


def wait_until_whole(cluster):
    wait_until(lambda: all(len(group.in_sync) == 3 for group in cluster.groups().values()))


def test_a_session_outlives_the_disk_of_its_node(cluster):
    lost, other, _ = cluster.nodes
    with Paho(port_of(lost), "paho", clean_session=False) as device:
        device.subscribe("paho/#", 1)
    with connected(lost, "raw", persistent=True) as raw, Paho(port_of(other)) as publisher:
        raw.subscribe("raw/#", 2 | RETAIN_AS_PUBLISHED, SubscriptionIdentifier=9)
        raw.send(packets.publish(V5, "raw/own", b"once", 2, 7, retain=True))
        raw.expect(PUBREC)
        in_flight = raw.expect(PUBLISH)
        publisher.publish("paho/x", *numbered(100)[:50])
        wait_until_whole(cluster)

        lost.kill()
        shutil.rmtree(lost.data_dir)

        publisher.publish("paho/x", *numbered(100)[50:])
    with Paho(port_of(other), "paho", clean_session=False) as device:
        assert [message.payload for message in device.receive(100)] == numbered(100)
    with connected(other, "raw", persistent=True) as raw:
        again = raw.receive()
        assert raw.connack.session_present
        assert (again.packet_id, again.dup, again.retain) == (in_flight.packet_id, True, True)
        assert again.properties == {"SubscriptionIdentifier": [9]}
        raw.send(packets.publish(V5, "raw/own", b"once", 2, 7, dup=True) + packets.ack(PUBREL, 7))
        assert (raw.expect(PUBREC).reason, raw.expect(PUBCOMP).reason, raw.unasked()) == (0, 0, [])
    cluster.start(lost)


def test_a_node_without_a_port_serves_the_sessions_that_it_leads(cluster):
    first, _, portless = cluster.nodes
    with connected(first, "moved", persistent=True) as device:
        device.subscribe("moved")
        definition = {"ha-mode": "nodes", "ha-params": [portless.name]}
        Api(first.http_url).put("policies/%2F/there", pattern="moved", definition=definition)
        assert device.is_ended_with(0x80)
    with connected(first, "moved", persistent=True) as device:
        device.publish("moved")
        assert (device.connack.session_present, device.payloads(1)) == (True, [b"x"])
    assert cluster.groups()["mqtt-subscription-movedqos1"].leader == portless.name


def test_a_client_that_may_only_publish_has_a_replicated_session(cluster):
    first, second, _ = cluster.nodes
    api, login = Api(first.http_url), {"user": "sensor", "password": "secret", "persistent": True}
    api.put("users/sensor", password="secret", tags="")
    api.put("permissions/%2F/sensor", configure="", write="^amq.topic$", read="")
    for node, is_present in ((first, False), (second, True)):
        with connected(node, "sensor", **login) as sensor:
            assert (sensor.connack.session_present, sensor.publish("t", qos=2)) == (
                is_present,
                0x10,
            )
            assert sensor.subscribe("t") == 0x87
    assert len(cluster.groups()["mqtt-subscription-sensorqos1"].nodes) == 3


def test_a_session_without_replicas_is_a_condition_until_it_gains_them(cluster):
    node = cluster.nodes[0]
    api = Api(node.http_url)
    api.put("vhost-limits/%2F/max-queues", value=0)
    with connected(node, "late", persistent=True) as device:
        assert expect(node, "mqtt_sessions_unreplicated")["detail"] == "client 'late' in vhost '/'"

        api.delete("vhost-limits/%2F/max-queues")

        expect_end(node, "mqtt_sessions_unreplicated")
        assert len(cluster.groups()["mqtt-subscription-lateqos1"].nodes) == 3
        assert device.subscribe("late", 1) == 1
