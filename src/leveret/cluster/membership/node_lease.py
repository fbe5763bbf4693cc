"""This node's `live/` key. It is renewed from the main loop, so a node that hangs loses it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.links.handshake import NodeIdentity
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.records import (
    LIVE_PREFIX,
    NODE_PREFIX,
    LiveRecord,
    NodeRecord,
    put_json,
    read_json,
)
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Entry, Get, NoneNewer, Unchanged
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal, Tasks

_log = logging.getLogger("leveret.cluster")


class NodeLease:
    def __init__(
        self,
        identity: NodeIdentity,
        etcd: MetadataClient,
        mirror: MetadataMirror,
        timing: Timing,
        tasks: Tasks,
    ) -> None:
        self._identity = identity
        self._etcd = etcd
        self._mirror = mirror
        self._timing = timing
        self._tasks = tasks
        self._key = LIVE_PREFIX + identity.name
        self.id = 0
        self.grant = LeaseGrant(mirror)
        self.problem: str | None = None  # Why the last renewal failed.
        self.on_replaced: list[Callable[[], None]] = []
        self.on_renewed: list[Callable[[], None]] = []
        self.renewal_due = Signal()
        self._is_needed = True

    def set_needed(self, is_needed: bool) -> None:
        """Say whether routing depends on renewals, because not all nodes echo heartbeats."""
        if is_needed and not self._is_needed:
            self.renewal_due.fire()
        self._is_needed = is_needed

    async def keep_alive(self) -> None:
        while True:
            try:
                if self._mirror.lag_seconds() > self._timing.lag_max:
                    await self._give_up()
                else:
                    await self._renew()
                    self._note(None)
            except MetadataError as error:
                self._note(str(error))
            is_sound = self.problem is None and self._key in self._mirror.entries
            is_relaxed = is_sound and not self._is_needed
            await self.renewal_due.wait(
                self._timing.renewal_interval if is_relaxed else self._timing.heartbeat_interval
            )

    async def revoke(self) -> None:
        """If etcd does not answer, the lease runs out by itself."""
        with contextlib.suppress(MetadataError, ClusterError, TimeoutError):
            async with asyncio.timeout(self._timing.request_timeout):
                await self._give_up()

    def require_registered(self, node: Entry | None) -> Entry:
        if node is None:
            raise ClusterError(f"node {self._identity.name!r} has been removed from the cluster")
        if read_json(node, NodeRecord).disk_id != self._identity.disk_id:
            raise self._replaced()
        return node

    def _replaced(self) -> ClusterError:
        return ClusterError(f"another process has joined as node {self._identity.name!r}")

    async def _give_up(self) -> None:
        self.grant = LeaseGrant(self._mirror)
        if self.id:
            await self._etcd.revoke_lease(self.id)

    async def _renew(self) -> None:
        if self.problem is not None:
            # If only etcd's answers are lost, renewals would keep a paused node live for ever.
            await self._etcd.get(self._key)
        asked_at = time.monotonic()
        lease = self.id
        if not await self._etcd.renew_lease(lease):
            self.grant = LeaseGrant(self._mirror)
            lease = await self._etcd.grant_lease(self._timing.lease)
        node_key = NODE_PREFIX + self._identity.name
        reads = [Get(self._key), Get(node_key)]
        outcome = await self._etcd.txn(
            [NoneNewer(LIVE_PREFIX, self._mirror.revision)], reads, reads
        )
        # While the nodes that it knows of are all that run, their heartbeats tell of every change.
        # Then a newer revision is another program's, and not worth the cost of making sure.
        if self._is_needed or not outcome.succeeded:
            self._mirror.catch_up_to(outcome.revision)
        found = outcome.entries[1]
        if found != self._mirror.entries.get(node_key):  # If etcd was restored, that is repaired.
            await self._mirror.wait_applied(outcome.revision)
            found = self._mirror.entries.get(node_key)
        node = self.require_registered(found)
        if outcome.entries[0] is None:
            self.grant = LeaseGrant(self._mirror)
            outcome = await self._etcd.txn(
                [Unchanged(node.key, node.mod_revision), Unchanged(self._key, 0)],
                [put_json(self._key, LiveRecord(self._identity.boot_id), lease), Get(self._key)],
                [Get(self._key)],
            )
        live = outcome.entries[0]
        if live is None:
            return
        if read_json(live, LiveRecord).boot_id != self._identity.boot_id:
            if live.mod_revision > self._identity.booted_at:
                raise self._replaced()
            await self._etcd.revoke_lease(
                live.lease
            )  # An earlier process's, in a snapshot of etcd.
            return
        if live.lease != self.id:
            self.id = live.lease
            _log.info("This node's lease in etcd had ended. It has a new one.")
            self._tasks.notify(self.on_replaced)
        if live.lease == lease:  # Otherwise a write that had timed out has been applied.
            self.grant.extend(outcome.revision, asked_at)
            self._tasks.notify(self.on_renewed)

    def _note(self, problem: str | None) -> None:
        if problem is not None and self.problem is None:
            _log.warning("Cannot reach etcd, so definitions cannot change: %s.", problem)
        elif problem is None and self.problem is not None:
            _log.info("etcd answers again.")
        self.problem = problem
