"""`{client_id}`, `{username}` and `{vhost}` in the topic permissions of MQTT clients."""

import pytest

from leveret.broker.records import TopicPermissionRecord
from tests.protocols.mqtt.packets import V311, Will
from tests.support.operator import PASSWORD, unique

pytestmark = pytest.mark.leveret_only

OWN = r"^d\.{client_id}(\.|$)"
GRANTED, NO_SUBSCRIBER, REFUSED = 1, 0x10, 0x87


def limit_guest(node, write=OWN, read=OWN):
    record = TopicPermissionRecord(0, "guest", "/", "amq.topic", write, read)
    node.broker.put_definition(record)


@pytest.mark.parametrize("name", ["boiler", "v1.2", "a(b", "[a-z]*", "*", "é ü", "\\d", "{vhost}"])
def test_a_device_has_its_own_topics(node, version, name):
    limit_guest(node)
    device = node.connect(name, version)
    assert device.subscribe(f"d/{name}/#") == GRANTED
    device.publish(f"d/{name}/state", b"on")
    assert device.receive().topic == f"d/{name}/state"


@pytest.mark.parametrize(
    ("name", "topic"),
    [
        ("boiler", "d/pump"),
        ("boiler", "d/{client_id}"),
        (".*", "d/pump"),
        ("a|d", "d/pump"),
        ("pump.x", "d/pump/x"),
        ("pump/x", "d/pump/x"),
        ("pump/x", "d/pump.x"),
        ("x" * 1024, "d/pump"),
    ],
    ids=lambda text: text[:16],
)
def test_no_id_reaches_the_topics_of_another(node, name, topic):
    limit_guest(node)
    node.connect("pump")
    device = node.connect(name)
    assert (device.publish(topic), device.subscribe(topic)) == (REFUSED, REFUSED)


@pytest.mark.parametrize("name", ["#", "+", "*", "pump.#", "pump/#"])
def test_an_id_is_no_wildcard_and_keeps_the_rest_of_the_permission(node, name):
    limit_guest(node, read=f"{OWN}|^news$")
    device = node.connect(name)
    for topic_filter in ("d/#", "d/+", "d/+/state", "d/pump/#", "$share/g/d/+"):
        assert device.subscribe(topic_filter) == REFUSED
    assert device.subscribe("news") == GRANTED


def test_an_id_that_makes_the_pattern_too_large_is_allowed_nothing(node):
    limit_guest(node, write="|".join(["^{client_id}$"] * 40))
    assert node.connect("x" * 250).publish("x" * 250) == REFUSED
    assert node.connect("x").publish("x") == NO_SUBSCRIBER


def test_an_assigned_id_counts_and_a_change_reaches_the_connection(node):
    limit_guest(node)
    device = node.connect("")
    name = device.connack.properties["AssignedClientIdentifier"]
    assert device.publish(f"d/{name}") == NO_SUBSCRIBER
    limit_guest(node, write=r"^e\.{client_id}$")
    assert (device.publish(f"d/{name}"), device.publish(f"e/{name}")) == (REFUSED, NO_SUBSCRIBER)


def test_retained_messages_shares_and_resumed_sessions_expand_the_client_id(node):
    limit_guest(node, write=".*")
    node.connect().publish("d/boiler/goal", b"retained", retain=True)
    device = node.connect("boiler", persistent=True)
    assert device.subscribe("$share/g/d/boiler/jobs") == device.subscribe("d/boiler/goal") == 1
    assert device.payloads(1) == [b"retained"]
    node.restart()
    device = node.connect("boiler", persistent=True)
    for topic in ("d/boiler/goal", "d/boiler/jobs"):
        node.connect().publish(topic)
        assert device.receive().topic == topic


@pytest.mark.parametrize("restarts", [False, True])
def test_a_will_may_go_to_its_own_topic_only(node, restarts):
    limit_guest(node, read=".*")
    node.connect("watcher", persistent=True).subscribe("#")
    for name, topic in (("boiler", "d/pump/gone"), ("v1.2", "d/v1.2/gone")):
        will = Will(topic, qos=1, properties={"WillDelayInterval": 5})
        node.connect(name, persistent=True, will=will).close()
    if restarts:
        node.restart()
    node.wait(6)
    watcher = node.connect("watcher", persistent=True)
    assert [message.topic for message in watcher.unasked()] == ["d/v1.2/gone"]


def test_a_user_or_a_vhost_with_dots_has_its_own_topics(mqtt, operator):
    user, vhost = unique("ann.lee@"), unique("eu.")
    operator.put(f"vhosts/{vhost}", {})
    operator.put(f"users/{user}", {"password": PASSWORD, "tags": ""})
    operator.put(f"permissions/{vhost}/{user}", {"configure": ".*", "write": ".*", "read": ".*"})
    own = r"^{vhost}\.{username}\."
    rights = {"exchange": "amq.topic", "write": own, "read": own}
    operator.put(f"topic-permissions/{vhost}/{user}", rights)
    operator.vhost, usual = vhost, operator.vhost
    device, operator.vhost = mqtt("", V311, user), usual
    assert device.subscribe(f"{vhost}/{user.replace('.', 'x')}/#") == 0x80
    assert device.subscribe(f"{vhost}/{user}/#") == GRANTED
    device.publish(f"{vhost}/{user}/state", b"on")
    assert device.payloads(1) == [b"on"]
