"""Works out the writes that bring a restored metadata store up to what a node has seen.

None of these writes is an order to delete messages. If a queue's key is removed here, a node that
still has the queue's messages writes the key back: see `orphans.py`.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import msgspec

from leveret.broker.broker import Broker
from leveret.broker.definitions.conversion import is_converted
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    QueueRecord,
    Record,
    VhostRecord,
    decode_record,
    restore_order,
)
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.local_records import encoded_definitions
from leveret.cluster.membership.records import NODE_PREFIX
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Delete, MetadataEntry, Put, Unchanged, revision_of
from leveret.cluster.replica_group import EPOCHS_SKIPPED, ReplicaGroup
from leveret.cluster.replication_policy import replication_policy_of
from leveret.cluster.restore.etcd_snapshot import read_snapshot

_DEFINITION_PREFIXES = (*keys.DEFINITIONS, NODE_PREFIX)
_REPAIRED_PREFIXES = (*_DEFINITION_PREFIXES, keys.REPLICA_GROUPS, keys.DROP_ORDERS)
_ACCESS_PREFIXES = ("user/", "perm/", "topicperm/")


@dataclass(frozen=True)
class KnownKeys:
    """A node's own copy of the keys that a repair writes back."""

    values: dict[str, bytes]  # By key.
    is_complete: bool  # If not, it lacks transient exchanges, and its replica groups are assumed.


def keys_in_mirror(mirror: MetadataMirror) -> KnownKeys:
    """Return a running node's keys, from its mirror."""
    entries = mirror.entries.items()
    values = {key: entry.value for key, entry in entries if key.startswith(_REPAIRED_PREFIXES)}
    return KnownKeys(values, is_complete=True)


def keys_on_disk(broker: Broker) -> KnownKeys:
    """Return a starting node's keys, as far as its data directory has them."""
    values, node_keys = encoded_definitions(broker), broker.node_record.members
    for vhost in broker.vhosts.values():
        for queue in vhost.queues_and_delay_queues():
            if queue.id in broker.replica_records or replication_policy_of(queue) is not None:
                group = assumed_group(broker, queue, cluster_size=len(node_keys))
                values[keys.group_key(vhost.name, queue.id)] = msgspec.json.encode(group)
    return KnownKeys(values | read_snapshot(broker.store.disk) | node_keys, is_complete=False)


def assumed_group(broker: Broker, queue: Queue, cluster_size: int) -> ReplicaGroup:
    """Return a group with no in-sync replica, for a replicated queue whose group has been lost.

    Its one member is this node if that has a replica, and otherwise the queue's owner node.
    """
    policy = replication_policy_of(queue)
    minimum = min(policy.replica_count, cluster_size) // 2 + 1 if policy and policy.is_quorum else 1
    return ReplicaGroup(
        epoch=EPOCHS_SKIPPED,
        leader="",
        boot_id="",
        nodes=(broker.node_name if queue.id in broker.replica_records else queue.owner_node,),
        in_sync={},
        minimum=minimum,
        epoch_start=0,
    )


@dataclass(frozen=True)
class ClientChanges:
    """What clients have changed since the restore. A repair leaves those changes in place."""

    after: int = 0  # The revision after which they were made, or 0 if there can be none yet.
    repair_revisions: frozenset[int] = frozenset()  # Later revisions that no client made.
    deleted: Set[str] | None = frozenset()  # None if the store has compacted that history.

    def has_written(self, entry: MetadataEntry) -> bool:
        is_later = 0 < self.after < entry.mod_revision
        return is_later and entry.mod_revision not in self.repair_revisions

    def may_have_deleted(self, key: str, record: Record | None) -> bool:
        """Return whether a client deleted the key, its user or its virtual host.

        If that is unknown, users and permissions count as deleted, so that no access comes back.
        """
        if self.deleted is None:
            return key.startswith(_ACCESS_PREFIXES)
        user, vhost = getattr(record, "user", ""), getattr(record, "vhost", "")
        return not self.deleted.isdisjoint([key, keys.user_key(user), keys.vhost_key(vhost)])


class RepairPlan:
    """Compares the store's `entries` with a node's `newer` copy, which is None if it is not newer.

    Only the first repair after a restore empties the in-sync sets of the existing replica groups.
    """

    def __init__(
        self,
        entries: Mapping[str, MetadataEntry],
        newer: KnownKeys | None,
        client_changes: ClientChanges,
        *,
        is_first_repair: bool,
    ) -> None:
        self._entries = entries
        self._client_changes = client_changes
        self._is_first_repair = is_first_repair
        self._writes: dict[str, bytes | None] = {}  # By key: its new value, or None to delete it.
        self.skipped_keys: list[str] = []  # The node has these, but clients may have deleted them.
        if newer is not None:
            self._restore_definitions(newer)
            self._restore_drop_orders(newer)
        self._reset_groups(newer or KnownKeys({}, is_complete=False))

    def proposals(self, raw: Mapping[str, MetadataEntry]) -> list[Proposal]:
        """Return the writes, in an order that running nodes can apply.

        A queue is written together with its replica group. `raw` is what the store holds, including
        the values that are not authentic.
        """
        writes, key_groups = self._writes, []
        definitions = [key for key in writes if not key.startswith(keys.REPLICA_GROUPS)]
        for key in sorted(definitions, key=self._write_order):
            record = _record_of(key, writes[key] or self._stored_value(key))
            key_groups.append([key, *[other for other in _group_keys(record) if other in writes]])
        grouped = {key for key_group in key_groups for key in key_group}
        key_groups += [[key] for key in writes if key not in grouped]
        return [self._proposal(key_group, raw) for key_group in key_groups]

    def _restore_definitions(self, newer: KnownKeys) -> None:
        deleted_ids = {
            keys.record_id_in(key)
            for key, entry in self._entries.items()
            if key.startswith(keys.DROP_ORDERS) and not self._predates_restore(entry)
        }
        for key, value in newer.values.items():
            entry = self._entries.get(key)
            if not key.startswith(_DEFINITION_PREFIXES):
                continue
            if entry is None or self._is_outdated(entry, value):
                record = _record_of(key, value)
                if entry is None and self._client_changes.may_have_deleted(key, record):
                    self.skipped_keys.append(key)
                elif record is None or record.id not in deleted_ids:
                    self._writes[key] = value
        for key, entry in self._entries.items():
            is_extra = key.startswith(_DEFINITION_PREFIXES) and key not in newer.values
            if is_extra and self._predates_restore(entry):
                record = _record_of(key, entry.value)
                is_transient = isinstance(record, ExchangeRecord) and not record.durable
                if newer.is_complete or not is_transient:
                    self._writes[key] = None

    def _is_outdated(self, entry: MetadataEntry, value: bytes) -> bool:
        if entry.value == value or not self._predates_restore(entry):
            return False
        old, new = _record_of(entry.key, entry.value), _record_of(entry.key, value)
        if isinstance(old, QueueRecord | ExchangeRecord) and new is not None and old.id == new.id:
            if _is_converted(old) != _is_converted(new):
                return _is_converted(new)
            # Only the owner node can differ, and a replicated queue's record does not decide that.
            return not any(key in self._entries for key in _group_keys(old))
        return not isinstance(old, BindingRecord)

    def _restore_drop_orders(self, newer: KnownKeys) -> None:
        """Bring back lost orders to drop messages, and remove those that had been withdrawn.

        An operator withdraws such orders to let a forgotten node return.
        """
        existing_ids = {record.id for record in self._records_that_hold_messages()}
        for key, entry in self._entries.items():
            is_old_order = key.startswith(keys.DROP_ORDERS) and self._predates_restore(entry)
            if is_old_order and keys.record_id_in(key) in existing_ids:
                self._writes[key] = None
        for key, value in newer.values.items():
            is_lost_order = key.startswith(keys.DROP_ORDERS) and key not in self._entries
            if is_lost_order and keys.record_id_in(key) not in existing_ids:
                self._writes[key] = value

    def _reset_groups(self, newer: KnownKeys) -> None:
        """Empty each in-sync set from before the restore, and delete the groups of no queue."""
        needed = {
            key for record in self._records_that_hold_messages() for key in _group_keys(record)
        }
        for key in dict.fromkeys([*self._entries, *newer.values]):
            if not key.startswith(keys.REPLICA_GROUPS):
                continue
            entry = self._entries.get(key)
            if key not in needed:
                if entry is not None:
                    self._writes[key] = None
            elif entry is None:
                self._writes[key] = _reset_group(newer.values[key])
            elif self._is_first_repair:
                knows_better = newer.is_complete and self._predates_restore(entry)
                latest = newer.values.get(key, entry.value) if knows_better else entry.value
                if (value := _reset_group(latest)) != entry.value:
                    self._writes[key] = value

    def _records_that_hold_messages(self) -> Iterator[VhostRecord | QueueRecord | ExchangeRecord]:
        """Yield the virtual hosts, queues and exchanges that exist after the writes so far."""
        values = {key: entry.value for key, entry in self._entries.items()} | self._writes
        for key, value in values.items():
            record = None if value is None else _record_of(key, value)
            if isinstance(record, VhostRecord | QueueRecord | ExchangeRecord):
                yield record

    def _write_order(self, key: str) -> tuple[int, int]:
        """Return a sort key that puts each write after the writes that it depends on.

        Deletions come last, or an auto-delete exchange might be unbound for a moment.
        """
        value = self._writes[key]
        record = _record_of(key, value or self._stored_value(key))
        return (0, 0) if record is None else (2 if value is None else 1, restore_order(record))

    def _proposal(self, key_group: list[str], raw: Mapping[str, MetadataEntry]) -> Proposal:
        proposal = Proposal([], [])
        for key in key_group:
            value = self._writes[key]
            proposal.compares.append(Unchanged(key, revision_of(raw.get(key))))
            proposal.changes.append(Delete(key) if value is None else Put(key, value))
        return proposal

    def _predates_restore(self, entry: MetadataEntry) -> bool:
        return not self._client_changes.has_written(entry)

    def _stored_value(self, key: str) -> bytes:
        entry = self._entries.get(key)
        return b"" if entry is None else entry.value


def _is_converted(record: Record) -> bool:
    return isinstance(record, QueueRecord) and is_converted(record)


def _reset_group(value: bytes) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(value, type=ReplicaGroup).reset_for_recovery())


def _record_of(key: str, value: bytes) -> Record | None:
    return decode_record(value) if key.startswith(keys.DEFINITIONS) else None


def _group_keys(record: Record | None) -> list[str]:
    """Return the key of the record's replica group, if it is of a kind that can have one."""
    if isinstance(record, QueueRecord | ExchangeRecord):
        return [keys.group_key(record.vhost, record.id)]
    return []
