"""Fixtures that install a test's plugin and run a broker with it."""

import contextlib
import sys
from types import ModuleType

import pika
import pytest
from pika.exceptions import AMQPError

from leveret import Broker


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give a function that writes package metadata as pip does, with an entry point to `setup`."""
    module = ModuleType("plugins_under_test")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def install_as(name, setup, package="trial"):
        site = tmp_path / f"site-{package}"
        (info := site / f"{package}-2.1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.1\n")
        setattr(module, package, setup)
        target = setup if isinstance(setup, str) else f"{module.__name__}:{package}"
        (info / "entry_points.txt").write_text(f"[leveret.plugins]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(site)

    return install_as


@pytest.fixture
def start(install):
    """Give a function that runs a broker with the plugin `trial` until the test ends."""
    with contextlib.ExitStack() as running:

        def start_with(setup, table=None, **settings):
            install("trial", setup)
            plugin = {"trial": table or {}}
            return running.enter_context(Broker(plugins=["trial"], plugin=plugin, **settings))

        yield start_with


@pytest.fixture
def open_channel(start):
    """Give a function that opens a channel in confirm mode, on a connection of its own."""
    connections = []

    def open_to(broker, name="guest", password="guest"):
        parameters = pika.URLParameters(broker.url)
        parameters.credentials = pika.PlainCredentials(name, password)
        connections.append(pika.BlockingConnection(parameters))
        channel = connections[-1].channel()
        channel.confirm_delivery()
        return channel

    yield open_to
    for connection in connections:
        with contextlib.suppress(AMQPError):
            connection.close()
