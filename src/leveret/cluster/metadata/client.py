"""A node's access to the metadata store, with encryption and a check for rollbacks."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.operations import (
    Compare,
    Get,
    MetadataEntry,
    Operation,
    Put,
    TxnResult,
    Unchanged,
    Writes,
)
from leveret.cluster.metadata.protection import ValueProtection
from leveret.cluster.metadata.store import MetadataStore

_PROBE_KEY = "probe"
_NO_SUCH_REVISION = 1 << 62


class MetadataClient:
    """Wraps a `MetadataStore`, whose methods are documented there.

    If the store turns out to have been replaced or rolled back, the client passes a `ClusterError`
    to `on_replaced`, and raises it from that call and from every later one.
    """

    def __init__(self, store: MetadataStore, on_replaced: Callable[[ClusterError], None]) -> None:
        self.store = store
        self._on_replaced = on_replaced
        self._replaced_error: ClusterError | None = None
        self.protection = ValueProtection()
        self.newest_revision = 0  # The highest revision that any answer has shown.

    @property
    def endpoint(self) -> str:
        return self.store.endpoint

    async def txn(
        self,
        compares: Sequence[Compare],
        then: Sequence[Operation],
        otherwise: Sequence[Operation] = (),
    ) -> TxnResult:
        """Run a transaction, encrypting the values that it writes and decrypting those it reads."""
        protection, known = self.protection, self.newest_revision
        with self._same_store():
            result = await self.store.txn(
                [*compares, *protection.compares_for([*then, *otherwise])],
                [protection.encrypt(operation, known) for operation in then],
                [protection.encrypt(operation, known) for operation in otherwise],
            )
            self._check_revision(result.revision, known)
        entries = [entry and protection.read(entry) for entry in result.entries]
        return result._replace(entries=entries)

    async def get(self, *keys: str) -> TxnResult:
        """Read some keys at one revision."""
        return await self.txn((), [Get(key) for key in keys])

    async def probe_write(self) -> None:
        """Raise what a write would raise now, but change nothing.

        etcd checks its quorum, its alarms and the user's rights even if the compare fails.
        """
        await self.txn([Unchanged(_PROBE_KEY, _NO_SUCH_REVISION)], [Put(_PROBE_KEY, b"")])

    async def load(self) -> tuple[int, dict[str, MetadataEntry]]:
        """Return the current revision and all entries, decrypted."""
        revision, raw = await self.load_raw()
        return revision, self.protection.read_all(raw)

    async def load_raw(self) -> tuple[int, dict[str, MetadataEntry]]:
        """Return the current revision and all entries, with their values as stored."""
        known = self.newest_revision
        with self._same_store():
            revision, entries = await self.store.read_all()
            self._check_revision(revision, known)
        return revision, entries

    async def unchanged_through(self, revision: int, key_count: int) -> int | None:
        """Return the current revision, or None if a key has changed since `revision`.

        `key_count` is the number of keys at `revision`. A lower count reveals a deletion.
        """
        known = self.newest_revision
        with self._same_store():
            current, count = await self.store.count_keys(unwritten_since=revision)
            self._check_revision(current, known)
        return current if count == key_count else None

    async def watch(self, after: int) -> AsyncGenerator[tuple[int, Writes]]:
        """Yield each later revision and its writes, with their values as stored."""
        with self._same_store():
            async with contextlib.aclosing(self.store.watch(after)) as revisions:
                async for revision, writes in revisions:
                    self.newest_revision = max(self.newest_revision, revision)
                    yield revision, writes

    async def compact(self, revision: int) -> None:
        with self._same_store():
            await self.store.compact(revision)

    async def is_compacted(self, revision: int) -> bool:
        with self._same_store():
            return await self.store.is_compacted(revision)

    async def grant_lease(self, seconds: int) -> int:
        with self._same_store():
            return await self.store.grant_lease(seconds)

    async def renew_lease(self, lease: int) -> bool:
        with self._same_store():
            return await self.store.renew_lease(lease)

    async def revoke_lease(self, lease: int) -> None:
        with self._same_store():
            await self.store.revoke_lease(lease)

    async def close(self) -> None:
        await self.store.close()

    def _check_revision(self, answered: int, known_when_sent: int) -> None:
        """Raise if an answer is older than its request, which a linearizable store rules out."""
        if answered < known_when_sent:
            raise ClusterError(rollback_message(known_when_sent, answered))
        self.newest_revision = max(self.newest_revision, answered)

    @contextlib.contextmanager
    def _same_store(self) -> Iterator[None]:
        """Make the first `ClusterError` final, so that nothing is written to the wrong store."""
        if self._replaced_error is not None:
            raise self._replaced_error
        try:
            yield
        except ClusterError as error:
            self._replaced_error = error
            self._on_replaced(error)
            raise


def rollback_message(known: int, current: int) -> str:
    """Return what to tell the operator when the store's revision has gone backwards."""
    return (
        f"etcd has gone back from revision {known} to {current}, as if it was emptied or restored"
        " from a backup. This node's data is untouched; see 'If etcd is lost' in the manual"
    )
