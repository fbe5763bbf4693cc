"""Notices that etcd has gone back to a snapshot, and has it repaired before anything acts on it.

etcd's revision cannot show a restore, since the restore may raise it. So every change also writes
the keys `changed` and `changed/NODE`, and each node stores the revisions at which it last saw them.
That shows nothing to a node that was down from the snapshot until the restore. Such a node assumes
a restore if an operator says so, or if etcd has compacted revisions that no change accounts for.
"""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Batch, Proposal
from leveret.cluster.errors import (
    ClusterError,
    CompactedError,
    MetadataError,
    MetadataUnavailableError,
)
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.publish_hold import HoldScope
from leveret.cluster.membership.records import NODE_PREFIX, put_json
from leveret.cluster.metadata.operations import Unchanged
from leveret.cluster.restore.forks import forked_queues, set_aside
from leveret.cluster.restore.repair import ClientChanges, RepairPlan, running_view, stored_view
from leveret.cluster.restore.rollbacks import (
    Position,
    RollbackLog,
    position_of,
    revision_of,
    writers_in,
)

_STRAY_REVISIONS_MAX = 32  # Leases that end, and nodes that register, change no definition.
_FOLLOW_SECONDS = 60
_QUIET_SECONDS = 0.2
_KEYS_LOGGED_MAX = 20

_log = logging.getLogger("leveret.cluster")


class RestoreDetector:
    def __init__(self, broker: Broker, members: Members) -> None:
        self._broker = broker
        self._members = members
        self._etcd = members.metadata
        self._mirror = members.mirror

    async def check_at_start(self, is_declared: bool) -> None:
        """Repair etcd if it has been restored since this node last ran.

        `is_declared` is true if an operator has said that it was.
        """
        deadline = self._members.now() + self._members.timing.lease
        while self._broker.node_record.cluster:
            try:
                return await self._check_stored(is_declared)
            except MetadataError as error:
                if self._members.now() > deadline:
                    raise ClusterError(f"cannot tell whether etcd was restored: {error}") from None
            await asyncio.sleep(_QUIET_SECONDS)

    def watch(self) -> None:
        """From now on, check for a restore whenever the mirror's watch begins anew."""
        self._mirror.repair_if_restored = self._check_while_running
        self._members.spawn(self._follow_revisions())

    def position(self) -> dict[str, object]:
        """The fields of the node's record that say which keys the mirror has now."""
        own = position_of(self._mirror.entries, self._nodes())
        nodes = [self._mirror.entries.get(NODE_PREFIX + name) for name in self._nodes()]
        return {
            "last_gap": own.gap,
            "changed_at": own.changed_at,
            "writers": own.writers,
            "members": {entry.key: entry.value for entry in nodes if entry is not None},
        }

    def _nodes(self) -> list[str]:
        return [self._members.local_name, *self._members.peers]

    async def _check_stored(self, is_declared: bool) -> None:
        broker, record, entries = self._broker, self._broker.node_record, self._mirror.entries
        own = Position(record.last_gap, record.changed_at, record.writers, is_whole=False)
        if await self._check(own, record.revision, is_declared):
            await self._mirror.wait_applied((await self._etcd.get(keys.GAP)).revision)
            gap = RollbackLog.from_entry(entries.get(keys.GAP)).first_after(own)
            for queue in forked_queues(broker, entries, gap.forked_by(own)):
                set_aside(queue, gap.number)
            # Otherwise later queues, at revisions that are used again, seem older than this disk.
            broker.node_record = replace(
                broker.node_record, joined_at=min(record.joined_at, gap.revision)
            )

    async def _check_while_running(self) -> bool:
        own = position_of(self._mirror.entries, self._nodes())
        return await self._check(own, self._mirror.revision, False)

    async def _follow_revisions(self) -> None:
        """Keep up with a shared etcd's revision, so that a compaction is not taken for a gap."""
        broker = self._broker
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if self._etcd.newest_revision > broker.node_record.revision + _STRAY_REVISIONS_MAX // 2:
                await self._mirror.wait_applied(self._etcd.newest_revision)
                if not broker.stopping:
                    broker.node_record = replace(broker.node_record, revision=self._mirror.revision)
                    broker.record_store.write(broker.id, broker.node_record)

    async def _check(self, own: Position, revision: int, is_declared: bool) -> bool:
        """Repair etcd if it has been restored since `own`. Returns whether it had been."""
        marks = map(keys.changed_by_key, own.writers)
        outcome = await self._etcd.get(keys.GAP, keys.CHANGED, *marks)
        entries = {entry.key: entry for entry in outcome.entries if entry is not None}
        gaps, now = (
            RollbackLog.from_entry(entries.get(keys.GAP)),
            position_of(entries, [*own.writers]),
        )
        if gaps.number > own.gap or (gaps.is_open and gaps.number == own.gap):
            await self._repair(own, gaps.number)
        elif (
            is_declared
            or own.has_more_than(now)
            or await self._has_unexplained_revisions(max(revision, now.changed_at), own.is_whole)
        ):
            await self._repair(own, max(gaps.number, own.gap) + 1)
        else:
            return False
        return True

    def _is_in_touch(self) -> bool:
        """Whether others still wait for this node, so that it cannot have missed a change."""
        standing = self._members.monitor.routing_lease
        if standing.pause_reason is None:
            standing.review()  # The process may just have been thawed.
        return standing.pause_reason is None and standing.publish_hold.scope is HoldScope.NOTHING

    async def _has_unexplained_revisions(self, known: int, is_running: bool) -> bool:
        """Whether etcd has compacted revisions past `known` that no change accounts for."""

        async def is_compacted_beyond(revision: int) -> bool:
            revision += _STRAY_REVISIONS_MAX
            return revision < self._etcd.newest_revision and await self._etcd.is_compacted(revision)

        if (is_running and self._is_in_touch()) or not await is_compacted_beyond(known):
            return False
        _, entries = await self._etcd.load()  # Nodes of an earlier release do not write `changed`.
        kinds = (*keys.DEFINITIONS, keys.STATES)
        written = [entry.mod_revision for key, entry in entries.items() if key.startswith(kinds)]
        if not await is_compacted_beyond(max([known, *written])):
            return False
        # After a long absence this is normal. A node that has kept running knows better.
        peers = [] if is_running else self._members.peers.values()
        return not any(await asyncio.gather(*map(self._answers, peers)))

    async def _answers(self, peer: Peer) -> bool:
        return await self._members.dialer.probe(peer.record.host, peer.record.port, peer.name)

    async def _repair(self, own: Position, number_min: int) -> None:
        """Try until the repair is done. If another node is writing its own, wait for that."""
        while not await self._try_to_repair(own, number_min):
            before = None
            while before != (before := (await self._etcd.get(keys.GAP)).entries):
                await asyncio.sleep(_QUIET_SECONDS)

    async def _try_to_repair(self, own: Position, number_min: int) -> bool:
        revision, stored = await self._etcd.load_raw()
        authentic = filter(None, map(self._etcd.protection.read, stored.values()))
        entries = {entry.key: entry for entry in authentic}
        gaps = RollbackLog.from_entry(entries.get(keys.GAP))
        if gaps.number < number_min:
            gaps = gaps.with_new(
                max(number_min, self._broker.scheduler.wall_ms()),
                revision,
                position_of(entries, writers_in(entries)),
            )
        gap = gaps.first_after(own)
        if own.is_whole and forked_queues(self._broker, entries, gap.forked_by(own)):
            raise ClusterError(
                "etcd has been restored, and another node has led queues from older copies since;"
                " start this node again, and it keeps its messages in queues of their own"
            )
        is_ahead = gap.lacks(own)
        if not gaps.is_open and not is_ahead:
            return True
        _log.warning(
            "etcd may have been restored from a snapshot. Replicated queues compare copies.%s",
            " This node writes back its newer definitions." if is_ahead else "",
        )
        view, clients = None, ClientChanges()
        if is_ahead:
            view = running_view(self._mirror.entries) if own.is_whole else stored_view(self._broker)
            last_change = revision_of(entries.get(keys.CHANGED))
            clients = await self._client_changes(gaps, gap.restored_at(own), last_change)
        repair = RepairPlan(entries, view, own.is_whole, clients, gaps.is_open)
        written_at = revision_of(entries.get(keys.GAP))
        for batch in _in_batches(repair.proposals(stored)):
            if not (written_at := await self._write(batch, gaps, written_at)):
                return False
            gaps = gaps.with_repair_at(written_at)
        if repair.left_out:
            _log.warning(
                "%d definitions are not written back, since they may have been deleted after the"
                " restore: %s.",
                len(repair.left_out),
                ", ".join(repr(key[:200]) for key in repair.left_out[:_KEYS_LOGGED_MAX]),
            )
        last = Batch()
        last.add(Proposal([], [keys.MARK_CHANGED]))
        gaps = gaps.repaired(written_at, own if is_ahead else None)
        return bool(await self._write(last, gaps, written_at))

    async def _client_changes(
        self, gaps: RollbackLog, after: int, last_change: int
    ) -> ClientChanges:
        """Find what clients have changed since `after`. Deletions are read from etcd's history."""
        repairs, deleted = frozenset(gaps.repair_revisions), set[str]()
        if not 0 < after < last_change:
            return ClientChanges(after, repairs)
        try:
            async with (
                contextlib.aclosing(self._etcd.watch(after)) as revisions,
                asyncio.timeout(self._members.timing.lease),
            ):
                async for revision, writes in revisions:
                    if revision not in repairs:
                        deleted.update(key for key, entry in writes.items() if entry is None)
                    if revision >= last_change:
                        break
        except CompactedError:
            return ClientChanges(after, repairs, None)
        except TimeoutError:
            raise MetadataUnavailableError("it did not send its history in time") from None
        return ClientChanges(after, repairs, deleted)

    async def _write(self, batch: Batch, gaps: RollbackLog, written_at: int) -> int:
        """Write a batch and the gaps. Returns the revision, or 0 if another node wrote first."""
        outcome = await self._etcd.txn(
            [*batch.compares, Unchanged(keys.GAP, written_at)],
            [*batch.changes, put_json(keys.GAP, gaps)],
        )
        return outcome.revision if outcome.succeeded else 0


def _in_batches(proposals: list[Proposal]) -> list[Batch]:
    """Pack proposals into transactions. There is at least one, which may be empty."""
    batches = [Batch()]
    for proposal in proposals:
        if not batches[-1].add(proposal):
            batches.append(Batch())
            batches[-1].add(proposal)
    return batches
