"""Bytes in arbitrary pieces to MQTT connections of a real broker.

No exception may escape, the answers must be valid packets, and ending every session must leave
nothing behind. An input is a byte of switches, a byte that seeds the pieces and the pauses between
them, and then the packets that follow CONNECT. Each client sends them all, and the last one
resumes the session of the first.
"""

from contextlib import closing
from random import Random
from types import SimpleNamespace

from fuzz.frames import LIMITS, converse, require_nothing_left
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.manual import MqttNode, open_link
from tests.protocols.mqtt.packets import DISCONNECT, PINGREQ, PUBACK, PUBCOMP, V5, V31, V311, Will
from tests.support.manual import TINY_STORAGE

_FROM_THE_START, _OLD_VERSION, _SLOW_READER, _RESTART, _LASTING, _OLDEST = 1, 2, 4, 8, 16, 32
_TOPICS = ["a", "a/b", "/", "a.b/*", "$a"]
_FILTERS = [*_TOPICS, "#", "#", "+/#", "a/+", "$share/g/#"]
_PROPERTIES = [
    {},
    {},
    {"MessageExpiryInterval": 1},
    {"TopicAlias": 1},
    {"UserProperty": [("k", "1"), ("k", "2")], "ResponseTopic": "a", "CorrelationData": b"\xff"},
]


def seeds():
    random = Random(0)
    for number in range(48):
        switches = random.randrange(64)
        opening = _connect(switches, "a") if switches & _FROM_THE_START else b""
        commands = b"".join(_command(random, _version(switches)) for _ in range(number))
        yield bytes([switches, number]) + opening + commands


def check(data):
    if len(data) < 2:
        return
    switches, random = data[0], Random(data[1])
    with closing(MqttNode(TINY_STORAGE, LIMITS, retained_bytes=4000)) as node:
        for names in ("ab", "a"):
            links = {}
            for name in names:
                link = open_link(node.state, bool(switches & _SLOW_READER))
                opening = b"" if switches & _FROM_THE_START else _connect(switches, name)
                links[link] = opening + data[2:]
            converse(node.host, dict(links), random)
            node.host.advance(random.choice([0, 50, 4000]))
            for link in links:
                client = link.connection.client
                assert client is None or not client._has_protocol_failed, "a delivery raised"
                _require_valid_packets(link)
            if switches & _RESTART:
                node.restart()
        _require_nothing_left(node)


def mutate(data, random, mutate_bytes):
    """Mutate an input, mostly keeping its framing, or few would get past their first change."""
    head, parts, rest = data[:2].ljust(2, b"\0"), [], data[2:]
    while found := packets.bounds(rest):
        parts.append(SimpleNamespace(first=rest[:1], body=rest[found[0] : found[1]]))
        rest = rest[found[1] :]
    roll = random.random()
    if roll < 0.2 or not parts:
        return mutate_bytes(data)
    index = random.randrange(len(parts))
    if roll < 0.6:
        parts[index].body = mutate_bytes(parts[index].body)
    whole = [part.first + packets.counted(part.body) for part in parts]
    if roll >= 0.8:
        whole[index : random.randint(index, len(whole))] *= random.choice([0, 2])
    elif roll >= 0.6:
        whole.insert(index, _command(random, _version(head[0])))
    return head + b"".join(whole)


def _version(switches):
    return (V31 if switches & _OLDEST else V311) if switches & _OLD_VERSION else V5


def _connect(switches, name):
    will = Will("a", retain=True, properties={"WillDelayInterval": 1})
    properties = {"ReceiveMaximum": 4, "TopicAliasMaximum": 1, "MaximumPacketSize": 120}
    if switches & _LASTING:
        properties |= {"SessionExpiryInterval": 3}
    return packets.connect(_version(switches), name, not switches & _LASTING, 2, will, **properties)


def _command(random, version):
    roll, qos = random.random(), random.randrange(3)
    if roll < 0.4:
        topic, payload = random.choice(_TOPICS), bytes(random.choice([0, 3, 3, 30, 200]))
        retain = len(payload) < 100 and random.random() < 0.3
        properties = random.choice(_PROPERTIES)
        packet_id = random.randint(1, 3)
        return packets.publish(version, topic, payload, qos, packet_id, retain, **properties)
    if roll < 0.6:
        wanted = random.choice(_FILTERS)
        if version == V5 and not wanted.startswith("$share"):
            qos |= random.randrange(12) << 2
        return packets.subscribe(version, {wanted: qos}, SubscriptionIdentifier=9)
    if roll < 0.65:
        return packets.unsubscribe(version, random.choice(_FILTERS))
    if roll < 0.95:
        packet_id = random.choice([1, 0x8001]) + random.randrange(3)
        reason = 0x80 * (version == V5 and random.random() < 0.2)
        return packets.ack(random.randint(PUBACK, PUBCOMP), packet_id, reason)
    return packets.packet(PINGREQ if roll < 0.99 else DISCONNECT)


def _require_valid_packets(link):
    """Check the broker's packets. The last may be cut short while its body is read from a file."""
    version = V5 if link.endpoint.protocol == "MQTT 5.0" else V311
    while link.endpoint.protocol and packets.take(version, link.output):
        pass


def _require_nothing_left(node):
    broker = node.broker
    node.host.advance(1000)
    state = node.state.of(broker.vhosts["/"])
    for session in list(state.sessions.by_client_id.values()):
        state.sessions.end(session)
    for will in list(state.wills.delayed.values()):
        will.publish_when_possible()
    node.host.advance(1000)
    require_nothing_left(broker)
    assert not node.queues, "a queue outlives its session"
    assert node.state.session_budget.used == 0, "the budget of sessions leaks"
    for kind in ("session", "received", "sent", "share", "will"):
        assert not broker.plugin_state.records_of("/", f"mqtt.{kind}"), (
            f"a {kind} row outlives its session"
        )
