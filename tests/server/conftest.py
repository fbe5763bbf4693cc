"""Fixtures for the tests of the server."""

from tests.support.restarting import (  # noqa: F401
    broker,
    data_dir,
    ending,
    faults,
    faults_library,
    start,
)
