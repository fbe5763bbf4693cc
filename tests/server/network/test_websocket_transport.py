"""The WebSocket layer under a stub protocol. The tests of STOMP and MQTT cover it in the broker."""

import asyncio
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
import trustme
import uvloop
import websocket
from websocket import ABNF

from leveret.server.network.websocket import WebSockets
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only

MESSAGE_BYTES_MAX = 1 << 20
BROWSER = "User-Agent: Mozilla/5.0"


def message_end(data, start):
    return start + 4 + int.from_bytes(data[start : start + 4], "big")


def framed(body):
    return len(body).to_bytes(4, "big") + body


class Recorder(asyncio.Protocol):
    """A protocol that records what its transport tells it."""

    def __init__(self):
        self.endpoint = SimpleNamespace(is_loopback=True)
        self.received = bytearray()
        self.is_paused = self.is_lost = False

    def connection_made(self, transport):
        self.transport = transport
        transport.set_write_buffer_limits(1, 0)

    def data_received(self, data):
        self.received += data

    def pause_writing(self):
        self.is_paused = True

    def resume_writing(self):
        self.is_paused = False

    def connection_lost(self, exc):
        self.is_lost = True


class Rig:
    """A WebSocket server for a `Recorder`, on an event loop of its own."""

    def __init__(self, loop, stack):
        self.loop, self.stack = loop, stack
        self.protocols, self.lines = [], []
        log = SimpleNamespace(warning=lambda text, *values: self.lines.append(text % values))
        origins, names = frozenset({"https://shop.example/"}), frozenset({"mq.example"})
        self.sockets = self.call(WebSockets, log, origins, names, MESSAGE_BYTES_MAX)
        stack.callback(self.call, self.sockets.abort)

    def call(self, function, *values):
        async def run():
            result = function(*values)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result(DEADLINE_S)

    def listen(self, ends=message_end, tls=None):
        def record():
            self.protocols.append(Recorder())
            return self.protocols[-1]

        factory = self.sockets.wrap(record, ("v2.test", "test"), ends)
        server = self.call(lambda: self.loop.create_server(factory, "127.0.0.1", 0, ssl=tls))
        self.stack.callback(self.call, server.close)
        return server.sockets[0].getsockname()[1]

    def connect(self, port=None, path="/ws", scheme="ws", **options):
        url, count = f"{scheme}://127.0.0.1:{port or self.listen()}{path}", len(self.protocols)
        client = websocket.create_connection(url, DEADLINE_S, **options)
        self.stack.callback(client.shutdown)
        wait_until(lambda: self.call(lambda: len(self.protocols) > count))
        return client, self.protocols[-1]

    def refusal(self, **options):
        with pytest.raises(websocket.WebSocketBadStatusException) as refused:
            self.connect(**options)
        return refused.value.status_code


@pytest.fixture
def rig():
    with closing(uvloop.new_event_loop()) as loop, ExitStack() as stack:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        rig = Rig(loop, stack)
        yield rig
        rig.call(rig.sockets.abort)
        wait_until(lambda: all(protocol.is_lost for protocol in rig.protocols))
        wait_until(lambda: rig.call(lambda: len(asyncio.all_tasks()) == 1))


def close_code(client):
    kind, data = client.recv_data()
    assert kind == ABNF.OPCODE_CLOSE
    return int.from_bytes(data[:2], "big")


def is_cut_off(connected):
    with suppress(ConnectionError):
        while connected.recv(65536):
            pass
    return True


def test_each_frame_is_a_message_and_text_if_it_is_utf8(rig):
    client, protocol = rig.connect()
    frames = [framed(body) for body in (b"a", "é".encode(), b"\xff", b"x" * 256, b"y" * 65536)]
    rig.call(protocol.transport.writelines, [b"".join(frames[:3]), *map(memoryview, frames[3:])])
    text, binary = ABNF.OPCODE_TEXT, ABNF.OPCODE_BINARY
    expected = list(zip([text, text, binary, text, text], frames, strict=True))
    assert [client.recv_data() for _ in frames] == expected


def test_a_frame_over_several_writes_is_one_message_that_a_ping_does_not_tear(rig):
    client, protocol = rig.connect()
    large = framed(b"z" * 1000)
    rig.call(protocol.transport.write, large[:10])
    client.ping(b"there?")
    assert client.recv_data(control_frame=True) == (ABNF.OPCODE_PONG, b"there?")
    rig.call(protocol.transport.write, large[10:500])
    rig.call(protocol.transport.write, large[500:] + framed(b"next"))
    assert client.recv_data() == (ABNF.OPCODE_BINARY, large)
    assert client.recv_data() == (ABNF.OPCODE_TEXT, framed(b"next"))


def test_input_is_a_stream_whatever_its_messages_and_outlasts_the_socket(rig):
    client, protocol = rig.connect()
    client.send("é")
    client.send_binary(b"")
    for _ in range(1000):
        client.send_binary(b"\xff")
    client.shutdown()
    wait_until(lambda: protocol.is_lost)
    assert protocol.received == "é".encode() + b"\xff" * 1000


def test_a_binary_protocol_sends_no_text_and_takes_none(rig):
    client, protocol = rig.connect(rig.listen(ends=None))
    rig.call(protocol.transport.write, b"plain")
    assert client.recv_data() == (ABNF.OPCODE_BINARY, b"plain")
    client.send("text")
    assert close_code(client) == 1003
    assert not protocol.received


def test_paths_and_subprotocols(rig):
    assert rig.connect(subprotocols=["other", "test"])[0].subprotocol == "test"
    assert rig.connect(path="/test?x=1")[0].connected
    assert rig.refusal(subprotocols=["other"]) == 400
    assert rig.refusal(path="/") == 404


@pytest.mark.parametrize(
    ("origin", "host", "header", "is_loopback"),
    [
        (None, "any.example", [], True),
        ("https://Shop.example", "any.example", [BROWSER], True),
        ("http://localhost:3000", "127.0.0.1:1", [BROWSER], True),
        ("http://[::1]:3000", "localhost:1", [BROWSER], True),
        ("https://mq.example", "mq.example:1", [BROWSER], True),
        ("http://any.example:1", "any.example:1", [], False),
    ],
)
def test_origins_that_are_let_in(rig, origin, host, header, is_loopback):
    _, protocol = rig.connect(origin=origin, suppress_origin=not origin, host=host, header=header)
    assert protocol.endpoint.is_loopback is is_loopback


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("https://other.example", "127.0.0.1:1"),
        ("http://shop.example", "127.0.0.1:1"),
        ("http://localhost.other.example", "localhost:1"),
        ("http://192.0.2.1", "127.0.0.1:1"),
        ("null", "localhost:1"),
        ("http://[", "localhost:1"),
        ("http://rebound.example:1", "rebound.example:1"),
    ],
)
def test_origins_that_are_refused(rig, origin, host):
    assert rig.refusal(origin=origin, host=host, header=[BROWSER]) == 403
    assert "websocket_origins" in rig.lines[-1]
    assert not rig.protocols


def test_a_message_may_have_the_limit_and_no_more(rig):
    client, protocol = rig.connect()
    client.send_binary(bytes(MESSAGE_BYTES_MAX))
    wait_until(lambda: len(protocol.received) == MESSAGE_BYTES_MAX)
    client.sock.sendall(ABNF.create_frame(bytes(2 << 20), ABNF.OPCODE_BINARY).format()[:100])
    assert close_code(client) == 1009
    wait_until(lambda: protocol.is_lost)


def test_unfinished_messages_share_a_budget(rig):
    rig.sockets.unfinished_bytes_max = MESSAGE_BYTES_MAX
    frame = ABNF.create_frame(bytes(MESSAGE_BYTES_MAX), ABNF.OPCODE_BINARY).format()
    (hoarder, _), (modest, protocol) = rig.connect(), rig.connect()
    hoarder.sock.sendall(frame[:900_000])
    modest.sock.sendall(frame[:200_000])
    assert is_cut_off(hoarder.sock)
    rig.sockets.unfinished_bytes_max *= 2
    modest.sock.sendall(frame[200_000:])
    wait_until(lambda: len(protocol.received) == MESSAGE_BYTES_MAX)


def test_a_handshake_has_a_deadline_which_an_open_socket_has_not(rig):
    client, protocol = rig.connect()
    rig.sockets.handshake_seconds = 0.05
    with socket.create_connection(("127.0.0.1", rig.listen()), DEADLINE_S) as slow:
        slow.sendall(b"GET /ws HTTP/1.1\r\n")
        assert is_cut_off(slow)
    client.send("still here")
    wait_until(lambda: protocol.received == b"still here")


def test_a_protocol_that_pauses_holds_its_client_back(rig):
    client, protocol = rig.connect()
    rig.call(protocol.transport.pause_reading)
    frame, sent = ABNF.create_frame(bytes(65536), ABNF.OPCODE_BINARY).format(), 0
    client.sock.settimeout(0.3)
    with suppress(TimeoutError):
        while sent < 2000:
            client.sock.sendall(frame)
            sent += 1
    assert sent < 2000
    assert len(protocol.received) <= 65536
    rig.call(protocol.transport.resume_reading)
    wait_until(lambda: len(protocol.received) == sent * 65536)


def test_a_client_that_does_not_read_holds_its_protocol_back(rig):
    client, protocol = rig.connect(rig.listen(ends=None))
    rig.call(protocol.transport.write, bytes(32 << 20))
    assert protocol.is_paused
    assert rig.call(protocol.transport.get_write_buffer_size) > 0
    assert sum(len(client.recv()) for _ in range(512)) == 32 << 20
    wait_until(lambda: not protocol.is_paused)


def test_closing_follows_what_was_written_also_over_tls(rig):
    authority = trustme.CA()
    own, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(own)
    authority.configure_trust(theirs)
    client, protocol = rig.connect(rig.listen(tls=own), scheme="wss", sslopt={"context": theirs})
    assert protocol.transport.get_extra_info("ssl_object") is not None
    rig.call(lambda: (protocol.transport.write(framed(b"bye")), protocol.transport.close()))
    assert client.recv() == framed(b"bye").decode()
    assert close_code(client) == 1000
    wait_until(lambda: protocol.is_lost)
