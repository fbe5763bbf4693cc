import pytest

pytest.register_assert_rewrite("tests.cli.commands")

from tests.cli.commands import Ctl  # noqa: E402
from tests.support.process import BrokerProcess  # noqa: E402


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("cli") / "data") as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture
def broker_url(broker):
    """So that `channel`, `queue` and the like use this module's broker."""
    return broker.url


@pytest.fixture
def ctl(broker):
    return Ctl("--data-dir", broker.data_dir)
