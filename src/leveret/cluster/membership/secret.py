"""Checks a starting node's secret against etcd, or makes it the cluster's new one."""

import asyncio
import logging
import time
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
from leveret.cluster.metadata.operations import Entry, Unchanged
from leveret.cluster.metadata.rewriting import discard_history, rewrite
from leveret.cluster.options import ClusterOptions

_RETRY_SECONDS = 0.2

_log = logging.getLogger("leveret.cluster")


def check_secret(etcd: MetadataClient, keys: ClusterKeys, secret: Entry) -> None:
    """Raise ClusterError unless the keys are the cluster's. Then use them for etcd's values."""
    verifier = read_json(secret, SecretRecord).verifier
    is_current = compare_digest(verifier, keys.verifier)
    if not is_current and not compare_digest(verifier, keys.plain_verifier):
        raise ClusterError("wrong secret: LEVERET_CLUSTER_SECRET is not the cluster's")
    etcd.protection.cipher = ValueCipher(keys.values)
    etcd.protection.is_required |= is_current


async def change_secret(
    etcd: MetadataClient,
    options: ClusterOptions,
    cluster: ClusterRecord,
    keys: ClusterKeys,
    known_revision: int,
) -> None:
    """Write the verifier that an operator has deleted, or wait until another node has.

    The former secret is not needed: this node encrypts the values in its own data directory. So it
    must have seen them all. `known_revision` is 0 if it has never been in the cluster.
    """
    protection, cipher = etcd.protection, ValueCipher(keys.values)
    if cluster.format == PLAIN_FORMAT and known_revision and not protection.is_required:
        await etcd.txn(
            [Unchanged(SECRET_KEY, 0)], [put_json(SECRET_KEY, SecretRecord(keys.plain_verifier))]
        )
        return
    protection.cipher = cipher
    deadline = time.monotonic() + min(options.timing.lease, options.etcd_wait_seconds)
    while SECRET_KEY not in (stored := (await etcd.load_raw())[1]):
        outdated = {
            key: entry.mod_revision
            for key, entry in stored.items()
            if not protection.is_authentic(entry)
        }
        unseen = [key for key, revision in outdated.items() if revision > known_revision]
        if not unseen or (known_revision and options.accepts_restored_etcd):
            if await rewrite(etcd, outdated, protection.local_values().get):
                verifier = put_json(SECRET_KEY, SecretRecord(keys.verifier))
                outcome = await etcd.txn([Unchanged(SECRET_KEY, 0)], [verifier])
                _log.info("The cluster has a new secret.")
                await discard_history(etcd, outcome.revision)
        elif time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            raise ClusterError(
                f"this node cannot change the cluster's secret, since it has not seen the value of"
                f" {unseen[0]!r} in etcd; first start the node that stopped last"
            )
