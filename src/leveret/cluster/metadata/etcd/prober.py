"""Ends the wait for requests that etcd has probably lost, long before they would time out.

A member whose machine has died neither answers nor closes its connections. And a member that has
passed a request to a leader that then died keeps its client waiting for seconds after the election.
So while any request is slow, each member is asked for a read that needs no leader's help. A request
that is merely slow is left alone.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple

from leveret.cluster.errors import ClusterError, MetadataError, MetadataUnavailableError

_SLOW_SECONDS = 0.25
# Silence is counted in ticks, which stretch when this node is busy: that is no member's fault.
_TICK_SECONDS = 0.05
_SILENT_TICKS = 10
_PROBE_TICKS_MAX = 40
_AVOIDED_SECONDS = 2


class LeaderChangedError(MetadataUnavailableError):
    """etcd has elected another leader since the request was sent. Its member is not at fault."""


class _Request(NamedTuple):
    """Where a request went, and the newest Raft term that was known by then."""

    url: str
    term: int


class MemberProber:
    """Watches a gateway's requests. `probe` returns if the member at a URL answers at all."""

    def __init__(
        self, probe: Callable[[str], Awaitable[None]], urls: Callable[[], Sequence[str]]
    ) -> None:
        self._probe = probe
        self._urls = urls
        self._term = 0
        self._slow: dict[asyncio.Timeout, _Request] = {}
        self._probers: dict[str, asyncio.Task[None]] = {}  # By URL.
        self._answered_at = -math.inf  # When any member last answered a probe.
        self._avoided_until: dict[str, float] = {}

    def is_silent(self, url: str) -> bool:
        """Return whether the member has just failed to answer, while another did."""
        return _now() < self._avoided_until.get(url, -math.inf)

    def on_term(self, term: int) -> None:
        """Take the Raft term of any reply. It goes back if etcd is restored."""
        self._term = term or self._term
        self._abandon(lambda request: 0 < request.term < term)

    @contextlib.asynccontextmanager
    async def watching(self, url: str) -> AsyncIterator[None]:
        """Raise `TimeoutError` or `LeaderChangedError` once the request inside seems lost."""
        request, deadline = _Request(url, self._term), asyncio.timeout(None)
        timer = asyncio.get_running_loop().call_later(
            _SLOW_SECONDS, self._on_slow, deadline, request
        )
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired() and not self.is_silent(url):
                problem = f"{url}: etcd has a new leader"
                raise LeaderChangedError(problem, may_have_applied=True) from None
            raise
        finally:
            timer.cancel()
            self._slow.pop(deadline, None)

    async def close(self) -> None:
        self._slow.clear()
        for task in self._probers.values():
            task.cancel()
        await asyncio.gather(*self._probers.values(), return_exceptions=True)

    def _on_slow(self, deadline: asyncio.Timeout, request: _Request) -> None:
        self._slow[deadline] = request
        for url in self._urls():
            if url not in self._probers or self._probers[url].done():
                self._probers[url] = asyncio.create_task(self._keep_probing(url))

    async def _keep_probing(self, url: str) -> None:
        while self._slow:
            probe = asyncio.create_task(self._has_answered(url))
            try:
                await self._judge(url, probe)
            finally:
                probe.cancel()
            await asyncio.sleep(2 * _TICK_SECONDS)

    async def _judge(self, url: str, probe: asyncio.Task[bool]) -> None:
        """Wait for a probe, and give up its member's requests if only other members answer."""
        asked_at = _now()
        for ticks in range(1, _PROBE_TICKS_MAX):
            await asyncio.wait([probe], timeout=_TICK_SECONDS)
            if probe.done() and probe.result():
                self._answered_at = _now()
                self._avoided_until.pop(url, None)
                return
            if (probe.done() or ticks >= _SILENT_TICKS) and self._answered_at > asked_at:
                self._avoided_until[url], asked_at = _now() + _AVOIDED_SECONDS, _now()
                self._abandon(lambda request: request.url == url)
            if probe.done():
                return

    async def _has_answered(self, url: str) -> bool:
        try:
            await self._probe(url)
        except (MetadataError, ClusterError):
            return False
        return True

    def _abandon(self, is_lost: Callable[[_Request], bool]) -> None:
        for deadline in [each for each, request in self._slow.items() if is_lost(request)]:
            del self._slow[deadline]
            deadline.reschedule(_now())


def _now() -> float:
    return asyncio.get_running_loop().time()
