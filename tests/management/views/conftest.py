"""Fixtures for the tests of the API's views."""

import pytest


@pytest.fixture
def findings(api, vhost):
    """Return a function that gives the parameters of a queue's findings, by their codes."""

    def of(queue="q", user=api):
        found = user.get(f"queues/{vhost}/{queue}")["diagnosis"]
        return {finding["code"]: finding["parameters"] for finding in found}

    return of
