"""TLS listeners, client certificates and the reloading of certificates."""

import socket
import ssl
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pika
import pytest
import trustme
from pika.credentials import ExternalCredentials
from pika.exceptions import AMQPConnectionError, ProbableAuthenticationError

from tests.support.messaging import Inbox, get, publish
from tests.support.operator import Operator
from tests.support.process import BrokerProcess
from tests.support.running import leveret, refusal
from tests.support.waiting import DEADLINE_S
from tests.support.wire import PROTOCOL_HEADER

pytestmark = pytest.mark.leveret_only


class Authority:
    def __init__(self, folder):
        self._ca = trustme.CA()
        self.certificate, self.ca_file = folder / "server.pem", folder / "ca.pem"

    def install(self):
        issued = self._ca.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.certificate)
        self._ca.cert_pem.write_to_path(self.ca_file)
        return self

    def context(self, common_name=None, issuer=None):
        context = ssl.create_default_context()
        self._ca.configure_trust(context)
        if common_name:
            (issuer or self)._ca.issue_cert(
                f"{common_name}.test",
                "till@shop.test",
                "second.test",
                common_name=common_name,
                organization_name="Shop, Ltd",
                organization_unit_name="Orders",
            ).configure_cert(context)
        return context


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path).install()


def serving(tmp_path, authority, **settings):
    files = {"tls_certificate": authority.certificate, "tls_client_ca": authority.ca_file}
    return BrokerProcess(tmp_path / "data", amqps_port=0, https_port=0, **files, **settings)


def connect(broker, context, **options):
    port = urlsplit(broker.listener("amqps")).port
    tls = pika.SSLOptions(context, "127.0.0.1")
    parameters = pika.ConnectionParameters("127.0.0.1", port, ssl_options=tls, **options)
    return closing(pika.BlockingConnection(parameters))


def https_status_line(broker, context):
    address = ("127.0.0.1", urlsplit(broker.listener("https")).port)
    plain = socket.create_connection(address, DEADLINE_S)
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
        secure.sendall(b"GET /api/whoami HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        return secure.recv(12)


def test_messages_of_every_size_pass_over_tls(tmp_path, authority):
    bodies = [bytes([size % 251]) * size for size in (0, 100, 200_000, 20_000_000)] + [
        b"x" * 9000
    ] * 2000
    with serving(tmp_path, authority) as broker, connect(broker, authority.context()) as connection:
        channel = connection.channel()
        channel.queue_declare("q")
        publish(channel, "q", *bodies)
        assert Inbox(channel, "q", auto_ack=True).wait_for_bodies(len(bodies)) == bodies


@pytest.mark.parametrize(
    ("source", "user"),
    [
        ("common_name", "till"),
        ("subject_alternative_name", "till.test"),
        ("distinguished_name", r"CN=till,OU=Orders,O=Shop\, Ltd"),
    ],
)
def test_a_client_certificate_logs_in_as_its_user(tmp_path, authority, source, user):
    with (
        serving(tmp_path, authority, tls_login_from=source) as broker,
        Operator(broker) as operator,
    ):
        path = user.replace("\\", "%5C").replace(" ", "%20")
        operator.put(f"users/{path}", {"password_hash": "", "tags": ""})
        operator.permit(path, ".*", ".*", ".*")
        options = {"credentials": ExternalCredentials(), "virtual_host": operator.vhost}
        with connect(broker, authority.context("till"), **options) as connection:
            channel = connection.channel()
            channel.queue_declare("q")
            publish(channel, "q", b"", user_id=user)
            assert get(channel, "q").properties.user_id == user
        with pytest.raises(ProbableAuthenticationError):
            connect(broker, authority.context("stranger"), **options)
        for context in (authority.context(), authority.context("till", Authority(tmp_path))):
            with pytest.raises((AMQPConnectionError, OSError)):
                connect(broker, context, **options)


def test_a_required_certificate_is_required_of_amqp_clients(tmp_path, authority):
    with serving(tmp_path, authority, tls_client_certificate="required", tls_only=True) as broker:
        with pytest.raises((AMQPConnectionError, OSError)):
            connect(broker, authority.context())
        with connect(broker, authority.context("anyone")) as connection:
            assert connection.is_open
        assert (broker.listener("amqp"), broker.listener("http")) == (None, None)


def test_new_certificates_are_used_without_a_restart(tmp_path, authority):
    with serving(tmp_path, authority) as broker, connect(broker, authority.context()) as old:
        authority.certificate.write_text("half written")
        assert https_status_line(broker, authority.context()) == b"HTTP/1.1 401"
        successor = Authority(tmp_path).install()
        assert https_status_line(broker, successor.context()) == b"HTTP/1.1 401"
        with connect(broker, successor.context("client")) as new:
            assert new.channel().is_open
        with pytest.raises((AMQPConnectionError, OSError)):
            connect(broker, successor.context("client", issuer=authority))
        assert old.channel().is_open
    assert "Keeping the old TLS certificate" in broker.log()


def test_a_resumed_session_does_not_outlast_its_authority(tmp_path, authority):
    context = authority.context("till")
    context.maximum_version = ssl.TLSVersion.TLSv1_2

    def greet(session=None):
        plain = socket.create_connection(address, DEADLINE_S)
        secure = sockets.enter_context(
            context.wrap_socket(plain, server_hostname="127.0.0.1", session=session)
        )
        secure.sendall(PROTOCOL_HEADER)
        return secure, secure.recv(4096)

    with serving(tmp_path, authority) as broker, ExitStack() as sockets:
        address = ("127.0.0.1", urlsplit(broker.listener("amqps")).port)
        session = greet()[0].session
        resumed, greeting = greet(session)
        assert (resumed.session_reused, b"EXTERNAL" in greeting) == (True, True)
        trustme.CA().cert_pem.write_to_path(authority.ca_file)
        greeting = b""
        with suppress(OSError):
            _, greeting = greet(session)
        assert greeting == b""


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("text", "PEM")])
def test_a_bad_certificate_stops_the_start_with_one_line(tmp_path, content, cause):
    certificate = tmp_path / "server.pem"
    if content:
        certificate.write_text(content)
    variables = {"LEVERET_TLS_CERTIFICATE": certificate}
    line = refusal(leveret("serve", "--data-dir", tmp_path / "data", variables=variables))
    assert f"cannot load {certificate}" in line
    assert cause in line
