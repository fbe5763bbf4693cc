"""MQTT's subscriptions, sessions and retained messages."""

from benchmarks.growth.rig import PATIENCE_SECONDS
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.packets import V5

_PIPELINED = 200


def _connect(rig, client_id, **options):
    connected = rig.stack.enter_context(dial(rig.broker))
    connected.settimeout(PATIENCE_SECONDS)
    return Raw(connected).connect(client_id, **options)


def _exchange(client, requests, answer_kind):
    """Send packets, and read the one that each brings back."""
    for start in range(0, len(requests), _PIPELINED):
        some = requests[start : start + _PIPELINED]
        client.send(b"".join(some))
        assert all(client.read().kind == answer_kind for _ in some)


def subscriptions(rig, size):
    client, topics = _connect(rig, "c"), [f"t/{number}" for number in range(size)]
    with rig.measure("subscribe"):
        _exchange(client, [packets.subscribe(V5, {each: 0}) for each in topics], packets.SUBACK)
    with rig.measure("deliver"):
        _exchange(client, [packets.publish(V5, each, b"x") for each in topics], packets.PUBLISH)
    with rig.measure("unsubscribe"):
        _exchange(client, [packets.unsubscribe(V5, each) for each in topics], packets.UNSUBACK)


def retained(rig, size):
    client, topics = _connect(rig, "c"), [f"t/{number}" for number in range(size)]

    def retain(payload):
        publishes = [packets.publish(V5, topic, payload, retain=True) for topic in topics]
        _exchange(
            client, [b"".join([*publishes, packets.packet(packets.PINGREQ)])], packets.PINGRESP
        )

    for what in ("retain", "replace"):
        with rig.measure(what):
            retain(b"x")
    with rig.measure("subscribe to all"):
        reader = _connect(rig, "reader")
        reader.send(packets.subscribe(V5, {"t/+": 0}))
        kinds = [reader.read().kind for _ in range(1 + size)]
        assert kinds.count(packets.PUBLISH) == size
    reader.socket.close()
    with rig.measure("remove"):
        retain(b"")


def sessions(rig, size):
    names = [f"c{number}" for number in range(size)]
    with rig.measure("connect, subscribe and leave"):
        for name in names:
            client = _connect(rig, name, persistent=True, will=packets.Will("wills"))
            _exchange(client, [packets.subscribe(V5, {"all": 1})], packets.SUBACK)
            client.socket.close()
    with rig.measure("publish ten to all"):
        publishes = [packets.publish(V5, "all", b"x", 1, 1 + each) for each in range(10)]
        _exchange(_connect(rig, "publisher"), publishes, packets.PUBACK)
    rig.measure_restart("restart", rig.broker.stop)
    with rig.measure("start each anew"):
        for name in names:
            _connect(rig, name).socket.close()


SCENARIOS = {
    "mqtt-subscriptions": (subscriptions, 1000),
    "mqtt-retained": (retained, 3000),
    "mqtt-sessions": (sessions, 300),
}
