"""A raw STOMP client, which shares no code with the broker's parser."""

import io
import re
import socket
from dataclasses import dataclass
from itertools import count
from urllib.parse import urlsplit

from tests.support.waiting import DEADLINE_S

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", ":": "\\c"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}


@dataclass
class Frame:
    command: str
    lines: list  # Its headers, as they were on the wire.
    body: bytes

    @property
    def headers(self):
        pairs = [map(unescaped, line.split(":", 1)) for line in self.lines]
        return dict(reversed([tuple(pair) for pair in pairs]))

    def __getitem__(self, name):
        return self.headers[name]


def escaped(text):
    return "".join(_ESCAPES.get(character, character) for character in str(text))


def unescaped(text):
    return re.sub(r"\\.", lambda match: _UNESCAPES.get(match[0], match[0]), text)


def frame(command, body=b"", headers=None, **more):
    """Encode a frame, with a content-length only if needed. In a keyword, `_` stands for `-`."""
    named = {name.replace("_", "-"): value for name, value in more.items()} | (headers or {})
    if b"\0" in body:
        named.setdefault("content-length", len(body))
    lines = [f"{escaped(name)}:{escaped(value)}\n" for name, value in named.items()]
    return f"{command}\n{''.join(lines)}\n".encode() + body + b"\0"


def read_frame(stream):
    """Read the next frame, or return None at the end of the input."""
    while (command := stream.readline()) == b"\n":
        pass
    if not command:
        return None
    lines = []
    while (line := stream.readline()) != b"\n":
        assert line.endswith(b"\n"), "a frame is cut short"
        assert b"\0" not in line, "a header holds a NUL"
        assert b"\r" not in line, "a header holds a CR"
        assert b":" in line, "a header has no colon"
        lines.append(line[:-1].decode(errors="surrogateescape"))
    read = Frame(command[:-1].decode(), lines, b"")
    read.body = stream.read(int(read.headers.get("content-length", 0)))
    assert stream.read(1) == b"\0", "a frame lacks its NUL"
    return read


def frames_in(data):
    stream = io.BytesIO(data)
    return list(iter(lambda: read_frame(stream), None))


def port_of(broker, scheme="stomp"):
    return urlsplit(broker.listener(scheme)).port


class Stomp:
    def __init__(self, port, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), DEADLINE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.input = self.socket.makefile("rb")
        self._early = []  # Messages that came while it waited for a receipt.
        self._receipts = count()

    def close(self):
        self.input.close()
        self.socket.close()

    def log_in(self, version="1.2", **headers):
        self.cast("CONNECT", **{"accept_version": version} | headers)
        self.connected = self.expect("CONNECTED")
        return self

    def write(self, data):
        self.socket.sendall(data)

    def cast(self, command, body=b"", headers=None, **more):
        self.write(frame(command, body, headers, **more))

    def call(self, command, body=b"", headers=None, **more):
        receipt = f"r{next(self._receipts)}"
        self.cast(command, body, headers, receipt=receipt, **more)
        while (answer := read_frame(self.input)) and answer.command == "MESSAGE":
            self._early.append(answer)
        assert answer == Frame("RECEIPT", [f"receipt-id:{receipt}"], b"")

    def send(self, destination, *bodies, **headers):
        for body in bodies:
            self.call("SEND", body, destination=destination, **headers)

    def subscribe(self, destination, id="s", **headers):
        self.call("SUBSCRIBE", destination=destination, id=id, **headers)

    def read(self):
        return self._early.pop(0) if self._early else read_frame(self.input)

    def expect(self, command):
        answer = self.read()
        assert answer is not None, "the broker hung up"
        assert answer.command == command, answer
        return answer

    def message(self):
        return self.expect("MESSAGE")

    def messages(self, count):
        return [self.message() for _ in range(count)]

    def arrived(self):
        """Return the bodies of all the messages that the broker has for this client."""
        self.call("BEGIN", transaction="round trip")
        self.call("ABORT", transaction="round trip")
        return [message.body for message in self.messages(len(self._early))]

    def last_error(self):
        """Expect an ERROR and then a close. Return the error's title and text."""
        self.error = self.expect("ERROR")
        assert self.has_ended()
        return self.error["message"], self.error.body.decode()

    def has_ended(self):
        try:
            return self.read() is None
        except ConnectionResetError:
            return True
