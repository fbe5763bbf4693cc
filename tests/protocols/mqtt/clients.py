"""Test clients: a raw one that sends only what a test tells it to, and a wrapper for paho."""

import itertools
import queue
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import paho.mqtt.client as paho

from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import (
    CONNACK,
    DISCONNECT,
    PINGREQ,
    PINGRESP,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    SUBACK,
    UNSUBACK,
    V5,
)
from tests.support.waiting import DEADLINE_S

HOUR_S = 3600


def port_of(broker, scheme="mqtt"):
    return urlsplit(broker.listener(scheme)).port


def dial(broker):
    connected = socket.create_connection(("127.0.0.1", port_of(broker)), DEADLINE_S)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connected


class Raw:
    def __init__(self, connected, version=V5):
        self.socket = connected
        self.version = version
        self.connack = None
        self._buffer = bytearray()
        self._passed_over = []
        self._ids = itertools.count(1)

    def connect(self, client_id="", persistent=False, **options):
        if persistent:
            expiry = {"SessionExpiryInterval": HOUR_S} if self.version == V5 else {}
            options = {"clean": False} | expiry | options
        self.send(packets.connect(self.version, client_id, **options))
        self.connack = self.read()
        assert self.connack.kind == CONNACK
        return self

    def send(self, data):
        self.socket.sendall(data)

    def read(self):
        """Return the next packet, or None at the end of the connection."""
        while (packet := packets.take(self.version, self._buffer)) is None:
            data = b""
            with suppress(ConnectionResetError):
                data = self.socket.recv(1 << 18)
            if not data:
                return None
            self._buffer += data
        return packet

    def expect(self, kind):
        """Return the next packet of that kind, and keep others for later."""
        for index, packet in enumerate(self._passed_over):
            if packet.kind == kind:
                return self._passed_over.pop(index)
        while (packet := self.read()) is not None and packet.kind != kind:
            self._passed_over.append(packet)
        assert packet is not None, f"the broker hung up after {self._passed_over}"
        return packet

    def subscribe(self, topic_filter, options=1, **properties):
        self.send(packets.subscribe(self.version, {topic_filter: options}, **properties))
        return self.expect(SUBACK).payload[0]

    def unsubscribe(self, *filters):
        self.send(packets.unsubscribe(self.version, *filters))
        return list(self.expect(UNSUBACK).payload)

    def publish(self, topic, payload=b"x", qos=1, **options):
        """Publish a message, and return the reason code once the broker has it."""
        packet_id = next(self._ids)
        self.send(packets.publish(self.version, topic, payload, qos, packet_id, **options))
        if not qos:
            return self.ping()
        answer = self.expect(PUBACK if qos == 1 else PUBREC)
        assert answer.packet_id == packet_id
        if qos == 2 and answer.reason < 0x80:
            self.send(packets.ack(PUBREL, packet_id))
            assert self.expect(PUBCOMP).packet_id == packet_id
        return answer.reason

    def receive(self):
        """Receive one message, and acknowledge it in full."""
        return self.acknowledge(self.expect(PUBLISH))

    def acknowledge(self, message):
        if message.qos == 1:
            self.send(packets.ack(PUBACK, message.packet_id))
        elif message.qos == 2:
            self.send(packets.ack(PUBREC, message.packet_id))
            assert self.expect(PUBREL).packet_id == message.packet_id
            self.send(packets.ack(PUBCOMP, message.packet_id))
        return message

    def payloads(self, count):
        return [self.receive().payload for _ in range(count)]

    def ping(self):
        self.send(packets.packet(PINGREQ))
        return self.expect(PINGRESP).reason

    def unasked(self):
        """Make a round trip, and return the packets that no `expect` has taken."""
        self.ping()
        others, self._passed_over = self._passed_over, []
        return others

    def disconnect(self, reason=0, **properties):
        rest = bytes([reason]) + packets.properties_of(V5, DISCONNECT, properties)
        self.send(packets.packet(DISCONNECT, rest if self.version == V5 else b""))
        return self.read_until_closed()

    def read_until_closed(self):
        """Return the packets that arrive until the broker closes the connection."""
        return list(iter(self.read, None))

    def is_ended_with(self, reason):
        """Return whether the broker closes, in MQTT 5 after a DISCONNECT with this reason."""
        expected = [(DISCONNECT, reason)] if self.version == V5 else []
        return [(packet.kind, packet.reason) for packet in self.read_until_closed()] == expected

    def close(self):
        self.socket.close()


class Paho:
    def __init__(self, port, client_id="", protocol=paho.MQTTv311, tls=None, user=None, **options):
        self._events = {name: queue.Queue() for name in ("connect", "subscribe", "message")}
        self.client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, client_id, protocol=protocol, **options
        )
        self.client.on_connect = lambda *args: self._events["connect"].put(args[3])
        self.client.on_subscribe = lambda *args: self._events["subscribe"].put(args[3])
        self.client.on_message = lambda *args: self._events["message"].put(args[2])
        if tls:
            self.client.tls_set_context(tls)
        if user:
            self.client.username_pw_set(user)
        self.client.ws_set_options("/ws")
        self.client.connect("127.0.0.1", port)
        self.client.loop_start()
        self.result = self._next("connect")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.disconnect()
        self.client.loop_stop()

    def subscribe(self, topic_filter, qos):
        self.client.subscribe(topic_filter, qos)
        assert self._next("subscribe") == [qos]

    def publish(self, topic, *payloads, qos=1):
        for sent in [self.client.publish(topic, payload, qos) for payload in payloads]:
            sent.wait_for_publish(DEADLINE_S)
            assert sent.is_published()

    def receive(self, count):
        return [self._next("message") for _ in range(count)]

    def _next(self, event):
        return self._events[event].get(timeout=DEADLINE_S)
