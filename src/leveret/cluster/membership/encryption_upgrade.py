"""Switches a cluster from plain values in etcd to encrypted ones, and undoes tampering.

Once every member runs and can read encrypted values, the one whose name sorts first:

1. raises the cluster's format, after which nodes write no plain value and older ones cannot join;
2. encrypts each plain value;
3. replaces the secret's verifier, after which nodes reject plain values.

Only a holder of the secret can make either verifier. A node also records step 3 in its data
directory, and from then on it repeats these steps if etcd no longer shows them.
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
from leveret.cluster.metadata.operations import Entry, NoneNewer, Unchanged, Writes
from leveret.cluster.metadata.rewriting import discard_history, rewrite
from leveret.cluster.tasks import Signal

_RETRY_SECONDS = 0.1

_log = logging.getLogger("leveret.cluster")


class EncryptionUpgrade:
    """Takes the steps above. It is made after the secret's check, and before the mirror loads."""

    def __init__(
        self, name: str, keys: ClusterKeys, etcd: MetadataClient, mirror: MetadataMirror
    ) -> None:
        self._name = name
        self._keys = keys
        self._etcd = etcd
        self._mirror = mirror
        self._protection = etcd.protection
        self._protection.before_decrypting = self._follow_steps
        self._has_plain_format = False
        self._verifier = b""

    async def run(self, peers: dict[str, Peer], changed: Signal) -> None:
        """Take the next step whenever there is one, for as long as the node runs."""
        if not self._protection.is_required and peers and not _are_ready_to_switch(peers):
            _log.warning(
                "Users' password hashes and other secrets are unencrypted in etcd until every"
                " member of the cluster runs this release, or has been forgotten."
            )
        while True:
            await changed.until(lambda: self._has_work(peers))
            with contextlib.suppress(MetadataError):
                await self._take_step()
                await self._mirror.wait_applied(self._etcd.newest_revision)
            await asyncio.sleep(_RETRY_SECONDS)

    def _follow_steps(self, writes: Writes) -> None:
        """Tell `Protection` which steps these writes show to have been taken."""
        protection = self._protection
        if SECRET_KEY in writes:
            self._verifier = _verifier_in(writes[SECRET_KEY])
            protection.is_required |= self._verifier == self._keys.verifier
        if (cluster := writes.get(CLUSTER_KEY)) is not None:
            self._has_plain_format = read_json(cluster, ClusterRecord).format == PLAIN_FORMAT
            is_plain = self._has_plain_format
            protection.plain_while = (
                Unchanged(CLUSTER_KEY, cluster.mod_revision) if is_plain else None
            )
        if protection.is_required:
            protection.plain_while = None

    def _has_work(self, peers: dict[str, Peer]) -> bool:
        if self._verifier not in (self._keys.verifier, self._keys.plain_verifier):
            return False  # The secret is being changed.
        if self._protection.rejected:
            return True
        if self._protection.is_required:
            return self._has_plain_format or self._verifier != self._keys.verifier
        return _are_ready_to_switch(peers) and all(self._name < name for name in peers)

    async def _take_step(self) -> None:
        etcd, entries, protection = self._etcd, self._mirror.entries, self._protection
        if protection.rejected:
            await rewrite(etcd, protection.rejected, self._value_of)
        elif self._has_plain_format:
            cluster = entries[CLUSTER_KEY]
            await etcd.txn(
                [
                    Unchanged(CLUSTER_KEY, cluster.mod_revision),
                    NoneNewer(NODE_PREFIX, self._mirror.revision),
                ],
                [put_json(CLUSTER_KEY, replace(read_json(cluster, ClusterRecord), format=FORMAT))],
            )
        elif protection.plain_keys and not protection.is_required:
            revisions = {key: entries[key].mod_revision for key in protection.plain_keys}
            await rewrite(etcd, revisions, self._value_of)
        else:
            unchanged = [
                Unchanged(key, entries[key].mod_revision) for key in (CLUSTER_KEY, SECRET_KEY)
            ]
            await discard_history(etcd, self._mirror.revision)  # A crash could skip it later.
            outcome = await etcd.txn(
                unchanged, [put_json(SECRET_KEY, SecretRecord(self._keys.verifier))]
            )
            if outcome.succeeded:
                await discard_history(etcd, outcome.revision)  # The former verifier.
                _log.info("Users, permissions and parameters in etcd are encrypted from now on.")

    def _value_of(self, key: str) -> bytes | None:
        entry = self._mirror.entries.get(key)
        return None if entry is None else entry.value


def _are_ready_to_switch(peers: dict[str, Peer]) -> bool:
    """Whether every peer can read encrypted values, and none requires them yet.

    One that requires them knows better than etcd, so the steps are left to it.
    """
    return all(peer.heartbeat.encryption == "able" for peer in peers.values())


def _verifier_in(secret: Entry | None) -> bytes:
    with contextlib.suppress(ClusterError):
        return b"" if secret is None else read_json(secret, SecretRecord).verifier
    return b""
