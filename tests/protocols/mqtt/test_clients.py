"""Real clients, and brokers that are killed."""

import subprocess
from contextlib import closing

import paho.mqtt.client as paho
import pytest

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Paho, Raw, dial, port_of
from tests.protocols.mqtt.packets import PUBCOMP, PUBLISH, PUBREC, PUBREL, V5, Will
from tests.protocols.stomp.test_stomp_py import DURABLE, connected
from tests.support.messaging import Inbox, depth, numbered, publish
from tests.support.operator import unique
from tests.support.running import Broker
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def mortal(tmp_path):
    with Broker(tmp_path / "data", mqtt_port=0, stomp_port=0) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


def mosquitto(tool, broker, *arguments):
    command = [f"mosquitto_{tool}", "-h", "127.0.0.1", "-p", str(port_of(broker)), *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=DEADLINE_S).stdout


@pytest.mark.parametrize("protocol", [paho.MQTTv31, paho.MQTTv311, paho.MQTTv5])
@pytest.mark.parametrize(("scheme", "transport"), [("mqtt", "tcp"), ("ws", "websockets")])
def test_paho_at_every_qos(broker, protocol, scheme, transport):
    topic, payloads = unique("paho"), [*numbered(50), bytes(200_000)]
    with Paho(port_of(broker, scheme), topic, protocol, transport=transport) as client:
        client.subscribe(topic, 2)
        for qos in (0, 1, 2):
            client.publish(topic, *payloads, qos=qos)
            seen = [(message.payload, message.qos) for message in client.receive(len(payloads))]
            assert seen == [(payload, qos) for payload in payloads]


@pytest.mark.parametrize("version", ["31", "311", "5"])
def test_mosquitto_finds_a_retained_message(broker, version):
    topic = unique("mosquitto")
    mosquitto("pub", broker, "-V", version, "-t", f"{topic}/v1.0", "-m", "on", "-q", "2", "-r")
    seen = mosquitto("sub", broker, "-V", version, "-t", f"{topic}/+", "-q", "2", "-C", "1", "-v")
    assert seen == f"{topic}/v1.0 on\n".encode()


def test_every_client_reaches_every_other_across_a_kill(mortal):
    persistent = ["-c", "-i", "mosquitto", "-t", "all/#", "-q", "1"]
    mosquitto("sub", mortal, *persistent, "-E")
    with Paho(port_of(mortal), "paho", clean_session=False) as client:
        client.subscribe("all/#", 1)
    channel = mortal.channel()
    channel.queue_declare("pika", durable=True)
    channel.queue_bind("pika", "amq.topic", "all.#")

    durable = {"id": "stomp", "headers": DURABLE}
    with connected(mortal) as (connection, heard):
        connection.subscribe("/topic/all.#", receipt="made", **durable)
        heard.receipt()
    with connected(mortal) as (connection, heard):
        connection.send("/topic/all.stomp", "stomp", persistent="true", receipt="sent")
        heard.receipt()
    publish(channel, "all.pika", b"pika", exchange="amq.topic", delivery_mode=2)
    mosquitto("pub", mortal, "-V", "5", "-t", "all/mosquitto", "-m", "mosquitto", "-q", "2")
    with Paho(port_of(mortal)) as client:
        client.publish("all/paho", b"paho")
        mortal.restart("kill")

    sent = [b"stomp", b"pika", b"mosquitto", b"paho"]
    assert Inbox(mortal.channel(), "pika").wait_for_bodies(len(sent)) == sent
    assert mosquitto("sub", mortal, *persistent, "-C", str(len(sent))).split() == sent
    with Paho(port_of(mortal), "paho", clean_session=False) as client:
        assert [message.payload for message in client.receive(len(sent))] == sent
    with connected(mortal) as (connection, heard):
        connection.subscribe("/topic/all.#", **durable)
        assert [message.body for message in heard.messages(len(sent))] == sent


def test_exchanges_in_flight_go_on_after_a_kill(mortal):
    with closing(Raw(dial(mortal)).connect("s", persistent=True, will=Will("t"))) as client:
        client.subscribe("t", 2)
        client.subscribe("$share/g/kept")
        passing = Raw(dial(mortal)).connect()
        passing.subscribe("$share/g/passing")
        client.publish("state", b"retained", retain=True)
        client.publish("t", b"released", 2)
        client.publish("t", b"once", 1)
        client.send(packets.publish(V5, "t", b"unreleased", 2, 77))
        client.expect(PUBREC)
        sent = [client.expect(PUBLISH) for _ in range(3)]
        client.send(packets.ack(PUBREC, sent[0].packet_id))
        client.expect(PUBREL)
        mortal.restart("kill")
        passing.close()

    with closing(Raw(dial(mortal)).connect("s", persistent=True)) as client:
        client.send(packets.publish(V5, "t", b"unreleased", 2, 77, dup=True))
        client.send(packets.ack(PUBREL, 77))
        assert (client.expect(PUBREC).reason, client.expect(PUBCOMP).reason) == (0, 0)
        again = [client.expect(PUBREL), client.expect(PUBLISH), client.expect(PUBLISH)]
        assert [packet.packet_id for packet in again] == [packet.packet_id for packet in sent]
        assert [(packet.payload, packet.dup) for packet in again[1:]] == [
            (b"once", True),
            (b"unreleased", True),
        ]
        client.subscribe("state")
        assert (client.payloads(2), client.unasked()) == ([b"gone", b"retained"], [])
        assert (client.publish("kept"), client.publish("passing")) == (0, 0x10)
        assert depth(mortal.channel(), "mqtt-subscription-sqos1") == 0

        mortal.stop()
        assert client.read_until_closed()[-1].reason == 0x8B
