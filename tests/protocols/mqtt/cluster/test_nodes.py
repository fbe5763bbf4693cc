"""Clients that come and go through different nodes. Sessions that begin on the third stay there."""

from contextlib import ExitStack, closing

import pytest

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Paho, Raw, dial, port_of
from tests.protocols.mqtt.packets import (
    DISCONNECT,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    V5,
    V311,
    Will,
)
from tests.support.messaging import numbered, queue_exists
from tests.support.operator import unique
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    running = Cluster(folder, size=2, mqtt_port=0, web_mqtt_port=0)
    running.add(plugin_mqtt_replicate_sessions="false")
    with running:
        policy = {"pattern": "", "definition": {"queue-leader-locator": "balanced"}}
        Api(running.nodes[0].http_url).put("policies/%2F/spread", **policy)
        yield running


@pytest.fixture
def socket_to(cluster):
    with ExitStack() as stack:
        yield lambda index, version=V5: stack.enter_context(
            closing(Raw(dial(cluster.nodes[index]), version))
        )


@pytest.fixture
def at(socket_to):
    """Provide a function that connects to a node by index."""
    return lambda index, name="", version=V5, **options: socket_to(index, version).connect(
        name, **options
    )


@pytest.fixture
def topic():
    return unique("topic")


def exists(node, queue):
    with node.connect() as connection:
        return queue_exists(connection, queue)


def retained_at(client, topic):
    client.subscribe(f"{topic}/#", 0)
    return {packet.topic.rpartition("/")[2]: packet.payload for packet in client.unasked()}


@pytest.mark.parametrize("persistent", [False, True])
def test_messages_cross_nodes_at_every_qos(at, topic, persistent):
    subscriber, publisher = (
        at(0, topic, persistent=persistent),
        at(1, unique("p"), persistent=persistent),
    )
    for granted in (0, 1, 2):
        assert subscriber.subscribe(topic, granted) == granted
        for qos in (0, 1, 2):
            publisher.publish(topic, b"%d" % qos, qos)
            message = subscriber.receive()
            assert (message.payload, message.qos) == (b"%d" % qos, min(qos, granted))
    assert subscriber.unsubscribe(topic) == [0]
    assert publisher.publish(topic) == 0x10


def test_a_session_goes_on_through_another_node(cluster, at, topic):
    first = at(0, topic, persistent=True, will=Will(f"{topic}/will"))
    watcher = at(2)
    watcher.subscribe(f"{topic}/will")
    first.subscribe(topic, 2)
    first.send(packets.publish(V5, topic, b"once", 2, 7))
    first.expect(PUBREC)
    sent = first.expect(PUBLISH)

    second = at(1, topic, persistent=True)

    assert (second.connack.session_present, first.is_ended_with(0x8E)) == (True, True)
    assert watcher.payloads(1) == [b"gone"]
    second.send(packets.publish(V5, topic, b"once", 2, 7, dup=True) + packets.ack(PUBREL, 7))
    assert (second.expect(PUBREC).reason, second.expect(PUBCOMP).reason) == (0, 0)
    again = second.receive()
    assert (again.packet_id, again.dup, second.unasked()) == (sent.packet_id, True, [])
    second.publish(topic, bytes(3_000_000))
    assert second.payloads(1) == [bytes(3_000_000)]

    assert not at(2, topic).connack.session_present
    assert second.is_ended_with(0x8E)
    assert not exists(cluster.nodes[1], f"mqtt-subscription-{topic}qos1")


def test_a_websocket_reaches_a_session_elsewhere(cluster, at, topic):
    at(0, topic, V311, persistent=True).subscribe(topic)
    port = port_of(cluster.nodes[1], "ws")
    with Paho(port, topic, clean_session=False, transport="websockets") as client:
        client.publish(topic, *numbered(200))
        assert [message.payload for message in client.receive(200)] == numbered(200)


def test_of_connections_made_at_once_only_one_keeps_the_client_id(socket_to):
    for _ in range(10):
        name, clients = unique("twin"), [socket_to(index) for index in range(3)]
        for client in clients:
            client.send(packets.connect(V5, name))
        assert [client.read().reason for client in clients].count(0) >= 1
        for client in clients:
            client.send(packets.packet(packets.PINGREQ))
        answers = [client.read() for client in clients]
        assert sum(packet is not None and packet.kind != DISCONNECT for packet in answers) == 1


def test_a_shared_subscription_spans_nodes_and_ends_with_its_last_member(cluster, at, topic):
    members, publisher = [at(0), at(1)], at(2)
    for member in members:
        member.subscribe(f"$share/g/{topic}")
    for payload in numbered(10):
        publisher.publish(topic, payload)
    first = members[0].expect(PUBLISH)
    members[0].disconnect()
    assert sorted(members[1].payloads(10)) == numbered(10)
    assert first.payload in numbered(10)
    members[1].disconnect()
    wait_until(lambda: publisher.publish(topic) == 0x10)


def test_an_imported_queue_is_replicated_only_once_it_has_its_session(cluster, at, topic):
    api, imported = Api(cluster.nodes[0].http_url), f"mqtt-subscription-{topic}qos1"
    api.put("policies/%2F/ha", pattern=topic, priority=1, definition={"ha-mode": "all"})
    for queue in (imported, topic):
        api.put(f"queues/%2F/{queue}", durable=True)
    wait_until(lambda: topic in cluster.groups())
    assert imported not in cluster.groups()
    assert at(1, topic, persistent=True).connack.session_present
    wait_until(lambda: imported in cluster.groups())


def test_a_node_that_was_down_catches_up_and_keeps_its_sessions(cluster, at, topic):
    node, publisher = cluster.nodes[2], at(0)
    for level in ("changed", "removed"):
        publisher.publish(f"{topic}/{level}", b"old", retain=True)
    assert retained_at(at(2), topic) == {"changed": b"old", "removed": b"old"}
    at(2, topic, persistent=True).subscribe(f"{topic}-own", 2)
    at(2, f"{topic}-idle", persistent=True, will=Will(f"{topic}-will/returned"))
    at(2, will=Will(f"{topic}-will/lost"))
    watcher = at(0)
    watcher.subscribe(f"{topic}-will/+")
    tunnelled = at(1, topic, persistent=True)
    assert publisher.publish(f"{topic}-own", b"kept", 2) == 0
    tunnelled.expect(PUBLISH)

    node.kill()

    assert tunnelled.read_until_closed() == []
    wait_until(lambda: at(0, topic, persistent=True).connack.reason == 0x88)
    assert publisher.publish(f"{topic}-own", qos=2) == 0x97
    at(0, will=Will(f"{topic}-own", b"waited", 1)).close()
    moved = at(1, f"{topic}-idle", persistent=True)
    assert not moved.connack.session_present
    moved.subscribe(f"{topic}-idle")
    wait_until(lambda: retained_at(at(1), topic) == {"changed": b"old", "removed": b"old"})
    wait_until(lambda: publisher.publish(f"{topic}/changed", b"new", retain=True) == 0)
    publisher.publish(f"{topic}/removed", b"", retain=True)

    cluster.start(node)

    assert retained_at(at(2), topic) == {"changed": b"new"}
    assert retained_at(at(0), topic) == {"changed": b"new"}
    assert at(0, topic, persistent=True).payloads(2) == [b"kept", b"waited"]
    assert (watcher.receive().topic, watcher.unasked()) == (f"{topic}-will/lost", [])
    returned = at(2, f"{topic}-idle", persistent=True)
    returned.publish(f"{topic}-idle")
    assert (returned.payloads(1), moved.is_ended_with(0x8E)) == ([b"x"], True)
