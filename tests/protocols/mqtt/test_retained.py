"""Retained messages: their order, options, expiry and memory limit."""

import pytest

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import (
    NO_RETAINED,
    RETAIN_AS_PUBLISHED,
    RETAINED_IF_NEW,
    SUBACK,
    V5,
    V311,
)

pytestmark = pytest.mark.leveret_only


def retained_under(node, topic_filter):
    client = node.connect()
    client.subscribe(topic_filter, 0)
    return {message.topic: message.payload for message in client.unasked()}


def test_the_last_message_follows_the_suback_and_precedes_later_ones(mqtt, version):
    publisher, subscriber = mqtt("", version), mqtt("s", version, persistent=True)
    publisher.publish("t", b"old", retain=True)
    publisher.publish("t", b"last", 2, retain=True)
    publisher.publish("t", b"passing")
    subscriber.send(packets.subscribe(version, {"t": 1}))
    assert subscriber.read().kind == SUBACK
    publisher.publish("t", b"live", retain=True)
    seen = [(packet.payload, packet.retain, packet.qos) for packet in subscriber.unasked()]
    assert seen == [(b"last", True, 1), (b"live", False, 1)]


def test_an_empty_message_is_delivered_and_removes_the_retained_one(node):
    client = node.connect()
    client.subscribe("a")
    for topic, payload in [("a", b"1"), ("a/b", b"2"), ("a", b""), ("a/c", b"")]:
        client.publish(topic, payload, retain=True)
    assert client.payloads(2) == [b"1", b""]
    node.restart()
    assert retained_under(node, "#") == {"a/b": b"2"}
    node.connect().publish("a/b", b"", retain=True)
    assert node.state.retained_budget.used == 0


def test_the_options_say_when_retained_messages_are_sent_and_whether_the_flag_stays(mqtt):
    client = mqtt()
    client.publish("t", retain=True, ContentType="text/plain")
    for options, count in [(RETAINED_IF_NEW, 1), (RETAINED_IF_NEW, 0), (0, 1), (NO_RETAINED, 0)]:
        client.subscribe("t", options | RETAIN_AS_PUBLISHED, SubscriptionIdentifier=3)
        properties = [message.properties for message in client.unasked()]
        assert properties == [{"ContentType": "text/plain", "SubscriptionIdentifier": [3]}] * count
    client.publish("t", retain=True)
    client.publish("t")
    assert [message.retain for message in client.unasked()] == [True, False]


def test_retained_messages_expire_also_across_a_restart(node):
    node.connect().publish("t", retain=True, MessageExpiryInterval=60)
    node.restart(45_000)
    client = node.connect()
    client.subscribe("t")
    assert client.receive().properties == {"MessageExpiryInterval": 15}
    node.wait(15)
    assert (retained_under(node, "t"), node.state.retained_budget.used) == ({}, 0)


def test_past_the_limit_new_topics_are_refused_and_old_topics_can_change(new_node):
    node = new_node(retained_bytes=10_000)
    client, old = node.connect(), node.connect("", V311)
    reasons = [client.publish(f"t/{n}", bytes(2000), retain=True) for n in range(4)]
    assert reasons == [0, 0, 0, 0x97]
    old.send(packets.publish(V311, "t/4", bytes(2000), 1, retain=True))
    assert old.read_until_closed() == []
    assert client.publish("t/0", b"!" * 2000, retain=True) == 0
    client.publish("t/1", b"", retain=True)
    assert client.publish("t/3", bytes(2000), retain=True) == 0
    assert sorted(retained_under(node, "t/+")) == ["t/0", "t/2", "t/3"]


def test_past_the_limit_a_qos_0_message_is_delivered_and_leaves_no_stale_value(new_node):
    node = new_node(retained_bytes=2000)
    client = node.connect()
    client.subscribe("t")
    for payload in (b"stale", bytes(2000)):
        client.publish("t", payload, 0, retain=True)
    assert client.payloads(2) == [b"stale", bytes(2000)]
    assert retained_under(node, "t") == {}
    assert node.broker.discards.by_cause == {"not_retained": 1}


def test_a_retained_message_of_more_than_a_mebibyte_is_refused(mqtt):
    client = mqtt()
    assert client.publish("t", bytes(1 << 20), retain=True) == 0
    assert client.publish("t", bytes(1 + (1 << 20)), retain=True) == 0x97
    client.subscribe("t")
    assert client.payloads(1) == [bytes(1 << 20)]


def test_many_retained_messages_are_sent_over_several_turns(node):
    topics = [f"fleet/{number}" for number in range(3000)]
    client = node.connect("s")
    client.send(b"".join(packets.publish(V5, topic, b"x", retain=True) for topic in topics))

    client.socket.link.connection.feed(packets.subscribe(V5, {"fleet/+": 0}))

    assert node.queues["mqtt-subscription-sqos0"].counts.publish < len(topics) // 2
    node.host.settle()
    assert [message.topic for message in client.unasked()[1:]] == topics


def test_subscribing_again_and_again_without_reading_is_stopped(new_node):
    client = new_node(retained_bytes=10_000).connect(ReceiveMaximum=1)
    client.publish("t", bytes(5000), retain=True)
    client.send(packets.subscribe(V5, {"t": 1}) * 20)
    assert client.read_until_closed()[-1].reason == 0x97


def test_retained_messages_are_deleted_with_their_virtual_host(node):
    node.connect("s", persistent=True).publish("t", retain=True)
    node.broker.delete_definition(node.broker.vhosts["/"].record)
    node.wait(2)
    assert node.state.retained_budget.used == node.state.session_budget.used == 0
