"""A `broker` that the tests of one module share."""

import pytest

from tests.support.process import BrokerProcess


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("broker") / "data") as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()
