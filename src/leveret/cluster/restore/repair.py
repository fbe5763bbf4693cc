"""Carries out the repair of a metadata store that was restored from a snapshot.

Every write of a repair also compares and writes the `RollbackLog`. So of two nodes that repair at
once, one fails, waits for the other, and starts again from what the store holds then.
"""

import asyncio
import contextlib
import logging

from leveret.broker.broker import Broker
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal, ProposalBatch
from leveret.cluster.errors import ClusterError, CompactedError, MetadataUnavailableError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import put_json
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.operations import Unchanged, revision_of
from leveret.cluster.restore.forks import forked_queues
from leveret.cluster.restore.repair_plan import (
    ClientChanges,
    RepairPlan,
    keys_in_mirror,
    keys_on_disk,
)
from leveret.cluster.restore.rollbacks import (
    MetadataVersion,
    Rollback,
    RollbackLog,
    version_of,
    writers_in,
)

_QUIET_SECONDS = 0.2  # Another node's repair counts as over after this long without a write.
_KEYS_LOGGED_MAX = 20

_log = logging.getLogger("leveret.cluster")


async def repair_store(
    broker: Broker, members: Members, own: MetadataVersion, number_min: int
) -> None:
    """Bring the store up to this node's version, and reset its replica groups.

    A new rollback is recorded unless the store has one numbered `number_min` or higher.
    """
    while not await _try_repair(broker, members, own, number_min):
        last_seen = None
        while (current := (await members.metadata.get(keys.ROLLBACKS)).entries) != last_seen:
            last_seen = current
            await asyncio.sleep(_QUIET_SECONDS)


async def _try_repair(
    broker: Broker, members: Members, own: MetadataVersion, number_min: int
) -> bool:
    """Make one attempt. Return False if another node wrote first."""
    metadata = members.metadata
    revision, raw = await metadata.load_raw()
    entries = metadata.protection.read_all(raw)
    log = RollbackLog.read(entries)
    if log.last_number < number_min:
        number = max(number_min, broker.scheduler.wall_ms())
        found = version_of(entries, writers_in(entries))
        log = log.with_rollback(Rollback(number, revision, found))
    rollback = log.first_after(own)
    if own.is_complete and forked_queues(broker, entries, rollback.nodes_diverged_from(own)):
        raise ClusterError(
            "etcd was restored, and outdated replicas on another node have since become leaders;"
            " restart this node, which then keeps its messages in new queues"
        )
    is_ahead = rollback.needs_definitions_of(own)
    if not log.is_unrepaired and not is_ahead:
        return True
    _log.warning(
        "etcd may have been restored from a snapshot. Comparing the replicas of each queue.%s",
        " This node writes back its newer definitions." if is_ahead else "",
    )
    newer, client_changes = None, ClientChanges()
    if is_ahead:
        newer = keys_in_mirror(members.mirror) if own.is_complete else keys_on_disk(broker)
        client_changes = await _read_client_changes(
            members,
            log,
            after=rollback.client_changes_after(own),
            through=revision_of(entries.get(keys.CHANGED)),
        )
    plan = RepairPlan(entries, newer, client_changes, is_first_repair=log.is_unrepaired)
    log_revision = revision_of(entries.get(keys.ROLLBACKS))
    for batch in _in_batches(plan.proposals(raw)):
        if not (log_revision := await _write(metadata, batch, log, log_revision)):
            return False
        log = log.with_repair_at(log_revision)
    if plan.skipped_keys:
        _log.warning(
            "%d definitions are not written back, since they may have been deleted after the"
            " restore: %s.",
            len(plan.skipped_keys),
            ", ".join(repr(key[:200]) for key in plan.skipped_keys[:_KEYS_LOGGED_MAX]),
        )
    (last_batch,) = _in_batches([Proposal([], [keys.MARK_CHANGED])])
    log = log.with_repair_finished(log_revision, own if is_ahead else None)
    return bool(await _write(metadata, last_batch, log, log_revision))


async def _read_client_changes(
    members: Members, log: RollbackLog, *, after: int, through: int
) -> ClientChanges:
    """Return what clients changed between two revisions, reading deletions from the history."""
    repairs, deleted = frozenset(log.repair_revisions), set[str]()
    if not 0 < after < through:
        return ClientChanges(after, repairs)
    try:
        async with (
            contextlib.aclosing(members.metadata.watch(after)) as revisions,
            asyncio.timeout(members.timing.node_lease),
        ):
            async for revision, writes in revisions:
                if revision not in repairs:
                    deleted.update(key for key, entry in writes.items() if entry is None)
                if revision >= through:
                    break
    except CompactedError:
        return ClientChanges(after, repairs, deleted=None)
    except TimeoutError:
        raise MetadataUnavailableError("it did not send its history in time") from None
    return ClientChanges(after, repairs, deleted)


async def _write(
    metadata: MetadataClient, batch: ProposalBatch, log: RollbackLog, log_revision: int
) -> int:
    """Write a batch and the log. Return the new revision, or 0 if another node wrote first."""
    result = await metadata.txn(
        [*batch.compares, Unchanged(keys.ROLLBACKS, log_revision)],
        [*batch.changes, put_json(keys.ROLLBACKS, log)],
    )
    return result.revision if result.succeeded else 0


def _in_batches(proposals: list[Proposal]) -> list[ProposalBatch]:
    """Pack proposals into transactions. There is at least one, which may be empty."""
    batches = [ProposalBatch()]
    for proposal in proposals:
        if not batches[-1].add(proposal):
            batches.append(ProposalBatch())
            batches[-1].add(proposal)
    return batches
