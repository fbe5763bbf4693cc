"""Encrypts the values that release 0.1 stored plain, and undoes tampering.

Once every member runs and can read encrypted values, the one whose name sorts first:

1. raises the cluster's format, so that nodes write no plain value and release 0.1 cannot join;
2. encrypts each plain value;
3. replaces the secret's verifier, after which nodes reject plain values.

Only a holder of the secret can make either verifier. A node also records step 3 in its data
directory, and from then on it repeats these steps if the store no longer shows them.
"""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.links.handshake import ClusterKeys
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    FORMAT,
    NODE_PREFIX,
    PLAIN_FORMAT,
    SECRET_KEY,
    ClusterRecord,
    SecretRecord,
    put_json,
    read_json,
)
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import MetadataEntry, NoneNewer, Unchanged, Writes
from leveret.cluster.metadata.rewriting import discard_history, rewrite
from leveret.cluster.tasks import Signal

_RETRY_SECONDS = 0.1

_log = logging.getLogger("leveret.cluster")


class EncryptionUpgrade:
    """Takes the steps above. Create it after the secret's check, and before the mirror loads."""

    def __init__(
        self, local_name: str, keys: ClusterKeys, metadata: MetadataClient, mirror: MetadataMirror
    ) -> None:
        self._local_name = local_name
        self._keys = keys
        self._metadata = metadata
        self._mirror = mirror
        self._protection = metadata.protection
        self._protection.before_decrypting = self._track_progress
        self._has_plain_format = False
        self._stored_verifier = b""

    async def run(self, peers: dict[str, Peer], changed: Signal) -> None:
        """Take the next step whenever there is one, for as long as the node runs."""
        if not self._protection.is_required and not _are_ready_to_upgrade(peers):
            _log.warning(
                "Users' password hashes and other secrets are unencrypted in etcd until every"
                " member of the cluster runs this release, or has been forgotten."
            )
        while True:
            await changed.until(lambda: self._has_step_to_take(peers))
            with contextlib.suppress(MetadataError):
                await self._take_step()
                await self._mirror.wait_applied(self._metadata.newest_revision)
            await asyncio.sleep(_RETRY_SECONDS)

    def _track_progress(self, writes: Writes) -> None:
        """Update `ValueProtection` with the steps that these writes show to have been taken."""
        protection = self._protection
        if SECRET_KEY in writes:
            self._stored_verifier = _verifier_in(writes[SECRET_KEY])
            protection.is_required |= self._stored_verifier == self._keys.verifier
        if (cluster := writes.get(CLUSTER_KEY)) is not None:
            self._has_plain_format = read_json(cluster, ClusterRecord).format == PLAIN_FORMAT
            unchanged = Unchanged(CLUSTER_KEY, cluster.mod_revision)
            protection.plain_while = unchanged if self._has_plain_format else None
        if protection.is_required:
            protection.plain_while = None

    def _has_step_to_take(self, peers: dict[str, Peer]) -> bool:
        if self._stored_verifier not in (self._keys.verifier, self._keys.plain_verifier):
            return False  # The secret is being changed.
        if self._protection.rejected:
            return True
        if self._protection.is_required:
            return self._has_plain_format or self._stored_verifier != self._keys.verifier
        return _are_ready_to_upgrade(peers) and all(self._local_name < name for name in peers)

    async def _take_step(self) -> None:
        metadata, mirror, protection = self._metadata, self._mirror, self._protection
        if protection.rejected:
            await rewrite(metadata, protection.rejected, self._value_of)
        elif self._has_plain_format:
            upgraded = replace(read_json(mirror.entries[CLUSTER_KEY], ClusterRecord), format=FORMAT)
            await metadata.txn(
                [self._mirror.unchanged(CLUSTER_KEY), NoneNewer(NODE_PREFIX, mirror.revision)],
                [put_json(CLUSTER_KEY, upgraded)],
            )
        elif protection.plain_keys and not protection.is_required:
            plain = {key: mirror.entries[key].mod_revision for key in sorted(protection.plain_keys)}
            await rewrite(metadata, plain, self._value_of)
        else:
            await self._replace_verifier()

    async def _replace_verifier(self) -> None:
        unchanged = [self._mirror.unchanged(CLUSTER_KEY), self._mirror.unchanged(SECRET_KEY)]
        # Plain values are discarded first, since no node would do it after a crash between the two.
        await discard_history(self._metadata, self._mirror.revision)
        verifier = put_json(SECRET_KEY, SecretRecord(self._keys.verifier))
        result = await self._metadata.txn(unchanged, [verifier])
        if result.succeeded:
            await discard_history(self._metadata, result.revision)  # That has the former verifier.
            _log.info("Users, permissions and parameters in etcd are encrypted from now on.")

    def _value_of(self, key: str) -> bytes | None:
        entry = self._mirror.entries.get(key)
        return None if entry is None else entry.value


def _are_ready_to_upgrade(peers: dict[str, Peer]) -> bool:
    """Return whether every peer can read encrypted values, and none requires them yet.

    A peer that requires them knows better than the store, so the steps are left to that peer.
    """
    return all(peer.heartbeat.encryption == "able" for peer in peers.values())


def _verifier_in(secret: MetadataEntry | None) -> bytes:
    with contextlib.suppress(ClusterError):
        return b"" if secret is None else read_json(secret, SecretRecord).verifier
    return b""
