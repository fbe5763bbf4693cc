"""Fixtures for the tests of commands."""

import pytest

pytest.register_assert_rewrite("tests.cli.commands")

from tests.cli.commands import Ctl  # noqa: E402
from tests.support.shared_broker import broker  # noqa: E402, F401


@pytest.fixture
def broker_url(broker):  # noqa: F811
    """Point `channel`, `queue` and similar fixtures at this module's broker."""
    return broker.url


@pytest.fixture
def ctl(broker):  # noqa: F811
    return Ctl("--data-dir", broker.data_dir)
