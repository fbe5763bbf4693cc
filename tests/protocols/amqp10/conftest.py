from contextlib import ExitStack, closing

import pytest

from tests.protocols.amqp10.raw import RawClient


@pytest.fixture
def dial(next_url, new_name):
    """Makes raw clients that have sent nothing yet. They close before `new_name` cleans up."""
    with ExitStack() as clients:
        yield lambda url=None: clients.enter_context(closing(RawClient(url or next_url())))


@pytest.fixture
def raw(dial):
    """A raw client with a session on channel 0."""
    return dial().open().begin()
