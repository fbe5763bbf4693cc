"""A message expires only until its PUBLISH is first sent."""

import pytest

from tests.management.client import Api
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.manual import ROOMY_STORAGE
from tests.protocols.mqtt.packets import PUBLISH
from tests.support.manual import TINY_STORAGE
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

QUEUE = "mqtt-subscription-sqos1"


def with_some_in_flight(connect, qos, count, seconds=5, version=5):
    """Leave `count` messages in flight and as many unsent. Return the PUBLISH packets in flight."""
    client, publisher = connect("s", version, persistent=True), connect()
    client.subscribe("t", qos)
    for number in range(count):
        publisher.publish("t", b"sent %d" % number, qos, MessageExpiryInterval=seconds)
    sent = [client.expect(PUBLISH) for _ in range(count)]
    client.disconnect()
    for number in range(count):
        publisher.publish("t", b"unsent %d" % number, qos, MessageExpiryInterval=seconds)
    return sent


def assert_repeats(client, sent):
    again = [client.expect(PUBLISH) for _ in sent]
    assert [(packet.payload, packet.packet_id, packet.qos, packet.dup) for packet in again] == [
        (packet.payload, packet.packet_id, packet.qos, True) for packet in sent
    ]
    assert client.unasked() == []
    return again


@pytest.mark.parametrize("qos", [1, 2])
@pytest.mark.parametrize("storage", [ROOMY_STORAGE, TINY_STORAGE], ids=["memory", "paged out"])
@pytest.mark.parametrize("restarts", [0, 2])
def test_what_was_sent_is_sent_again_and_the_rest_expires(new_node, qos, storage, restarts):
    node = new_node(storage_limits=storage)
    sent = with_some_in_flight(node.connect, qos, 20)
    for _ in range(restarts):
        node.restart(downtime_ms=4000)
    node.wait(10)
    assert node.queues[QUEUE].ready() == len(sent)
    client = node.connect("s", persistent=True)
    assert_repeats(client, sent)
    client.close()
    node.wait(10)
    client = node.connect("s", persistent=True)
    for message in assert_repeats(client, sent):
        assert message.properties == {"MessageExpiryInterval": 0}
        client.acknowledge(message)
    assert (node.queues[QUEUE].ready(), node.queues[QUEUE].unacked) == (0, 0)


def test_a_sent_message_does_not_expire_after_a_takeover_in_any_version(node, version):
    client = node.connect("s", version, persistent=True)
    client.subscribe("t", 2)
    for qos in (1, 2):
        node.connect().publish("t", qos=qos, MessageExpiryInterval=1)
    sent = [client.expect(PUBLISH) for _ in range(2)]
    node.wait(5)
    assert_repeats(node.connect("s", version, persistent=True), sent)


def test_later_messages_expire_and_nothing_outlives_the_session(node):
    sent = with_some_in_flight(node.connect, 1, 2)
    node.wait(10)
    client = node.connect("s", persistent=True)
    assert client.payloads(2) == [packet.payload for packet in sent]
    client.close()
    node.restart()
    node.connect().publish("t", MessageExpiryInterval=1)
    node.restart()
    node.wait(2)
    assert node.queues[QUEUE].ready() == 0
    node.connect("s").disconnect()
    assert node.broker.plugin_state.is_empty()


def test_a_sent_message_does_not_expire_after_a_crash_even_while_mqtt_is_off(tmp_path):
    def connect(client_id="", version=5, **options):
        return Raw(dial(broker), version).connect(client_id, **options)

    def ready():
        return Api.of(broker).get(f"queues/%2F/{QUEUE}")["messages_ready"]

    with BrokerProcess(tmp_path / "data", mqtt_port=0) as broker:
        sent = with_some_in_flight(connect, 1, 1, seconds=3)
        broker.kill()
        del broker.settings["mqtt_port"]
        broker.start()
        wait_until(lambda: ready() < 2)
        broker.kill()
        broker.settings["mqtt_port"] = 0
        broker.start()
        assert_repeats(connect("s", persistent=True), sent)
