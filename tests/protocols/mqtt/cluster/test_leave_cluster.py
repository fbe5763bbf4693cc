"""MQTT's state on a node that `leveret leave-cluster` has made a single broker."""

from contextlib import closing

import pytest

from tests.cluster.harness import Cluster
from tests.cluster.restore.commands import leveret
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.packets import PUBCOMP, PUBLISH, PUBREC, PUBREL, V5, Will
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def connected(node, name="", **options):
    return closing(Raw(dial(node)).connect(name, **options))


def test_a_follower_keeps_sessions_wills_and_retained_messages(tmp_path):
    with Cluster(tmp_path, size=2, lease=4, mqtt_port=0) as cluster:
        leader, leaving = cluster.nodes
        will = Will("state/device", retain=True)
        with connected(leader, "device", persistent=True, will=will) as device:
            device.subscribe("own", 2)
            device.subscribe("$share/g/shared", 1)
            device.publish("state/kept", b"retained", retain=True)
            wait_until(lambda: all(len(each.in_sync) == 2 for each in cluster.groups().values()))
            device.send(packets.publish(V5, "own", b"once", 2, 7))
            device.expect(PUBREC)
            in_flight = device.expect(PUBLISH)
            leaving.kill()

        leveret(leaving, "leave-cluster", "--yes")
        del leaving.settings["etcd"]
        leaving.start()

        with connected(leaving) as watcher:
            watcher.subscribe("state/#", 1)
            assert sorted(watcher.payloads(2)) == [b"gone", b"retained"]
        with connected(leaving, "device", persistent=True) as device:
            again = device.receive()
            assert device.connack.session_present
            assert (again.payload, again.packet_id) == (b"once", in_flight.packet_id)
            device.send(packets.publish(V5, "own", b"once", 2, 7, dup=True))
            device.send(packets.ack(PUBREL, 7))
            assert (device.expect(PUBREC).reason, device.expect(PUBCOMP).reason) == (0, 0)
            device.publish("shared", b"still a member")
            assert (device.payloads(1), device.unasked()) == ([b"still a member"], [])
