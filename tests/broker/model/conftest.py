import pytest

pytest.register_assert_rewrite("tests.broker.model.client", "tests.broker.model.pair")
