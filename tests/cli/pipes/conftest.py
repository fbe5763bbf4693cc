"""Fixtures for the tests of `leveret publish` and `leveret consume`."""

import pytest

from tests.cli.commands import LEVERET


@pytest.fixture
def command(broker):
    return lambda *words, query="": [*LEVERET, *words, "--url", broker.url + query]
