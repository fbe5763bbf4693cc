"""Encodes and decodes MQTT packets independently of the broker's codec, with paho's properties."""

from dataclasses import dataclass, field

from paho.mqtt.properties import Properties, VariableByteIntegers

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(1, 8)
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK, PINGREQ, PINGRESP, DISCONNECT = range(8, 15)
WILL = 99  # Paho's number for a will's properties.
V31, V311, V5 = 3, 4, 5
NO_LOCAL, RETAIN_AS_PUBLISHED, RETAINED_IF_NEW, NO_RETAINED = 4, 8, 0x10, 0x20


@dataclass
class Packet:
    kind: int
    packet_id: int = 0
    reason: int = 0
    properties: dict = field(default_factory=dict)
    topic: str = ""
    payload: bytes = b""  # For a SUBACK or an UNSUBACK, the reason codes.
    qos: int = 0
    retain: bool = False
    dup: bool = False
    session_present: bool = False


@dataclass
class Will:
    topic: str
    payload: bytes = b"gone"
    qos: int = 1
    retain: bool = False
    properties: dict = field(default_factory=dict)


def sized(data):
    data = data.encode() if isinstance(data, str) else data
    return len(data).to_bytes(2) + data


def counted(data):
    return VariableByteIntegers.encode(len(data)) + data


def packet(kind, body=b"", flags=None):
    if flags is None:
        flags = 2 if kind in (PUBREL, SUBSCRIBE, UNSUBSCRIBE) else 0
    return bytes([kind << 4 | flags]) + counted(body)


def properties_of(version, kind, values):
    if version != V5:
        return b""
    if not values:
        return b"\0"
    properties = Properties(kind)
    for name, value in values.items():
        setattr(properties, name, value)
    return properties.pack()


def connect(
    version, client_id, clean=True, keep_alive=0, will=None, user=None, password=None, **properties
):
    flags, payload = clean << 1, sized(client_id)
    if will:
        flags |= 4 | will.qos << 3 | will.retain << 5
        payload += properties_of(version, WILL, will.properties)
        payload += sized(will.topic) + sized(will.payload)
    for flag, value in ((0x80, user), (0x40, password)):
        if value is not None:
            flags, payload = flags | flag, payload + sized(value)
    name = sized("MQIsdp" if version == V31 else "MQTT")
    head = name + bytes([version, flags]) + keep_alive.to_bytes(2)
    return packet(CONNECT, head + properties_of(version, CONNECT, properties) + payload)


def publish(version, topic, payload, qos=0, packet_id=1, retain=False, dup=False, **properties):
    head = sized(topic) + (packet_id.to_bytes(2) if qos else b"")
    body = head + properties_of(version, PUBLISH, properties) + payload
    return packet(PUBLISH, body, dup << 3 | qos << 1 | retain)


def subscribe(version, filters, **properties):
    wanted = b"".join(sized(text) + bytes([options]) for text, options in filters.items())
    return packet(SUBSCRIBE, b"\0\1" + properties_of(version, SUBSCRIBE, properties) + wanted)


def unsubscribe(version, *filters):
    head = b"\0\1" + properties_of(version, UNSUBSCRIBE, {})
    return packet(UNSUBSCRIBE, head + b"".join(map(sized, filters)))


def ack(kind, packet_id, reason=0):
    return packet(kind, packet_id.to_bytes(2) + (bytes([reason]) if reason else b""))


def bounds(data):
    """Return the span of the first packet's body, or None if its length is cut or too long."""
    for at in range(1, min(len(data), 5)):
        if data[at] < 0x80:
            return at + 1, at + 1 + VariableByteIntegers.decode(bytes(data[1 : at + 1]))[0]
    return None


def take(version, buffer):
    """Remove and decode the first packet from the broker, if it is whole."""
    found = bounds(buffer)
    if found is None or found[1] > len(buffer):
        return None
    first, body = buffer[0], bytes(buffer[found[0] : found[1]])
    del buffer[: found[1]]
    return _decode(version, first, body)


def _decode(version, first, body):
    result = Packet(first >> 4)
    if result.kind == PUBLISH:
        result.qos, result.retain, result.dup = first >> 1 & 3, bool(first & 1), bool(first & 8)
        end = 2 + int.from_bytes(body[:2])
        result.topic, body = body[2:end].decode(), body[end:]
        assert not set(result.topic) & set("+#\0")
        assert result.qos in (1, 2) or not result.dup
    else:
        assert first & 15 == (2 if result.kind == PUBREL else 0)
    if result.kind == CONNACK:
        result.session_present, body = bool(body[0]), body[1:]
    elif result.qos or result.kind not in (PUBLISH, PINGRESP, DISCONNECT):
        result.packet_id, body = int.from_bytes(body[:2]), body[2:]
        assert result.packet_id
    if body and result.kind not in (PUBLISH, SUBACK, UNSUBACK):
        assert version == V5 or result.kind == CONNACK
        result.reason, body = body[0], body[1:]
    if body and version == V5:
        length, start = VariableByteIntegers.decode(body[:4])
        if length:
            properties = Properties(result.kind).unpack(body[: start + length])[0]
            names = [name.replace(" ", "") for name in properties.names]
            result.properties = {n: getattr(properties, n) for n in names if hasattr(properties, n)}
        body = body[start + length :]
    result.payload = body
    return result
