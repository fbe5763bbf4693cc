"""Publishing, subscribing and flow control at each QoS."""

import pytest

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, V5, V311
from tests.support.messaging import depth, get, numbered, publish

pytestmark = pytest.mark.leveret_only

REJECTS = {"x-max-length": 1, "x-overflow": "reject-publish"}


@pytest.mark.parametrize("granted", [0, 1, 2])
def test_delivery_is_in_order_at_the_lower_qos(mqtt, version, granted):
    subscriber, publisher = mqtt("", version), mqtt("", version)
    assert subscriber.subscribe("t", granted) == granted
    levels = [2, 0, 1] * 5
    for payload, qos in zip(numbered(15), levels, strict=True):
        publisher.publish("t", payload, qos)
    messages = [subscriber.receive() for _ in levels]
    assert [message.payload for message in messages] == numbered(15)
    assert [message.qos for message in messages] == [min(qos, granted) for qos in levels]
    assert not any(message.dup or message.retain for message in messages)


TOPICS = ["a", "a/b", "a/b/c", "a/", "/a", "/", "a.b", "a.b/c", "a/*", "*", "a*", "$a/b", "é/%2E"]
MATCHES = {
    "#": [topic for topic in TOPICS if topic != "$a/b"],
    "+": ["a", "a.b", "*", "a*"],
    "a/#": ["a", "a/b", "a/b/c", "a/", "a/*"],
    "a/+": ["a/b", "a/", "a/*"],
    "+/b": ["a/b"],
    "/+": ["/a", "/"],
    "+/+/c": ["a/b/c"],
    "a.b/#": ["a.b", "a.b/c"],
    "a/*": ["a/*"],
    "*": ["*"],
    "$a/+": ["$a/b"],
    "é/%2E": ["é/%2E"],
}


@pytest.mark.parametrize("topic_filter", MATCHES)
def test_a_filter_finds_the_same_live_and_retained(node, topic_filter):
    early, late, publisher = node.connect(), node.connect(), node.connect()
    early.subscribe(topic_filter)
    for topic in TOPICS:
        publisher.publish(topic, retain=True)
    late.subscribe(topic_filter)
    assert [message.topic for message in early.unasked()] == MATCHES[topic_filter]
    assert sorted(message.topic for message in late.unasked()) == sorted(MATCHES[topic_filter])


@pytest.mark.parametrize("topic_filter", ["", "a/#/b", "a#", "a+/b", "$share/g", "$share/+/a"])
def test_an_invalid_filter_is_refused(node, topic_filter):
    assert node.connect().subscribe(topic_filter) == 0x8F
    old = node.connect("", V311)
    old.send(packets.subscribe(V311, {topic_filter: 0}))
    assert old.read_until_closed() == []


def test_topics_and_filters_may_be_as_long_as_a_routing_key(mqtt, version):
    client, longest = mqtt("", version), "./" * 127 + "*"
    assert client.subscribe(longest + "x") >= 0x80
    client.subscribe(longest)
    client.publish(longest)
    assert client.receive().topic == longest
    assert mqtt().publish(longest + "x") == 0x90


def test_overlapping_subscriptions_give_the_highest_qos_and_every_identifier(mqtt):
    client = mqtt()
    client.subscribe("a/+", 1, SubscriptionIdentifier=7)
    client.subscribe("a/#", 2, SubscriptionIdentifier=268_435_455)
    client.subscribe("b", 1)
    client.publish("a/b", qos=2)
    client.publish("b", qos=2)
    both, plain = client.receive(), client.receive()
    assert (both.qos, sorted(both.properties["SubscriptionIdentifier"])) == (2, [7, 268_435_455])
    assert (plain.qos, plain.properties, client.unasked()) == (1, {}, [])


def test_a_subscription_is_replaced_and_removed(mqtt):
    client = mqtt()
    for qos in (0, 2, 2, 1, 0):
        client.subscribe("t", qos)
        client.publish("t", qos=2)
        assert (client.receive().qos, client.unasked()) == (qos, [])
    assert client.unsubscribe("t", "t") == [0, 0x11]
    assert (client.publish("t"), client.unasked()) == (0x10, [])


def test_a_repeated_qos_2_publish_is_delivered_once(mqtt, tap, amqp, version):
    queue, client = tap(), mqtt("", version)
    for payload in (b"first", b"second"):
        for dup in (False, True):
            client.send(packets.publish(version, "t", payload, 2, 9, dup=dup))
            assert client.expect(PUBREC).packet_id == 9
        client.send(packets.ack(PUBREL, 9) * 2)
        reasons = [client.expect(PUBCOMP).reason for _ in range(2)]
        assert reasons == [0, 0x92 if version == V5 else 0]
    assert depth(amqp, queue) == 2


def test_a_full_queue_is_never_acknowledged(mqtt, tap, amqp):
    full, roomy, client, old = tap("t", REJECTS), tap("t"), mqtt(), mqtt("", V311)
    old.send(b"".join(packets.publish(V311, "t", b"", 1, number) for number in (1, 2)))
    assert [(packet.kind, packet.packet_id) for packet in old.read_until_closed()] == [(PUBACK, 1)]
    assert client.publish("t") == 0x97
    assert depth(amqp, roomy) == 3

    assert client.publish("t", qos=2) == 0x97
    assert depth(amqp, roomy) == 3, "a second attempt would deliver it twice"
    amqp.queue_purge(full)
    assert client.publish("t", qos=2) == 0


@pytest.mark.parametrize("size", [0, 127, 16_384, 131_072, 3_000_000])
def test_payloads_of_every_size_pass(mqtt, tap, amqp, version, size):
    queue, client, payload = tap(), mqtt("", version), (bytes(range(251)) * size)[:size]
    client.subscribe("t", 2)
    client.publish("t", payload, 2)
    publish(amqp, "t", get(amqp, queue).body, exchange="amq.topic")
    assert client.payloads(2) == [payload] * 2


def test_receive_maximum_counts_until_pubcomp_and_ignores_qos_0(mqtt):
    subscriber, publisher = mqtt(ReceiveMaximum=2), mqtt()
    subscriber.subscribe("t", 2)
    subscriber.subscribe("free", 0)
    for payload in numbered(3):
        publisher.publish("t", payload, 2)
    first, _ = subscriber.unasked()
    subscriber.send(packets.ack(PUBREC, first.packet_id))
    subscriber.expect(PUBREL)
    publisher.publish("free")
    assert [message.topic for message in subscriber.unasked()] == ["free"]
    subscriber.send(packets.ack(PUBCOMP, first.packet_id))
    assert subscriber.payloads(1) == [b"2"]


def test_a_client_must_keep_to_the_brokers_receive_maximum(node):
    client = node.connect()
    allowed = client.connack.properties["ReceiveMaximum"]
    client.send(b"".join(packets.publish(V5, "t", b"", 2, 1 + n) for n in range(allowed + 1)))
    *answers, goodbye = client.read_until_closed()
    assert (len(answers), goodbye.reason) == (allowed, 0x93)


def test_an_id_in_flight_is_not_given_out_again(node):
    subscriber, publisher = node.connect("", V311), node.connect("", V311)
    subscriber.subscribe("t")
    publisher.publish("t")
    stuck = subscriber.expect(PUBLISH)
    publisher.send(packets.publish(V311, "t", b"", 0) * 32_767)
    subscriber.socket.link.output.clear()
    publisher.publish("t")
    assert subscriber.receive().packet_id != stuck.packet_id


def test_a_message_too_large_for_its_subscriber_is_counted_and_skipped(node):
    client = node.connect("small", MaximumPacketSize=100, TopicAliasMaximum=5)
    client.subscribe("t")
    for size in (93, 92):
        client.publish("t", bytes(size))
    assert client.payloads(1) == [bytes(92)]
    discarded = node.queues["mqtt-subscription-smallqos1"].discarded_by_cause()
    assert discarded == {"too_large_for_client": 1}


@pytest.mark.parametrize(("qos", "answer"), [(1, PUBACK), (2, PUBREC)])
def test_a_message_that_its_subscriber_refuses_is_dead_lettered(mqtt, operator, amqp, qos, answer):
    amqp.queue_declare("dead")
    definition = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    operator.set_policy(definition, pattern="^mqtt-")
    client = mqtt(ReceiveMaximum=1)
    client.subscribe("t", qos)
    for payload in (b"bad", b"good"):
        client.publish("t", payload, qos)
    client.send(packets.ack(answer, client.expect(PUBLISH).packet_id, 0x99))
    assert (client.payloads(1), get(amqp, "dead").body) == ([b"good"], b"bad")


def test_topic_aliases_work_both_ways(mqtt):
    subscriber, publisher = mqtt(TopicAliasMaximum=1), mqtt()
    subscriber.subscribe("#")
    for topic, alias in [("a", 5), ("b", 6), ("", 5), ("", 6), ("a", 6), ("", 6)]:
        publisher.publish(topic, TopicAlias=alias)
    seen = [(packet.topic, packet.properties.get("TopicAlias")) for packet in subscriber.unasked()]
    assert seen == [("a", 1), ("b", None), ("", 1), ("b", None), ("", 1), ("", 1)]


def test_no_local_skips_only_the_clients_own_messages(mqtt):
    client, other = mqtt(), mqtt()
    client.publish("t", b"own, retained", retain=True)
    client.subscribe("t", 1 | packets.NO_LOCAL)
    client.publish("t", b"own")
    other.publish("t", b"other's")
    client.subscribe("+", 1 | packets.NO_RETAINED)
    client.publish("t", b"own again")
    assert [message.payload for message in client.unasked()] == [b"other's", b"own again"]


def test_a_user_property_can_delay_a_message(node):
    client = node.connect()
    client.subscribe("t")
    client.publish("t", UserProperty=[("x-deliver-after", "5000")])
    node.wait(4)
    assert client.unasked() == []
    node.wait(2)
    assert len(client.unasked()) == 1


def test_the_time_that_remains_is_forwarded(node):
    subscriber, publisher = node.connect("s", persistent=True), node.connect()
    subscriber.subscribe("t")
    subscriber.disconnect()
    publisher.publish("t", b"short", MessageExpiryInterval=5)
    publisher.publish("t", b"long", MessageExpiryInterval=60)
    node.restart(20_000)
    message = node.connect("s", persistent=True).receive()
    assert (message.payload, message.properties) == (b"long", {"MessageExpiryInterval": 40})
