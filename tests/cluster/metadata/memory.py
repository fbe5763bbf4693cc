"""A metadata store in memory, with the faults that a simulation needs.

`MemoryServer` is the store itself. It is synchronous and holds no asyncio object, so nodes on
different event loops can share it. `MemoryStore` is one node's connection to it.
test_store_contract.py checks that the pair behaves as etcd does.
"""

import asyncio
import contextlib
import math
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count

from leveret.cluster.errors import (
    CompactedError,
    LeaseEndedError,
    MetadataError,
    MetadataUnavailableError,
)
from leveret.cluster.metadata.operations import (
    OPERATIONS_MAX,
    CreatedAt,
    Delete,
    Get,
    MetadataEntry,
    NoneNewer,
    NotOlder,
    Put,
    TxnResult,
    Unchanged,
)
from leveret.cluster.metadata.store import MetadataStore

_REQUEST_BYTES_MAX = 3 << 19  # etcd's default, 1.5 MiB.
_ABSENT = MetadataEntry("", b"", 0, 0, 0)


@dataclass
class Snapshot:
    """Everything that the store keeps on its disk."""

    revision: int = 1
    compacted_revision: int = 0
    entries: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)  # By revision, oldest first: its writes.
    lease_seconds: dict = field(default_factory=dict)  # By the lease's id.

    def copy(self):
        return replace(
            self,
            entries=dict(self.entries),
            history=dict(self.history),
            lease_seconds=dict(self.lease_seconds),
        )


class MemoryServer:
    """The store's state and rules. `now` returns the time in seconds, by which leases expire.

    Leases expire at the start of each request, and whenever `expire_leases` is called.
    """

    def __init__(self, now):
        self.now = now
        self.is_full = False  # As under etcd's NOSPACE alarm, puts and new leases are refused.
        self.is_down = False
        self.watchers = {}  # By a watch's callback for writes: its callback for a stop.
        self._state = Snapshot()
        self._lease_deadlines = {}
        self._lease_ids = count(1)

    @property
    def revision(self):
        return self._state.revision

    @property
    def entries(self):
        return self._state.entries

    # Requests

    def txn(self, compares, then, otherwise=()):
        self._begin_request()
        if max(len(compares), len(then), len(otherwise)) > OPERATIONS_MAX:
            raise MetadataError("too many operations in txn request")
        if _writes_a_key_twice(then) or _writes_a_key_twice(otherwise):
            raise MetadataError("duplicate key given in txn request")
        if puts := _puts_in([*then, *otherwise]):
            self._require_space()
            if sum(len(put.key) + len(put.value) for put in puts) > _REQUEST_BYTES_MAX:
                raise MetadataError("request is too large")
        succeeded = all(map(self._holds, compares))
        branch = then if succeeded else otherwise
        if any(put.lease and put.lease not in self._lease_deadlines for put in _puts_in(branch)):
            raise LeaseEndedError("requested lease not found")
        found = self._apply(branch)
        return TxnResult(succeeded, self.revision, found)

    def read_all(self):
        self._begin_request()
        return self.revision, dict(sorted(self.entries.items()))

    def count_keys(self, unwritten_since):
        self._begin_request()
        is_unwritten = self._holds(NoneNewer("", unwritten_since))
        return self.revision, len(self.entries) if is_unwritten else None

    def changes_since(self, after):
        """Return each later revision with its writes, as a watch would yield them."""
        self._begin_request()
        if after < self._state.compacted_revision:
            raise CompactedError(f"revision {after} has been compacted")
        return [(at, dict(writes)) for at, writes in self._state.history.items() if at > after]

    def compact(self, revision):
        if not self.is_compacted(revision):
            state = self._state
            state.compacted_revision = revision
            state.history = {at: writes for at, writes in state.history.items() if at > revision}

    def is_compacted(self, revision):
        self._begin_request()
        if revision > self.revision:
            raise MetadataError("mvcc: required revision is a future revision")
        return 0 < revision < self._state.compacted_revision

    def grant_lease(self, seconds):
        self._begin_request()
        self._require_space()
        lease = next(self._lease_ids)
        self._state.lease_seconds[lease] = seconds
        self._lease_deadlines[lease] = self.now() + seconds
        return lease

    def renew_lease(self, lease):
        self._begin_request()
        if lease in self._lease_deadlines:
            self._lease_deadlines[lease] = self.now() + self._state.lease_seconds[lease]
        return lease in self._lease_deadlines

    def revoke_lease(self, lease):
        self._begin_request()
        if lease in self._lease_deadlines:
            self._end_lease(lease)

    # Time and faults

    def expire_leases(self):
        for lease, deadline in list(self._lease_deadlines.items()):
            if deadline <= self.now() and not self.is_down:
                self._end_lease(lease)

    def next_expiry(self):
        """Return the time at which the next lease expires, or infinity."""
        return min(self._lease_deadlines.values(), default=math.inf)

    def write_elsewhere(self):
        """Raise the revision, as another program's write outside the cluster's prefix does."""
        self._state.revision += 1

    def stop(self):
        self.is_down = True
        watchers, self.watchers = self.watchers, {}
        for on_stop in watchers.values():
            on_stop()

    def start(self):
        """Serve again. As in etcd, every lease starts its time to live afresh."""
        self.is_down = False
        leases = self._state.lease_seconds.items()
        self._lease_deadlines = {lease: self.now() + seconds for lease, seconds in leases}

    def snapshot(self):
        return self._state.copy()

    def restore(self, snapshot, *, bump_revision=0, mark_compacted=False):
        """Restart from a snapshot. The options are those of `etcdutl snapshot restore`."""
        self.stop()
        self._state = snapshot.copy()
        self._state.revision += bump_revision
        self.start()
        if mark_compacted:
            self.compact(self.revision)

    def _begin_request(self):
        if self.is_down:
            raise MetadataUnavailableError("memory: connection refused")
        self.expire_leases()

    def _require_space(self):
        if self.is_full:
            raise MetadataError("mvcc: database space exceeded")

    def _holds(self, compare):
        match compare:
            case Unchanged(key, revision):
                return self.entries.get(key, _ABSENT).mod_revision == revision
            case CreatedAt(key, revision):
                return self.entries.get(key, _ABSENT).create_revision == revision
            case NotOlder(key, revision):
                return self.entries.get(key, _ABSENT).mod_revision >= revision
            case NoneNewer(prefix, revision):
                return not any(
                    entry.mod_revision > revision and key.startswith(prefix)
                    for key, entry in self.entries.items()
                )
        raise TypeError(compare)

    def _apply(self, operations):
        """Run the operations as one revision, and return what their reads found."""
        entries, revision, writes, found = self.entries, self.revision + 1, {}, []
        for operation in operations:
            match operation:
                case Get(key):
                    found.append(entries.get(key))
                case Put(key, value, lease):
                    created = entries.get(key, _ABSENT).create_revision or revision
                    entries[key] = writes[key] = MetadataEntry(key, value, created, revision, lease)
                case Delete():
                    for key in sorted(key for key in entries if _deletes(operation, key)):
                        del entries[key]
                        writes[key] = None
        if writes:
            self._state.revision = revision
            self._state.history[revision] = writes
            for on_write in self.watchers:
                on_write(revision, writes)
        return found

    def _end_lease(self, lease):
        del self._lease_deadlines[lease], self._state.lease_seconds[lease]
        leased = sorted(key for key, entry in self.entries.items() if entry.lease == lease)
        self._apply([Delete(key) for key in leased])


class MemoryStore(MetadataStore):
    """One node's connection to a `MemoryServer`.

    Override `request` to delay or lose calls, and `deliver_event` to delay or break watches.
    """

    endpoint = "memory"

    def __init__(self, server):
        self.server = server
        self.is_unreachable = False  # Requests fail unsent. An open watch fails at its next event.
        self.replies_to_lose = 0  # That many requests take effect, but seem to time out.

    async def request(self, call):
        """Carry one request to the server, where `call` runs it, and carry its result back."""
        await asyncio.sleep(0)
        self._require_reachable()
        result = call()
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise MetadataUnavailableError("memory: no answer in time", may_have_applied=True)
        return result

    async def deliver_event(self):
        """Carry one revision of a watch from the server."""
        await asyncio.sleep(0)
        self._require_reachable()

    async def txn(self, compares, then, otherwise):
        return await self.request(lambda: self.server.txn(compares, then, otherwise))

    async def read_all(self):
        return await self.request(self.server.read_all)

    async def count_keys(self, unwritten_since):
        return await self.request(lambda: self.server.count_keys(unwritten_since))

    async def watch(self, after):
        server, changed, unsent = self.server, asyncio.Event(), deque()

        def on_write(revision, writes):
            if revision > after:
                unsent.append((revision, dict(writes)))
                changed.set()

        def subscribe():
            if not is_closed:  # A delayed request can arrive after its watch was cancelled.
                unsent.extend(server.changes_since(after))
                server.watchers[on_write] = changed.set

        is_closed = False
        try:
            await self.request(subscribe)
            while unsent or on_write in server.watchers:
                if unsent:
                    await self.deliver_event()
                    yield unsent.popleft()
                else:
                    changed.clear()
                    await self._wait_for_change(changed)
            raise MetadataUnavailableError("memory: the connection was closed")
        finally:
            is_closed = True
            server.watchers.pop(on_write, None)

    async def compact(self, revision):
        await self.request(lambda: self.server.compact(revision))

    async def is_compacted(self, revision):
        return await self.request(lambda: self.server.is_compacted(revision))

    async def grant_lease(self, seconds):
        return await self.request(lambda: self.server.grant_lease(seconds))

    async def renew_lease(self, lease):
        return await self.request(lambda: self.server.renew_lease(lease))

    async def revoke_lease(self, lease):
        await self.request(lambda: self.server.revoke_lease(lease))

    async def close(self):
        pass

    async def _wait_for_change(self, changed):
        """Wait for a write, or for the next lease to expire, since the server has no timers."""
        seconds = min(max(self.server.next_expiry() - self.server.now(), 0.001), 1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()
        self.server.expire_leases()

    def _require_reachable(self):
        if self.is_unreachable:
            raise MetadataUnavailableError("memory: no route to host")


def _puts_in(operations):
    return [operation for operation in operations if isinstance(operation, Put)]


def _deletes(delete, key):
    return key.startswith(delete.key) if delete.prefix else key == delete.key


def _writes_a_key_twice(branch):
    keys = [put.key for put in _puts_in(branch)]
    deletes = [operation for operation in branch if isinstance(operation, Delete)]
    is_put_twice = len(set(keys)) < len(keys)
    return is_put_twice or any(_deletes(delete, key) for delete in deletes for key in keys)
