import pytest

from tests.support.operator import Operator
from tests.support.shared_broker import broker  # noqa: F401


@pytest.fixture
def operator(broker):  # noqa: F811
    """An operator with a new virtual host."""
    with Operator(broker) as at_work:
        yield at_work
