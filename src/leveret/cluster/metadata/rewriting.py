"""Replaces values in etcd with encrypted ones, and discards what they replace."""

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
    etcd: MetadataClient, revisions: Mapping[str, int], value_of: Callable[[str], bytes | None]
) -> bool:
    """Write each key anew, or delete it if it has no value. False if one had changed meanwhile."""
    batches: list[tuple[list[Compare], list[Operation]]] = []
    size = 0
    for key, revision in revisions.items():
        value = value_of(key)
        cost = 2 * len(key.encode(errors="surrogateescape")) + len(value or b"")
        size += cost
        if not batches or len(batches[-1][0]) >= OPERATIONS_MAX // 2 or size > TXN_BYTES_MAX // 2:
            batches.append(([], []))
            size = cost
        batches[-1][0].append(Unchanged(key, revision))
        batches[-1][1].append(Delete(key) if value is None else Put(key, value))
    return all([(await etcd.txn(*batch)).succeeded for batch in batches])


async def discard_history(etcd: MetadataClient, revision: int) -> None:
    """Compact etcd, so that nobody can read what the keys held before that revision."""
    try:
        await etcd.compact(revision)
    except MetadataUnavailableError:
        raise
    except MetadataError as error:
        _log.warning("Former values stay in etcd's history until you compact it: %s.", error)
