"""STOMP workloads. No body holds a NUL, so NULs count frames."""

import re
import uuid

from benchmarks.speed.flows import Flow, Peer, dial

BODY = b"x" * 256
_ACK_ID = re.compile(rb"\nack:([^\n]*)\n")
PERSISTENT = b"persistent:true\nreceipt:%(number)d\n"
VARIED = b"content-type:application/json\ncorrelation-id:%(number)d\ncustomer:c%(number)d\n"


def _request(connected, frame, expected):
    connected.sendall(frame)
    answer = b""
    while b"\0" not in answer:
        data = connected.recv(4096)
        assert data, "the broker hung up"
        answer += data
    assert answer.lstrip().startswith(expected), answer


class Client(Peer):
    def __init__(self, port):
        super().__init__(dial(port))
        frame = b"CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\n\n\0"
        _request(self.socket, frame, b"CONNECTED")

    def take(self, data):
        assert not data.startswith(b"ERROR"), data
        self.count += data.count(0)


class Subscriber(Client):
    def __init__(self, port, destination, ack):
        super().__init__(port)
        self._ack = ack
        self._cut = b""
        headers = b"id:1\ndestination:%s\nack:%s\nprefetch-count:1000\n" % (destination, ack)
        frame = b"SUBSCRIBE\n%sx-expires:5000\nreceipt:1\n\n\0" % headers
        _request(self.socket, frame, b"RECEIPT")

    def take(self, data):
        super().take(data)
        if self._ack == b"auto":
            return
        whole, _, self._cut = (self._cut + data).rpartition(b"\0")
        start = whole.rfind(b"\0") + 1 if self._ack == b"client" else 0
        if ids := _ACK_ID.findall(whole, start):
            self.unsent += b"ACK\nid:%s\n\n\0" % b"\n\n\0ACK\nid:".join(ids)


def flow(port, headers=b"", ack=b"auto", topic_subscribers=0, batch=500, window=10_000):
    name = uuid.uuid4().hex[:8].encode()
    source = b"/topic/" + name if topic_subscribers else b"/queue/" + name
    target = source if topic_subscribers else b"/amq/queue/" + name
    consumers = [Subscriber(port, source, ack) for _ in range(topic_subscribers or 1)]
    head = b"SEND\ndestination:%s\n%scontent-length:%d\n\n" % (target, headers, len(BODY))
    frames = b"".join(head % {b"number": number} + BODY + b"\0" for number in range(batch))
    return Flow(Client(port), consumers, lambda: frames, batch, window, b"receipt:" in headers)
