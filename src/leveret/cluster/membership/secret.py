"""Checks a starting node's secret against the cluster's, or makes it the cluster's new secret."""

import asyncio
import logging
from collections.abc import Callable
from hmac import compare_digest

from leveret.cluster.errors import ClusterError
from leveret.cluster.links.handshake import ClusterKeys
from leveret.cluster.membership.records import (
    PLAIN_FORMAT,
    SECRET_KEY,
    ClusterRecord,
    SecretRecord,
    put_json,
    read_json,
)
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.encryption import ValueCipher
from leveret.cluster.metadata.operations import MetadataEntry, Unchanged
from leveret.cluster.metadata.protection import ValueProtection
from leveret.cluster.metadata.rewriting import discard_history, rewrite
from leveret.cluster.options import ClusterOptions

_RETRY_SECONDS = 0.2

_log = logging.getLogger("leveret.cluster")


def is_same_secret(keys: ClusterKeys, secret: MetadataEntry) -> bool:
    verifier = read_json(secret, SecretRecord).verifier
    return compare_digest(verifier, keys.verifier) or compare_digest(verifier, keys.plain_verifier)


def check_secret(protection: ValueProtection, keys: ClusterKeys, secret: MetadataEntry) -> None:
    """Raise `ClusterError` unless `keys` are the cluster's, and then use them for stored values."""
    if not is_same_secret(keys, secret):
        raise ClusterError("wrong secret: LEVERET_CLUSTER_SECRET is not the cluster's")
    protection.cipher = ValueCipher(keys.values)
    protection.is_required |= read_json(secret, SecretRecord).verifier == keys.verifier


async def change_secret(
    metadata: MetadataClient,
    options: ClusterOptions,
    cluster: ClusterRecord,
    keys: ClusterKeys,
    known_revision: int,
    now: Callable[[], float],
) -> None:
    """Write the verifier that an operator has deleted, or wait until another node has.

    The former secret is not needed, because this node encrypts the values in its own data
    directory. So it must have seen them all. `known_revision` is 0 for a node that is new.
    """

    async def write_verifier(verifier: bytes) -> int:
        write = put_json(SECRET_KEY, SecretRecord(verifier))
        return (await metadata.txn([Unchanged(SECRET_KEY, 0)], [write])).revision

    protection = metadata.protection
    if cluster.format == PLAIN_FORMAT and known_revision and not protection.is_required:
        await write_verifier(keys.plain_verifier)
        return
    protection.cipher = ValueCipher(keys.values)
    deadline = now() + min(options.timing.node_lease, options.etcd_wait_seconds)
    while True:
        _, entries = await metadata.load_raw()
        if SECRET_KEY in entries:
            return
        outdated = {
            key: entry.mod_revision
            for key, entry in entries.items()
            if not protection.is_authentic(entry)
        }
        unseen = [key for key, revision in outdated.items() if revision > known_revision]
        if not unseen or (known_revision and options.accepts_restored_etcd):
            if await rewrite(metadata, outdated, protection.local_values().get):
                revision = await write_verifier(keys.verifier)
                _log.info("The cluster has a new secret.")
                await discard_history(metadata, revision)
        elif now() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            raise ClusterError(
                f"this node cannot change the cluster's secret, since it has not seen the value of"
                f" {unseen[0]!r} in etcd; first start the node that stopped last"
            )
