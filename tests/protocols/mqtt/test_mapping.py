"""What AMQP clients see of MQTT messages, and the reverse."""

from contextlib import closing

import pytest

from leveret.message.amqp10 import codes
from tests.protocols.amqp10.raw import RawClient, queue_address
from tests.protocols.mqtt.packets import V311
from tests.support.messaging import get, publish

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    ("topic", "key"),
    [("a/b", "a.b"), ("/a//", ".a.."), ("a*b/%", "a*b.%"), ("v1.0/*", "v1/0.+"), ("é", "é")],
)
def test_topics_are_routing_keys(mqtt, amqp, tap, topic, key):
    queue, client = tap(), mqtt()
    client.publish(topic)
    assert get(amqp, queue).method.routing_key == key
    client.subscribe(topic)
    publish(amqp, key, b"", exchange="amq.topic")
    assert client.receive().topic == topic


@pytest.mark.parametrize(
    ("key", "topic"), [("", "%"), ("a.#", "a/%23"), ("+49.\n", "%2B49/%0A"), (b"\xff", "%FF")]
)
def test_any_key_gives_a_valid_topic(mqtt, amqp, key, topic):
    client = mqtt()
    client.subscribe("#")
    publish(amqp, key, b"", exchange="amq.topic")
    assert client.receive().topic == topic


@pytest.mark.parametrize(("qos", "mode"), [(0, 1), (1, 2), (2, 2)])
def test_qos_is_the_delivery_mode_and_a_header(mqtt, amqp, tap, qos, mode):
    queue = tap()
    mqtt("", V311).publish("t", qos=qos)
    message = get(amqp, queue)
    assert message.properties.delivery_mode == mode
    assert message.headers == {"x-mqtt-publish-qos": qos, "x-mqtt-dup": False}


def test_properties_reach_amqp(mqtt, amqp, tap):
    queue = tap()
    mqtt().publish(
        "t",
        ContentType="text/plain",
        CorrelationData=b"42",
        MessageExpiryInterval=60,
        ResponseTopic="replies/me",
        UserProperty=[("shop", "north")],
    )
    message = get(amqp, queue)
    got = message.properties
    assert (got.content_type, got.correlation_id, got.expiration) == ("text/plain", "42", "60000")
    assert (message.headers["x-reply-to-topic"], message.headers["shop"]) == ("replies.me", "north")


def test_properties_reach_mqtt(mqtt, amqp):
    client = mqtt()
    client.subscribe("t", 2)
    headers = {"s": "text", "n": -7, "b": True, "v": None, "table": {}, "x-reply-to-topic": "a.b"}
    properties = {"content_type": "a/b", "correlation_id": "42", "expiration": "9999000"}
    publish(amqp, "t", b"", exchange="amq.topic", headers=headers, **properties)
    message = client.receive()
    assert 9900 < message.properties.pop("MessageExpiryInterval") <= 9999
    assert message.qos == 2
    assert message.properties == {
        "ContentType": "a/b",
        "CorrelationData": b"42",
        "ResponseTopic": "a/b",
        "UserProperty": [("s", "text"), ("n", "-7"), ("b", "true"), ("v", "")],
    }


@pytest.mark.parametrize(
    "properties",
    [
        {"UserProperty": [("z", "1"), ("a", "2"), ("z", "3")], "PayloadFormatIndicator": 1},
        {"UserProperty": [("CC", "elsewhere"), ("x-mqtt-retained-for", "5"), ("n" * 300, "")]},
        {"CorrelationData": b"\0\xff" * 500, "ResponseTopic": "a.b/*/" * 100},
        {"ContentType": "é" * 200, "PayloadFormatIndicator": 0, "CorrelationData": b""},
    ],
)
def test_properties_that_amqp_cannot_hold_still_reach_mqtt_unchanged(mqtt, properties):
    client = mqtt()
    client.subscribe("t")
    client.publish("t", **properties)
    message = client.receive()
    assert (message.properties, message.retain) == (properties, False)


def test_forged_headers_do_not_break_a_subscriber(mqtt, amqp):
    client = mqtt()
    client.subscribe("t")
    headers = {"x-mqtt-publish-qos": 9, "x-mqtt-properties": b"\x23\0\1", "nul": "\0"}
    publish(amqp, "t", b"", exchange="amq.topic", headers=headers, content_type=b"\xff")
    message = client.receive()
    assert (message.qos, message.properties) == (1, {})


def test_text_and_a_response_topic_pass_to_amqp_1_0_and_back(broker, operator, mqtt, tap):
    queue, client = tap("request"), mqtt()
    client.subscribe("reply")
    sent = {"PayloadFormatIndicator": 1, "ResponseTopic": "a/b", "CorrelationData": b"\xff"}
    client.publish("request", "é".encode(), **sent)
    with closing(RawClient(broker.url + operator.vhost)) as other:
        other.open().begin().receiver(queue_address(queue), 1)
        request = other.receive()
        assert request.section(codes.AMQP_VALUE) == "é"
        assert request.section(codes.PROPERTIES)[4:] == ["/exchanges/amq.topic/a.b", b"\xff"]
        other.publish(other.sender("/exchanges/amq.topic/reply"), request.payload)
    reply = client.receive()
    assert reply.payload == "é".encode()
    assert reply.properties == sent
