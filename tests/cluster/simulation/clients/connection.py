"""An AMQP 0-9-1 connection with one channel, on an in-memory socket. pika is its codec.

The connection decodes frames at the moment that the broker writes them, even while its client is
not reading. So the history has every delivery and confirm that left a broker, with the exact time.
"""

import asyncio
from collections import deque
from struct import Struct

from pika import frame, spec

_PREFIX = Struct(">BHI")
_BODY_FRAME_BYTES = 131_000
_KERNEL_BUFFER_BYTES = 500
_CAPABILITIES = {"capabilities": {"consumer_cancel_notify": True}}
_HANDSHAKE = b"AMQP\0\0\x09\x01" + b"".join(
    frame.Method(channel, method).marshal()
    for channel, method in [
        (0, spec.Connection.StartOk(_CAPABILITIES, "PLAIN", "\0guest\0guest")),
        (0, spec.Connection.TuneOk(16, 131_072, 0)),
        (0, spec.Connection.Open("/")),
        (1, spec.Channel.Open()),
    ]
)
_IGNORED = {
    method.INDEX
    for method in (
        spec.Connection.Start,
        spec.Connection.Tune,
        spec.Connection.OpenOk,
        spec.Channel.OpenOk,
    )
}
_WITH_CONTENT = (spec.Basic.Deliver, spec.Basic.GetOk, spec.Basic.Return)
_UNSOLICITED = (
    spec.Basic.Deliver,
    spec.Basic.Return,
    spec.Basic.Ack,
    spec.Basic.Nack,
    spec.Basic.Cancel,
)


class ClosedError(Exception):
    """The channel or its connection has ended. `code` is 0 if the broker gave no reply code."""

    def __init__(self, code, text):
        super().__init__(f"{code} {text}")
        self.code = code


class Connection:
    """The client's end. `on_event(method, properties, body)` is given deliveries and confirms."""

    protocol, handshake = "amqp", _HANDSHAKE

    def __init__(self, world, node, name, on_event=None, on_end=lambda: None):
        self.node = node
        self.name = name
        self.closed = world.loop.create_future()  # Its result is a ClosedError.
        self._world = world
        self.on_event = on_event
        self._on_end = on_end
        self._replies = deque()
        self._input = b""
        self._method = self._properties = None  # Of the message that is arriving.
        self._body, self._body_bytes = b"", 0
        self.socket = BrokerSocket(world, self)
        self.socket.send(self.handshake)
        node.accept_client(self.socket, self.protocol)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.hang_up()

    def send(self, method):
        self._require_open()
        self.socket.send(frame.Method(1, method).marshal())

    def call(self, method):
        """Send a method, and return a future of its reply."""
        self.send(method)
        self._replies.append(self._world.loop.create_future())
        return self._replies[-1]

    def publish(self, exchange, routing_key, properties, body):
        self.send(spec.Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=True))
        self.socket.send(frame.Header(1, len(body), properties).marshal())
        for start in range(0, len(body), _BODY_FRAME_BYTES):
            self.socket.send(frame.Body(1, body[start : start + _BODY_FRAME_BYTES]).marshal())

    def feed(self, data):
        data, start = self._input + data, 0
        while len(data) - start >= _PREFIX.size:
            kind, _, size = _PREFIX.unpack_from(data, start)
            end = start + _PREFIX.size + size
            if end >= len(data):
                break
            self._on_frame(kind, data[start + _PREFIX.size : end])
            start = end + 1
        self._input = data[start:]

    def end(self, code, text):
        if self.closed.done():
            return
        error = ClosedError(code, text)
        self._world.on_connection_closed(self, error)
        self.closed.set_result(error)
        self._on_end()
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(error)
                reply.exception()  # Nobody need await it.

    def _require_open(self):
        if self.closed.done():
            raise self.closed.result()

    def _on_frame(self, kind, payload):
        if kind == spec.FRAME_METHOD:
            index = int.from_bytes(payload[:4])
            if index not in _IGNORED:
                self._on_method(spec.methods[index]().decode(payload, 4))
        elif kind == spec.FRAME_HEADER:
            self._properties = spec.BasicProperties().decode(payload, 12)
            self._body, self._body_bytes = b"", int.from_bytes(payload[4:12])
        elif kind == spec.FRAME_BODY:
            self._body += payload
            if len(self._body) == self._body_bytes:
                self.on_event(self._method, self._properties, self._body)
                if isinstance(self._method, spec.Basic.GetOk):
                    self._on_reply(self._method)

    def _on_method(self, method):
        if isinstance(method, _WITH_CONTENT):
            self._method = method
        elif isinstance(method, _UNSOLICITED):
            self.on_event(method, None, None)
        elif isinstance(method, spec.Channel.Close | spec.Connection.Close):
            self.end(method.reply_code, method.reply_text)
            self.socket.hang_up()
        else:
            self._on_reply(method)

    def _on_reply(self, method):
        if self._replies and not (reply := self._replies.popleft()).done():
            reply.set_result(method)


class BrokerSocket(asyncio.Transport):
    """The broker's end of a client's connection, which no partition cuts."""

    def __init__(self, world, connection):
        self.bytes_read = 0  # By the broker.
        self._world = world
        self._connection = connection
        self._loop = self._protocol = None
        self._unsent = deque()
        self._is_in_flight = False
        self._has_hung_up = False
        self._is_reading = True
        self._unread_bytes = None  # Counted only while the client is not reading.
        self._is_full = False
        self._is_closed = False

    # For the client

    def send(self, data):
        if not self._has_hung_up:
            self._unsent.append(data)
            self._transmit()

    def hang_up(self):
        if not self._has_hung_up:
            self._has_hung_up = True
            self._transmit()

    def stop_reading(self):
        self._unread_bytes = 0

    def read_again(self):
        self._unread_bytes = None
        if self._is_full:
            self._world.clock.call_later(0, self._loop.post, self._resume_writing)

    # For the node

    def attach(self, loop, protocol):
        self._loop, self._protocol = loop, protocol
        loop.call_soon(protocol.connection_made, self)

    def write(self, data):
        if self._is_closed:
            return
        try:
            self._connection.feed(bytes(data))
        except Exception as error:  # The broker must not take the client's failure for its own.
            self._world.fail(error)
        if self._unread_bytes is not None:
            self._unread_bytes += len(data)
            if self._unread_bytes > _KERNEL_BUFFER_BYTES and not self._is_full:
                self._is_full = True
                self._protocol.pause_writing()

    def get_write_buffer_size(self):
        return max((self._unread_bytes or 0) - _KERNEL_BUFFER_BYTES, int(self._is_full))

    def set_write_buffer_limits(self, high=None, low=None):
        """Writing pauses as soon as the kernel's buffer is full, which is what Leveret asks for."""

    def pause_reading(self):
        self._is_reading = False

    def resume_reading(self):
        if not self._is_reading:
            self._is_reading = True
            self._transmit()

    def is_closing(self):
        return self._is_closed

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._connection.end(0, "the socket was closed")
            if self._protocol is not None:
                self._loop.call_soon(self._protocol.connection_lost, None)

    abort = close

    def _transmit(self):
        if not self._is_in_flight and not self._is_closed:
            self._is_in_flight = True
            self._world.clock.call_later(self._world.network.latency(), self._arrive)

    def _arrive(self):
        if not self._is_closed:
            self._loop.post(self._read)

    def _read(self):
        self._is_in_flight = False
        if self._is_closed or not self._is_reading:
            return
        if not self._unsent:
            if self._has_hung_up:
                self.close()
            return
        chunks, size = [], 0
        while self._unsent and size < _BODY_FRAME_BYTES:
            chunks.append(self._unsent.popleft())
            size += len(chunks[-1])
        self.bytes_read += size
        self._protocol.data_received(b"".join(chunks))
        if self._unsent or self._has_hung_up:
            self._transmit()

    def _resume_writing(self):
        if self._is_full and not self._is_closed:
            self._is_full = False
            self._protocol.resume_writing()
