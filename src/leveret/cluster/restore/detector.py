"""Notices that the metadata store was restored from a snapshot, before anything acts on it.

The store's revision cannot show a restore, since the restore may raise it. So every change also
writes the keys `changed` and `changed/NODE`, and each node stores the revisions at which it last
saw them. That shows nothing to a node that was down from the snapshot until the restore. Such a
node assumes a restore if an operator says so, or if the store has compacted revisions that no
change accounts for. That is the trace of a restore with `--bump-revision` and `--mark-compacted`.
"""

import asyncio
from collections.abc import Callable, Mapping
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions import keys
from leveret.cluster.errors import ClusterError, MetadataError, MetadataUnavailableError
from leveret.cluster.membership.generations import require_generation
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    LIVE_PREFIX,
    NODE_PREFIX,
    MemberRecord,
    read_json,
)
from leveret.cluster.metadata.operations import MetadataEntry
from leveret.cluster.restore.forks import (
    CreateReplica,
    forked_queues,
    queues_served_unreplicated,
    queues_with_other_members,
    recovered_queues,
    split_off_replicas,
)
from leveret.cluster.restore.repair import repair_store
from leveret.cluster.restore.rollbacks import MetadataVersion, RollbackLog, version_of

# This many revisions may pass without a change of definitions, as leases end and nodes register.
_STRAY_REVISIONS_MAX = 32
_SAVE_REVISION_SECONDS = 60
_RETRY_SECONDS = 0.2


class MirrorState(NamedTuple):
    """What a node saves about its mirror, in order to notice and repair a restore later."""

    revision: int
    version: MetadataVersion
    node_keys: dict[str, bytes]  # The `node/` keys and their values.


class RestoreDetector:
    """Checks for a restore at the start and before each new watch, and has the store repaired."""

    def __init__(
        self,
        broker: Broker,
        members: Members,
        create_replica: CreateReplica,
        *,
        etcd_wait_seconds: int,
    ) -> None:
        self._broker = broker
        self._members = members
        self._metadata = members.metadata
        self._mirror = members.mirror
        self._create_replica = create_replica
        self._etcd_wait_seconds = etcd_wait_seconds

    async def check_at_start(self, is_reported: bool) -> None:
        """Repair the store if it has been restored since this node last ran.

        `is_reported` is true if an operator has said that it was.
        """
        began_at = self._members.now()
        if self.is_new_generation():
            self._prepare_for_new_generation()
        while self._broker.node_record.cluster:
            try:
                await self._check_against_disk(is_reported)
                if self.is_new_generation():
                    # No election waits for a forgotten node, so one may end before it has joined.
                    self._split_off_if_unregistered(queues_with_other_members, self._create_replica)
                return await self._members.mark_ready()  # If it was being rebuilt.
            except MetadataError as error:
                seconds = self._members.timing.node_lease
                if isinstance(error, MetadataUnavailableError):
                    seconds = max(seconds, self._etcd_wait_seconds)
                if self._members.now() > began_at + seconds:
                    raise ClusterError(f"cannot tell whether etcd was restored: {error}") from None
            await asyncio.sleep(_RETRY_SECONDS)

    def is_new_generation(self) -> bool:
        """Return whether the store has been rebuilt since this node last caught up with it."""
        record = self._broker.node_record
        return bool(record.cluster) and record.last_rollback < self._members.generation

    def is_disk_registered(self) -> bool:
        """Return whether the store lists this node, and with this data directory."""
        entry = self._mirror.entries.get(NODE_PREFIX + self._members.local_name)
        return (
            entry is not None and read_json(entry, MemberRecord).disk_id == f"{self._broker.id:x}"
        )

    def watch(self) -> None:
        """From now on, check for a restore whenever the mirror starts a new watch."""
        self._mirror.repair_if_restored = self._check_against_mirror
        self._members.spawn(self._keep_saving_revision())

    def mirror_state(self, revision: int) -> MirrorState:
        """Return the mirror's state, for `save` once this node has applied `revision`."""
        entries = [self._mirror.entries.get(NODE_PREFIX + name) for name in self._node_names()]
        node_keys = {entry.key: entry.value for entry in entries if entry is not None}
        return MirrorState(revision, self._mirror_version(), node_keys)

    def save(self, state: MirrorState) -> None:
        """Record in the data directory that its definitions match that state of the mirror."""
        self._update_node_record(
            revision=state.revision,
            last_rollback=state.version.rollback,
            changed_at=state.version.changed_at,
            writers=state.version.writers,
            members=state.node_keys,
        )

    def _update_node_record(self, **fields: object) -> None:
        broker = self._broker
        broker.node_record = replace(broker.node_record, **fields)
        broker.record_store.write(broker.id, broker.node_record)

    def _node_names(self) -> list[str]:
        return [self._members.local_name, *self._members.peers]

    def _mirror_version(self) -> MetadataVersion:
        return version_of(self._mirror.entries, self._node_names())

    async def _keep_saving_revision(self) -> None:
        """Follow a shared store's revision, so that a compaction is not taken for a restore."""
        while True:
            await asyncio.sleep(_SAVE_REVISION_SECONDS)
            newest = self._metadata.newest_revision
            if newest > self._broker.node_record.revision + _STRAY_REVISIONS_MAX // 2:
                await self._mirror.wait_applied(newest)
                if not self._broker.stopping:
                    self._update_node_record(revision=self._mirror.revision)

    def _prepare_for_new_generation(self) -> None:
        """Keep the replicas that had no part in choosing the newest, since they may be newer."""
        name = self._broker.node_record.name
        if name != self._members.local_name:  # The store may not list the nodes yet.
            raise ClusterError(
                f"this data directory belongs to the node {name!r}: give it --node-name {name}"
            )
        self._split_off_if_unregistered(recovered_queues, self._create_replica)
        self._split_off_if_unregistered(queues_served_unreplicated, None)

    def _split_off_if_unregistered(
        self,
        find_queues: Callable[[Broker, Mapping[str, MetadataEntry]], list[Queue]],
        create_replica: CreateReplica | None,
    ) -> None:
        broker = self._broker
        if not self.is_disk_registered():
            fork_id = self._members.generation ^ broker.id
            for queue in find_queues(broker, self._mirror.entries):
                split_off_replicas(broker, queue, fork_id, create_replica)

    async def _check_against_disk(self, is_reported: bool) -> None:
        broker, record, entries = self._broker, self._broker.node_record, self._mirror.entries
        own = MetadataVersion(
            rollback=record.last_rollback,
            changed_at=record.changed_at,
            writers=record.writers,
            is_complete=False,
        )
        if not await self._repair_if_restored(own, record.revision, is_reported=is_reported):
            return
        await self._mirror.wait_applied((await self._metadata.get(keys.ROLLBACKS)).revision)
        rollback = RollbackLog.read(entries).first_after(own)
        for queue in forked_queues(broker, entries, rollback.nodes_diverged_from(own)):
            split_off_replicas(broker, queue, rollback.number, self._create_replica)
        # Revisions are used again, so later queues would otherwise seem older than this disk.
        joined_at = min(record.joined_at, rollback.revision)
        broker.node_record = replace(broker.node_record, joined_at=joined_at)

    async def _check_against_mirror(self) -> bool:
        return await self._repair_if_restored(self._mirror_version(), self._mirror.revision)

    async def _repair_if_restored(
        self, own: MetadataVersion, known_revision: int, *, is_reported: bool = False
    ) -> bool:
        """Repair the store if it has been restored since `own`. Return whether it had been."""
        markers = map(keys.changed_by_key, own.writers)
        result = await self._metadata.get(CLUSTER_KEY, keys.ROLLBACKS, keys.CHANGED, *markers)
        generation = self._members.generation
        require_generation(result.entries[0], generation)
        entries = {entry.key: entry for entry in result.entries if entry is not None}
        log, stored = RollbackLog.read(entries), version_of(entries, own.writers)
        number = log.last_number
        is_recorded = number > own.rollback or (log.is_unrepaired and number == own.rollback)
        if not is_recorded:
            known_revision = max(known_revision, stored.changed_at)
            if not (
                is_reported
                or number < generation
                or own.has_change_missing_from(stored)
                or await self._has_unexplained_revisions(own, known_revision)
            ):
                return False
            number = max(number + 1, own.rollback + 1, generation)
        await repair_store(self._broker, self._members, own, number)
        return True

    async def _has_unexplained_revisions(self, own: MetadataVersion, known: int) -> bool:
        """Return whether the store has compacted revisions past `known` that no change explains."""
        is_running = own.is_complete
        if is_running and self._cannot_have_missed_changes():
            return False
        if not await self._is_compacted_beyond(known):
            return False
        _, entries = await self._metadata.load()  # Release 0.1 does not write `changed`.
        prefixes = (*keys.DEFINITIONS, keys.REPLICA_GROUPS)
        written = [entry.mod_revision for key, entry in entries.items() if key.startswith(prefixes)]
        if not await self._is_compacted_beyond(max([known, *written])):
            return False
        # Such revisions are normal after a long absence.
        return is_running or not await self._peers_rule_out_restore(own)

    async def _peers_rule_out_restore(self, own: MetadataVersion) -> bool:
        """Return whether a running node is in touch with the store, and records no rollback.

        A restore renews the snapshot's leases, so only a lease that outlasts its length shows that
        its node has reached the store since.
        """
        members, peers = self._members, list(self._members.peers.values())
        probe = members.dialer.probe
        probes = [probe(peer.record.host, peer.record.port, peer.name) for peer in peers]
        running = list(compress(peers, await asyncio.gather(*probes)))
        live_keys = [LIVE_PREFIX + peer.name for peer in running]
        lease_seconds = max((peer.record.lease_seconds for peer in running), default=0)
        deadline = members.now() + lease_seconds + members.timing.request_timeout
        while True:
            result = await self._metadata.get(keys.ROLLBACKS, *live_keys)
            entries = {entry.key: entry for entry in result.entries if entry is not None}
            is_recorded = RollbackLog.read(entries).last_number > own.rollback
            if is_recorded or entries.keys().isdisjoint(live_keys):
                return False
            if members.now() > deadline:
                return True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _is_compacted_beyond(self, revision: int) -> bool:
        revision += _STRAY_REVISIONS_MAX
        metadata = self._metadata
        return revision < metadata.newest_revision and await metadata.is_compacted(revision)

    def _cannot_have_missed_changes(self) -> bool:
        """Return whether the other nodes still wait for this one before confirming a change."""
        lease = self._members.routing_lease
        if lease.pause_reason is None:
            lease.reevaluate()  # The process may have been suspended until just now.
        return lease.pause_reason is None and lease.publish_hold.is_awaited()
