"""pytest fixtures for tests that need a broker. The broker is imported only when one is used."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from leveret.embedding import Broker, BrokerControl


class _SharedBroker:
    """The broker that a process's tests share, until one changes more than its own virtual host."""

    def __init__(self) -> None:
        self._running = contextlib.ExitStack()
        self._broker: Broker | None = None
        self._settings: dict[str, object] = {}
        self._numbers = itertools.count(1)

    @contextlib.contextmanager
    def use_vhost(self, settings: dict[str, object]) -> Iterator[BrokerControl]:
        """Yield a new virtual host for one test, starting the broker first if necessary."""
        from leveret.embedding import Broker, BrokerControl

        if self._broker is None or settings != self._settings:
            self.stop()
            self._broker, self._settings = self._running.enter_context(Broker(**settings)), settings
        is_reusable = False
        try:
            control = BrokerControl(self._broker, f"test-{next(self._numbers)}")
            yield control
            control.delete_vhost()
            is_reusable = not control.reaches_beyond_vhost
        finally:
            if not is_reusable:
                self.stop()

    def stop(self) -> None:
        self._broker = None
        self._running.close()


@pytest.fixture(scope="session")
def leveret_settings() -> dict[str, object]:
    """Keywords for `Broker`. Override this fixture to change them."""
    return {}


@pytest.fixture(scope="session")
def _leveret_shared() -> Iterator[_SharedBroker]:
    shared = _SharedBroker()
    yield shared
    shared.stop()


@pytest.fixture
def _leveret_vhost(
    _leveret_shared: _SharedBroker, leveret_settings: dict[str, object]
) -> Iterator[BrokerControl]:
    with _leveret_shared.use_vhost(dict(leveret_settings)) as control:
        yield control


@pytest.fixture
def amqp_url(_leveret_vhost: BrokerControl) -> str:
    """The URL of an empty virtual host, which is deleted after the test."""
    return _leveret_vhost.url


@pytest.fixture
def leveret_broker(_leveret_vhost: BrokerControl) -> Iterator[BrokerControl]:
    """A `BrokerControl` for `amqp_url`, to inspect queues, advance the clock and cause failures."""
    yield _leveret_vhost
    _leveret_vhost.unblock_publishers()
