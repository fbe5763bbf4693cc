"""A node that is started and stopped by calls, on the current event loop."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from dataclasses import replace
from typing import Any

import psutil
from msgspec import structs

from leveret.embedding.descriptors import PortSockets, release_in_child, shut_down
from leveret.server.node import Node, NodeOptions, run_node
from leveret.server.settings import Settings
from leveret.storage.layout import LOCK

# A client may belong to the very thread that waits for the stop, and then cannot answer.
_GOODBYE_SECONDS = 0.05

_log = logging.getLogger("leveret")
_running: set["Instance"] = set()


def _leave_brokers_to_parent() -> None:
    while _running:
        instance = _running.pop()
        release_in_child(instance.options.former_listeners, instance.settings.data_path() / LOCK)


os.register_at_fork(after_in_child=_leave_brokers_to_parent)


class Instance:
    """It keeps its data, its ports and its clock from one `start` to the next."""

    def __init__(self, settings: Settings, is_temporary: bool, owns_loop: bool) -> None:
        self.settings = settings
        self.options = NodeOptions(_GOODBYE_SECONDS, owns_loop=owns_loop)
        self._is_temporary = is_temporary
        self._temporary_dir: str | None = None
        self._node: Node | None = None
        self._task: asyncio.Task[None] | None = None
        self._stopping: asyncio.Future[None] | None = None

    def node(self) -> Node:
        if self._node is None:
            raise RuntimeError("the broker is not running")
        return self._node

    async def start(self) -> None:
        if self._is_temporary and self._temporary_dir is None:
            self._temporary_dir = tempfile.mkdtemp(prefix="leveret-")
            self.settings = structs.replace(self.settings, data_dir=self._temporary_dir)
        loop = asyncio.get_running_loop()
        ready, self._stopping = loop.create_future(), loop.create_future()
        # In a task of its own, so that a caller's cancellation cannot cut a stop in half.
        self._task = asyncio.create_task(self._run(ready, self._stopping), name="leveret")
        await asyncio.wait([ready, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            await self.stop()

    async def stop(self) -> None:
        """Raises what kept it from starting, or made it fail."""
        life, stopping, self._task = self._task, self._stopping, None
        if life is None or stopping is None:
            return
        stopping.set_result(None)
        cancelled = None
        while not life.done():
            try:
                await asyncio.wait([life])
            except asyncio.CancelledError as error:
                cancelled = error
        if not life.cancelled():
            life.result()
        if cancelled is not None:
            raise cancelled

    def remove_files(self) -> None:
        if self._temporary_dir is not None:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._temporary_dir)

    async def _run(self, ready: asyncio.Future[None], stopping: asyncio.Future[None]) -> None:
        accepted: dict[int, int] = {}
        _running.add(self)
        try:
            async with run_node(self.settings, self.options) as node:
                self._node, failure = node, node.host.failure
                self.options = replace(self.options, former_listeners=tuple(node.listeners))
                ready.set_result(None)
                either: list[asyncio.Future[Any]] = [stopping, failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                self.options = replace(self.options, clock_ahead_ms=node.host.ahead_ms)
                with contextlib.suppress(OSError, psutil.Error):  # Stopping must not depend on it.
                    sockets = PortSockets(node.listeners)
                    accepted = sockets.accepted
                    shut_down(sockets.listening)
                if failure.done():
                    _log.error("The broker has stopped.", exc_info=failure.result())
                    raise failure.result()
        finally:
            self._node = None
            _running.discard(self)
            shut_down(accepted)
            for _ in range(3):  # Transports close their sockets in later turns of the loop.
                await asyncio.sleep(0)
