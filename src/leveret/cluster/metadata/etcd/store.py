"""Implements `MetadataStore` with etcd's key-value, watch and lease calls."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from itertools import groupby

from leveret.cluster.errors import CompactedError, LeaseEndedError, MetadataError
from leveret.cluster.metadata.etcd.gateway import Gateway
from leveret.cluster.metadata.etcd.replies import KeyValue
from leveret.cluster.metadata.etcd.requests import RequestEncoder
from leveret.cluster.metadata.operations import (
    Compare,
    Get,
    MetadataEntry,
    NoneNewer,
    Operation,
    TxnResult,
    Writes,
)
from leveret.cluster.metadata.store import MetadataStore
from leveret.cluster.options import EtcdOptions, Timing

_KEYS_PER_PAGE = 2000
_SCAN_SECONDS = 10
_COMPACTED = "has been compacted"


class EtcdStore(MetadataStore):
    """The keys under one prefix of an etcd cluster. Only `compact` affects other prefixes."""

    def __init__(self, options: EtcdOptions, timing: Timing) -> None:
        self._encoder = RequestEncoder(options.prefix)
        self._timeout = timing.request_timeout
        self.gateway = Gateway(options, connect_seconds=self._timeout / 2, probes=True)
        self.use_members = self.gateway.use_members

    @property
    def endpoint(self) -> str:
        return self.gateway.url

    async def txn(
        self, compares: Sequence[Compare], then: Sequence[Operation], otherwise: Sequence[Operation]
    ) -> TxnResult:
        request = {
            "compare": [self._encoder.compare(compare) for compare in compares],
            "success": [self._encoder.operation(operation) for operation in then],
            "failure": [self._encoder.operation(operation) for operation in otherwise],
        }
        if all(isinstance(operation, Get) for operation in (*then, *otherwise)):
            reply = await self.gateway.read("kv/txn", request, self._timeout)
        else:
            reply = await self.gateway.write("kv/txn", request, 2 * self._timeout)
        reads = [response.response_range for response in reply.responses]
        entries = [self._entry(read.kvs[0]) if read.kvs else None for read in reads if read]
        return TxnResult(reply.succeeded, reply.header.revision, entries)

    async def read_all(self) -> tuple[int, dict[str, MetadataEntry]]:
        entries: dict[str, MetadataEntry] = {}
        request = self._encoder.prefix_range("") | {"limit": _KEYS_PER_PAGE}
        while True:
            reply = await self.gateway.read("kv/range", request, _SCAN_SECONDS)
            request.setdefault("revision", reply.header.revision)  # For all later pages.
            entries.update((entry.key, entry) for entry in map(self._entry, reply.kvs))
            if not reply.more:
                return request["revision"], entries
            request["key"] = reply.kvs[-1].key + b"\0"

    async def count_keys(self, unwritten_since: int) -> tuple[int, int | None]:
        request = {
            "compare": [self._encoder.compare(NoneNewer("", unwritten_since))],
            "success": [{"request_range": self._encoder.prefix_range("") | {"count_only": True}}],
        }
        reply = await self.gateway.read("kv/txn", request, _SCAN_SECONDS)
        counted = reply.responses[0].response_range if reply.succeeded else None
        return reply.header.revision, None if counted is None else counted.count

    async def watch(self, after: int) -> AsyncGenerator[tuple[int, Writes]]:
        # Start at `after` and skip it. If the watch began at the next revision, and that was the
        # compacted one, etcd 3.4 would silently drop its deletions.
        request = self._encoder.prefix_range("") | {"start_revision": after}
        replies = self.gateway.stream("watch", {"create_request": request})
        async with contextlib.aclosing(replies):
            async for reply in replies:
                if reply.compact_revision:
                    raise CompactedError(f"revision {after} has been compacted")
                if reply.canceled:
                    self.gateway.forget_login()
                    raise MetadataError(reply.cancel_reason or "the watch was cancelled")
                for revision, events in groupby(reply.events, lambda event: event.kv.mod_revision):
                    writes: Writes = {}
                    for event in events:
                        entry = self._entry(event.kv)
                        writes[entry.key] = None if event.type == "DELETE" else entry
                    if revision > after:
                        yield revision, writes

    async def compact(self, revision: int) -> None:
        request = {"revision": revision, "physical": True}
        try:
            await self.gateway.read("kv/compaction", request, _SCAN_SECONDS)
        except MetadataError as error:
            if _COMPACTED not in str(error):
                raise

    async def is_compacted(self, revision: int) -> bool:
        request = self._encoder.key("") | {"revision": revision}
        try:
            await self.gateway.read("kv/range", request, self._timeout)
        except MetadataError as error:
            if _COMPACTED in str(error):
                return True
            raise
        return False

    async def grant_lease(self, seconds: int) -> int:
        return (await self.gateway.read("lease/grant", {"TTL": seconds}, self._timeout)).lease_id

    async def renew_lease(self, lease: int) -> bool:
        reply = await self.gateway.read("lease/keepalive", {"ID": str(lease)}, self._timeout)
        return reply.ttl > 0  # For a lease that has ended, etcd reports no error and no TTL.

    async def revoke_lease(self, lease: int) -> None:
        with contextlib.suppress(LeaseEndedError):
            await self.gateway.read("lease/revoke", {"ID": str(lease)}, self._timeout)

    async def close(self) -> None:
        await self.gateway.close()

    def _entry(self, kv: KeyValue) -> MetadataEntry:
        key = self._encoder.relative(kv.key)
        return MetadataEntry(key, kv.value, kv.create_revision, kv.mod_revision, kv.lease)
