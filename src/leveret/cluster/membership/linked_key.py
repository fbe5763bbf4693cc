"""Keeps `linked/NAME`, by which a node promises to route only while all its peers answer it.

Invariant: a renewal lets the node route only if it found this key absent.

So while the key exists, a peer that hears nothing from the node knows that the node's publishes
wait, without any round trip. A node that must route without some peer deletes the key first.

A missing key promises nothing, so a full store and a node of release 0.1 are safe. A write that
lands late is harmless too, since peers trust a new key only after a grace period.
"""

from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.records import LINKED_PREFIX
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Delete, MetadataEntry, Put, Unchanged


class LinkedKey:
    """Writes and deletes this node's key, under its lease."""

    def __init__(self, name: str, metadata: MetadataClient, mirror: MetadataMirror) -> None:
        self.key = LINKED_PREFIX + name
        self._metadata = metadata
        self._mirror = mirror
        self.grant = LeaseGrant(mirror)  # By the renewals that found no key.

    async def put(self, live: MetadataEntry) -> None:
        """Make the promise, unless the lease of that `live/` entry has ended."""
        is_live = Unchanged(live.key, live.mod_revision)
        await self._metadata.txn([is_live], [Put(self.key, b"", live.lease)])

    async def delete(self, live: MetadataEntry, asked_at: float) -> None:
        """Take the promise back, which makes the renewal that was sent at `asked_at` count."""
        is_live = Unchanged(live.key, live.mod_revision)
        result = await self._metadata.txn([is_live], [Delete(self.key)])
        if result.succeeded:
            self.grant.extend(result.revision, asked_at)
            self._mirror.catch_up_to(result.revision)
