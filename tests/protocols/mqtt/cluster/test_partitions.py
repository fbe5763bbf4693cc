"""Nodes that are cut off. The third runs in this process, with a clock that is an hour fast."""

from contextlib import ExitStack, closing
from socket import create_connection

import pytest

from leveret import Broker
from leveret.embedding import BrokerControl
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Raw, port_of
from tests.protocols.mqtt.packets import PUBACK, V5, Will
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("partitions")
    with Cluster(folder, size=2, lease=2, proxied=True, mqtt_port=0) as cluster:
        settings = cluster.add().settings
        with Broker(**settings | {"etcd": [settings["etcd"]]}) as fast:
            BrokerControl(fast).advance_clock(3600)
            yield cluster, [*map(port_of, cluster.nodes[:2]), fast.ports["mqtt"]]


@pytest.fixture
def cluster(running):
    yield running[0]
    running[0].heal()


@pytest.fixture
def at(running):
    """Provide a function that connects to a node by index, once that node accepts clients."""
    with ExitStack() as stack:

        def attempt(index, name, options):
            client = Raw(create_connection(("127.0.0.1", running[1][index]), DEADLINE_S))
            stack.enter_context(closing(client)).connect(name, **options)
            return client.connack.reason == 0 and client

        yield lambda index, name="", **options: wait_until(lambda: attempt(index, name, options))


def retained_at(client, topic):
    assert client.subscribe(topic, 0) == 0
    return [packet.payload for packet in client.unasked()]


def test_the_later_change_wins_between_nodes_that_cannot_reach_each_other(cluster, at):
    cluster.cut(cluster.nodes[:1], cluster.nodes[2:])
    at(2).publish("apart", b"earlier", retain=True)
    at(0).publish("apart", b"later", retain=True)
    cluster.heal()
    assert [retained_at(at(index), "apart") for index in range(3)] == [[b"later"]] * 3


def test_a_node_that_is_cut_off_acknowledges_no_retained_message(cluster, at):
    client = at(0)
    cluster.isolate(cluster.nodes[0])
    client.send(packets.publish(V5, "alone", b"only here", 1, 1, retain=True))
    assert PUBACK not in [packet.kind for packet in client.read_until_closed()]


def test_a_node_without_etcd_holds_up_no_other_and_overrides_nothing(cluster, at):
    at(0)  # It may still be paused.
    device = at(1, "device", will=Will("state", b"offline", 1, retain=True))
    cluster.cut(cluster.nodes[1:2], [cluster.etcd])
    Api(cluster.nodes[0].http_url).put("queues/%2F/missed", durable=True)
    device.read_until_closed()
    at(2, "device").publish("state", b"online", retain=True)
    at(2).publish("missed", b"earlier", retain=True)
    assert retained_at(at(0), "state") == [b"online"]
    cluster.heal()
    at(1).publish("missed", b"later", retain=True)
    for index in range(3):
        assert retained_at(at(index), "missed") == [b"later"]
        assert retained_at(at(index), "state") == [b"online"]
