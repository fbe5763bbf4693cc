"""The interface of the store that holds a cluster's metadata. Its model is etcd's.

The store is linearizable. Its revision grows by one with each transaction that changes a key, and
with each lease that ends while it has keys. Other programs may share the store, so the revision can
also grow without a change to the cluster's keys. Keys are relative to the cluster's prefix.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from leveret.cluster.metadata.operations import Compare, MetadataEntry, Operation, TxnResult, Writes


class MetadataStore(ABC):
    """One node's connection to the store.

    Each call is a single attempt. It raises `MetadataUnavailableError` if no answer came, and
    `MetadataError` if the store refused, as a full one does with puts and new leases. It raises
    `ClusterError` if it has reached a different store than earlier calls did.
    """

    @property
    @abstractmethod
    def endpoint(self) -> str:
        """The server that the next request goes to. It changes when that server fails."""

    @abstractmethod
    async def txn(
        self, compares: Sequence[Compare], then: Sequence[Operation], otherwise: Sequence[Operation]
    ) -> TxnResult:
        """Atomically run `then` if all compares hold, or else `otherwise`.

        A branch may not write a key twice. A put under a lease that has ended raises
        `LeaseEndedError`.
        """

    @abstractmethod
    async def read_all(self) -> tuple[int, dict[str, MetadataEntry]]:
        """Return the current revision, and every entry at that revision, ordered by key."""

    @abstractmethod
    async def count_keys(self, unwritten_since: int) -> tuple[int, int | None]:
        """Return the current revision and the number of keys.

        The number is None if any key was written after the revision `unwritten_since`.
        """

    @abstractmethod
    def watch(self, after: int) -> AsyncGenerator[tuple[int, Writes]]:
        """Yield each revision later than `after` that changed a key, with all of its writes.

        The watch ends only by raising. It raises `CompactedError` if `after` has been compacted.
        """

    @abstractmethod
    async def compact(self, revision: int) -> None:
        """Discard the history before `revision`, unless that has been done already."""

    @abstractmethod
    async def is_compacted(self, revision: int) -> bool:
        """Return whether the store has been compacted to a later revision than `revision`."""

    @abstractmethod
    async def grant_lease(self, seconds: int) -> int:
        """Create a lease that expires `seconds` after its last renewal, and return its id."""

    @abstractmethod
    async def renew_lease(self, lease: int) -> bool:
        """Restart a lease's time to live. Return False if the lease has ended."""

    @abstractmethod
    async def revoke_lease(self, lease: int) -> None:
        """End a lease and delete its keys, unless it has ended already."""

    @abstractmethod
    async def close(self) -> None:
        """Release the connection. Leases and keys are not affected."""
