"""Carries a node's transient queues through etcd to the running nodes that it does not hear.

Invariant: a change is confirmed only once each such node has applied a snapshot that has it.

A snapshot is one key under its owner's lease, and exists only while a peer is unheard. Its absence
says nothing about the queues. Each change raises the owner's version, which announcements carry
too, so that a late snapshot cannot undo what a link has brought.
"""

import asyncio
import logging
import math
import zlib
from collections.abc import Callable

from msgspec import Struct, msgpack

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.keys import transient_snapshot_key
from leveret.cluster.definitions.proposer import Proposer
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Change, Compare, Delete, Put

_COMPRESSED_BYTES_MAX = 256 * 1024
_WRITTEN_BYTES_PER_SECOND = 64 * 1024  # etcd keeps every version until it is compacted.

_log = logging.getLogger("leveret.cluster")


class Snapshot(Struct):
    """The value of a node's `transient/` key."""

    boot_id: str
    version: int
    compressed_queues: bytes  # Empty if they do not fit.


class SnapshotWriter:
    """Keeps this node's snapshot current while a peer needs it, and deletes it afterwards."""

    def __init__(
        self, members: Members, proposer: Proposer, encode_queues: Callable[[], bytes]
    ) -> None:
        self._members = members
        self._proposer = proposer
        self._encode_queues = encode_queues
        self._key = transient_snapshot_key(members.local_name)
        self.version = 0
        self._confirmed_revision = 0  # Of the last snapshot that every node has applied.
        self._timed_out_version = 0  # The highest that a client has waited for in vain.
        self._applied_at = math.inf  # When the mirror last got a snapshot of this node.
        self._is_writing = False
        self._is_too_large = False
        members.mirror.subscribe(self._on_revision)
        members.on_reevaluated.append(self._write_if_due)

    async def wait_until_known(self) -> None:
        """Wait until unlinked peers have the changes so far. Call this after `Members.flush`.

        It waits at most a lease for the write. By then a node that cannot reach etcd has paused.
        """
        members, version = self._members, self.version
        while version and self._unlinked_peers():
            self._write_if_due()
            try:
                async with asyncio.timeout(members.timing.node_lease):
                    await members.monitor.changed.until(lambda: self._is_wait_over(version))
            except TimeoutError:
                self._timed_out_version = max(self._timed_out_version, version)
            entry, stored_version = members.mirror.entries.get(self._key), self._stored_version()
            if entry is not None and entry.mod_revision != self._confirmed_revision:
                await members.barrier(entry.mod_revision, self._applied_at)
                self._confirmed_revision = entry.mod_revision
            await members.flush()  # A peer whose link has opened meanwhile ignores the snapshot.
            is_stored = min(stored_version, self._stored_version()) >= version
            if is_stored or version <= self._timed_out_version:
                return

    def require_known(self, version: int) -> None:
        """Refuse the change that made `version` if an unlinked peer would route without it.

        Call this after `wait_until_known`.
        """
        unlinked = self._unlinked_peers()
        if unlinked and self._is_too_large:
            code, cause = ReplyCode.RESOURCE_ERROR, "this node has too many to announce by etcd"
        elif unlinked and self._stored_version() < version <= self._timed_out_version:
            code, cause = ReplyCode.INTERNAL_ERROR, "etcd has not taken the change"
        else:
            return
        raise RefusalError(
            code,
            f"cannot tell node '{unlinked[0].name}' of an exclusive or transient queue:"
            f" there is no link to that node, and {cause}",
        )

    def _on_revision(self, _revision: int, changes: list[Change]) -> None:
        if any(change.key == self._key for change in changes):
            self._applied_at = self._members.now()

    def _is_wait_over(self, version: int) -> bool:
        unlinked, now = self._unlinked_peers(), self._members.now()
        if self._is_too_large and any(peer.is_recently_seen(now) for peer in unlinked):
            return False  # The peer may yet return or lose its lease, which spares a refusal.
        return self._stored_version() >= version or not unlinked

    def _unlinked_peers(self) -> list[Peer]:
        return [
            peer
            for peer in self._members.peers.values()
            if peer.is_absent()
            or (not peer.is_up and peer.is_live and not peer.seems_dead and not peer.is_leaving)
        ]

    def _stored_version(self) -> int:
        entry = self._members.mirror.entries.get(self._key)
        snapshot = None if entry is None else msgpack.decode(entry.value, type=Snapshot)
        return snapshot.version if snapshot and snapshot.boot_id == self._members.boot_id else 0

    def _is_write_due(self) -> bool:
        members, unlinked = self._members, self._unlinked_peers()
        if not unlinked:
            return self._key in members.mirror.entries
        # A node that is starting or stopping lacks a link for a moment, and needs no snapshot.
        overdue_at = min(peer.last_seen_at() for peer in unlinked) + members.timing.retry_interval
        return members.now() > overdue_at and self._stored_version() < self.version

    def _write_if_due(self) -> None:
        if not self._is_writing and self._is_write_due():
            self._is_writing = True
            self._members.spawn(self._write())

    async def _write(self) -> None:
        try:
            await self._proposer.propose(self._plan)
        except RefusalError:
            await asyncio.sleep(self._members.timing.retry_interval)
        if (entry := self._members.mirror.entries.get(self._key)) is not None:
            size = _COMPRESSED_BYTES_MAX if self._is_too_large else len(entry.value)
            await asyncio.sleep(size / _WRITTEN_BYTES_PER_SECOND)
        self._is_writing = False
        self._write_if_due()

    def _plan(self) -> Proposal | None:
        members = self._members
        if not self._is_write_due():
            return None
        compares: list[Compare] = [members.mirror.unchanged(self._key)]
        if not self._unlinked_peers():
            self._is_too_large = False
            return Proposal(compares, [Delete(self._key)])
        queues = zlib.compress(self._encode_queues(), level=1)
        was_too_large, self._is_too_large = self._is_too_large, len(queues) > _COMPRESSED_BYTES_MAX
        if self._is_too_large and not was_too_large:
            _log.warning(
                "This node has too many exclusive and transient queues to announce through etcd."
                " It refuses new ones, and new bindings, until it has a link to every running node."
            )
        snapshot = Snapshot(members.boot_id, self.version, b"" if self._is_too_large else queues)
        put = Put(self._key, msgpack.encode(snapshot), members.node_lease.id)
        return Proposal(compares, [put])
