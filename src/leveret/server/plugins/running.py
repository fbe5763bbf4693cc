"""Starts and stops the plugins of a node."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from leveret.management.context import PluginStatus
from leveret.management.handling.call import SharedState
from leveret.plugin import Runtime
from leveret.server.loop_host import LoopHost
from leveret.server.plugin_faults import PLUGIN_ERRORS, reraise_if_cancelled
from leveret.server.plugins.loading import starting
from leveret.server.plugins.logins import AuthBackends
from leveret.server.plugins.registry import Plugin
from leveret.server.plugins.runtime import PluginRuntime

_STOP_SECONDS = 3.0

_log = logging.getLogger("leveret.plugins")


class RunningPlugins:
    """The plugins of a running broker, with their services and their pending logins."""

    def __init__(self, plugins: list[Plugin]) -> None:
        self._plugins = plugins
        self._chain = [
            (authenticator, plugin.faults)
            for plugin in plugins
            for authenticator in plugin.authenticators
        ]
        self._auth_backends = AuthBackends(self._chain)
        self._prepared: list[Plugin] = []

    def prepare(self, host: LoopHost, shared: SharedState) -> None:
        """Give each plugin its runtime, and run its `on_start` callbacks."""
        if self._chain:
            shared.broker.logins.external_backend = self._auth_backends.ask
        for plugin in self._plugins:
            plugin.runtime = PluginRuntime(host, shared, plugin.faults, plugin.name)
            self._prepared.append(plugin)
            with starting(plugin):
                for prepare in plugin.preparations:
                    prepare(plugin.runtime)

    async def start(self) -> None:
        for plugin in self._plugins:
            for run in plugin.services:
                plugin.runtime.spawn(_serve(plugin, run))
        await asyncio.sleep(0)  # Each service takes its first step before any client connects.

    async def stop(self) -> None:
        tasks = self._auth_backends.tasks.union(
            *[plugin.runtime.tasks for plugin in self._prepared]
        )
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        for plugin in self._prepared:
            if any([task.cancel() for task in plugin.runtime.tasks]):
                _log.warning("The plugin %r did not stop in time.", plugin.name)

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


async def _serve(plugin: Plugin, run: Callable[[Runtime], Awaitable[None]]) -> None:
    try:
        await run(plugin.runtime)
    except PLUGIN_ERRORS as error:
        reraise_if_cancelled(error)
        plugin.services_failed += 1
        plugin.runtime.report_fault("in a service, which has ended", error)
