"""What every `MetadataStore` must do. Each test runs on etcd, and on the store in memory."""

import asyncio
import contextlib
import shutil
import time

import pytest

from leveret.cluster.errors import (
    CompactedError,
    LeaseEndedError,
    MetadataError,
    MetadataUnavailableError,
)
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.metadata.operations import (
    OPERATIONS_MAX,
    TXN_BYTES_MAX,
    CreatedAt,
    Delete,
    Get,
    MetadataEntry,
    NoneNewer,
    NotOlder,
    Put,
    Unchanged,
)
from leveret.cluster.options import EtcdOptions, Timing
from tests.cluster.etcd import EtcdProcess
from tests.cluster.in_process import on_loop
from tests.cluster.metadata.memory import MemoryServer, MemoryStore

pytestmark = pytest.mark.leveret_only


class EtcdServer:
    """A real etcd, with the controls of `MemoryServer`."""

    def __init__(self, folder):
        self._folder = folder
        self._process = EtcdProcess(folder)
        self.start, self.stop = self._process.start, self._process.stop

    def connect(self):
        return EtcdStore(EtcdOptions((self._process.url,), "/leveret/contract/"), Timing())

    def set_full(self, is_full):
        member = self._process.ask("maintenance/status")["header"]["member_id"]
        action = "ACTIVATE" if is_full else "DEACTIVATE"
        self._process.ask("maintenance/alarm", action=action, memberID=member, alarm="NOSPACE")

    def write_elsewhere(self):
        self._process.ask("kv/put", key=b"elsewhere")

    def snapshot(self):
        self._process.freeze()
        copy = shutil.copytree(self._folder / "etcd", self._folder / "snapshot")
        self._process.thaw()
        return copy

    def restore(self, snapshot, *, bump_revision=0, mark_compacted=False):
        """etcd 3.4 has neither option, so other writes and a compaction stand in for them."""
        self.stop()
        self._process.wipe()
        shutil.copytree(snapshot, self._folder / "etcd")
        self.start()
        for _ in range(bump_revision):
            self.write_elsewhere()
        if mark_compacted:
            self._process.compact()


class LocalServer(MemoryServer):
    def connect(self):
        return MemoryStore(self)

    def set_full(self, is_full):
        self.is_full = is_full


@pytest.fixture(params=["memory", "etcd"])
def server(request, tmp_path):
    server = LocalServer(time.monotonic) if request.param == "memory" else EtcdServer(tmp_path)
    server.start()
    yield server
    server.stop()


def connect(parts, server):
    store = server.connect()
    parts.resources.push_async_callback(store.close)
    return store


def watch(parts, store, after):
    revisions = store.watch(after)
    parts.resources.push_async_callback(revisions.aclose)
    return revisions


async def write(store, *operations):
    return (await store.txn([], operations, [])).revision


async def read(store, key):
    return (await store.txn([], [Get(key)], [])).entries[0]


@contextlib.contextmanager
def refused(cause):
    with pytest.raises(MetadataError, match=cause) as caught:
        yield
    assert not isinstance(caught.value, MetadataUnavailableError)


@on_loop
async def test_the_revision_counts_the_transactions_that_change_a_key(parts, server):
    store = connect(parts, server)
    assert await store.read_all() == (1, {})
    assert await write(store, Put("b", b"1"), Put("a/\udcff", b"")) == 2
    assert await write(store, Put("b", b"1")) == 3
    assert await write(store, Delete("absent"), Get("b")) == 3
    server.write_elsewhere()
    revision, entries = await store.read_all()
    assert revision == 4
    assert list(entries.values()) == [
        MetadataEntry("a/\udcff", b"", 2, 2, 0),
        MetadataEntry("b", b"1", 2, 3, 0),
    ]
    assert await write(store, Delete("a/", prefix=True), Delete("b")) == 5
    assert await write(store, Put("b", b"2")) == 6
    assert await store.read_all() == (6, {"b": MetadataEntry("b", b"2", 6, 6, 0)})


@on_loop
async def test_every_compare_can_fail_and_can_pass(parts, server):
    store = connect(parts, server)
    created = await write(store, Put("d/k", b"1"))
    changed = await write(store, Put("d/k", b"2"))
    for true, false in [
        (Unchanged("d/k", changed), Unchanged("d/k", created)),
        (Unchanged("none", 0), Unchanged("d/k", 0)),
        (CreatedAt("d/k", created), CreatedAt("d/k", changed)),
        (CreatedAt("none", 0), CreatedAt("none", created)),
        (NoneNewer("d/", changed), NoneNewer("d/", created)),
        (NoneNewer("none/", 0), NoneNewer("", 0)),
        (NotOlder("d/k", changed), NotOlder("d/k", changed + 1)),
        (NotOlder("none", 0), NotOlder("none", 1)),
    ]:
        failed = await store.txn([true, false], [Put("out", b"")], [Get("out"), Get("d/k")])
        assert not failed.succeeded
        assert failed.entries == [None, ("d/k", b"2", created, changed, 0)]
        passed = await store.txn([true], [Put("out", b""), Get("out")], [])
        assert passed.succeeded
        assert passed.entries[0].mod_revision == passed.revision
        await write(store, Delete("out"))


@on_loop
async def test_the_limits_of_a_transaction_are_refusals(parts, server):
    store = connect(parts, server)
    puts = [Put(f"k{number}", b"") for number in range(OPERATIONS_MAX + 1)]
    await write(store, *puts[:-1])
    before = await write(store, Put("large", bytes(TXN_BYTES_MAX)))
    for operations, cause in [
        (puts, "too many operations"),
        ([Put("large", bytes(1_600_000))], "too large"),
        ([Put("large", bytes(3_000_000))], "too large|larger than max"),
        ([Put("k", b"1"), Put("k", b"2")], "duplicate key"),
        ([Put("k1", b""), Delete("k", prefix=True)], "duplicate key"),
    ]:
        with refused(cause):
            await write(store, *operations)
    assert await write(store) == before


@on_loop
async def test_a_count_shows_deletions_and_gives_way_to_writes(parts, server):
    store = connect(parts, server)
    written = await write(store, Put("a", b""), Put("b", b""))
    server.write_elsewhere()
    assert await store.count_keys(written) == (written + 1, 2)
    assert await store.count_keys(written - 1) == (written + 1, None)
    deleted = await write(store, Delete("a"), Delete("b"))
    assert await store.count_keys(written) == (deleted, 0)


@on_loop
async def test_a_watch_gives_past_and_future_revisions_whole(parts, server):
    store = connect(parts, server)
    skipped = await write(store, Put("d/1", b""), Put("d/2", b""))
    past = await write(store, Put("a", b"1"), Delete("d/", prefix=True))
    revisions = watch(parts, store, skipped)
    writes = {"a": MetadataEntry("a", b"1", past, past, 0), "d/1": None, "d/2": None}
    assert await anext(revisions) == (past, writes)
    server.write_elsewhere()
    future = await write(store, Delete("a"))
    assert await anext(revisions) == (future, {"a": None})


@on_loop
async def test_compaction_ends_only_watches_that_start_before_it(parts, server):
    store = connect(parts, server)
    first, second = await write(store, Put("a", b"")), await write(store, Put("b", b""))
    current = watch(parts, store, first)
    assert (await anext(current))[0] == second
    assert not await store.is_compacted(first)
    for revision in (second, second, first):
        await store.compact(revision)
    assert (await store.is_compacted(first), await store.is_compacted(second)) == (True, False)
    with refused("future revision"):
        await store.compact(second + 1)
    with refused("future revision"):
        await store.is_compacted(second + 1)
    with pytest.raises(CompactedError):
        await anext(watch(parts, store, first))
    third = await write(store, Delete("a"))
    assert await anext(current) == await anext(watch(parts, store, second)) == (third, {"a": None})


@on_loop
async def test_revoking_a_lease_deletes_its_keys_in_one_revision(parts, server):
    store = connect(parts, server)
    lease, unused = await store.grant_lease(60), await store.grant_lease(60)
    await write(store, Put("a", b"", lease), Put("b", b"", lease), Put("moved", b"", lease))
    before = await write(store, Put("moved", b""))
    assert (await read(store, "a")).lease == lease
    assert await store.renew_lease(lease)
    for revoked in (unused, lease, lease):
        await store.revoke_lease(revoked)
    assert not await store.renew_lease(lease)
    assert await anext(watch(parts, store, before)) == (before + 1, {"a": None, "b": None})
    with pytest.raises(LeaseEndedError):
        await write(store, Put("other", b""), Put("a", b"", lease))
    assert list((await store.read_all())[1]) == ["moved"]


@on_loop
async def test_a_lease_expires_unless_it_is_renewed(parts, server):
    store = connect(parts, server)
    renewed, neglected = await store.grant_lease(2), await store.grant_lease(2)
    before = await write(store, Put("renewed", b"", renewed), Put("neglected", b"", neglected))
    expiry = asyncio.ensure_future(anext(watch(parts, store, before)))
    while not (await asyncio.wait([expiry], timeout=0.1))[0]:
        assert await store.renew_lease(renewed)
    assert expiry.result() == (before + 1, {"neglected": None})
    assert await read(store, "renewed")


@on_loop
async def test_a_full_store_refuses_only_puts_and_new_leases(parts, server):
    store = connect(parts, server)
    lease = await store.grant_lease(60)
    await write(store, Put("a", b""), Put("leased", b"", lease))
    server.set_full(True)
    for request in (
        write(store, Put("b", b"")),
        store.txn([], [Get("a")], [Put("b", b"")]),
        store.grant_lease(60),
    ):
        with refused("space exceeded"):
            await request
    assert await store.renew_lease(lease)
    await store.revoke_lease(lease)
    revision = await write(store, Delete("a"))
    await store.compact(revision)
    assert await store.read_all() == (revision, {})
    server.set_full(False)
    assert await write(store, Put("b", b"")) == revision + 1


@on_loop
async def test_a_restart_ends_watches_and_keeps_keys_and_leases(parts, server):
    store = connect(parts, server)
    lease = await store.grant_lease(60)
    written = await write(store, Put("a", b"", lease))
    revisions = watch(parts, store, written - 1)
    await anext(revisions)
    server.stop()
    with pytest.raises(MetadataUnavailableError):
        await anext(revisions)
    with pytest.raises(MetadataUnavailableError):
        await read(store, "a")
    with pytest.raises(MetadataUnavailableError) as caught:
        await write(store, Put("b", b""))
    assert not caught.value.may_have_applied
    server.start()
    assert await store.read_all() == (
        written,
        {"a": MetadataEntry("a", b"", written, written, lease)},
    )
    assert await store.renew_lease(lease)


@pytest.mark.parametrize("bump", [0, 5])
@on_loop
async def test_a_restore_brings_back_old_keys_and_leases(parts, server, bump):
    store = connect(parts, server)
    old_lease = await store.grant_lease(60)
    saved = await write(store, Put("old", b"", old_lease))
    snapshot = server.snapshot()
    await store.revoke_lease(old_lease)
    new_lease = await store.grant_lease(60)
    newest = await write(store, Put("new", b""))
    server.restore(snapshot, bump_revision=bump, mark_compacted=bump > 0)

    store = connect(parts, server)
    old = MetadataEntry("old", b"", saved, saved, old_lease)
    assert await store.read_all() == (saved + bump, {"old": old})
    assert (await store.renew_lease(old_lease), await store.renew_lease(new_lease)) == (True, False)
    if bump:
        with pytest.raises(CompactedError):
            await anext(watch(parts, store, newest))
    else:  # A watch from a future revision is silent until the store has passed it.
        event = asyncio.ensure_future(anext(watch(parts, store, newest)))
        while await write(store, Put("later", b"")) <= newest:
            assert not event.done()
        assert (await event)[0] == newest + 1


@on_loop
async def test_the_memory_store_can_fail_for_one_client(parts):
    server = MemoryServer(time.monotonic)
    unlucky, other = MemoryStore(server), MemoryStore(server)
    unlucky.replies_to_lose = 1
    with pytest.raises(MetadataUnavailableError) as lost:
        await write(unlucky, Put("applied", b""))
    unlucky.is_unreachable = True
    with pytest.raises(MetadataUnavailableError) as unsent:
        await write(unlucky, Put("unsent", b""))
    assert (lost.value.may_have_applied, unsent.value.may_have_applied) == (True, False)
    assert list((await other.read_all())[1]) == ["applied"]
