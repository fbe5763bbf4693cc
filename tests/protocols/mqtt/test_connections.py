"""CONNECT, invalid packets, keep-alive and back-pressure."""

from contextlib import closing
from urllib.parse import quote

import pytest

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.packets import (
    CONNACK,
    CONNECT,
    PINGRESP,
    PUBACK,
    PUBLISH,
    SUBACK,
    SUBSCRIBE,
    V5,
    V31,
    V311,
    packet,
    sized,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

MALFORMED, PROTOCOL_ERROR = 0x81, 0x82


@pytest.mark.parametrize(
    ("version", "name"), [(V31, "MQTT 3.1"), (V311, "MQTT 3.1.1"), (V5, "MQTT 5.0")]
)
def test_a_connection_is_listed_and_can_be_closed(mqtt, operator, version, name):
    client = mqtt("meter", version, keep_alive=300)
    client.subscribe("a")
    [listed] = operator.request("GET", f"vhosts/{operator.vhost}/connections")[1]
    assert (listed["protocol"], listed["user"], listed["timeout"]) == (name, "guest", 300)
    assert listed["client_properties"]["client_id"] == listed["user_provided_name"] == "meter"
    [consumer] = operator.request("GET", f"consumers/{operator.vhost}")[1]
    assert consumer["queue"]["name"] == "mqtt-subscription-meterqos1"

    operator.delete(f"connections/{quote(listed['name'])}")

    assert client.is_ended_with(0x98)
    assert operator.request("GET", f"queues/{operator.vhost}")[1] == []


def test_packets_may_follow_connect_at_once_and_be_cut_anywhere(broker, version):
    data = (
        packets.connect(version, "")
        + packets.subscribe(version, {"hasty": 0})
        + packets.publish(version, "hasty", b"p" * 200)
    )
    with closing(Raw(dial(broker), version)) as client:
        for byte in data:
            client.send(bytes([byte]))
        assert [client.read().kind for _ in range(2)] == [CONNACK, SUBACK]
        assert client.payloads(1) == [b"p" * 200]


def test_an_empty_client_id_is_given_one(mqtt):
    first, second = mqtt(persistent=True), mqtt()
    assigned = first.connack.properties["AssignedClientIdentifier"]
    assert assigned != second.connack.properties["AssignedClientIdentifier"]
    assert mqtt(assigned, persistent=True).connack.session_present
    assert mqtt("", V311).connack.reason == 0
    assert mqtt("", V311, persistent=True).connack.reason == mqtt("", V31).connack.reason == 2


def test_long_client_ids_get_queues_of_their_own(mqtt):
    first, second = mqtt("é" * 500 + "1"), mqtt("é" * 500 + "2")
    assert first.subscribe("a") == second.subscribe("b") == 1
    first.publish("b")
    assert (first.unasked(), second.payloads(1)) == ([], [b"x"])
    assert mqtt("x" * 1025).connack.reason == 0x85


def test_enhanced_authentication_is_declined(mqtt):
    assert mqtt(AuthenticationMethod="SCRAM-SHA-1").connack.reason == 0x8C


@pytest.mark.parametrize(
    ("data", "answer"),
    [
        (packet(CONNECT, sized("MQTT") + b"\x06\x02\0\0\0\0"), b"\x20\x02\0\x01"),
        (packet(CONNECT, sized("MQTT") + b"\x04\x03\0\0\0\0"), b""),
        (packet(CONNECT, sized("MQTT") + b"\x04\x22\0\0\0\0"), b""),
        (packet(CONNECT, sized("MQTT") + b"\x04\x42\0\0\0\0\0\0"), b""),
        (packet(CONNECT, sized("MQTT") + b"\x04\x02\0\0\0\0!"), b""),
        (packet(CONNECT, sized("SMTP") + b"\x04\x02\0\0\0\0"), b""),
        (b"\x10\xff\xff\x7f", b""),
        (b"GET / HTTP/1.1\r\n", b""),
    ],
    ids=["level", "reserved", "will", "password", "tail", "name", "too large", "HTTP"],
)
def test_a_bad_connect_is_refused(broker, data, answer):
    with dial(broker) as connected:
        connected.sendall(data)
        assert connected.makefile("rb").read() == answer


BAD_PACKETS = {
    "second CONNECT": (lambda v: packets.connect(v, ""), PROTOCOL_ERROR),
    "type 0": (lambda v: b"\0\0", MALFORMED),
    "PINGRESP": (lambda v: packet(PINGRESP), PROTOCOL_ERROR),
    "PINGREQ with a body": (lambda v: b"\xc0\x01\0", MALFORMED),
    "five-byte length": (lambda v: b"\x30\xff\xff\xff\xff\x01", MALFORMED),
    "too large": (lambda v: b"\x30\xff\xff\xff\x7f", 0x95),
    "QoS 3": (lambda v: packets.publish(v, "a", b"", 3), MALFORMED),
    "DUP at QoS 0": (lambda v: packets.publish(v, "a", b"", dup=True), MALFORMED),
    "packet id 0": (lambda v: packets.publish(v, "a", b"", 1, 0), PROTOCOL_ERROR),
    "PUBACK of id 0": (lambda v: packets.ack(PUBACK, 0), PROTOCOL_ERROR),
    "empty topic": (lambda v: packets.publish(v, "", b""), PROTOCOL_ERROR),
    "wildcard topic": (lambda v: packets.publish(v, "a/+", b""), 0x90),
    "long topic": (lambda v: packets.publish(v, "a" * 256, b""), 0x90),
    "surrogate": (lambda v: packets.publish(v, b"\xed\xa0\x80", b""), MALFORMED),
    "NUL": (lambda v: packets.publish(v, "a\0", b""), MALFORMED),
    "control character": (lambda v: packets.publish(v, "a\x1b", b""), MALFORMED),
    "cut topic": (lambda v: packet(PUBLISH, b"\0\x09a"), MALFORMED),
    "SUBSCRIBE's flags": (lambda v: packet(SUBSCRIBE, b"\0\1\0\1a\0", 0), MALFORMED),
    "PUBREL's flags": (lambda v: b"\x60\x02\0\1", MALFORMED),
    "no filter": (lambda v: packets.subscribe(v, {}), PROTOCOL_ERROR),
    "reserved options": (lambda v: packets.subscribe(v, {"a": 0x40}), MALFORMED),
}


@pytest.mark.parametrize(("make", "reason"), BAD_PACKETS.values(), ids=BAD_PACKETS)
def test_a_bad_packet_closes_only_its_own_connection(node, version, make, reason):
    bystander, client = node.connect(), node.connect("", version)
    bystander.subscribe("#")
    client.send(packets.publish(version, "a", b"before") + make(version))
    assert client.is_ended_with(reason)
    assert (bystander.payloads(1), bystander.unasked()) == ([b"before"], [])


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        (b"\x01\x01\x01\x01", PROTOCOL_ERROR),
        (b"\x01\x02", PROTOCOL_ERROR),
        (b"\x0b\x01", PROTOCOL_ERROR),
        (b"\x11\0\0\0\0", MALFORMED),
        (b"\x26\0\1a", MALFORMED),
        (b"\x08\0\1#", 0x90),
        (b"\x23\0\0", 0x94),
        (b"\x23\1\1", 0x94),
    ],
)
def test_bad_properties_are_named(node, properties, reason):
    client = node.connect()
    client.send(packet(PUBLISH, sized("a") + packets.counted(properties)))
    [goodbye] = client.read_until_closed()
    assert goodbye.reason == reason
    assert goodbye.properties["ReasonString"]


def test_a_client_that_is_still_sending_can_read_why_it_is_closed(mqtt):
    client = mqtt()
    client.send(b"\x30\xff\xff\xff\x7f" + bytes(20_000_000))
    assert client.is_ended_with(0x95)


def test_silence_ends_a_connection_after_one_and_a_half_periods(node, version):
    client, tireless = node.connect("", version, keep_alive=10), node.connect("", version)
    for _ in range(3):
        node.wait(14.9)
        client.ping()
    node.wait(18)
    assert client.is_ended_with(0x8D)
    assert tireless.unasked() == []


def test_a_subscriber_that_never_reads_holds_up_nobody(mqtt, operator):
    deaf, listener, publisher = mqtt("deaf"), mqtt(), mqtt()
    deaf.subscribe("flood", 0)
    listener.subscribe("news")
    for _ in range(400):
        publisher.send(packets.publish(V5, "flood", bytes(100_000)))
    publisher.publish("news")
    assert listener.payloads(1) == [b"x"]
    path = f"queues/{operator.vhost}/mqtt-subscription-deafqos0"
    assert wait_until(lambda: operator.request("GET", path)[1]["messages_ready"]) > 200
    assert deaf.payloads(400) == [bytes(100_000)] * 400


def test_an_alarm_blocks_publishers_and_wills_but_not_subscribers(node):
    subscriber, publisher = node.connect(), node.connect()
    subscriber.subscribe("#")
    node.broker.flow_control.set_low_on_memory(True)
    node.connect(will=packets.Will("will")).close()
    publisher.send(packets.publish(V5, "a", b"held", 1))
    node.wait(3)
    assert subscriber.unasked() == []
    assert publisher.read().kind == PINGRESP

    node.broker.flow_control.set_low_on_memory(False)

    assert publisher.expect(PUBACK).reason == 0
    assert sorted(subscriber.payloads(2)) == [b"gone", b"held"]
