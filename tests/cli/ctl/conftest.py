"""Fixtures for the tests of leveretctl."""

import pika
import pytest


@pytest.fixture
def log_in(connect):
    def with_password(user, password, vhost="/"):
        return connect(credentials=pika.PlainCredentials(user, password), virtual_host=vhost)

    return with_password
