"""Reads and writes replica groups in etcd."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

import msgspec

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.proposer import Proposer
from leveret.cluster.errors import MetadataError
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import MetadataEntry, Put, Unchanged
from leveret.cluster.replica_group import ReplicaGroup

_log = logging.getLogger("leveret.replication")


class GroupStore:
    """Reads and writes `ReplicaGroup`s. Even the writer learns the outcome only from the watch."""

    def __init__(self, broker: Broker, members: Members, proposer: Proposer) -> None:
        self._broker = broker
        self._members = members
        self._mirror = members.mirror
        self._proposer = proposer

    def read(self, queue: Queue, entry: MetadataEntry) -> ReplicaGroup:
        """Return the group in an entry.

        If a replica here has seen a later epoch, etcd was restored, so the group is reset.
        """
        group = msgspec.json.decode(entry.value, type=ReplicaGroup)
        records = self._broker.replica_records.get(queue.id, [])
        if group.needs_recovery or all(record.fence_epoch <= group.epoch for record in records):
            return group
        _log.warning("etcd has gone back to an earlier epoch of %r.", queue.description())
        reset = group.reset_for_recovery()
        plan = partial(self._plan_reset, entry, reset)
        self._members.spawn(self._proposer.propose_until_done(plan))
        return reset

    def compare_and_swap(
        self, queue: Queue, group: ReplicaGroup, revision: int, on_ended: Callable[[], None]
    ) -> None:
        """Write a group if its key is at that revision. `on_ended` says nothing of the outcome."""
        key = keys.group_key(queue.vhost.name, queue.id)
        self._members.spawn(self._swap(key, revision, msgspec.json.encode(group), on_ended))

    async def _swap(
        self, key: str, revision: int, value: bytes, on_ended: Callable[[], None]
    ) -> None:
        proposer, unchanged = self._proposer, Unchanged(key, revision)
        proposal = Proposal([unchanged], [Put(key, value)])
        with contextlib.suppress(MetadataError, RefusalError):
            # Another proposal in the same batch can make this one fail, so it is tried again.
            while self._mirror.unchanged(key) == unchanged:
                outcome = await proposer.batcher.submit(proposal, may_share=True)
                await self._members.wait_applied(outcome.revision)
        self._broker.scheduler.read_clock()
        on_ended()

    def _plan_reset(self, outdated: MetadataEntry, reset: ReplicaGroup) -> Proposal | None:
        if self._mirror.entries.get(outdated.key) != outdated:
            return None
        write = Put(outdated.key, msgspec.json.encode(reset))
        return Proposal([self._mirror.unchanged(outdated.key)], [write])
