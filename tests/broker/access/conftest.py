import pytest

from tests.support.operator import Operator
from tests.support.shared_broker import broker  # noqa: F401


@pytest.fixture
def operator(broker):  # noqa: F811
    """Works in a virtual host of its own."""
    with Operator(broker) as at_work:
        yield at_work
