"""Carries a plugin's messages to other nodes, over the cluster's control links."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.overview import unreachable_nodes
from leveret.runtime.scheduler import Scheduler
from leveret.server.plugin_faults import PLUGIN_ERRORS, FaultReporter, reraise_if_cancelled

_T = TypeVar("_T")
_Watcher = Callable[[str], None]


class PluginPeers:
    """Implements `plugin.Peers` for one plugin."""

    def __init__(
        self,
        members: Members,
        plugin_name: str,
        *,
        scheduler: Scheduler,
        faults: FaultReporter,
        guard: Callable[[Callable[[], object]], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._scheduler = scheduler
        self._faults = faults
        self._guard = guard
        self._spawn = spawn
        self._members = members
        self._prefix = f"plugin.{plugin_name}."
        self.name = members.local_name
        # Each reachable node, with the timeouts of the calls to it, which expire if it goes away.
        self._calls: dict[str, dict[asyncio.Timeout, None]] = {}
        self._watchers: list[tuple[_Watcher, _Watcher]] = []
        members.on_up.append(lambda _: self._update_reachable())
        members.on_down.append(lambda _: self._update_reachable())
        members.monitor.on_reevaluated.append(self._update_reachable)
        self._update_reachable()

    def members(self) -> list[str]:
        return list(self._members.peers)

    def reachable(self) -> list[str]:
        return list(self._calls)

    def unreached(self) -> list[str]:
        return unreachable_nodes(self._members)

    def handle(self, topic: str, kind: type[_T], handler: Callable[[str, _T], object]) -> None:
        def guarded(peer: Peer, message: _T) -> object:
            with self._refusing_faults(topic):
                answer = handler(peer.name, message)
            return self._await(topic, answer) if inspect.isawaitable(answer) else answer

        self._members.handle(self._prefix + topic, kind, guarded, after_metadata=True)

    async def call(self, node: str, topic: str, message: object, answer: type[_T]) -> _T:
        calls, timeout = self._calls.get(node), asyncio.timeout(None)
        try:
            if calls is None:
                raise PeerDownError(node)
            async with timeout:
                calls[timeout] = None
                await self._members.wait_writable(node)
                return await self._members.call(node, self._prefix + topic, message, answer)
        except (PeerDownError, TimeoutError):
            raise not_found(str(PeerDownError(node))) from None
        finally:
            if calls is not None:
                calls.pop(timeout, None)
            self._scheduler.read_clock()

    def watch(self, up: _Watcher, down: _Watcher) -> None:
        self._watchers.append((up, down))

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = self._spawn(self._run(work))
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.

    def _update_reachable(self) -> None:
        """Fail the calls to nodes that have become unreachable, and notify the watchers.

        A paused node counts as unreachable, or it would hold every call until it catches up with
        etcd.
        """
        peers = self._members.peers
        usable = [name for name, peer in peers.items() if peer.is_up and not peer.stopped_routing]
        for name in [name for name in self._calls if name not in usable]:
            for timeout in self._calls.pop(name):
                timeout.reschedule(0)
            for _, down in self._watchers:
                self._guard(partial(down, name))
        for name in [name for name in usable if name not in self._calls]:
            self._calls[name] = {}
            for up, _ in self._watchers:
                self._guard(partial(up, name))

    async def _run(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
        except PLUGIN_ERRORS as error:
            reraise_if_cancelled(error)
            self._faults.report("in work with other nodes", error)

    async def _await(self, topic: str, answer: Awaitable[object]) -> object:
        with self._refusing_faults(topic):
            return await answer

    @contextlib.contextmanager
    def _refusing_faults(self, topic: str) -> Iterator[None]:
        try:
            yield
        except RefusalError:
            raise
        except PLUGIN_ERRORS as error:
            reraise_if_cancelled(error)
            self._faults.report(f"to handle {topic!r} from another node", error)
            detail = f"a fault in a plugin on node '{self.name}'; see its log"
            raise RefusalError(ReplyCode.INTERNAL_ERROR, detail) from None
