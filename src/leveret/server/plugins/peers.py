"""A plugin's messages to other nodes, over the cluster's control links."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from leveret.broker.errors import Code, RefusalError, not_found
from leveret.cluster.errors import PeerDownError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.server.plugins.faults import FAULTS, pass_on_cancellation

if TYPE_CHECKING:
    from leveret.server.plugins.runtime import PluginRuntime

_T = TypeVar("_T")


class PluginPeers:
    def __init__(self, runtime: PluginRuntime, members: Members, plugin_name: str) -> None:
        self._runtime = runtime
        self._members = members
        self._prefix = f"plugin.{plugin_name}."
        self.name = members.name

    def members(self) -> list[str]:
        return list(self._members.peers)

    def reachable(self) -> list[str]:
        return [name for name, peer in self._members.peers.items() if peer.is_up]

    def handle(self, topic: str, kind: type[_T], handler: Callable[[str, _T], object]) -> None:
        def guarded(peer: Peer, message: _T) -> object:
            with self._refusing_faults(topic):
                answer = handler(peer.name, message)
            return self._await(topic, answer) if inspect.isawaitable(answer) else answer

        self._members.handle(self._prefix + topic, kind, guarded, in_step=True)

    async def call(self, node: str, topic: str, message: object, answer: type[_T]) -> _T:
        try:
            await self._members.drained(node)
            return await self._members.call(node, self._prefix + topic, message, answer)
        except PeerDownError as error:
            raise not_found(str(error)) from None
        finally:
            self._runtime.broker.scheduler.read_clock()

    def watch(self, up: Callable[[str], None], down: Callable[[str], None]) -> None:
        self._members.on_up.append(lambda peer: self._runtime.guard(partial(up, peer.name)))
        self._members.on_down.append(lambda peer: self._runtime.guard(partial(down, peer.name)))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._runtime.spawn(self._run(work))
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except FAULTS as error:
            pass_on_cancellation(error)
            self._runtime.note("in work with other nodes", error)

    async def _await(self, topic: str, answer: Awaitable[object]) -> object:
        with self._refusing_faults(topic):
            return await answer

    @contextlib.contextmanager
    def _refusing_faults(self, topic: str) -> Iterator[None]:
        try:
            yield
        except RefusalError:
            raise
        except FAULTS as error:
            pass_on_cancellation(error)
            self._runtime.note(f"to handle {topic!r} from another node", error)
            detail = f"a fault in a plugin on node '{self.name}'; see its log"
            raise RefusalError(Code.INTERNAL_ERROR, detail) from None
