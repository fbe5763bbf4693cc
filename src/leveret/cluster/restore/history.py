"""Notices that etcd has gone back to a snapshot, and has it repaired before anything acts on it.

etcd's revision cannot show a restore, since the restore may raise it. So every change also writes
the key `changed`, and each node stores the revision of the last one that it has applied. That shows
nothing to a node that was down from the snapshot until the restore. Such a node assumes a restore
if an operator says so, or if etcd has compacted revisions that no change accounts for.
"""

import asyncio
import logging
import time

from msgspec import Struct
from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Batch, Proposal
from leveret.cluster.errors import ClusterError, EtcdError, LinkError
from leveret.cluster.etcd.operations import Entry, Unchanged
from leveret.cluster.links.handshake import PROBE
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.records import NODE, put, read
from leveret.cluster.restore.repair import Repair, running_view, stored_view

_STRAY_REVISIONS_MAX = 32  # Leases that end, and nodes that register, change no definition.
_FOLLOW_SECONDS = 60
_QUIET_SECONDS = 0.2

# How recent a view of the keys is: the last gap that it knows of, the revision of its last change,
# and whether it is whole, which one that was read from a data directory is not.
Position = tuple[int, int, bool]

_log = logging.getLogger("leveret.cluster")


class Gap(Struct, frozen=True):
    """A record in etcd of its latest restore, in which it may have lost changes."""

    number: int = 0  # A later gap has a higher one, even if the snapshot lacks the earlier gap.
    revision: int = 0  # etcd's, when it was found.
    newest: Position = (0, 0, True)  # Of the snapshot, or of the node that last repaired it.
    repaired_at: int = 0  # Keys of later revisions are newer than any node's view. 0 until then.


class History:
    def __init__(self, broker: Broker, members: Members) -> None:
        self._broker = broker
        self._members = members
        self._etcd = members.etcd
        self._mirror = members.mirror

    async def check_at_start(self, is_declared: bool) -> None:
        """Repair etcd if it has been restored since this node last ran.

        `is_declared` is true if an operator has said that it was.
        """
        deadline = time.monotonic() + self._members.timing.lease
        while self._broker.record.cluster:
            try:
                return await self._check_stored(is_declared)
            except EtcdError as error:
                if time.monotonic() > deadline:
                    raise ClusterError(f"cannot tell whether etcd was restored: {error}") from None
            await asyncio.sleep(_QUIET_SECONDS)

    def watch(self) -> None:
        """From now on, check for a restore whenever the mirror's watch begins anew."""
        self._mirror.repair_if_restored = self._check_while_running
        self._members.spawn(self._follow_revisions())

    def position(self) -> dict[str, object]:
        """The fields of the node's record that say which keys the mirror has now."""
        entries, members = self._mirror.entries, self._members
        nodes = [entries.get(NODE + name) for name in (members.name, *members.peers)]
        return {
            "last_gap": _gap_in(entries.get(keys.GAP)).number,
            "changed_at": _revision_of(entries.get(keys.CHANGED)),
            "members": {entry.key: entry.value for entry in nodes if entry is not None},
        }

    async def _check_stored(self, is_declared: bool) -> None:
        broker, record = self._broker, self._broker.record
        if await self._check(
            (record.last_gap, record.changed_at, False), record.revision, is_declared
        ):
            await self._mirror.applied((await self._etcd.get(keys.GAP)).revision)
            # Otherwise later queues, at revisions that are used again, seem older than this disk.
            found_at = _gap_in(self._mirror.entries.get(keys.GAP)).revision
            broker.record = replace(broker.record, joined_at=min(record.joined_at, found_at))

    async def _check_while_running(self) -> bool:
        entries = self._mirror.entries
        known = _gap_in(entries.get(keys.GAP)).number, _revision_of(entries.get(keys.CHANGED))
        return await self._check((*known, True), self._mirror.revision, False)

    async def _follow_revisions(self) -> None:
        """Keep up with a shared etcd's revision, so that a compaction is not taken for a gap."""
        broker = self._broker
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if self._etcd.newest_revision > broker.record.revision + _STRAY_REVISIONS_MAX // 2:
                await self._mirror.applied(self._etcd.newest_revision)
                if not broker.stopping:
                    broker.record = replace(broker.record, revision=self._mirror.revision)
                    broker.definitions.write(broker.id, broker.record)

    async def _check(self, own: Position, revision: int, is_declared: bool) -> bool:
        """Repair etcd if it has been restored since `own`. Returns whether it had been."""
        outcome = await self._etcd.get(keys.GAP, keys.CHANGED)
        gap, changed_at = _gap_in(outcome.entries[0]), _revision_of(outcome.entries[1])
        is_open = gap.number > 0 and not gap.repaired_at
        if gap.number > own[0] or (is_open and gap.number == own[0]):
            await self._repair(own, gap.number)
        elif (
            is_declared
            or own[:2] > (gap.number, changed_at)
            or await self._has_unexplained_revisions(max(revision, changed_at), own[2])
        ):
            await self._repair(own, max(gap.number, own[0]) + 1)
        else:
            return False
        return True

    async def _has_unexplained_revisions(self, known: int, is_running: bool) -> bool:
        """Whether etcd has compacted revisions past `known` that no change accounts for."""

        async def is_compacted_beyond(revision: int) -> bool:
            revision += _STRAY_REVISIONS_MAX
            return revision < self._etcd.newest_revision and await self._etcd.is_compacted(revision)

        if not await is_compacted_beyond(known):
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
        try:
            stream, _ = await self._members.door.dial(
                peer.record.host, peer.record.port, peer.name, PROBE
            )
        except (ConnectionRefusedError, LinkError):
            return False
        stream.drop()
        return True

    async def _repair(self, own: Position, number_min: int) -> None:
        """Try until the repair is done. If another node is writing its own, wait for that."""
        while not await self._try_to_repair(own, number_min):
            before = None
            while before != (before := (await self._etcd.get(keys.GAP)).entries):
                await asyncio.sleep(_QUIET_SECONDS)

    async def _try_to_repair(self, own: Position, number_min: int) -> bool:
        revision, stored = await self._etcd.load_stored()
        authentic = filter(None, map(self._etcd.protection.read, stored.values()))
        entries = {entry.key: entry for entry in authentic}
        gap = _gap_in(entries.get(keys.GAP))
        if gap.number < number_min:
            snapshot = gap.number, _revision_of(entries.get(keys.CHANGED)), True
            gap = Gap(max(number_min, time.time_ns() // 1_000_000), revision, snapshot)
        is_ahead = own > gap.newest
        if gap.repaired_at and not is_ahead:
            return True
        _log.warning(
            "etcd may have been restored from a snapshot. Replicated queues compare copies.%s",
            " This node writes back its newer definitions." if is_ahead else "",
        )
        view = None
        if is_ahead:
            view = running_view(self._mirror.entries) if own[2] else stored_view(self._broker)
        repair = Repair(entries, view, own[2], gap.repaired_at)
        written_at = _revision_of(entries.get(keys.GAP))
        for batch in _in_batches(repair.proposals(stored)):
            if not (written_at := await self._write(batch, gap, written_at)):
                return False
        repaired_at = gap.repaired_at if repair.has_later_changes() else written_at
        last = Batch()
        last.add(Proposal([], [keys.NOTE_CHANGE]))
        gap = replace(gap, newest=max(own, gap.newest), repaired_at=repaired_at)
        return bool(await self._write(last, gap, written_at))

    async def _write(self, batch: Batch, gap: Gap, written_at: int) -> int:
        """Write a batch and the gap. Returns the revision, or 0 if another node wrote first."""
        outcome = await self._etcd.txn(
            [*batch.compares, Unchanged(keys.GAP, written_at)], [*batch.changes, put(keys.GAP, gap)]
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


def _gap_in(entry: Entry | None) -> Gap:
    return Gap() if entry is None else read(entry, Gap)


def _revision_of(entry: Entry | None) -> int:
    return 0 if entry is None else entry.mod_revision
