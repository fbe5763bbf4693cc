from contextlib import closing

import pytest

from tests.broker.stream.reading import STREAM, Reader
from tests.protocols.stomp.client import Stomp, port_of
from tests.support.process import BrokerProcess


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("streams") / "data", stomp_port=0) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def channel(operator):
    return operator.channel()


@pytest.fixture
def stream(channel):
    channel.queue_declare("log", durable=True, arguments=STREAM)
    return "log"


@pytest.fixture
def read(operator):
    """Provide a function that starts a consumer of the stream "log", on a new connection."""
    return lambda *args, **options: Reader(operator.connect().channel(), "log", *args, **options)


@pytest.fixture
def stomp(broker, operator):
    with closing(Stomp(port_of(broker))) as client:
        yield client.log_in(host=operator.vhost)
