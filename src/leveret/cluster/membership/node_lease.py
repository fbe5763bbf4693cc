"""Keeps this node's `live/` key in the metadata store, under a lease.

The lease is renewed from the broker's event loop, so a node that hangs loses it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.links.handshake import NodeIdentity
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.linked_key import LinkedKey
from leveret.cluster.membership.records import (
    LIVE_PREFIX,
    NODE_PREFIX,
    LiveRecord,
    MemberRecord,
    put_json,
    read_json,
)
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Get, MetadataEntry, NoneNewer, TxnResult, Unchanged
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal, Tasks

_log = logging.getLogger("leveret.cluster")


class NodeLease:
    """Renews this node's lease, and takes a new one if it has ended."""

    def __init__(
        self,
        identity: NodeIdentity,
        metadata: MetadataClient,
        mirror: MetadataMirror,
        timing: Timing,
        tasks: Tasks,
    ) -> None:
        self._identity = identity
        self._metadata = metadata
        self._mirror = mirror
        self._timing = timing
        self._tasks = tasks
        self._live_key = LIVE_PREFIX + identity.name
        self._node_key = NODE_PREFIX + identity.name
        self.id = 0
        self.grant = LeaseGrant(mirror)
        self.linked_key = LinkedKey(identity.name, metadata, mirror)
        self.problem: str | None = None  # Why the last renewal failed.
        self.on_replaced: list[Callable[[], None]] = []  # The lease ended, and there is a new one.
        self.on_renewed: list[Callable[[], None]] = []
        self.renewal_due = Signal()
        self._is_needed = True
        self._needed_at = tasks.now()

    def set_needed(self, is_needed: bool) -> None:
        """Say whether routing depends on renewals, because not all peers echo heartbeats."""
        if is_needed and not self._is_needed:
            self.renewal_due.fire()
        self._is_needed = is_needed
        if is_needed:
            self._needed_at = self._tasks.now()

    async def keep_alive(self) -> None:
        """Renew the lease until cancelled, but give it up while the mirror lags too far."""
        timing = self._timing
        while True:
            try:
                if self._mirror.lag_seconds() > timing.lag_max:
                    await self._give_up()
                else:
                    await self._renew()
                    self.problem = None
            except MetadataError as error:
                self.problem = str(error)
            is_healthy = self.problem is None and self._live_key in self._mirror.entries
            is_urgent = self._is_needed or not is_healthy
            interval = timing.heartbeat_interval if is_urgent else timing.renewal_interval
            await self.renewal_due.wait(interval)

    async def revoke(self) -> None:
        """End the lease. If the store does not answer soon, leave it to expire."""
        with contextlib.suppress(MetadataError, ClusterError, TimeoutError):
            async with asyncio.timeout(self._timing.request_timeout):
                await self._give_up()

    def require_registered(self, node: MetadataEntry | None) -> MetadataEntry:
        """Return this node's `node/` entry. Raise `ClusterError` if it is gone or another's."""
        if node is None:
            raise ClusterError(f"node {self._identity.name!r} has been removed from the cluster")
        if read_json(node, MemberRecord).disk_id != self._identity.disk_id:
            raise self._replaced_error()
        return node

    def _replaced_error(self) -> ClusterError:
        return ClusterError(f"another process has joined as node {self._identity.name!r}")

    async def _give_up(self) -> None:
        self.grant = LeaseGrant(self._mirror)
        if self.id:
            await self._metadata.revoke_lease(self.id)

    async def _renew(self) -> None:
        if self.problem is not None:
            # Check first that answers arrive. If only they are lost, blind renewals would keep a
            # paused node live for ever.
            await self._metadata.get(self._live_key)
        asked_at, lease = self._tasks.now(), self.id
        if not await self._metadata.renew_lease(lease):
            self.grant = LeaseGrant(self._mirror)
            lease = await self._metadata.grant_lease(self._timing.node_lease)
        read_at = self._tasks.now()
        result = await self._read_or_create_live_key(lease)
        live = result.entries[0]
        if live is None:
            return
        if read_json(live, LiveRecord).boot_id != self._identity.boot_id:
            if live.mod_revision > self._identity.booted_at:
                raise self._replaced_error()
            # A restored snapshot has brought back the key of an earlier boot.
            await self._metadata.revoke_lease(live.lease)
            return
        if live.lease != self.id:
            self.id = live.lease
            _log.info("This node's lease in etcd had ended. It has a new one.")
            self._tasks.notify(self.on_replaced)
        if live.lease == lease:  # Otherwise an earlier write, which timed out, has been applied.
            self.grant.extend(result.revision, asked_at)
            await self._update_linked_key(live, result, read_at)

    async def _update_linked_key(
        self, live: MetadataEntry, renewal: TxnResult, asked_at: float
    ) -> None:
        """Keep the `linked/` key only while routing does not depend on renewals."""
        is_linked = renewal.entries[1] is not None
        if not is_linked:
            self.linked_key.grant.extend(renewal.revision, asked_at)
        self._tasks.notify(self.on_renewed)
        if is_linked and self._is_needed:
            await self.linked_key.delete(live, asked_at)
            self._tasks.notify(self.on_renewed)
        elif not is_linked and asked_at - self._needed_at > self._timing.grace_period:
            with contextlib.suppress(MetadataError):  # The store may be full.
                await self.linked_key.put(live)

    async def _read_or_create_live_key(self, lease: int) -> TxnResult:
        """Return the `live/` key, put under `lease` if absent, and then the `linked/` key."""
        mirror, live_key, node_key = self._mirror, self._live_key, self._node_key
        reads = [Get(live_key), Get(self.linked_key.key), Get(node_key)]
        result = await self._metadata.txn([NoneNewer(LIVE_PREFIX, mirror.revision)], reads, reads)
        # If no node has joined unseen, the peers' heartbeats announce every change. A newer
        # revision then comes from another user of the store, so the mirror need not chase it.
        if self._is_needed or not result.succeeded:
            mirror.catch_up_to(result.revision)
        live, _, node = result.entries
        if node != mirror.entries.get(node_key):
            await mirror.wait_applied(result.revision)  # This repairs a restored store first.
            node = mirror.entries.get(node_key)
        node = self.require_registered(node)
        if live is not None:
            return result
        self.grant = LeaseGrant(mirror)
        return await self._metadata.txn(
            [Unchanged(node_key, node.mod_revision), Unchanged(live_key, 0)],
            [put_json(live_key, LiveRecord(self._identity.boot_id), lease), *reads],
            reads,
        )
