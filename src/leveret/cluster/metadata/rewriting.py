"""Replaces values in the metadata store with encrypted ones, and discards the old values."""

import logging
from collections.abc import Callable, Mapping

from leveret.cluster.errors import MetadataError, MetadataUnavailableError
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.operations import (
    OPERATIONS_MAX,
    TXN_BYTES_MAX,
    Compare,
    Delete,
    Operation,
    Put,
    Unchanged,
)

_log = logging.getLogger("leveret.cluster")


async def rewrite(
    client: MetadataClient, revisions: Mapping[str, int], value_of: Callable[[str], bytes | None]
) -> bool:
    """Write each key of `revisions` again, or delete it if it has no value.

    Return False if a key is no longer at its given revision. Its batch is then left unwritten.
    """
    batches: list[tuple[list[Compare], list[Operation]]] = []
    compares: list[Compare] = []
    writes: list[Operation] = []
    batch_bytes = 0
    for key, revision in revisions.items():
        value = value_of(key)
        write_bytes = 2 * len(key.encode(errors="surrogateescape")) + len(value or b"")
        batch_bytes += write_bytes
        if not batches or len(writes) >= OPERATIONS_MAX // 2 or batch_bytes > TXN_BYTES_MAX // 2:
            compares, writes, batch_bytes = [], [], write_bytes
            batches.append((compares, writes))
        compares.append(Unchanged(key, revision))
        writes.append(Delete(key) if value is None else Put(key, value))
    return all([(await client.txn(*batch)).succeeded for batch in batches])


async def discard_history(client: MetadataClient, revision: int) -> None:
    """Compact the store, so that nobody can read what the keys held before `revision`."""
    try:
        await client.compact(revision)
    except MetadataUnavailableError:
        raise
    except MetadataError as error:
        _log.warning("Former values stay in etcd's history until you compact it: %s.", error)
