"""Fixtures for a broker that a test stops, starts again, and gives a faulty disk."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.running import Broker


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(data_dir):
    """Starts a broker on `data_dir`; each keyword is a setting."""
    brokers = []

    def start_broker(**settings):
        brokers.append(Broker(data_dir, **settings))
        return brokers[-1].start()

    yield start_broker
    for broker in brokers:
        if broker.is_running:
            broker.kill()
        assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture(params=["kill", "stop"])
def ending(request):
    """Each way for a broker to end: kill -9, and SIGTERM."""
    return request.param


class Faults:
    """The switches that faults.c reads."""

    def __init__(self, folder):
        self._folder = folder

    def set(self, name, number=0):
        draft = self._folder / "draft"
        draft.touch()
        os.truncate(draft, number)
        draft.replace(self._folder / name)

    def clear(self, name):
        (self._folder / name).unlink()


@pytest.fixture(scope="session")
def faults_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def faults(faults_library, tmp_path, monkeypatch):
    """Applies to the brokers that the test starts from here on."""
    folder = tmp_path / "faults"
    folder.mkdir()
    monkeypatch.setenv("FAULTS_DIR", str(folder))
    monkeypatch.setenv("LD_PRELOAD", str(faults_library))
    return Faults(folder)
