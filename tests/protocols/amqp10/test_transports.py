"""AMQP 1.0 over TLS and WebSocket, and the mechanisms that the settings offer."""

import socket
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import websocket

from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import SASL_HEADER
from tests.protocols.amqp10.raw import TIMEOUT_SECONDS, RawClient, message
from tests.server.network.test_tls import Authority, serving

pytestmark = pytest.mark.leveret_only


class WebSocketClient(RawClient):
    """A raw client whose bytes travel in binary messages."""

    def __init__(self, url, **options):
        self._start("amqp://guest:guest@localhost/")
        self.socket = websocket.create_connection(
            url, TIMEOUT_SECONDS, subprotocols=["amqp"], **options
        )
        self._unread = b""

    def write(self, data):
        self.socket.send_binary(data[:5])  # Even a protocol header may be split.
        self.socket.send_binary(data[5:])

    def read_bytes(self, count):
        while len(self._unread) < count:
            self._unread += self.socket.recv()
        data, self._unread = self._unread[:count], self._unread[count:]
        return data

    def close(self):
        self.socket.close()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls")).install()


@pytest.fixture(scope="module")
def broker(tmp_path_factory, authority):
    settings = {"web_amqp_port": 0, "web_amqps_port": 0, "tls_login_from": "common_name"}
    folder = tmp_path_factory.mktemp("broker")
    with serving(folder, authority, anonymous_login=False, **settings) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.mark.parametrize(("scheme", "path"), [("ws", ""), ("wss", "ws")])
def test_a_message_passes_over_websocket(broker, authority, scheme, path):
    tls = {"context": authority.context()}
    with closing(WebSocketClient(broker.listener(scheme) + path, sslopt=tls)) as raw:
        assert raw.socket.subprotocol == "amqp"
        raw.open().begin()
        assert raw.publish(raw.sender(scheme), message(bytes(300_000))) == p.Accepted()
        raw.receiver(scheme, credit=1)
        assert raw.receive().body == bytes(300_000)


@pytest.mark.parametrize(
    ("name", "mechanism", "code"),
    [
        ("guest", "EXTERNAL", p.SASL_OK),
        ("stranger", "EXTERNAL", p.SASL_AUTH),
        ("guest", "ANONYMOUS", p.SASL_AUTH),
    ],
)
def test_a_certificate_logs_in_and_anonymous_can_be_off(broker, authority, name, mechanism, code):
    plain = socket.create_connection(("127.0.0.1", urlsplit(broker.listener("amqps")).port))
    secure = authority.context(name).wrap_socket(plain, server_hostname="127.0.0.1")
    with closing(RawClient(broker.url, secure)) as raw:
        raw.write(SASL_HEADER + p.frame(0, p.SaslInit(mechanism, b"")))
        assert raw.read_login() == code
        assert raw.mechanisms == ("EXTERNAL", "PLAIN")
