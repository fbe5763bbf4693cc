"""An AMQP client on a simulated socket. It encodes with pika, not with the broker's own codec."""

import struct
from collections import deque, namedtuple

from pika import spec

from leveret.broker.endpoint import Endpoint
from leveret.protocols.amqp091.connection import Connection
from tests.storage.simulation.errors import require
from tests.support import wire

Delivery = namedtuple("Delivery", "queue tag redelivered auto_ack properties body received_ms")

_BODY_FRAME_BYTES = 700


def _ignore(*_):
    pass


class Client:
    """A client, and also the broker's `Link` to it. What it sends waits until `transmit`."""

    def __init__(self, host, broker):
        self.endpoint = Endpoint("127.0.0.1", 40000, "127.0.0.1", 5672, is_loopback=True)
        self._host = host
        self._unsent = bytearray(wire.PROTOCOL_HEADER)
        self._reading = True
        self._told_to_close = False
        self.is_lost = False
        self.channels = {}
        self.connection = Connection(broker, self)
        self.send(
            wire.method_frame(0, spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest")),
            wire.method_frame(0, spec.Connection.TuneOk(2047, 4096, 0)),
            wire.method_frame(0, spec.Connection.Open("/")),
        )

    def open_channel(self):
        channel = self.channels[len(self.channels) + 1] = Channel(self, len(self.channels) + 1)
        channel.call(spec.Channel.Open())
        return channel

    def now_ms(self):
        return self._host.now_ms()

    def send(self, *frames):
        self._unsent += b"".join(frames)

    def transmit(self, length=None):
        if self._unsent and self._reading and not self.is_lost:
            data = bytes(self._unsent[:length])
            del self._unsent[:length]
            self._host.scheduler.read_clock()
            self.connection.feed(data)

    def is_processed(self):
        """Return whether the broker has acted on all that was sent."""
        waits = any(channel.held or channel._request for channel in self.connection.waiting)
        return self._reading and not self._unsent and not waits

    def shut_down(self):
        self._told_to_close = True
        self._unsent.clear()
        self.connection.shut_down("shutdown")

    def drop(self):
        if not self.is_lost:
            self.is_lost = True
            self._host.scheduler.read_clock()
            self.connection.lost()

    # The link

    def write(self, parts):
        data, at = b"".join(parts), 0
        while at < len(data):
            kind, number, size = struct.unpack_from(">BHI", data, at)
            payload = data[at + 7 : at + 7 + size]
            at += size + 8
            require(data[at - 1] == 0xCE, "a frame has no end marker")
            if kind == wire.METHOD:
                payload = spec.methods[int.from_bytes(payload[:4], "big")]().decode(payload, 4)
            if number:
                self.channels[number].receive(kind, payload)
            elif isinstance(payload, spec.Connection.Close):
                require(self._told_to_close, "the connection was closed", payload)
                self.send(wire.method_frame(0, spec.Connection.CloseOk()))
                self._host.call_later(0, self.transmit)
        return 0

    def set_reading(self, reading):
        self._reading = reading

    def close(self):
        require(self._told_to_close, "the broker hung up, as it does on a damaged body file")
        self._host.call_later(0, self.drop)

    abort = close


class Channel:
    def __init__(self, client, number):
        self.client = client
        self._number = number
        self.on_delivery = _ignore
        self._calls = deque()
        self._consumers = {}
        self._unconfirmed = None  # In confirm mode, what to call for each publish.
        self._confirmed = 0
        self._arriving = None
        self._missing_bytes = 0

    def cast(self, method):
        self.client.send(wire.method_frame(self._number, method))

    def call(self, method, answered=_ignore):
        self._calls.append((method, answered))
        self.cast(method)

    def is_answered(self):
        return not self._calls and not self._unconfirmed

    def select_confirms(self):
        self._unconfirmed = deque()
        self.call(spec.Confirm.Select())

    def consume(self, queue, auto_ack):
        tag = str(len(self._consumers))
        self._consumers[tag] = spec.Basic.Consume(queue=queue, consumer_tag=tag, no_ack=auto_ack)
        self.call(self._consumers[tag])
        return tag

    def publish_frames(self, exchange, key, properties, body):
        return [
            wire.method_frame(self._number, spec.Basic.Publish(exchange=exchange, routing_key=key)),
            wire.header_frame(self._number, len(body), b"".join(properties.encode())),
            *(
                wire.frame(wire.BODY, self._number, body[start : start + _BODY_FRAME_BYTES])
                for start in range(0, len(body), _BODY_FRAME_BYTES)
            ),
        ]

    def publish(self, exchange, key, properties, body, answered=_ignore):
        """Publish a message. In confirm mode, `answered` is told whether it was accepted."""
        self.client.send(*self.publish_frames(exchange, key, properties, body))
        if self._unconfirmed is not None:
            self._unconfirmed.append(answered)

    def receive(self, kind, payload):
        if kind == wire.METHOD:
            require(self._arriving is None, "a message was cut short", payload)
            self._receive_method(payload)
            return
        if kind == wire.HEADER:
            self._missing_bytes = int.from_bytes(payload[4:12], "big")
            self._arriving.properties.decode(payload[12:])
        else:
            self._missing_bytes -= len(payload)
            self._arriving.body.extend(payload)
        if not self._missing_bytes:
            delivery, self._arriving = self._arriving, None
            self.on_delivery(delivery)

    def _receive_method(self, method):
        require(not isinstance(method, spec.Channel.Close), "a channel was closed", method)
        if isinstance(method, spec.Basic.Ack | spec.Basic.Nack):
            count = method.delivery_tag - self._confirmed
            require(count == 1 or (count > 1 and method.multiple), "confirms are out of order")
            self._confirmed = method.delivery_tag
            for _ in range(count):
                self._unconfirmed.popleft()(isinstance(method, spec.Basic.Ack))
        elif isinstance(method, spec.Basic.Deliver):
            self._expect_content(self._consumers[method.consumer_tag], method)
        else:
            request, answered = self._calls.popleft()
            require(method.NAME.startswith(request.NAME), "a wrong answer", request, method)
            if isinstance(method, spec.Basic.GetOk):
                self._expect_content(request, method)
            answered(method)

    def _expect_content(self, request, method):
        self._arriving = Delivery(
            request.queue,
            method.delivery_tag,
            method.redelivered,
            request.no_ack,
            spec.BasicProperties(),
            bytearray(),
            self.client.now_ms(),
        )
