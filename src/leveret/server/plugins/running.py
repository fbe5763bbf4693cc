"""The plugins of a running broker: their services, and the logins that they are checking."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from leveret.management.call import Shared
from leveret.management.context import PluginStatus
from leveret.plugin import Runtime
from leveret.runtime.pending import Pending
from leveret.server.loop_host import LoopHost
from leveret.server.plugins.faults import FAULTS, Faults
from leveret.server.plugins.loading import starting
from leveret.server.plugins.logins import BackEnds
from leveret.server.plugins.registry import Plugin
from leveret.storage.errors import StorageError

_STOP_SECONDS = 3.0

_T = TypeVar("_T")

_log = logging.getLogger("leveret.plugins")


class _Runtime:
    def __init__(self, host: LoopHost, shared: Shared, faults: Faults) -> None:
        self._host = host
        self._faults = faults
        self._shared = shared
        self.broker = shared.context.broker

    async def wait(self, pending: Pending | None) -> None:
        if pending is not None and not pending.done:
            await self._shared.context.wait(pending)
        self.broker.scheduler.read_clock()

    async def attempt(self, action: Callable[[], _T]) -> _T:
        self.broker.scheduler.read_clock()
        return await self._shared.attempt(action)

    def guard(self, call: Callable[[], object]) -> None:
        if self._host.is_halted():
            return
        try:
            call()
        except StorageError as error:
            self._host.fail(error)
        except FAULTS as error:
            self._faults.note("in a callback", error)


class RunningPlugins:
    def __init__(self, plugins: list[Plugin]) -> None:
        self._plugins = plugins
        self._chain = [
            (each, plugin.faults) for plugin in plugins for each in plugin.authenticators
        ]
        self._back_ends = BackEnds(self._chain)
        self._runtimes: dict[Plugin, Runtime] = {}
        self._services: dict[asyncio.Task[None], Plugin] = {}

    def prepare(self, host: LoopHost, shared: Shared) -> None:
        if self._chain:
            shared.context.broker.logins.ask_elsewhere = self._back_ends.ask
        for plugin in self._plugins:
            runtime = self._runtimes[plugin] = _Runtime(host, shared, plugin.faults)
            with starting(plugin):
                for prepare in plugin.preparations:
                    prepare(runtime)

    async def start(self) -> None:
        for plugin, runtime in self._runtimes.items():
            for run in plugin.services:
                self._services[asyncio.create_task(_serve(plugin, run, runtime))] = plugin
        await asyncio.sleep(0)  # Each takes its first step before a client can come.

    async def stop(self) -> None:
        tasks = [*self._services, *self._back_ends.tasks]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        for task, plugin in self._services.items():
            if task.cancel():
                _log.warning("A service of the plugin %r did not stop in time.", plugin.name)

    def statuses(self) -> list[PluginStatus]:
        return [
            PluginStatus(
                name=plugin.name,
                package=plugin.package,
                version=plugin.version,
                exchange_types=plugin.descriptions,
                protocols=[] if plugin.protocol is None else [plugin.protocol.name],
                routes=[f"{route.method} {route.path}" for route in plugin.routes],
                authenticators=len(plugin.authenticators),
                services=len(plugin.services),
                services_failed=plugin.services_failed,
                faults=plugin.faults.count,
            )
            for plugin in self._plugins
        ]


async def _serve(
    plugin: Plugin, run: Callable[[Runtime], Awaitable[None]], runtime: Runtime
) -> None:
    try:
        await run(runtime)
    except FAULTS as error:
        plugin.services_failed += 1
        plugin.faults.note("in a service, which has ended", error)
