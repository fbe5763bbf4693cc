"""Logins, permissions and connection limits."""

import pytest

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Paho, port_of
from tests.protocols.mqtt.packets import PUBACK, V5, V311, Will
from tests.server.network.test_tls import Authority, serving
from tests.support.operator import Operator

pytestmark = pytest.mark.leveret_only


def limit_topics(operator, user, write=".*", read=".*"):
    rights = {"exchange": "amq.topic", "write": write, "read": read}
    operator.put(f"topic-permissions/{operator.vhost}/{user}", rights)


def test_a_client_without_credentials_is_guest_and_only_on_loopback(node, version):
    assert node.connect("", version).connack.reason == 0
    assert [client.user.name for client in node.broker.clients] == ["guest"]
    refused = 0x86 if version == V5 else 4
    assert node.connect("", version, is_loopback=False).connack.reason == refused
    assert node.connect("", version, user="guest").connack.reason == refused
    assert node.connect("", version, user="guest", password="wrong").connack.reason == refused
    elsewhere = node.connect("", version, user="nowhere:guest", password="guest")
    assert elsewhere.connack.reason == (0x87 if version == V5 else 5)


def test_the_connection_limit_is_enforced_but_allows_a_takeover(mqtt, operator):
    operator.put(f"vhost-limits/{operator.vhost}/max-connections", {"value": 1})
    assert [mqtt(name).connack.reason for name in ("a", "b", "a")] == [0, 0x97, 0]


def test_publishing_needs_permission_for_the_topic(mqtt, operator):
    user, watcher = operator.add_user(), mqtt()
    limit_topics(operator, user, write=r"^{username}\.")
    watcher.subscribe("#", 1)
    client, old = mqtt(user=user, will=Will("other/will")), mqtt("", V311, user)
    assert client.publish("other/a", retain=True) == client.publish("other/a", qos=2) == 0x87
    old.send(packets.publish(V311, "other/a", b"", 1))
    assert old.read_until_closed() == []
    client.publish(f"{user}/a")
    client.send(packets.publish(V5, "other/a", b""))
    assert client.is_ended_with(0x87)
    watcher.subscribe("other/#")
    assert [message.topic for message in watcher.unasked()] == [f"{user}/a"]


@pytest.mark.parametrize(
    ("options", "is_told"),
    [({}, True), ({"RequestProblemInformation": 0}, False), ({"MaximumPacketSize": 30}, False)],
)
def test_a_refusal_is_explained_to_a_client_that_takes_it(mqtt, operator, options, is_told):
    client = mqtt(user=operator.add_user(write="^$"), **options)
    client.send(packets.publish(V5, "t", b"", 1))
    answer = client.expect(PUBACK)
    assert answer.reason == 0x87
    assert ("amq.topic" in answer.properties.get("ReasonString", "")) == is_told


@pytest.mark.parametrize(
    "rights", [{"configure": "^$"}, {"write": "^amq"}, {"read": "^amq"}, {"read": "^mqtt"}]
)
def test_subscribing_needs_permissions_for_its_queue_and_the_exchange(mqtt, operator, rights):
    user = operator.add_user(**rights)
    assert mqtt(user=user).subscribe("t") == mqtt(user=user).subscribe("$share/g/t") == 0x87
    assert mqtt("", V311, user).subscribe("t") == 0x80
    assert operator.request("GET", f"queues/{operator.vhost}")[1] == []


def test_reading_is_checked_for_filters_retained_messages_and_resumed_sessions(mqtt, operator):
    user, publisher = operator.add_user(), mqtt()
    limit_topics(operator, user, read=r"^a\.(?!secret)")
    for topic in ("a/open", "a/secret"):
        publisher.publish(topic, retain=True)
    client = mqtt("s", user=user, persistent=True)
    assert (client.subscribe("#"), client.subscribe("a/+", 0)) == (0x87, 0)
    assert [message.topic for message in client.unasked()] == ["a/open"]
    limit_topics(operator, user, read="^b")
    mqtt("s", user=user, persistent=True)
    assert publisher.publish("a/open") == 0x10


def test_a_user_cannot_take_anothers_session(mqtt, operator):
    owner, stranger = operator.add_user(), operator.add_user()
    client = mqtt("s", user=owner, persistent=True)
    assert mqtt("s", user=stranger).connack.reason == 0x87
    client.subscribe("t")
    client.disconnect()
    mqtt().publish("t", b"private")
    assert mqtt("s", user=stranger, persistent=True).connack.reason == 0x87

    operator.delete(f"users/{owner}")

    heir = mqtt("s", user=stranger, persistent=True)
    assert (heir.connack.reason, heir.connack.session_present, heir.unasked()) == (0, False, [])


def test_a_certificate_logs_in_over_tls_and_secure_websocket(tmp_path):
    authority = Authority(tmp_path).install()
    settings = {"mqtts_port": 0, "web_mqtts_port": 0, "tls_login_from": "common_name"}
    with serving(tmp_path, authority, **settings) as broker, Operator(broker) as operator:
        login = {"tls": authority.context("till"), "user": f"{operator.vhost}:"}
        operator.add_user(name="till")
        with (
            Paho(port_of(broker, "mqtts"), **login) as subscriber,
            Paho(port_of(broker, "wss"), transport="websockets", **login) as publisher,
        ):
            subscriber.subscribe("t", 1)
            publisher.publish("t", b"sealed")
            assert subscriber.receive(1)[0].payload == b"sealed"
            listed = operator.request("GET", "connections")[1]
            assert {(connection["user"], connection["ssl"]) for connection in listed} == {
                ("till", True)
            }
        with Paho(port_of(broker, "mqtts"), tls=authority.context("stranger")) as stranger:
            assert stranger.result == "Bad user name or password"


def test_an_imported_session_goes_only_to_a_user_who_may_read_its_topics(mqtt, operator, amqp):
    amqp.queue_declare("mqtt-subscription-sqos1", durable=True)
    amqp.queue_bind("mqtt-subscription-sqos1", "amq.topic", "private")
    owner, stranger = operator.add_user(), operator.add_user()
    limit_topics(operator, stranger, read="^public")
    mqtt().publish("private", b"first")
    assert mqtt("s", user=stranger, persistent=True).connack.reason == 0x87
    mqtt().publish("private", b"second")
    assert mqtt("s", user=owner, persistent=True).payloads(2) == [b"first", b"second"]
