from contextlib import ExitStack, closing

import pytest

from tests.protocols.stream.client import OK, StreamClient, port_of
from tests.server.network.test_tls import Authority
from tests.support.operator import PASSWORD
from tests.support.process import BrokerProcess


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority")).install()


@pytest.fixture(scope="package")
def broker(tmp_path_factory, authority):
    settings = {
        "stream_port": 0,
        "streams_port": 0,
        "tls_certificate": authority.certificate,
        "tls_client_ca": authority.ca_file,
        "tls_login_from": "common_name",
        "password_hashing": "sha256",
    }
    with BrokerProcess(tmp_path_factory.mktemp("stream") / "data", **settings) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def dial(broker):
    """Provide a function that opens raw clients that have sent nothing yet."""
    with ExitStack() as stack:

        def open_socket(tls=None):
            port = port_of(broker, "streams" if tls else "stream")
            return stack.enter_context(closing(StreamClient(port, tls)))

        yield open_socket


@pytest.fixture
def log_in(dial, operator):
    def open_client(user=None, **tuning):
        credentials = (user, PASSWORD) if user else ()
        return dial().log_in(*credentials, vhost=operator.vhost, **tuning)

    return open_client


@pytest.fixture
def client(log_in):
    """A client that has created the stream "s", and has the publisher 0 for it."""
    client = log_in()
    assert client.create("s") == client.declare("s") == OK
    return client
