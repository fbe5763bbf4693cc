import pytest

from tests.cli.commands import LEVERET


@pytest.fixture
def command(broker):
    return lambda *words, query="": [*LEVERET, *words, "--url", broker.url + query]
