"""A plugin's messages to other nodes, over the cluster's control links."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.overview import unreachable_nodes
from leveret.server.plugin_faults import PLUGIN_ERRORS, reraise_if_cancelled

if TYPE_CHECKING:
    from leveret.server.plugins.runtime import PluginRuntime

_T = TypeVar("_T")
_Watcher = Callable[[str], None]


class PluginPeers:
    def __init__(self, runtime: PluginRuntime, members: Members, plugin_name: str) -> None:
        self._runtime = runtime
        self._members = members
        self._prefix = f"plugin.{plugin_name}."
        self.name = members.local_name
        # Each node that is reachable, with the calls that wait for it.
        self._calls: dict[str, set[asyncio.Timeout]] = {}
        self._watchers: list[tuple[_Watcher, _Watcher]] = []
        members.on_up.append(lambda _: self._review())
        members.on_down.append(lambda _: self._review())
        members.monitor.on_review.append(self._review)
        self._review()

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

        self._members.handle(self._prefix + topic, kind, guarded, in_step=True)

    async def call(self, node: str, topic: str, message: object, answer: type[_T]) -> _T:
        calls, limit = self._calls.get(node), asyncio.timeout(None)
        try:
            if calls is None:
                raise PeerDownError(node)
            async with limit:
                calls.add(limit)
                await self._members.wait_writable(node)
                return await self._members.call(node, self._prefix + topic, message, answer)
        except (PeerDownError, TimeoutError):
            raise not_found(str(PeerDownError(node))) from None
        finally:
            if calls is not None:
                calls.discard(limit)
            self._runtime.broker.scheduler.read_clock()

    def watch(self, up: _Watcher, down: _Watcher) -> None:
        self._watchers.append((up, down))

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = self._runtime.spawn(self._run(work))
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.

    def _review(self) -> None:
        """A node that has withdrawn would hold every call until it is in step with etcd again."""
        peers = self._members.peers
        usable = [name for name, peer in peers.items() if peer.is_up and not peer.has_withdrawn]
        for name in [name for name in self._calls if name not in usable]:
            for limit in self._calls.pop(name):
                limit.reschedule(0)
            for _, down in self._watchers:
                self._runtime.guard(partial(down, name))
        for name in [name for name in usable if name not in self._calls]:
            self._calls[name] = set()
            for up, _ in self._watchers:
                self._runtime.guard(partial(up, name))

    async def _run(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
        except PLUGIN_ERRORS as error:
            reraise_if_cancelled(error)
            self._runtime.report_fault("in work with other nodes", error)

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
            self._runtime.report_fault(f"to handle {topic!r} from another node", error)
            detail = f"a fault in a plugin on node '{self.name}'; see its log"
            raise RefusalError(ReplyCode.INTERNAL_ERROR, detail) from None
