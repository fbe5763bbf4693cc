"""The calls that Leveret makes of etcd, all within the cluster's prefix."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from leveret.cluster.errors import ClusterError, LeaseEndedError, MetadataError
from leveret.cluster.metadata.etcd.gateway import Gateway
from leveret.cluster.metadata.etcd.replies import KeyValue, Reply
from leveret.cluster.metadata.operations import (
    Compare,
    Entry,
    Get,
    Keyspace,
    NoneNewer,
    Operation,
    TxnResult,
    Writes,
)
from leveret.cluster.metadata.protection import ValueProtection
from leveret.cluster.options import EtcdOptions, Timing

_KEYS_PER_PAGE = 2000
_SCAN_SECONDS = 10
_COMPACTED = "has been compacted"


class CompactedError(MetadataError):
    """etcd no longer has the history that a watch asked for."""


class MetadataClient:
    """Each call is one attempt. A ClusterError, which is final, is also given to `on_replaced`."""

    def __init__(
        self, options: EtcdOptions, timing: Timing, on_replaced: Callable[[ClusterError], None]
    ) -> None:
        self._keys = Keyspace(options.prefix)
        self._timing = timing
        self._on_replaced = on_replaced
        self._replaced: ClusterError | None = None
        self.gateway = Gateway(options, timing.request_timeout / 2)
        self.protection = ValueProtection()
        self.newest_revision = 0

    async def txn(
        self,
        compares: Sequence[Compare],
        then: Sequence[Operation],
        otherwise: Sequence[Operation] = (),
    ) -> TxnResult:
        """No key may be written twice in one branch."""
        compares = [*compares, *self.protection.compares_for([*then, *otherwise])]
        then = [self.protection.encrypt(each, self.newest_revision) for each in then]
        otherwise = [self.protection.encrypt(each, self.newest_revision) for each in otherwise]
        body = {
            "compare": [self._keys.compare(compare) for compare in compares],
            "success": [self._keys.operation(operation) for operation in then],
            "failure": [self._keys.operation(operation) for operation in otherwise],
        }
        if all(isinstance(operation, Get) for operation in (*then, *otherwise)):
            reply = await self._read("kv/txn", body, self._timing.request_timeout)
        else:
            floor = self.newest_revision
            with self._same_etcd():
                reply = await self.gateway.write("kv/txn", body, 2 * self._timing.request_timeout)
                self._note_revision(reply, floor)
        found = [each.response_range for each in reply.responses if each.response_range]
        read = self.protection.read
        entries = [read(self._entry(each.kvs[0])) if each.kvs else None for each in found]
        return TxnResult(reply.succeeded, reply.header.revision, entries)

    async def get(self, *keys: str) -> TxnResult:
        return await self.txn((), [Get(key) for key in keys])

    async def load(self) -> tuple[int, dict[str, Entry]]:
        """Every key as of one revision, decrypted."""
        revision, stored = await self.load_raw()
        entries = filter(None, map(self.protection.read, stored.values()))
        return revision, {entry.key: entry for entry in entries}

    async def load_raw(self) -> tuple[int, dict[str, Entry]]:
        """Every key as of one revision, with the values as etcd holds them."""
        entries: dict[str, Entry] = {}
        page = self._keys.span("", True) | {"limit": _KEYS_PER_PAGE}
        while True:
            reply = await self._read("kv/range", page, _SCAN_SECONDS)
            page.setdefault("revision", reply.header.revision)
            entries.update((entry.key, entry) for entry in map(self._entry, reply.kvs))
            if not reply.more:
                return page["revision"], entries
            page["key"] = reply.kvs[-1].key + b"\0"

    async def compact(self, revision: int) -> None:
        """Discard the history of all of etcd's keys before that revision."""
        try:
            with self._same_etcd():
                request = {"revision": revision, "physical": True}
                await self.gateway.read("kv/compaction", request, _SCAN_SECONDS)
        except MetadataError as error:
            if _COMPACTED not in str(error):
                raise

    async def is_compacted(self, revision: int) -> bool:
        """Whether etcd has discarded its history up to a later revision than this one."""
        try:
            request = self._keys.span("") | {"revision": revision}
            await self._read("kv/range", request, self._timing.request_timeout)
        except MetadataError as error:
            if _COMPACTED in str(error):
                return True
            raise
        return False

    async def unchanged_through(self, revision: int, count: int) -> int | None:
        """etcd's revision now, if the keys are still the `count` that they were at that one."""
        body = {
            "compare": [self._keys.compare(NoneNewer("", revision))],
            "success": [{"request_range": self._keys.span("", True) | {"count_only": True}}],
        }
        reply = await self._read("kv/txn", body, _SCAN_SECONDS)
        counted = reply.responses[0].response_range if reply.succeeded else None
        return reply.header.revision if counted and counted.count == count else None

    async def watch(self, applied: int) -> AsyncGenerator[tuple[int, Writes]]:
        """Each later revision, with the values as etcd holds them. It ends only by raising."""
        # Not from the next one: if that is the compacted revision, etcd 3.4 drops its deletions.
        request = self._keys.span("", True) | {"start_revision": applied}
        replies = self.gateway.stream("watch", {"create_request": request})
        with self._same_etcd():
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if reply.compact_revision:
                        raise CompactedError(f"revision {applied} has been compacted")
                    if reply.canceled:
                        self.gateway.forget_login()
                        raise MetadataError(reply.cancel_reason or "the watch was cancelled")
                    for revision, events in groupby(reply.events, lambda e: e.kv.mod_revision):
                        self.newest_revision = max(self.newest_revision, revision)
                        writes: Writes = {}
                        for event in events:
                            entry = self._entry(event.kv)
                            writes[entry.key] = None if event.type == "DELETE" else entry
                        if revision > applied:
                            yield revision, writes

    async def grant_lease(self, seconds: int) -> int:
        return (await self._lease_call("lease/grant", {"TTL": seconds})).lease_id

    async def renew_lease(self, lease: int) -> bool:
        """False if the lease has ended, which etcd shows only by giving it no time to live."""
        return (await self._lease_call("lease/keepalive", {"ID": str(lease)})).ttl > 0

    async def revoke_lease(self, lease: int) -> None:
        """One that has ended is no error."""
        with contextlib.suppress(LeaseEndedError):
            await self._lease_call("lease/revoke", {"ID": str(lease)})

    async def _lease_call(self, path: str, body: dict[str, Any]) -> Reply:
        """The revision in its answer is one member's, which may be behind, so it is not noted."""
        with self._same_etcd():
            return await self.gateway.read(path, body, self._timing.request_timeout)

    async def _read(self, path: str, body: dict[str, Any], seconds: float) -> Reply:
        floor = self.newest_revision
        with self._same_etcd():
            reply = await self.gateway.read(path, body, seconds)
            self._note_revision(reply, floor)
        return reply

    def _note_revision(self, reply: Reply, floor: int) -> None:
        """Reads are linearizable, so none is older than what was seen before it was sent."""
        if reply.header.revision < floor:
            raise ClusterError(rollback_message(floor, reply.header.revision))
        self.newest_revision = max(self.newest_revision, reply.header.revision)

    @contextlib.contextmanager
    def _same_etcd(self) -> Iterator[None]:
        if self._replaced is not None:
            raise self._replaced
        try:
            yield
        except ClusterError as error:
            self._replaced = error
            self._on_replaced(error)
            raise

    def _entry(self, kv: KeyValue) -> Entry:
        key = self._keys.relative(kv.key)
        return Entry(key, kv.value, kv.create_revision, kv.mod_revision, kv.lease)


def rollback_message(known: int, now: int) -> str:
    return (
        f"etcd has gone back from revision {known} to {now}, as if it was emptied or restored from"
        " a backup. This node's data is untouched; see 'If etcd is lost' in the manual"
    )
