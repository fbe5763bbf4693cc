"""This node's copy of every key of the cluster, kept by one watch.

`entries` is always what etcd held at one revision, decrypted. A silent watch may be idle or stuck,
and etcd's revision also grows by writes outside the prefix, which no watch shows. So whoever learns
of a newer revision says so, and if the watch does not bring it soon, etcd is asked. That costs
etcd a scan of the keys. With many keys, one is written instead, whose event ends the doubt.
"""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import count

from leveret.cluster.errors import MetadataError, MetadataUnavailableError
from leveret.cluster.metadata.client import CompactedError, MetadataClient
from leveret.cluster.metadata.operations import Change, Entry, Put, Writes
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal, Tasks

Subscriber = Callable[[int, list[Change]], Awaitable[None] | None]

_SLICE_SECONDS = 0.005
_PATIENCE_SECONDS = 0.05
_EXPECTATIONS_MAX = 1024
_SCANNED_KEYS_MAX = 500
_PROGRESS = "progress"

_log = logging.getLogger("leveret.cluster")


class MetadataMirror:
    def __init__(self, etcd: MetadataClient, timing: Timing, tasks: Tasks) -> None:
        self._etcd = etcd
        self._timing = timing
        self._tasks = tasks
        self.entries: dict[str, Entry] = {}
        etcd.protection.last_good = self.entries
        self.revision = 0  # Every subscriber has dealt with it.
        self.changed_at = 0  # From that revision to this one, the entries are the same.
        self.on_advance: list[Callable[[], None]] = []
        # Called whenever etcd may have been restored unseen. True asks for all keys to be reread.
        self.repair_if_restored: Callable[[], Awaitable[bool]] | None = None
        self._subscribers: list[Subscriber] = []
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._order = count()
        self._expected: deque[tuple[int, float]] = deque()  # Rising, each with when it was heard.
        self._wanted = 0
        self._fell_behind = Signal()
        self._is_busy = False
        self._watch: asyncio.Task[None] | None = None
        self._watched_url = ""

    async def start(self) -> None:
        await self._reload()
        self._tasks.spawn(self._keep_watching())
        self._tasks.spawn(self._keep_checking())

    def subscribe(self, subscriber: Subscriber) -> None:
        """To each later revision, or to the whole difference after a reload."""
        self._subscribers.append(subscriber)

    def with_prefix(self, prefix: str) -> list[Entry]:
        """It looks at every key."""
        return [entry for key, entry in self.entries.items() if key.startswith(prefix)]

    def catch_up_to(self, revision: int) -> None:
        """etcd has reached it, perhaps by writes that are none of the cluster's."""
        if revision > max(self._wanted, self.revision):
            self._wanted = revision
            self._fell_behind.fire()

    def expect_change(self, revision: int) -> None:
        """It has changed the cluster's keys, so this node lags until it has applied it."""
        self.catch_up_to(revision)
        expected = self._expected
        if revision > (expected[-1][0] if expected else self.revision):
            heard_at = expected.pop()[1] if len(expected) >= _EXPECTATIONS_MAX else time.monotonic()
            expected.append((revision, heard_at))

    def lag_seconds(self) -> float:
        """For how long it has known of a change that it has not applied."""
        return time.monotonic() - self._expected[0][1] if self._expected else 0

    async def wait_applied(self, revision: int) -> None:
        if revision > self.revision:
            self.catch_up_to(revision)
            waiter = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiters, (revision, next(self._order), waiter))
            await waiter

    async def _keep_watching(self) -> None:
        while True:
            self._watch = self._tasks.spawn(self._follow())
            await asyncio.wait([self._watch])
            if not self._watch.cancelled():
                await asyncio.sleep(self._timing.retry_interval / 2)

    async def _follow(self) -> None:
        try:
            try:
                if await self._was_restored():
                    await self._reload()
                await self._apply_watched()
            except CompactedError as error:
                _log.info("Reading all of the cluster's keys from etcd again: %s.", error)
                await self._reload()
        except MetadataError as error:
            _log.debug("The watch on etcd has ended: %s", error)

    async def _was_restored(self) -> bool:
        self._is_busy = True
        try:
            return self.repair_if_restored is not None and await self.repair_if_restored()
        finally:
            self._is_busy = False

    async def _apply_watched(self) -> None:
        rest_at, self._watched_url = 0.0, self._etcd.gateway.url
        async with contextlib.aclosing(self._etcd.watch(self.revision)) as revisions:
            async for revision, writes in revisions:
                if revision > self.revision:
                    await self._apply(revision, self._etcd.protection.decrypt_writes(writes))
                if time.monotonic() > rest_at:
                    await asyncio.sleep(0)
                    rest_at = time.monotonic() + _SLICE_SECONDS

    async def _reload(self) -> None:
        self._is_busy = True
        try:
            revision, stored = await self._etcd.load_raw()
        finally:
            self._is_busy = False
        deleted: Writes = dict.fromkeys({*self.entries, *self._etcd.protection.rejected})
        writes = self._etcd.protection.decrypt_writes(deleted | stored)
        news = {key: entry for key, entry in writes.items() if entry != self.entries.get(key)}
        await self._apply(revision, news)

    async def _apply(self, revision: int, writes: Writes) -> None:
        changes = []
        for key, new in writes.items():
            old = self.entries.get(key)
            if key != _PROGRESS and (old or new):
                changes.append(Change(key, old, new))
            if new is None:
                self.entries.pop(key, None)
            else:
                self.entries[key] = new
        self._is_busy = True
        for subscriber in list(self._subscribers):
            if changes and not self._tasks.host.is_halted():
                self._tasks.host.scheduler.read_clock()
                if (unfinished := subscriber(revision, changes)) is not None:
                    await unfinished
        self._is_busy = False
        if changes:
            self.changed_at = revision
        self._advance(revision)

    def _advance(self, revision: int) -> None:
        self.revision = revision
        while self._expected and self._expected[0][0] <= revision:
            self._expected.popleft()
        while self._waiters and self._waiters[0][0] <= revision:
            if not (waiter := heapq.heappop(self._waiters)[2]).done():
                waiter.set_result(None)
        self._tasks.notify(self.on_advance)

    async def _keep_checking(self) -> None:
        while True:
            await self._fell_behind.until(lambda: self._wanted > self.revision)
            revision = self.revision
            await asyncio.sleep(_PATIENCE_SECONDS)
            try:
                if self._stands_at(revision):
                    await self._etcd.get("")  # Gives up on a frozen member sooner than a scan may.
                if self._stands_at(revision):
                    await self._check(revision)
            except MetadataError:
                await asyncio.sleep(self._timing.retry_interval)

    async def _check(self, revision: int) -> None:
        now = None
        if len(self.entries) <= _SCANNED_KEYS_MAX or not await self._write_progress():
            hidden = self._etcd.protection.rejected.keys() - self.entries.keys()
            now = await self._etcd.unchanged_through(revision, len(self.entries) + len(hidden))
        if now is not None and await self._etcd.is_compacted(revision):
            now = None  # The watch must begin again: a restored etcd can look unchanged.
        if now is not None:
            if now > revision and self._stands_at(revision):
                self._advance(now)
            return
        self.expect_change(revision + 1)
        has_failed = self._watched_url != self._etcd.gateway.url
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if has_failed else self._timing.request_timeout / 2):
                await self.wait_applied(revision + 1)
        if self._stands_at(revision) and self._watch is not None:
            self._watch.cancel()  # The next goes to the member that has just answered.

    async def _write_progress(self) -> bool:
        """Write a key, so that the watch gets an event. False if etcd refuses, as when full."""
        try:
            await self._etcd.txn([], [Put(_PROGRESS, b"")])
        except MetadataUnavailableError:
            raise
        except MetadataError:
            return False
        return True

    def _stands_at(self, revision: int) -> bool:
        return self.revision == revision and not self._is_busy
