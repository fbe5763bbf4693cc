"""An AMQP client of a `ManualNode`. Each call returns once the broker is idle."""

from collections import namedtuple

from pika import spec
from pika.frame import decode_frame

from tests.support.manual import ManualSocket
from tests.support.wire import BODY, PROTOCOL_HEADER, frame, header_frame, method_frame

Content = namedtuple("Content", "method properties body")


def message_frames(channel, queue, body, exchange="", **properties):
    encoded = b"".join(spec.BasicProperties(**properties).encode())
    return (
        method_frame(channel, spec.Basic.Publish(exchange=exchange, routing_key=queue))
        + header_frame(channel, len(body), encoded)
        + (frame(BODY, channel, body) if body else b"")
    )


class Client:
    def __init__(self, node, channels=(1,), properties=None, heartbeat=0):
        self._host = node.host
        self._socket = ManualSocket(node.broker)
        self._deliveries = []
        self.send(PROTOCOL_HEADER)
        self.call(0, spec.Connection.StartOk(properties or {}, "PLAIN", "\0guest\0guest"))
        self.cast(0, spec.Connection.TuneOk(8, 131072, heartbeat))
        self.call(0, spec.Connection.Open("/"))
        for channel in channels:
            self.call(channel, spec.Channel.Open())

    def send(self, *frames):
        """Send frames in one read. Return the answers, other than deliveries to consumers."""
        assert self._socket.reading
        self._socket.connection.feed(b"".join(frames))
        self._host.settle()
        return self.answers()

    def cast(self, channel, method):
        assert self.send(method_frame(channel, method)) == []

    def call(self, channel, method):
        (answer,) = self.send(method_frame(channel, method))
        assert not isinstance(answer, spec.Channel.Close | spec.Connection.Close), answer
        return answer

    def get(self, channel, queue, auto_ack=True):
        answer = self.call(channel, spec.Basic.Get(0, queue, auto_ack))
        return answer if isinstance(answer, Content) else None

    @property
    def connection(self):
        return self._socket.connection

    def feed(self, data):
        """Send bytes in one read, and give the broker no turn afterwards."""
        self._socket.connection.feed(data)

    def is_read(self):
        return self._socket.reading

    def stop_reading(self):
        self._socket.slow = True

    def hang_up(self):
        connection, self._socket.connection = self._socket.connection, None
        connection.lost()
        self._host.settle()

    def was_dropped(self):
        return self._socket.closed

    def take_deliveries(self):
        assert self.answers() == []
        deliveries, self._deliveries = self._deliveries, []
        return deliveries

    def answers(self):
        frames, answers = self._read_frames(), []
        for received in frames:
            answer = received.method
            if spec.has_content(answer.INDEX):
                header, body = next(frames), b""
                while len(body) < header.body_size:
                    body += next(frames).fragment
                answer = Content(answer, header.properties, body)
            is_delivery = isinstance(received.method, spec.Basic.Deliver)
            (self._deliveries if is_delivery else answers).append(answer)
        return answers

    def _read_frames(self):
        data = bytes(self._socket.output)
        self._socket.output.clear()
        while data:
            size, received = decode_frame(data)
            assert size, "the broker is idle in the middle of a frame"
            data = data[size:]
            yield received
