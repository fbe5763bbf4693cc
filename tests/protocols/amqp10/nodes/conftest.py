from contextlib import ExitStack, closing

import pytest

from tests.support.proton_client import Proton


@pytest.fixture
def dial(next_url, new_name):
    """Provide a function that connects Proton. With `--spread`, each gets the next node."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Proton(next_url(), **options)))


@pytest.fixture
def client(dial):
    return dial()
