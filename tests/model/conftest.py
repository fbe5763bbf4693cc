from contextlib import closing

import pytest

from tests.model.manual import ManualNode

pytest.register_assert_rewrite("tests.model.client", "tests.model.pair")


@pytest.fixture
def node():
    with closing(ManualNode()) as started:
        yield started
