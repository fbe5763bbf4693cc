import pytest

from tests.support.operator import Operator
from tests.support.process import BrokerProcess


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("access") / "data") as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def operator(broker):
    """Works in a virtual host of its own."""
    with Operator(broker) as at_work:
        yield at_work
