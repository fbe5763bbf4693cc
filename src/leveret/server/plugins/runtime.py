"""The running broker, as one plugin is given it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from leveret import plugin
from leveret.broker.access.users import User
from leveret.broker.errors import not_found
from leveret.broker.session.client import Client
from leveret.management.handling.call import Shared
from leveret.runtime.future import Future
from leveret.server.loop_host import LoopHost
from leveret.server.plugin_faults import PLUGIN_ERRORS, FaultReporter
from leveret.server.plugins.channels import Channel


class PluginRuntime:
    def __init__(self, host: LoopHost, shared: Shared, faults: FaultReporter, name: str) -> None:
        self._host = host
        self._shared = shared
        self._faults = faults
        self.broker = shared.context.broker
        self.tasks: set[asyncio.Task[None]] = set()
        self.peers: plugin.Peers | None = None
        if shared.context.cluster is not None:
            from leveret.server.plugins.peers import PluginPeers

            self.peers = PluginPeers(self, shared.context.cluster.members, name)

    async def wait(self, pending: Future | None) -> None:
        if pending is not None and (not pending.done or pending.error is not None):
            await self._host.wait(pending)
        self.broker.scheduler.read_clock()

    async def attempt(self, action: Callable[[], Any]) -> Any:
        self.broker.scheduler.read_clock()
        return await self._shared.attempt(action)

    @contextlib.asynccontextmanager
    async def channel(
        self, vhost: str = "/", user: User | None = None
    ) -> AsyncIterator[plugin.Channel]:
        if vhost not in self.broker.vhosts:
            raise not_found(f"no vhost '{vhost}'")
        client = Client(self.broker.vhosts[vhost], user or self.broker.users.local_operator)
        with contextlib.closing(Channel(self, client)) as channel:
            yield channel

    def guard(self, call: Callable[[], object]) -> None:
        if not self._host.is_halted():
            try:
                call()
            except PLUGIN_ERRORS as error:
                self.report_fault("in a callback", error)

    def node_for(self, key: str) -> str | None:
        cluster = self._shared.context.cluster
        if cluster is None:
            return self.broker.options.node_name
        from leveret.cluster.overview import node_for

        return node_for(cluster.members, key)

    def on_nodes_changed(self, callback: Callable[[], None]) -> None:
        cluster = self._shared.context.cluster
        if cluster is not None:
            from leveret.cluster.overview import watch_working_nodes

            watch_working_nodes(cluster.members, lambda: self.guard(callback))

    def report_fault(self, doing: str, error: BaseException, may_quote: bool = True) -> None:
        self._faults.report(doing, error, may_quote)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It is cancelled when the broker stops."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task
