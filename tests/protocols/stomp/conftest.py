from contextlib import ExitStack, closing

import pytest

from tests.protocols.stomp.client import Stomp, port_of
from tests.support.operator import PASSWORD
from tests.support.process import BrokerProcess


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stomp") / "data"
    with BrokerProcess(folder, stomp_port=0, web_stomp_port=0) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def channel(operator):
    return operator.channel()


@pytest.fixture
def dial(broker):
    """Provide a function that opens raw clients that have sent nothing yet."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Stomp(port_of(broker))))


@pytest.fixture
def log_in(dial, operator):
    def connect(version="1.2", user=None, **headers):
        login = {"login": user, "passcode": PASSWORD} if user else {}
        return dial().log_in(version, host=operator.vhost, **login, **headers)

    return connect


@pytest.fixture
def client(log_in):
    return log_in()


@pytest.fixture
def listed(operator):
    """Provide a function that lists one kind of object in the test's virtual host."""

    def read(kind):
        items = operator.request("GET", kind)[1]
        return [item for item in items if item.get("queue", item)["vhost"] == operator.vhost]

    return read
