"""A single broker with a session that a cluster has stored in its queue."""

import pytest

from leveret.protocols.mqtt.state.coordinator import Coordinator
from leveret.storage.subqueue_keys import STATE_SUBQUEUE
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBLISH, PUBREC, V5

pytestmark = pytest.mark.leveret_only


class ClusterOfOne(Coordinator):
    def is_clustered(self):
        return True


def test_the_session_outlives_restarts_with_few_records_and_then_expires(node):
    node.state.find("/").context.coordinator = ClusterOfOne()
    client = node.connect("device", persistent=True)
    client.subscribe("own", 2)
    client.subscribe("$share/g/shared")
    for _ in range(100):
        client.publish("own", qos=2)
        client.receive()
    client.send(packets.publish(V5, "own", b"once", 2, 777))
    client.expect(PUBREC)
    sent = client.expect(PUBLISH)
    assert (
        0 < node.queues["mqtt-subscription-deviceqos1"].backlog.subqueue(STATE_SUBQUEUE).ready < 50
    )
    assert not node.broker.plugin_state.records_of("/", "mqtt.session")

    node.restart()
    node.restart()

    client = node.connect("device", persistent=True)
    assert (client.connack.session_present, client.receive().packet_id) == (True, sent.packet_id)
    client.send(packets.publish(V5, "own", b"once", 2, 777, dup=True))
    client.expect(PUBREC)
    client.publish("shared", b"still a member")
    assert (client.payloads(1), client.unasked()) == ([b"still a member"], [])
    client.disconnect(SessionExpiryInterval=5)
    node.wait(6)
    assert (list(node.queues), node.state.session_budget.used) == ([], 0)
