"""Persistent sessions and shared subscriptions."""

import gc

import pytest

from leveret.protocols.mqtt.connection import MqttConnection
from leveret.protocols.mqtt.sink import MqttSink
from leveret.protocols.mqtt.state.session import MqttSession
from leveret.protocols.mqtt.state.wills import Will as StoredWill
from leveret.protocols.mqtt.subscription_queue import SubscriptionQueue
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBCOMP, PUBLISH, PUBREC, PUBREL, V311, Will
from tests.support.messaging import numbered, publish

pytestmark = pytest.mark.leveret_only


def test_a_persistent_session_keeps_subscriptions_and_messages(mqtt, version):
    client = mqtt("s", version, persistent=True)
    assert not client.connack.session_present
    client.subscribe("t", 2)
    client.disconnect()
    publisher = mqtt()
    for qos in (0, 1, 2):
        publisher.publish("t", b"%d" % qos, qos)
    client = mqtt("s", version, persistent=True)
    assert client.connack.session_present
    assert [client.receive().qos for _ in range(3)] == [0, 1, 2]

    assert not mqtt("s", version).connack.session_present
    assert publisher.publish("t") == 0x10


@pytest.mark.parametrize("policy", [{"max-length": 10}, {"delayed-retry-min": 600_000}])
def test_what_was_in_flight_is_sent_again_with_its_id(mqtt, operator, version, policy):
    operator.set_policy(policy)
    client, publisher = mqtt("s", version, persistent=True), mqtt()
    client.subscribe("t", 2)
    for payload, qos in zip(numbered(4), (2, 2, 1, 2), strict=True):
        publisher.publish("t", payload, qos)
    sent = [client.expect(PUBLISH) for _ in range(4)]
    for message in sent[:2]:
        client.send(packets.ack(PUBREC, message.packet_id))
        client.expect(PUBREL)

    successor = mqtt("s", version, persistent=True)

    assert client.is_ended_with(0x8E)
    again = [successor.read() for _ in sent]
    assert [packet.packet_id for packet in again] == [packet.packet_id for packet in sent]
    assert [(packet.kind, packet.payload, packet.dup) for packet in again] == [
        (PUBREL, b"", False),
        (PUBREL, b"", False),
        (PUBLISH, b"2", True),
        (PUBLISH, b"3", True),
    ]


@pytest.mark.parametrize("others", [0, 1])
def test_the_id_of_a_qos_2_message_that_was_purged_in_flight_is_released(node, others):
    client = node.connect("s", persistent=True)
    client.subscribe("t", 2)
    client.publish("t", qos=2)
    sent = client.expect(PUBLISH)
    client.close()
    node.queues["mqtt-subscription-sqos1"].backend.purge_now()
    for _ in range(others):
        node.connect().publish("t", b"next", 2)
    client = node.connect("s", persistent=True)
    assert client.expect(PUBREL).packet_id == sent.packet_id
    client.send(packets.ack(PUBCOMP, sent.packet_id))
    assert (client.payloads(others), client.unasked()) == ([b"next"] * others, [])


def test_a_session_expires_also_while_the_broker_is_down(node):
    for name, seconds in (("short", 10), ("long", 100), ("ended", 100)):
        client = node.connect(name, persistent=True, SessionExpiryInterval=seconds)
        client.subscribe("t")
        client.disconnect(**{"SessionExpiryInterval": 0} if name == "ended" else {})
    node.connect("old", V311, persistent=True).subscribe("t")
    node.restart(50_000)
    assert set(node.queues) == {"mqtt-subscription-longqos1", "mqtt-subscription-oldqos1"}
    node.wait(51)
    assert set(node.queues) == {"mqtt-subscription-oldqos1"}
    assert not node.connect("long", persistent=True).connack.session_present


def test_a_session_does_not_expire_while_it_is_connected(node):
    node.connect("s", persistent=True, SessionExpiryInterval=5).close()
    node.wait(4)
    client = node.connect("s", persistent=True, SessionExpiryInterval=5)
    node.wait(10)
    client.close()
    assert node.connect("s", persistent=True).connack.session_present


def test_disconnect_cannot_make_a_session_persistent(node):
    [goodbye] = node.connect("s").disconnect(SessionExpiryInterval=5)
    assert goodbye.reason == 0x82


def test_the_operator_can_bound_expiry_and_memory(new_node):
    node = new_node(expiry_seconds_max=60, session_bytes=5000)
    new, old = node.connect("a", persistent=True), node.connect("b", V311, persistent=True)
    assert new.connack.properties["SessionExpiryInterval"] == 60
    assert node.connect("c", persistent=True).connack.reason == 0x97
    assert node.connect("c", V311, persistent=True).connack.reason == 3
    passing = node.connect("c", will=Will("w"))
    assert passing.publish("t", qos=2) == 0x10
    passing.close()
    new.close()
    old.close()
    node.wait(61)
    assert node.state.session_budget.used == 0


def test_a_session_that_ends_is_freed_without_the_cycle_collector(node):
    client = node.connect("s", persistent=True, will=Will("t"), keep_alive=5)
    client.subscribe("t", 2)
    client.subscribe("$share/g/t")
    client.publish("t", qos=2)
    gc.collect()
    gc.disable()
    try:
        client.disconnect(4, SessionExpiryInterval=0)
        client.close()
        del client.socket.link.connection
        node.wait(5)
        kinds = {MqttConnection, MqttSink, MqttSession, SubscriptionQueue, StoredWill}
        before = [kind for kind in map(type, gc.get_objects()) if kind in kinds]
        gc.collect()
        assert before == [kind for kind in map(type, gc.get_objects()) if kind in kinds]
    finally:
        gc.enable()


def test_deleting_its_queue_ends_a_session(mqtt, amqp):
    client = mqtt("s", persistent=True)
    client.subscribe("t")
    amqp.queue_delete("mqtt-subscription-sqos1")
    assert client.is_ended_with(0x98)
    assert not mqtt("s", persistent=True).connack.session_present


def test_a_queue_imported_from_rabbitmq_becomes_the_session(mqtt, amqp):
    name = "mqtt-subscription-sqos1"
    amqp.queue_declare(name, durable=True, arguments={"x-expires": 86_400_000})
    amqp.queue_bind(name, "amq.topic", "a.*")
    publish(amqp, "a.b", b"moved", exchange="amq.topic")
    client = mqtt("s", V311, persistent=True)
    assert (client.connack.session_present, client.payloads(1)) == (True, [b"moved"])
    client.unsubscribe("a/+")
    assert mqtt().publish("a/b") == 0x10


def test_a_sessions_queues_are_classic_whatever_the_default_type(mqtt, operator):
    operator.put(f"vhosts/{operator.vhost}", {"default_queue_type": "quorum"})
    client = mqtt("s", persistent=True)
    assert (client.subscribe("a", 0), client.subscribe("b", 1)) == (0, 1)
    queues = operator.request("GET", f"queues/{operator.vhost}")[1]
    assert [queue["type"] for queue in queues] == ["classic", "classic"]


def test_an_imported_subscription_keeps_its_options(mqtt, amqp):
    name, options = "mqtt-subscription-sqos1", {"id": 3, "no-local": True, "qos": 1}
    amqp.queue_declare(name, durable=True)
    amqp.queue_bind(name, "amq.topic", "a", {"x-mqtt-subscription-opts": options})
    client = mqtt("s", persistent=True)
    client.publish("a", b"own")
    mqtt().publish("a", b"other")
    message = client.receive()
    assert (message.payload, message.properties) == (b"other", {"SubscriptionIdentifier": [3]})


def test_a_session_does_not_expire_while_its_node_refuses_clients(node):
    client = node.connect("s", persistent=True, SessionExpiryInterval=10)
    client.subscribe("t")
    client.close()
    node.connect().publish("t", b"kept")
    node.broker.pause_reason = "it is cut off"
    node.wait(25)
    node.broker.pause_reason = None
    assert node.connect("s", persistent=True).payloads(1) == [b"kept"]


def test_a_shared_subscription_gives_each_message_to_one_member(mqtt):
    members, other_group, publisher = [mqtt(), mqtt("", V311)], mqtt(), mqtt()
    publisher.publish("jobs/old", retain=True)
    assert [member.subscribe("$share/g/jobs/+", 2) for member in members] == [1, 1]
    other_group.subscribe("$share/h/#", 0, SubscriptionIdentifier=4)
    publisher.publish("$hidden")
    for payload in numbered(10):
        publisher.publish("jobs/new", payload)
    halves = [member.payloads(5) for member in members]
    assert sorted(halves[0] + halves[1]) == numbered(10)
    seen = [(packet.payload, packet.qos, packet.properties) for packet in other_group.unasked()]
    assert seen == [(payload, 0, {"SubscriptionIdentifier": [4]}) for payload in numbered(10)]


def test_a_shared_subscription_lasts_as_long_as_any_members_session(node):
    persistent, passing = node.connect("l", persistent=True), node.connect()
    for member in (persistent, passing):
        member.subscribe("$share/g/t")
    persistent.close()
    passing.publish("t", b"never acknowledged")
    passing.expect(PUBLISH)
    passing.close()
    node.restart()
    persistent = node.connect("l", persistent=True)
    assert persistent.payloads(1) == [b"never acknowledged"]
    assert persistent.unsubscribe("$share/g/t") == [0]
    assert not node.queues
