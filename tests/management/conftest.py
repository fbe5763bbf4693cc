"""Fixtures: one broker for all the API's tests, and a new virtual host for each."""

import uuid
from contextlib import suppress
from pathlib import Path

import pika
import pytest
from pika.exceptions import AMQPError

from tests.management.client import Api
from tests.support.process import BrokerProcess


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker("leveret_only")


@pytest.fixture(scope="session")
def managed(tmp_path_factory):
    settings = {"password_hashing": "sha256", "http_host_names": "broker.example"}
    with BrokerProcess(tmp_path_factory.mktemp("managed") / "data", **settings) as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture(scope="session")
def api(managed):
    return Api.of(managed)


@pytest.fixture
def vhost(api):
    name = f"v{uuid.uuid4().hex[:10]}"
    api.put(f"vhosts/{name}")
    yield name
    api.send("DELETE", f"vhosts/{name}")


@pytest.fixture
def new_user(api):
    """Return a function that creates a user with the password "secret", and their client."""
    names = []

    def make(tags, vhost=None, configure=".*", write=".*", read=".*"):
        names.append(name := f"u{uuid.uuid4().hex[:10]}")
        api.put(f"users/{name}", password="secret", tags=tags)
        if vhost is not None:
            api.put(f"permissions/{vhost}/{name}", configure=configure, write=write, read=read)
        return api.as_user(name)

    yield make
    for name in names:
        api.send("DELETE", f"users/{name}")


@pytest.fixture
def open_channel(managed, api, vhost):
    """Return a function that connects to `vhost`, and opens a channel in confirm mode."""
    connections = []

    def open_as(user=api, **options):
        credentials = pika.PlainCredentials(*user.credentials)
        parameters = pika.ConnectionParameters(
            "127.0.0.1", managed.port, vhost, credentials, **options
        )
        connections.append(pika.BlockingConnection(parameters))
        channel = connections[-1].channel()
        channel.confirm_delivery()
        return channel

    yield open_as
    for connection in connections:
        with suppress(AMQPError):
            connection.close()
