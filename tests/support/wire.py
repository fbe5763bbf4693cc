"""A raw-socket AMQP client, for sending what no client library would."""

import socket
import struct
from collections import namedtuple

import pika
from pika import spec

from tests.support.waiting import DEADLINE_S

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
FRAME_MAX = 131072
FRAME_OVERHEAD = 8
NO_PROPERTIES = b"\x00\x00"

Frame = namedtuple("Frame", "kind channel payload")
Close = namedtuple("Close", "code text class_id method_id")


class HungUpError(Exception):
    """The broker closed the socket."""


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method_payload(method):
    return struct.pack(">I", method.INDEX) + b"".join(method.encode())


def method_frame(channel, method):
    return frame(METHOD, channel, method_payload(method))


def method_frame_with_table(channel, method, raw_table):
    """Encode a method whose last field is a table, with that table spelt out by the caller."""
    return frame(METHOD, channel, method_payload(method)[:-4] + raw_table)


def header_frame(channel, body_size, properties=NO_PROPERTIES, class_id=60):
    return frame(HEADER, channel, struct.pack(">HHQ", class_id, 0, body_size) + properties)


def publish_frames(routing_key, body, properties=NO_PROPERTIES, exchange="", channel=1):
    return (
        method_frame(channel, spec.Basic.Publish(exchange=exchange, routing_key=routing_key))
        + header_frame(channel, len(body), properties)
        + (frame(BODY, channel, body) if body else b"")
    )


def sized(data):
    return struct.pack(">I", len(data)) + data


def table(fields):
    """Encode a table from {key: letter and payload}, both as bytes."""
    return sized(b"".join(bytes([len(key)]) + key + value for key, value in fields.items()))


def headers_property(raw_table):
    return b"\x20\x00" + raw_table


class Wire:
    def __init__(self, url):
        self.parameters = pika.URLParameters(url)
        address = (self.parameters.host, self.parameters.port)
        self._socket = socket.create_connection(address, timeout=DEADLINE_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def close(self):
        self._input.close()
        self._socket.close()

    def send(self, *chunks):
        self._socket.sendall(b"".join(chunks))

    def cast(self, channel, method):
        self.send(method_frame(channel, method))

    def call(self, channel, method):
        self.cast(channel, method)
        return self.read_method()

    def publish(self, routing_key, body=b"", properties=NO_PROPERTIES, exchange="", channel=1):
        self.send(publish_frames(routing_key, body, properties, exchange, channel))

    def publish_burst(self, queue, bodies):
        """Publish in one write, so that the broker is likely to read it all at once."""
        self.send(*(publish_frames(queue, body) for body in bodies))

    def publish_in_frames(self, queue, body):
        self.send(
            method_frame(1, spec.Basic.Publish(routing_key=queue)), header_frame(1, len(body))
        )
        step = FRAME_MAX - FRAME_OVERHEAD
        for start in range(0, len(body), step):
            self.send(frame(BODY, 1, body[start : start + step]))

    def read_frame(self):
        kind, channel, size = struct.unpack(">BHI", self._read(7))
        payload = self._read(size)
        assert self._read(1) == b"\xce"
        return Frame(kind, channel, payload)

    def read_method(self):
        received = self.read_frame()
        while received.kind == HEARTBEAT:
            received = self.read_frame()
        assert received.kind == METHOD, received
        (index,) = struct.unpack_from(">I", received.payload)
        return spec.methods[index]().decode(received.payload, 4)

    def expect(self, method_class):
        method = self.read_method()
        assert isinstance(method, method_class), method
        return method

    def read_close(self, scope=spec.Connection):
        close = self.expect(scope.Close)
        return Close(close.reply_code, close.reply_text, close.class_id, close.method_id)

    def read_close_or_hang_up(self):
        """Return the code that the connection was closed with, or None if it was just dropped."""
        try:
            return self.read_close().code
        except HungUpError:
            return None

    def read_content(self):
        """Return a message's undecoded properties and the payload of each body frame."""
        header = self.read_frame()
        assert header.kind == HEADER, header
        (missing,) = struct.unpack_from(">Q", header.payload, 4)
        chunks = []
        while missing > 0:
            received = self.read_frame()
            assert received.kind == BODY, received
            chunks.append(received.payload)
            missing -= len(received.payload)
        return header.payload[12:], chunks

    def read_until_hang_up(self):
        received = b""
        try:
            while chunk := self._input.read1():
                received += chunk
        except ConnectionResetError:
            pass
        return received

    def greet(self):
        self.send(PROTOCOL_HEADER)
        return self.expect(spec.Connection.Start)

    def send_login(self, mechanism="PLAIN", response=None, properties=None):
        if response is None:
            credentials = self.parameters.credentials
            response = f"\0{credentials.username}\0{credentials.password}"
        self.cast(0, spec.Connection.StartOk(properties or {}, mechanism, response))

    def log_in(self, properties=None):
        self.greet()
        self.send_login(properties=properties)
        return self.expect(spec.Connection.Tune)

    def handshake(self, channel_max=2047, frame_max=FRAME_MAX, heartbeat=0, properties=None):
        self.log_in(properties)
        self.cast(0, spec.Connection.TuneOk(channel_max, frame_max, heartbeat))
        self.cast(0, spec.Connection.Open(self.parameters.virtual_host))
        self.expect(spec.Connection.OpenOk)
        return self

    def open_channel(self, number=1):
        self.cast(number, spec.Channel.Open())
        self.expect(spec.Channel.OpenOk)
        return self

    def declare_queue(self, channel=1):
        """Declare a server-named queue that ends with this connection."""
        self.cast(channel, spec.Queue.Declare(exclusive=True))
        return self.expect(spec.Queue.DeclareOk).queue

    def _read(self, size):
        try:
            data = self._input.read(size)
        except ConnectionResetError:
            raise HungUpError from None
        if len(data) < size:
            raise HungUpError(data)
        return data
