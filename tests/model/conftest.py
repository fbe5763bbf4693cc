import pytest

pytest.register_assert_rewrite("tests.model.client", "tests.model.pair")
